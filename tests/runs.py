"""Training runs in processes of their own."""

import subprocess
import sys
import time

import tiny
import torch
from safetensors.torch import load_file

RESUME = {"resume": True}


def assert_same_run(first, second):
    """Weights, moments and every line of metrics, bit for bit."""
    states = (load_file(max(folder.glob("checkpoints/step-*")) / "tensors.safetensors") for folder in (first, second))
    torch.testing.assert_close(*states, atol=0, rtol=0)
    untimed = {"seconds": 0, "rollout_seconds": 0}
    lines = [[line | untimed for line in tiny.read_rows(folder / "metrics.jsonl")] for folder in (first, second)]
    assert lines[0] == lines[1]


def start(*sections, **options):
    argv = [sys.executable, "-m", "graftwork", "train", *tiny.arguments(*sections)]
    return subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, env=tiny.ONE_THREAD, **options)


def wait_for_steps(process, folder, steps):
    metrics = folder / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") >= steps):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def column(folder, key, file="metrics.jsonl"):
    return [line.get(key) for line in tiny.read_rows(folder / file)]
