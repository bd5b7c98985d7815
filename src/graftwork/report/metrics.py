"""Reads and formats a run's metrics for the terminal, the trackers and the report page."""

import math
from collections.abc import Iterable, Iterator, Sequence

from graftwork.trainers.callbacks import Metrics


def split_by_step(metrics: Metrics) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields (step, values) for a metrics line. Its `initial_eval_*` values come first, as `eval_*` at step 0."""
    values = dict(metrics)
    step = int(values.pop("step"))
    if initial := {key.removeprefix("initial_"): values.pop(key) for key in metrics if key.startswith("initial_eval_")}:
        yield 0, initial
    yield step, values


def validation_results(history: Iterable[Metrics], metric: str) -> list[tuple[int, float]]:
    """Returns (step, value) for each validation, in order."""
    key = f"eval_{metric}"
    return [(step, values[key]) for line in history for step, values in split_by_step(line) if key in values]


def final_mean(history: Iterable[Metrics], metric: str) -> tuple[float, int]:
    """The mean over the last twentieth of the steps, but at most 100, and their number."""
    values = [line[metric] for line in history if metric in line] or [math.nan]
    recent = values[-min(max(1, len(values) // 20), 100) :]
    return sum(recent) / len(recent), len(recent)


def tokens_per_second(lines: Sequence[Metrics]) -> float:
    seconds = sum(line["seconds"] for line in lines)
    return sum(line["tokens"] for line in lines) / seconds if seconds > 0 else 0.0


def format_when(step: int) -> str:
    return f"after step {step:,}" if step else "before training"


def format_loss(loss: float) -> str:
    return f"{loss:.4f}" if 1e-3 <= abs(loss) < 1e4 or not loss else f"{loss:.3g}"


def format_small(value: float) -> str:
    """For a learning rate or a gradient norm, as in 2e-4, 1.25e-5 and 0.512."""
    mantissa, _, exponent = f"{value:.2e}".partition("e")
    return f"{float(mantissa):g}e{int(exponent)}" if 0 < abs(value) < 1e-2 else f"{value:.3g}"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def format_duration(seconds: float) -> str:
    if not math.isfinite(seconds):  # in a log that was edited
        return "unknown"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minute:02}m"
    return f"{minute}m {second:02}s" if minute else f"{second}s"
