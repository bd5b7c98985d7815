"""Starts training runs in processes of their own, and reads and compares run folders."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from harness.rows import read_rows

RESUME = {"resume": True}
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}  # as in this process, so that results agree bit for bit


def as_arguments(*sections):
    """Turns dicts into key=value arguments. A later dict overrides an earlier one, and None leaves a key out."""
    merged = {key: value for section in sections for key, value in section.items()}
    return [f"{key}={value}" for key, value in merged.items() if value is not None]


def untimed(metrics):
    return {key: value for key, value in metrics.items() if not key.endswith("seconds")}


def assert_same_run(first, second):
    """Compares the weights, the optimizer state and every line of metrics, bit for bit."""
    newest = (max(folder.glob("checkpoints/step-*")) for folder in (first, second))
    states = ({path.name: load_file(path) for path in folder.glob("*.safetensors")} for folder in newest)
    torch.testing.assert_close(*states, atol=0, rtol=0)
    lines = [list(map(untimed, read_rows(folder / "metrics.jsonl"))) for folder in (first, second)]
    assert lines[0] == lines[1]


def start(*sections, **options):
    argv = [sys.executable, "-m", "graftwork", "train", *as_arguments(*sections)]
    return subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, env=ONE_THREAD, **options)


def wait_for_steps(process, folder, steps):
    metrics = folder / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") >= steps):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def descendants(pid):
    children = [int(word) for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]
    return [process for child in children for process in (child, *descendants(child))]


def assert_all_end(pids):
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 30
    while left := list(filter(is_running, pids)):
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def column(folder, key, file="metrics.jsonl"):
    return [line.get(key) for line in read_rows(folder / file)]


def contents(folder):
    """The bytes of every file in `folder`, by its path there."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def zero_the_end(file):
    """Damages a file and keeps its size, as a crash of the machine can."""
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
