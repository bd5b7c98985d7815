"""Times how long training pauses for a checkpoint, when it is written in the foreground and in the background.

    python benchmarks/save_pause.py [key=value ...]

The keys override those below, as in `tuning=full` or `parallel.dp=2`. The files go to `output`, or else to a temporary
folder. A write in the background competes with training for cores, so the step after each save is timed too.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from graftwork import Engine, Example, launch
from graftwork.config.parse import parse_arguments
from graftwork.config.settings import Settings

DEFAULTS = ["model=HuggingFaceTB/SmolLM2-135M-Instruct"]
ROUNDS = 3
ROWS, ROW_TOKENS = 4, 128


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(settings: Settings, folder: Path) -> dict[str, list[float]]:
    engine, pending = Engine(settings), []
    batch = [Example([(row + index) % 64 for index in range(ROW_TOKENS)]) for row in range(ROWS)]

    def step() -> None:
        engine.forward_backward(batch)
        engine.optim_step()

    phases: dict[str, Callable[[], object]] = {
        "Pause, in the foreground": lambda: engine.save(folder / "foreground", overwrite=True),
        "The step after it": step,
        "Pause, in the background": lambda: pending.append(engine.start_save(folder / "background", overwrite=True)),
        "The step beside the write": step,
        "The rest of the write": lambda: pending.pop().wait(),
    }
    step()
    rounds = [{name: seconds_of(work) for name, work in phases.items()} for _ in range(ROUNDS)]
    return {name: [timings[name] for timings in rounds] for name in phases}


def main() -> None:
    settings = parse_arguments([*DEFAULTS, *sys.argv[1:]])
    with TemporaryDirectory(dir=settings.output) as folder:
        timings = launch(partial(measure, folder=Path(folder)), settings)
        size = sum(path.stat().st_size for path in Path(folder, "background").iterdir())
    print(f"A checkpoint of {size / 2**20:,.1f} MiB. Median seconds of {ROUNDS} rounds:")
    for name, seconds in timings.items():
        print(f"{name:26} {median(seconds):7.3f}  ({min(seconds):.3f} to {max(seconds):.3f})")


if __name__ == "__main__":
    main()
