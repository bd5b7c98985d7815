"""Trains on the CPU with the frozen weights on disk, and with their files kept out of the page cache. For Linux.

`granite DATA` compares a step with that of a resident run. `large` trains random weights of Qwen3-30B-A3B's shapes.
"""

import argparse
import json
import os
import statistics
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import flops
import numpy as np
import psutil
import shapes
from compare import Measurement, measure
from huggingface_hub import snapshot_download
from workloads import MOE

_DROP_SECONDS = 1
_ROWS, _ROW_TOKENS = 4, 512  # of a step of the large model
_HEADER = "| Run | A step | Peak memory | Read in a step | Waiting | Last loss |\n|---|---|---|---|---|---|"


@contextmanager
def uncached(folder: Path) -> Iterator[None]:
    """Drops the weights' pages every second, so that the backward pass reads from the disk too."""
    descriptors = [os.open(path, os.O_RDONLY) for path in folder.glob("*.safetensors")]
    stop = threading.Event()

    def drop() -> None:
        while not stop.wait(_DROP_SECONDS):
            for descriptor in descriptors:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    os.sync()  # pages that are yet to be written cannot be dropped
    (thread := threading.Thread(target=drop)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        for descriptor in descriptors:
            os.close(descriptor)


def train(name: str, folder: Path, settings: Mapping[str, Any]) -> Measurement:
    """Prints a line of the table. The figures are those of the steps after the first."""
    with tempfile.TemporaryDirectory() as scratch, uncached(folder):
        output, before = Path(scratch, "run"), psutil.disk_io_counters()
        settings = {"model": folder, "device": "cpu", "dtype": "float32", "output": output, **settings}
        run = measure(["-m", "graftwork", "train", *(f"{key}={value}" for key, value in settings.items())], output)
        steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    read, wait = (
        statistics.mean(step.get(key, 0) for step in steps[1:]) for key in ("weights_read_gib", "weights_wait")
    )
    print(
        f"| {name} | {run.seconds:.1f} s | {run.peak_gib:.2f} GiB | {read:.2f} GiB | {wait:.1%} | {run.last_loss:.6f} |"
    )
    from_disk = (psutil.disk_io_counters().read_bytes - before.read_bytes) / 2**30
    first = f"{steps[0]['seconds']:.1f} s, of which {steps[0].get('weights_wait', 0):.1%} waiting"
    print(f"  The first step took {first}. The disk gave {from_disk:.1f} GiB in the whole run.", flush=True)
    return run


def granite(data: str, more: Mapping[str, str], limits: list[float]) -> None:
    folder = Path(snapshot_download(MOE, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    common = {"data.train": data, "train.steps": 2, "train.batch_size": 32, **more}
    runs = {
        "`train.recompute=full`": {"train.recompute": "full", "offload": "none"},
        "`offload=disk`": {"offload": "disk"},
    }
    runs |= {f"`memory_gib={limit:g}`": {"memory_gib": limit} for limit in limits}
    print(_HEADER)
    resident, *offloaded = (train(name, folder, common | settings) for name, settings in runs.items())
    print("Beside the resident run:", ", ".join(f"{run.seconds / resident.seconds:.2f}x" for run in offloaded))


def large(scratch: Path | None, more: Mapping[str, str]) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder, data, config = Path(name, "model"), Path(name, "rows.jsonl"), shapes.QWEN3_30B
        # On Linux, a child's peak memory starts from its parent's, so this process must stay small.
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            writer.submit(shapes.write_random_checkpoint, config, folder, mxfp4=True).result()
        size = sum(path.stat().st_size for path in folder.iterdir())
        rows = np.random.default_rng(0).integers(config["vocab_size"], size=(2 * _ROWS, _ROW_TOKENS))
        data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
        settings = {"data.train": data, "train.steps": 2, "train.batch_size": _ROWS, "memory_gib": 6}
        print(_HEADER)
        run = train(f"{size / 1e9:.1f} GB", folder, settings | {"lora.rank": 16, "lora.moe_rank_scaling": True} | more)
        spec = shapes.random_config(config, Path(name), device="cpu").decoder.spec
    rate, ceiling = _ROWS * flops.training(spec, _ROW_TOKENS, _ROW_TOKENS) / run.seconds, flops.ceiling("cpu")
    print(f"{run.tokens / run.seconds:.1f} tokens/s, and {rate / ceiling:.0%} of {ceiling / 1e9:.0f} GFLOP/s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    (small := commands.add_parser("granite")).add_argument("data", help="rows such as GSM8K's")
    small.add_argument("--memory-gib", nargs="*", type=float, default=[2.2], help="further runs, under these limits")
    (big := commands.add_parser("large")).add_argument(
        "--scratch", type=Path, help="a folder on a disk with 19 GB free"
    )
    for command in (small, big):
        command.add_argument("settings", nargs="*", help="key=value, for every run")
    arguments = parser.parse_args()
    more = dict(setting.split("=", 1) for setting in arguments.settings)
    if arguments.command == "granite":
        granite(arguments.data, more, arguments.memory_gib)
    else:
        large(arguments.scratch, more)


if __name__ == "__main__":
    main()
