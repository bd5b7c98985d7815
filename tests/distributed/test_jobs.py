"""How jobs of several ranks start, stop, fail and resume."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import pytest
from harness import on_ranks
from harness.checks import assert_close
from harness.rows import random_examples, write_rows
from harness.runs import (
    ONE_THREAD,
    RESUME,
    as_arguments,
    assert_all_end,
    assert_same_run,
    column,
    descendants,
    start,
    wait_for_steps,
    zero_the_end,
)
from safetensors.torch import load_file

from graftwork import RunError, UserError, launch, load_settings

EP2 = {"parallel.dp": 2, "parallel.ep": 2}
ENDLESS = {"train.steps": 10**6, "train.save_every": 2}


@pytest.fixture
def recipe(model, tmp_path):
    return {
        "model": model("qwen3_moe"),
        "data.train": write_rows(tmp_path / "rows.jsonl", random_examples((6, 47, 2, 21, 33, 9, 14))),
        "dtype": "float32",
        "output": tmp_path / "out",
        "train.batch_size": 3,
        "optim.lr": 0.001,
        "optim.schedule": "constant",
        "optim.warmup_steps": 0,
    }


def steps_done(folder):
    return (folder / "metrics.jsonl").read_text().count("\n")


@pytest.mark.parametrize(
    "tuning", [{"lora.targets": "*", "lora.dropout": 0.1}, {"tuning": "full"}], ids=["lora", "full"]
)
def test_a_checkpoint_resumes_on_any_other_layout(command, recipe, tmp_path, tuning):
    layouts = [
        {"parallel.tp": 4},
        EP2 | {"parallel.pp": 2, "parallel.fsdp": True},
        {},
        {"parallel.dp": 3, "parallel.fsdp": True},
    ]
    recipe |= tuning | {"data.holdout": 1, "optim.eps": 1e-4}  # which keeps Adam from magnifying rounding
    for steps, layout in enumerate(layouts, start=2):
        command("train", recipe, layout, RESUME, {"train.steps": steps})
    whole, moved = tmp_path / "whole", recipe["output"]
    command("train", recipe, {"train.steps": 5, "output": whole})
    for key in ("loss", "grad_norm"):
        assert column(moved, key) == pytest.approx(column(whole, key), rel=1e-4)
    assert column(moved, "eval_loss")[-1] == pytest.approx(column(whole, "eval_loss")[-1], rel=1e-4)
    assert_close(*(load_file(next(run.glob("[am]*/*.safetensors"))) for run in (moved, whole)), tolerance=1e-3)


def test_a_checkpoint_that_lacks_a_ranks_file_is_skipped(command, recipe):
    command("train", recipe, EP2, {"train.steps": 2, "train.save_every": 1})
    (recipe["output"] / "checkpoints/step-0000002/tensors-00001.safetensors").unlink()
    stderr = command("train", recipe, RESUME, {"train.steps": 3}).err
    assert "tensors-00001.safetensors is missing" in stderr and "resuming after 1" in stderr


def test_all_ranks_save_after_a_rewards_error_and_skip_a_damaged_shard(command, rl_recipe, tmp_path):
    (tmp_path / "late.py").write_text(
        "def reward(completion_ids, trainer_state, **_):\n"
        "    return [] if trainer_state.global_step == 3 else [sum(ids) % 7 for ids in completion_ids]\n"
    )
    recipe = rl_recipe | EP2 | {"rl.reward": f"{tmp_path}/late.py:reward", "train.save_every": 2}
    assert "Saved step 3" in command("train", recipe, {"train.steps": 9}, expect=2).err
    whole = shutil.copytree(recipe["output"], tmp_path / "whole")
    zero_the_end(recipe["output"] / "checkpoints/step-0000003/tensors-00001.safetensors")
    command("train", recipe, RESUME, {"train.steps": 3})
    assert_same_run(whole, recipe["output"])


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("raises", RunError, r"(?s)Rank 1 failed.*in _fail.*KeyError: 'the missing key'"),
        ("refuses", UserError, "Only this rank minds"),
        ("dies", RunError, "Rank 1 was ended by SIGKILL"),
        ("freezes", RunError, "Rank 1 died or stopped responding"),
        ("stalls", RunError, r"Rank 1 stalled in _fail \(.*on_ranks.py"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalpha() else "",
)
def test_a_job_ends_with_the_error_of_the_rank_that_failed(model, tmp_path, how, kind, message):
    settings = load_settings(model=model("llama"), parallel={"dp": 3, "timeout": 10})
    with pytest.raises(kind, match=message):
        launch(partial(on_ranks.fail_on_rank1, how=how, pids=tmp_path), settings)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 3
    assert_all_end(pids)


def test_a_dead_rank_ends_the_job_without_waiting_for_busy_ranks(model, tmp_path):
    settings, marker = load_settings(model=model("llama"), parallel={"dp": 2}), tmp_path / "died"
    with pytest.raises(RunError, match="Rank 1 was ended by SIGKILL"):
        launch(partial(on_ranks.die_during_a_long_step, marker=marker), settings)
    assert time.time() - marker.stat().st_mtime < 15


@pytest.mark.parametrize("how", ["Ctrl-C", pytest.param("SIGTERM", marks=pytest.mark.slow), "SIGKILL"])
def test_a_stopped_job_leaves_no_process_and_resumes_bit_for_bit(command, recipe, tmp_path, how):
    out = recipe["output"]
    with start(recipe, EP2, ENDLESS, start_new_session=True) as process:
        wait_for_steps(process, out, 3)
        pids = descendants(process.pid)
        if how == "Ctrl-C":  # a terminal sends it to every process
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.send_signal(signal.Signals[how])
        stderr = process.communicate(timeout=60)[1]
    assert_all_end(pids)
    assert "Traceback" not in stderr and stderr.count("Trainable") == 1
    if how != "SIGKILL":
        assert process.returncode == {"Ctrl-C": 130, "SIGTERM": 143}[how] and f"Saved step {steps_done(out)}" in stderr
    length = {"train.steps": steps_done(out) + 2}
    command("train", recipe, EP2, length, RESUME)
    command("train", recipe, EP2, length, {"output": tmp_path / "whole"})
    assert_same_run(tmp_path / "whole", out)


def two_nodes(*sections, restart=False):
    """Starts `graftwork train` under two torchrun agents, with one rank per agent."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    if restart:
        options += ["--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        options += ["--local-addr=127.0.0.1"]
    train = ["-m", "graftwork", "train", *as_arguments(*sections)]
    return [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *options, f"--node-rank={node}", *train],
            env=ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]


