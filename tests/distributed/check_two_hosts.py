"""Runs the torchrun commands of docs/clusters.md on two hosts, breaks them, and resumes. See `make test-hosts`."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from harness.rows import random_examples, write_rows
from harness.runs import ONE_THREAD, assert_same_run
from harness.two_hosts import two_hosts, why_unavailable

PAGE = Path(__file__).parents[2] / "docs/clusters.md"
LIMIT_SECONDS = 90  # the 45 that a silent rank is given, and time for a busy machine to end the processes
START_SECONDS = 900
# Ranks 0 and 1 are on the first host. So attention's all-to-all and FSDP cross the link, or stages and rewards do.
LAYOUTS = {
    "sft": {"parallel.cp": 4, "parallel.ep": 4, "parallel.fsdp": True},
    "grpo": {"parallel.pp": 2, "parallel.dp": 2, "parallel.ep": 2},
}
# What the surviving ranks of each host must say. A killed host says nothing.
LOST_SECOND, LOST_FIRST = r"Rank [23] died or stopped responding\. It ran on host-b", "first node no longer answers"
FAULTS = {
    "host-b killed": (LOST_SECOND, None),
    "host-a killed": (None, LOST_FIRST),
    "link cut": (LOST_SECOND, LOST_FIRST),
}


@pytest.fixture
def hosts(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with two_hosts(tmp_path) as pair:
        yield pair


class Job:
    def __init__(self, hosts, folder, recipe, name):
        """Runs on each host the block of the page that starts with that host's name."""
        (folder / "recipe.yaml").write_text(yaml.safe_dump({key: _plain(value) for key, value in recipe.items()}))
        self.hosts, self.output = hosts, recipe["output"]
        self._logs = [folder / f"{name} {host.name}.log" for host in hosts]
        environment = ONE_THREAD | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        self.agents = []
        for host, log in zip(hosts, self._logs, strict=True):
            (script,) = re.findall(rf"(?ms)^```sh\n(# On {host.name}\n.*?)^```$", PAGE.read_text())
            with log.open("w") as file:
                self.agents.append(host.start(script, folder, env=environment, stdout=file, stderr=subprocess.STDOUT))

    @property
    def logs(self):
        return [log.read_text() for log in self._logs]

    def wait_for_a_new_checkpoint(self):
        earlier, deadline = saved_step(self.output), time.monotonic() + START_SECONDS
        while not steps_logged(self.output) > saved_step(self.output) > earlier:
            assert time.monotonic() < deadline and all(agent.poll() is None for agent in self.agents), self.logs
            time.sleep(0.05)

    def seconds_to_end(self, limit):
        """For each host, until its last process has gone: ranks, torchrun's agent and reward workers."""
        start, ended = time.monotonic(), {}
        while len(ended) < len(self.hosts):
            seconds = time.monotonic() - start
            for host, agent in zip(self.hosts, self.agents, strict=True):
                if agent.poll() is not None and not host.processes():
                    ended.setdefault(host.name, round(seconds, 1))
            assert seconds < limit, (ended, self.logs)
            time.sleep(0.2)
        return ended

    def finish(self):
        self.seconds_to_end(START_SECONDS)
        assert [agent.returncode for agent in self.agents] == [0, 0], self.logs
        assert [f"{self.output}/adapter" in log.splitlines() for log in self.logs] == [True, False]


def _plain(value):
    return str(value) if isinstance(value, Path) else value


def saved_step(output):
    return max((int(path.name[5:]) for path in output.glob("checkpoints/step-*")), default=0)


def steps_logged(output):
    return path.read_text().count("\n") if (path := output / "metrics.jsonl").exists() else 0


@pytest.mark.parametrize("algorithm", LAYOUTS)
def test_every_process_ends_after_a_fault_and_the_resume_is_exact(hosts, rl_recipe, tmp_path, algorithm):
    recipe = rl_recipe | LAYOUTS[algorithm] | {"train.steps": 10**6, "train.save_every": 2, "optim.warmup_steps": 0}
    if algorithm == "sft":
        recipe = {key: value for key, value in recipe.items() if not key.startswith(("algorithm", "rl.", "sampling."))}
        recipe["data.train"] = write_rows(tmp_path / "rows.jsonl", random_examples((6, 47, 2, 21, 33, 9, 14)))
    output, (first, second) = recipe["output"], hosts
    cause = {"host-b killed": second.kill, "host-a killed": first.kill, "link cut": lambda: second.set_link("down")}
    for fault, expected in FAULTS.items():
        resumed_step = saved_step(output)
        job = Job(hosts, tmp_path, recipe, fault)
        job.wait_for_a_new_checkpoint()
        assert (f"resuming after {resumed_step}" in job.logs[0]) == bool(resumed_step)
        # Each host has an agent, two ranks, and in RL a reward's worker.
        assert all(len(host.processes()) >= 3 + (algorithm == "grpo") for host in hosts)
        cause[fault]()
        print(f"{algorithm}, {fault}: seconds until a host had no process left:", job.seconds_to_end(LIMIT_SECONDS))
        assert all(agent.returncode for agent in job.agents)
        for log, message in zip(job.logs, expected, strict=True):
            errors = re.findall(r"(?m)^error: .*", log)
            assert len(errors) == (2 if message else 0) and all(re.search(message, error) for error in errors), log
        second.set_link("up")

    recipe["train.steps"] = steps_logged(output) + 2
    Job(hosts, tmp_path, recipe, "resumed").finish()
    Job(hosts, tmp_path, recipe | {"output": tmp_path / "unbroken"}, "unbroken").finish()
    assert_same_run(tmp_path / "unbroken", output)
    for name in ("adapter/adapter_model.safetensors", *["rollouts.jsonl"] * (algorithm == "grpo")):
        assert (output / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
