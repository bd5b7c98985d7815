"""Runs graftwork beside TRL + PEFT, or beside one of its own commits, and prints a Markdown table."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import flops
import rows
from workloads import ALPHA, GROUP, LEARNING_RATE, RANK, WORKLOADS, Workload

from graftwork.config.settings import Settings
from graftwork.models.source import ModelSource

# graftwork's command sets these for itself. The peer gets them too, so that no gain is the allocator's.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36), "MALLOC_TOP_PAD_": str(2**28)}


class Measurement(NamedTuple):
    seconds: float  # a step, without the first
    peak_gib: float
    first_loss: float
    last_loss: float
    tokens: float  # a step; in RL, each sample's prompt and completion


def ours(name: str, data: Path, output: Path, backend: str | None = None) -> list[str]:
    workload = WORKLOADS[name]
    settings = {
        "model": workload.model,
        "data.train": data,
        "output": output,
        "device": "cpu",
        "dtype": "float32",
        "data.shuffle": False,
        "train.batch_size": workload.batch_rows,
        "train.micro_batch_tokens": workload.micro_batch_tokens,
        "lora.rank": RANK,
        "lora.alpha": ALPHA,
        "optim.lr": LEARNING_RATE,
        "optim.schedule": "constant",
        "optim.warmup_steps": 0,
    }
    if backend:
        settings["backend"] = backend
    if workload.new_tokens:
        settings |= {
            "algorithm": "grpo",
            "rl.reward": f"{Path(__file__).with_name('workloads.py')}:reward",
            "sampling.n": GROUP,
            "sampling.max_new_tokens": workload.new_tokens,
        }
    return ["-m", "graftwork", "train", *(f"{key}={value}" for key, value in settings.items())]


def peer(name: str, data: Path, output: Path) -> list[str]:
    return [str(Path(__file__).with_name("peer.py")), name, str(data), str(output)]


@contextmanager
def source_at(commit: str | None) -> Iterator[Path | None]:
    """A temporary copy of the package as of a commit."""
    if commit is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=Path(__file__).parent.parent)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder, "src")


def measure(arguments: list[str], output: Path, source: Path | None = None) -> Measurement:
    """With `source`, the process imports graftwork from that folder."""
    environment = os.environ | ALLOCATOR | ({"PYTHONPATH": str(source)} if source else {})
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{log.read()[-3000:]}")
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30
    seconds, tokens = (statistics.mean(step[key] for step in steps[1:]) for key in ("seconds", "tokens"))
    return Measurement(seconds, peak, steps[0]["loss"], steps[-1]["loss"], tokens)


class Comparison(NamedTuple):
    name: str
    theirs: Measurement
    mine: Measurement
    shares: list[float]  # of the GEMM ceiling, theirs and ours

    def row(self) -> str:
        name, theirs, mine, shares = self
        sides = (
            f"{side.seconds:.1f} s, {side.peak_gib:.1f} GiB, {share:.0%}"
            for side, share in zip((theirs, mine), shares, strict=True)
        )
        losses = "" if WORKLOADS[name].new_tokens else f"{theirs.last_loss:.3f} / {mine.last_loss:.3f}"
        ratios = f"{theirs.seconds / mine.seconds:.2f}x | {mine.peak_gib / theirs.peak_gib:.0%}"
        return f"| `{name}` | {theirs.tokens:,.0f} / {mine.tokens:,.0f} | {' | '.join(sides)} | {ratios} | {losses} |"


def step_flops(workload: Workload, made: list[rows.TokenRow], tokens: float) -> float:
    """What a step of `tokens` needs, whichever side runs it. `made` are the rows of the timed steps."""
    spec, steps = (
        ModelSource.open(Settings(model=workload.model)).family.decoder_spec(),
        len(made) / workload.batch_rows,
    )
    lengths = [len(row["input_ids"]) for row in made]
    if not workload.new_tokens:
        scored = [sum(label != -100 for label in row["labels"][1:]) for row in made]
        return sum(flops.training(spec, *sizes) for sizes in zip(lengths, scored, strict=True)) / steps
    prompt = statistics.mean(lengths)
    completion = tokens / (workload.batch_rows * GROUP) - prompt
    parts = (1, prompt, 0, 0), (GROUP, completion, completion, prompt)
    passes = (flops.forward, flops.training)
    return workload.batch_rows * sum(count * cost(spec, *sizes) for count, *sizes in parts for cost in passes)


def compare(
    name: str, steps: int, repeats: int, source: str | None, ceiling: float, earlier: Path | None, backend: str | None
) -> Comparison:
    """The other side is the graftwork in the folder `earlier`, or without that TRL + PEFT."""
    workload = WORKLOADS[name]
    made = list(rows.from_file(workload, steps, source) if source else rows.generated(workload, steps))
    if len(made) < (needed := steps * workload.batch_rows):
        sys.exit(f"{source} has {len(made)} rows to train on, and {steps} steps need {needed}.")
    sides = {"theirs": (ours if earlier else peer, earlier), "ours": (partial(ours, backend=backend), None)}
    runs: dict[str, list[Measurement]] = {side: [] for side in sides}
    for _ in range(repeats):
        for side, (command, package) in sides.items():  # in turns, so that a slow spell of the machine falls on both
            with tempfile.TemporaryDirectory() as scratch:
                data, output = Path(scratch, "rows.jsonl"), Path(scratch, "run")
                data.write_text("".join(json.dumps(row) + "\n" for row in made))
                runs[side].append(measure(command(name, data, output), output, package))
            print(name, side, runs[side][-1], file=sys.stderr)

    theirs, mine = (Measurement(*map(statistics.median, zip(*runs[side], strict=True))) for side in sides)
    if not workload.new_tokens and abs(theirs.first_loss - mine.first_loss) > 1e-3:
        sys.exit(f"The two sides do not compute the same loss: {theirs.first_loss} and {mine.first_loss}.")
    timed = made[workload.batch_rows :]
    shares = [step_flops(workload, timed, side.tokens) / side.seconds / ceiling for side in (theirs, mine)]
    return Comparison(name, theirs, mine, shares)


def draw(comparisons: list[Comparison], rival: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.55 * len(comparisons) + 1), layout="constrained")
    axes, places = figure.subplots(), range(len(comparisons))
    for side, (label, colour) in enumerate([(rival, "#a8a8a8"), ("graftwork", "#2a7f62")]):
        seconds = [row[1 + side].seconds for row in comparisons]
        bars = axes.barh([place + 0.4 * side - 0.2 for place in places], seconds, 0.38, label=label, color=colour)
        gains = [f", {row.theirs.seconds / row.mine.seconds:.1f}x as fast" if side else "" for row in comparisons]
        axes.bar_label(bars, [f"{time:.1f} s{gain}" for time, gain in zip(seconds, gains, strict=True)], padding=4)
    axes.set_yticks(places, [row.name for row in comparisons])
    axes.set_xlabel("Seconds for one training step")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--data", help="a data file to take the rows from; they are generated without it")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is dropped (default: 3)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side, for the median (default: 3)")
    parser.add_argument("--against", metavar="COMMIT", help="compare with graftwork as of a commit, and not with TRL")
    parser.add_argument("--backend", choices=["native", "transformers"], help="graftwork's; its own choice by default")
    parser.add_argument("--chart", type=Path, help="an image file to draw the result in")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)}")
    if min(arguments.steps, arguments.repeats) < 1:
        parser.error("--steps and --repeats must be at least 1")

    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "trl", "peft"))
    ceiling = flops.ceiling("cpu")
    print(f"{platform.machine()}, {os.cpu_count()} cores, GEMM ceiling {ceiling / 1e9:.0f} GFLOP/s; {versions}\n")
    print("Each side has its time, its peak memory and its share of the ceiling.\n")
    rival = arguments.against or "TRL + PEFT"
    print(f"| Workload | Tokens, theirs / ours | {rival} | graftwork | Speed | Memory | Last loss, theirs / ours |")
    print("|---|---|---|---|---|---|---|", flush=True)
    comparisons = []
    with source_at(arguments.against) as earlier:
        for name in arguments.workloads or WORKLOADS:
            options = arguments.repeats, arguments.data, ceiling, earlier, arguments.backend
            comparisons.append(compare(name, arguments.steps + 1, *options))
            print(comparisons[-1].row(), flush=True)
    if arguments.chart:
        draw(comparisons, rival, arguments.chart)


if __name__ == "__main__":
    main()
