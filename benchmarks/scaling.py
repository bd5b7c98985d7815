"""Grows the row, the batch, the experts and the data file tenfold. Prints how time, memory and the work itself grow."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import flops
import torch
from compare import measure
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import DENSE

from graftwork.config.settings import Settings
from graftwork.models.source import ModelSource

MOE = {"vocab_size": 4096, "hidden_size": 512, "moe_intermediate_size": 256, "num_hidden_layers": 6, "head_dim": 64}
MOE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "num_experts_per_tok": 4, "initializer_range": 0.02}


class Run(NamedTuple):
    seconds: float
    peak_gib: float
    work: float


def train(scratch: Path, model: str | Path, tokens: int, batch: int, rows: int = 0, **more: object) -> Run:
    """Two steps on random rows. The time is the second's, and the work is in FLOP."""
    rng, data, output = random.Random(0), scratch / "rows.jsonl", scratch / "run"
    with data.open("w") as file:
        for _ in range(rows or 2 * batch):
            print(json.dumps({"input_ids": rng.choices(range(4096), k=tokens)}), file=file)
    settings = {"model": model, "data.train": data, "output": output, "device": "cpu", "dtype": "float32"}
    settings |= {"train.steps": 2, "train.batch_size": batch, "data.max_length": tokens} | more
    start = time.perf_counter()
    run = measure(["-m", "graftwork", "train", *(f"{key}={value}" for key, value in settings.items())], output)
    if rows:
        return Run(time.perf_counter() - start, run.peak_gib, rows)
    spec = ModelSource.open(Settings(model=str(model))).family.decoder_spec()
    return Run(run.seconds, run.peak_gib, batch * flops.training(spec, tokens, tokens))


def random_moe(scratch: Path, experts: int) -> Path:
    """Made in a process of its own, since Linux counts this one's peak memory into its children's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(save_random_moe, scratch / "model", experts).result()
    return scratch / "model"


def save_random_moe(folder: Path, experts: int) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", num_experts=experts, **MOE))
    torch.nn.init.normal_(model.get_input_embeddings().weight)  # keeps tokens apart, and so the routing spread
    model.to(torch.bfloat16).save_pretrained(folder)


AXES: dict[str, tuple[int, int, Callable[[Path, int], Run]]] = {
    "tokens": (819, 8192, lambda scratch, size: train(scratch, DENSE, size, 1)),
    "batch": (4, 40, lambda scratch, size: train(scratch, DENSE, 200, size)),
    "experts": (16, 160, lambda scratch, size: train(scratch, random_moe(scratch, size), 256, 8)),
    "file": (50_000, 500_000, lambda scratch, size: train(scratch, random_moe(scratch, 4), 32, 8, rows=size)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("axes", nargs="*", metavar="AXIS", help=f"of {', '.join(AXES)}; all by default")
    if unknown := set(axes := parser.parse_args().axes) - set(AXES):
        parser.error(f"unknown axis {min(unknown)}")
    print("| Axis | Sizes | Seconds | GiB | Work grows | Time grows | Memory grows |\n" + "|---" * 7 + "|", flush=True)
    for axis in axes or AXES:
        *sizes, run = AXES[axis]
        runs = []
        for size in sizes:
            with tempfile.TemporaryDirectory() as scratch:
                runs.append(run(Path(scratch), size))
        small, large = runs
        values = (f"{before:.2f} → {after:.2f}" for before, after in zip(small[:2], large[:2], strict=True))
        growth = (f"{large[index] / small[index]:.1f}x" for index in (2, 0, 1))
        print(f"| {axis} | {sizes[0]:,} → {sizes[1]:,} | {' | '.join([*values, *growth])} |", flush=True)


if __name__ == "__main__":
    main()
