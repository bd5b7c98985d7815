"""Measures episodes that wait for slow tools, that straggle and that fail, and rewards on two ranks.

Run it from the repository's root.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median
from typing import Any
from uuid import uuid4

import psutil
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from workloads import DENSE

CODE = Path(__file__).with_name("episode_code.py")
PARTS = "sampling", "waiting", "scoring", "training"
MARK = "GRAFTWORK_BENCHMARK"  # an environment variable, by which the run's processes are found


def start(output: Path, settings: dict[str, Any], mark: str = "") -> subprocess.Popen[bytes]:
    given = [f"{key}={value}" for key, value in (settings | {"output": output}).items()]
    command = [sys.executable, "-m", "graftwork", "train", "recipes/calculator.yaml", *given]
    with output.with_suffix(".log").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {MARK: mark})


def finish(process: subprocess.Popen[bytes], output: Path) -> list[dict[str, Any]]:
    if process.wait():
        sys.exit(output.with_suffix(".log").read_text())
    return read_lines(output / "metrics.jsonl")


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def split(steps: list[dict[str, Any]]) -> str:
    parts = ", ".join(f"{part} {fmean(step[f'{part}_seconds'] for step in steps):.2f}" for part in PARTS)
    return f"{fmean(step['seconds'] for step in steps):.2f} s a step ({parts})"


def tiny_model(folder: Path) -> Path:
    """It has random weights, and takes next to no time to run."""
    tokenizer, model = AutoTokenizer.from_pretrained(DENSE), folder / "tiny"
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(model)
    tokenizer.save_pretrained(model)
    return model


def waiting(folder: Path) -> None:
    """32 episodes a step, each with two calls of 0.3 s."""
    for name in ("Slow", "SlowAsync"):
        settings = {"rl.environment": f"{CODE}:{name}", "train.steps": 4, "data.holdout": 0}
        steps = finish(start(folder / name, settings), folder / name)
        print(f"| {name} | {split(steps)}; the longest wait {max(step['waiting_seconds'] for step in steps):.2f} s |")


def stragglers(folder: Path, stalenesses: list[int], is_tiny: bool) -> None:
    """The same, with one episode in ten taking 20 times as long."""
    settings: dict[str, Any] = {"rl.environment": f"{CODE}:Straggling", "data.holdout": 0}
    if is_tiny:
        settings |= {"model": tiny_model(folder), "sampling.max_new_tokens": 4}
    for staleness in stalenesses:
        output, room = folder / str(staleness), max(64, 32 * (staleness + 1))
        steps = finish(start(output, settings | {"rl.max_staleness": staleness, "rl.concurrency": room}), output)
        rate = sum(step["episodes"] for step in steps) / sum(step["seconds"] for step in steps)
        print(f"| rl.max_staleness={staleness} | {rate:.2f} episodes/s; {split(steps)} |", flush=True)


def spread(folder: Path) -> None:
    """16 groups a step on two ranks, whose reward takes 0.3 s of a core for each."""
    settings = {"model": tiny_model(folder), "parallel.dp": 2, "data.holdout": 0, "sampling.max_new_tokens": 4}
    settings |= {"rl.environment": "null", "rl.max_turns": 8, "rl.reward": f"{CODE}:computing_reward"}
    settings |= {"train.steps": 4, "train.batch_size": 16, "sampling.n": 2}
    rewards = []
    for value in ("false", "null"):
        steps = finish(start(folder / value, settings | {"rl.spread": value}), folder / value)
        rewards.append([line["reward"] for line in read_lines(folder / value / "rollouts.jsonl")])
        print(f"| rl.spread={value} | {split(steps)} |", flush=True)
    print(f"| The same rewards | {rewards[0] == rewards[1]} |")


def marked_processes(mark: str) -> list[psutil.Process]:
    return [one for one in psutil.process_iter(["environ"]) if (one.info["environ"] or {}).get(MARK) == mark]


def failures(folder: Path, kind: str, staleness: int) -> None:
    """2,000 episodes on a tiny random model, of which 5% hang, raise or kill their process."""
    model, output, mark = tiny_model(folder), folder / "run", uuid4().hex
    os.environ["FATES"] = str(fates := folder / "fates.txt")
    code = {"rl.environment": f"{CODE}:Failing"}
    if kind == "agent":
        code = {"rl.environment": "null", "rl.agent": f"{CODE}:failing_agent"}
    settings = {"model": model, "train.steps": 50, "train.batch_size": 5, "data.holdout": 0, "rl.timeout": 2}
    process = start(output, settings | code | {"rl.max_staleness": staleness, "sampling.max_new_tokens": 4}, mark)
    memory: dict[int, list[tuple[float, float]]] = {}  # in each tenth of the run: of the trainer, and of all processes
    while process.poll() is None:
        with suppress(psutil.Error, FileNotFoundError):
            tenth = min((output / "metrics.jsonl").read_text().count("\n") // 5, 9)
            sizes = {one.pid: one.memory_full_info().pss / 2**20 for one in marked_processes(mark)}
            memory.setdefault(tenth, []).append((sizes.get(process.pid, 0), sum(sizes.values())))
        time.sleep(0.5)
    steps, left = finish(process, output), marked_processes(mark)
    logged = {line["episode"]: line.get("error") for line in read_lines(output / "rollouts.jsonl")}
    print(f"| Episodes | {len(logged)} |")
    print(f"| Failures caused | {dict(Counter(fates.read_text().split()))} |")
    print(f"| Failures counted | {sum(step['reward_failures'] for step in steps)} |")
    print(f"| Failures logged | {dict(Counter(filter(None, logged.values())))} |")
    for column, whose in enumerate(["the trainer", "all processes"]):
        medians = (median(sample[column] for sample in samples) for samples in memory.values())
        print(f"| Median MiB of {whose} in each tenth | {' '.join(f'{size:.0f}' for size in medians)} |")
    print(f"| Processes left | {len(left)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["waiting", "stragglers", "spread", "failures"])
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 1], help="failures takes the first")
    parser.add_argument("--kind", choices=["environment", "agent"], default="environment", help="for failures")
    parser.add_argument("--tiny", action="store_true", help="for stragglers: a random model in place of SmolLM2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.measure == "waiting":
            waiting(Path(scratch))
        elif arguments.measure == "stragglers":
            stragglers(Path(scratch), arguments.staleness, arguments.tiny)
        elif arguments.measure == "spread":
            spread(Path(scratch))
        else:
            failures(Path(scratch), arguments.kind, arguments.staleness[0])