@pytest.mark.slow
def test_two_torchrun_agents_end_when_a_rank_is_killed_and_resume(command, recipe, tmp_path):
    out, agents = recipe["output"], two_nodes(recipe, EP2, ENDLESS)
    try:
        wait_for_steps(agents[0], out, 3)
        pids = [descendants(agent.pid) for agent in agents]
        os.kill(pids[1][0], signal.SIGKILL)
        stderr = [agent.communicate(timeout=60)[1] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert all(agent.returncode for agent in agents) and "error: Rank 1 died" in stderr[0]
    assert_all_end([*pids[0], *pids[1]])

    length = {"train.steps": steps_done(out) + 2}
    agents = two_nodes(recipe, EP2, length, RESUME)
    assert [agent.communicate(timeout=120)[0] for agent in agents] == [f"{out}/adapter\n", ""]
    assert [agent.returncode for agent in agents] == [0, 0]
    command("train", recipe, EP2, length, {"output": tmp_path / "whole"})
    assert_same_run(tmp_path / "whole", out)


def test_torchrun_restarts_a_job_that_then_resumes(recipe):
    out, agents = recipe["output"], two_nodes(recipe, EP2, ENDLESS, RESUME, restart=True)
    try:
        wait_for_steps(agents[0], out, 3)
        os.kill(descendants(agents[1].pid)[0], signal.SIGKILL)
        wait_for_steps(agents[0], out, steps_done(out) + 5)
    finally:
        for agent in agents:
            agent.terminate()
    assert "resuming after" in "".join(agent.communicate(timeout=90)[1] for agent in agents)


def test_an_error_on_one_replica_is_raised_on_all(model):
    settings = load_settings(model=model("qwen3_moe"), parallel={"dp": 2, "ep": 2, "timeout": 60})
    caught = launch(partial(on_ranks.errors_that_every_rank_catches, batch=random_examples()), settings)
    assert caught == [["'first'", "The model's logits are not finite."]] * 2


def test_a_user_error_on_every_rank_is_printed_once(command, recipe):
    recipe["data.train"].write_text('{"input_ids": [1, 9999]}\n')
    stderr = command("train", recipe, EP2, expect=2).err
    assert stderr.count("9999") == 1 and not recipe["output"].exists()


def test_a_loss_that_diverges_stops_every_rank(command, recipe):
    sgd = {"optim.name": "sgd", "optim.clip": 0, "train.save_every": 1, "parallel.pp": 2}
    command("train", recipe, sgd, {"train.steps": 2})
    stderr = command("train", recipe, sgd, RESUME, {"optim.lr": 1e38, "train.steps": 9}, expect=1).err
    assert "not finite" in stderr and "step-0000002 is whole" in stderr
