"""Trains on one long row under context and sequence parallelism, and compares each layout with one process.

It prints the errors of the loss and of the gradient, and each rank's activation memory: the peak of its resident size
during the step, less that size before it. Beside it stands what `graftwork plan` counts. It needs Linux and glibc.
"""

import argparse
import os
import re
import sys
import tempfile
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from workloads import DENSE

from graftwork import Engine, Example, launch, load_settings
from graftwork.config.settings import Settings
from graftwork.distributed.parallel_state import get_world_group
from graftwork.engine.memory import MetaModel
from graftwork.engine.model_config import ModelConfig

LAYOUTS = {
    "cp2": {"cp": 2},
    "cp3": {"cp": 3},
    "tp3": {"tp": 3},
    "tp3-sequence": {"tp": 3, "sequence": True},
}
# graftwork has malloc keep what is freed. With these it returns every tensor at once, so that the resident size follows
# what is in use. glibc reads them as a process starts.
_EAGER_MALLOC = {"MMAP_THRESHOLD": 2**14, "MMAP_MAX": 2**22, "TRIM_THRESHOLD": 2**17, "TOP_PAD": 0}
_WARM_UP_TOKENS = 48
_MIB = 2**20


class Step(NamedTuple):
    loss: float
    gradient: torch.Tensor  # of all LoRA matrices, flat
    peak_bytes: list[int]  # for each rank
    planned_bytes: int  # for the first rank, which has most


def random_row(tokens: int, vocab_size: int) -> Example:
    return Example(np.random.default_rng(tokens).integers(vocab_size, size=tokens))


def write_adapter(settings: Settings, folder: Path) -> None:
    """After one step B is no longer zero, so A has a gradient too."""
    engine = Engine(settings)
    engine.forward_backward([random_row(_WARM_UP_TOKENS, engine.config.vocab_size)])
    engine.optim_step(lr=1e-3)
    engine.export(folder)


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run_step(settings: Settings, tokens: int) -> Step:
    engine = Engine(settings)
    engine.forward_backward([random_row(_WARM_UP_TOKENS, engine.config.vocab_size)])  # pages in the kernels' code
    engine.zero_grad()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status_bytes("VmRSS")
    loss = engine.forward_backward([random_row(tokens, engine.config.vocab_size)]).loss
    peaks = get_world_group().all_gather_object(status_bytes("VmHWM") - before)
    gradient = [gradient.flatten() for _, gradient in sorted(engine.gradients().items())]
    flat = torch.cat(gradient) if gradient else torch.empty(0)
    return Step(loss, flat, peaks, planned_bytes(engine.config, tokens) if engine.rank == 0 else 0)


def planned_bytes(config: ModelConfig, tokens: int) -> int:
    """The activations and temporaries, without the plan's allowance for malloc's waste."""
    model, inputs = MetaModel(config), tokens - 1
    costs = model.measure(-(-inputs // model.dims.cp), inputs, config.settings.train.recompute)
    saved = accumulate(cost.saved for cost in costs)
    return max(so_far + cost.transient for so_far, cost in zip(saved, costs, strict=True))


def table_row(name: str, recompute: str, step: Step, alone: Step) -> str:
    errors = abs(step.loss / alone.loss - 1), float((step.gradient - alone.gradient).norm() / alone.gradient.norm())
    cells = (
        name,
        f"`{recompute}`",
        *(f"{error:.1e}" if step is not alone else "" for error in errors),
        " / ".join(f"{peak / _MIB:,.0f}" for peak in step.peak_bytes),
        f"{max(step.peak_bytes) / alone.peak_bytes[0]:.1%}",
        f"{step.planned_bytes / _MIB:,.0f}",
        f"{step.planned_bytes / alone.planned_bytes:.1%}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DENSE)
    parser.add_argument("--tokens", type=int, default=8192, help="the row's length")
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=LAYOUTS)
    parser.add_argument("--recompute", nargs="+", default=["none", "full"], choices=["none", "selective", "full"])
    arguments = parser.parse_args()
    variables = {f"MALLOC_{name}_": str(value) for name, value in _EAGER_MALLOC.items()}
    if not variables.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | variables)

    common = {"model": arguments.model, "device": "cpu", "dtype": "float32", "offload": "none"}
    step = partial(run_step, tokens=arguments.tokens)
    columns = "Layout", "Recompute", "Loss error", "Gradient error", "Each rank, MiB", "Share", "Planned, MiB", "Share"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_adapter(load_settings(**common), adapter := Path(scratch, "adapter"))
        for recompute in arguments.recompute:
            settings = partial(load_settings, **common, adapter=adapter, train={"recompute": recompute})
            alone = step(settings())
            print(table_row("one process", recompute, alone, alone), flush=True)
            for name in arguments.layouts:
                print(table_row(name, recompute, launch(step, settings(parallel=LAYOUTS[name])), alone), flush=True)


if __name__ == "__main__":
    main()
