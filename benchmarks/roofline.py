"""Models an H100's time for a training step and a decode step. Nothing runs on a GPU, and nothing is measured.

The real CUDA code runs at a released model's sizes on the meta device, where every operation is counted with its
launches, bytes and FLOP. A launch takes as long as its bytes or its FLOP do, whichever is longer, plus a fixed gap.
The host spends a fixed time on each operation outside a CUDA graph, and a step takes as long as the slower of the two.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import flops
import numpy as np
import shapes
import torch
from kernel_costs import CostCounter, Counts
from meta_decode import decode_step

from graftwork import Engine, Example
from graftwork.engine.model_config import ModelConfig
from graftwork.kernels.runtime import choose_runtime
from graftwork.planning.plan import make_plan

PEAK_FLOPS = 989e12  # an H100 SXM in bf16, without sparsity
HOST_SECONDS = 8e-6  # for one operation


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    tokens: int  # of a row, or in decoding the keys that a sample attends to
    settings: dict[str, Any] = field(default_factory=dict)
    samples: int = 0  # decoded together. 0 makes it a training step


_SMALL = {"lora": {"rank": 8}, "train": {"micro_batch_tokens": 4096, "recompute": "full"}}
CASES = {
    "moe": Case(shapes.QWEN3_30B, 2048),
    "moe-mxfp4": Case(shapes.QWEN3_30B, 2048, {"quantize": "mxfp4"}),
    "recompute": Case(shapes.QWEN3_30B, 4096, _SMALL),
    "recompute-mxfp4": Case(shapes.QWEN3_30B, 4096, _SMALL | {"quantize": "mxfp4"}),
    "dense": Case(shapes.QWEN25_7B, 4096),
    "decode": Case(shapes.QWEN3_30B, 1024, samples=64),
    "decode-mxfp4": Case(shapes.QWEN3_30B, 1024, {"quantize": "mxfp4"}, samples=64),
}


class _ConfigWithoutWeights(ModelConfig):
    @cached_property
    def base(self) -> Any:
        return SimpleNamespace(stored_format=self.expected_format, load=lambda *_: ("no weights", None))


def with_automatic_sizes(case: Case) -> Case:
    """The case with the micro-batch and the recomputation that a run of the whole model chooses on an 80 GB card."""
    if case.samples:
        return case
    with tempfile.TemporaryDirectory() as folder:
        settings = shapes.random_config(case.config, Path(folder), **case.settings).settings
        layout = make_plan(settings, "h100", row_tokens=case.tokens).layout
    train = {"micro_batch_tokens": layout.sizes.micro_batch_tokens, "recompute": layout.recompute}
    return replace(case, settings=case.settings | {"train": train})


def meta_engine(case: Case, layers: int) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        config = case.config | {"num_hidden_layers": layers}
        settings = shapes.random_config(config, Path(folder), **case.settings).settings
        runtime = replace(choose_runtime(settings, assume_gpu=True), device=torch.device("meta"))
        return Engine(_ConfigWithoutWeights(settings, runtime=runtime))


def training_step(engine: Engine, case: Case) -> Callable[[], object]:
    """An optimizer step of `train.batch_size` rows, which share no prefix and are trained at every token."""
    rows = [Example(np.full(case.tokens + 1, row)) for row in range(engine.settings.train.batch_size)]
    return lambda: (engine.forward_backward(rows), engine.optim_step())


def count(case: Case) -> tuple[dict[str, Counts], int]:
    """The whole model's counts by operation, and the step's tokens. Its layers are alike, so two depths give all."""
    by_depth = []
    for layers in (2, 3):
        with CostCounter() as counter:
            engine = meta_engine(case, layers)
            step = (
                decode_step(engine, case.samples, case.tokens, counter) if case.samples else training_step(engine, case)
            )
            counter.counts.clear()
            step()
        by_depth.append(counter.counts)
    two, three, more = *by_depth, case.config["num_hidden_layers"] - 2
    counts = {name: two[name] + (three[name] - two[name]) * more for name in two.keys() | three.keys()}
    return counts, case.samples or case.tokens * engine.settings.train.batch_size


def share_of_peak(case: Case, tokens_per_second: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        spec = shapes.random_config(case.config, Path(folder), device="cpu", kernels="torch").decoder.spec
    return flops.training(spec, case.tokens, case.tokens) / case.tokens * tokens_per_second / PEAK_FLOPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--top", type=int, default=0, help="list so many of the costliest operations")
    arguments = parser.parse_args()
    print(
        "| Case | Micro-batch | Tokens | Operations | Launches | GB | TFLOP | Host ms | Device ms | Tokens/s | Peak |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name in arguments.cases or CASES:
        case = with_automatic_sizes(CASES[name])
        counts, tokens = count(case)
        total = sum(counts.values(), Counts())
        host = total.operations * HOST_SECONDS
        rate = tokens / max(host, total.seconds)
        sizes = ", ".join(map(str, case.settings.get("train", {}).values()))
        share = "" if case.samples else f"{share_of_peak(case, rate):.1%}"
        print(
            f"| `{name}` | {sizes} | {tokens:,} | {total.operations:,.0f} | {total.launches:,.0f} | "
            f"{total.nbytes / 1e9:,.0f} | "
            f"{total.flop / 1e12:,.1f} | {host * 1e3:,.1f} | {total.seconds * 1e3:,.1f} | {rate:,.0f} | {share} |"
        )
        by_cost = sorted(counts.items(), key=lambda item: -item[1].seconds - item[1].operations * HOST_SECONDS / 4)
        for operation, cost in by_cost[: arguments.top]:
            print(
                f"    {operation:44} {cost.seconds * 1e3:8.2f} ms {cost.launches:7,.0f} launches "
                f"{cost.operations:7,.0f} operations {cost.nbytes / 1e9:8.1f} GB {cost.flop / 1e12:7.1f} TFLOP"
            )


if __name__ == "__main__":
    main()
