"""Lays out line charts of a run's metrics. Positions are percentages of the plot, from its top left corner."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graftwork.algorithms.events import Metrics
from graftwork.report.figures import readings


class Plot(NamedTuple):
    key: str
    title: str
    smoothed: bool = True
    validation_key: str = ""


# A plot is drawn when its key occurs in the metrics. The first gets the page's full width.
PLOTS = (
    Plot("reward", "Reward", validation_key="eval_reward"),
    Plot("loss", "Loss", validation_key="eval_loss"),
    Plot("margin", "Margin of the chosen answer", validation_key="eval_margin"),
    Plot("accuracy", "Share of pairs with a positive margin", validation_key="eval_accuracy"),
    Plot("length", "Completion length", validation_key="eval_length"),
    Plot("entropy", "Entropy"),
    Plot("clip_share", "Share of tokens clipped"),
    Plot("kl", "KL from the starting policy"),
    Plot("logprob_gap", "Sampler/trainer log-probability gap", smoothed=False),
    Plot("aux_loss", "Load-balancing loss"),
    Plot("lr", "Learning rate", smoothed=False),
    Plot("grad_norm", "Gradient norm"),
    Plot("tokens_per_second", "Tokens per second"),
)

_BUCKETS = 400
_FEWEST_STEPS_TO_SMOOTH = 20
_MOST_DOTS = 40
_LOG_SCALE_SPREAD = 30  # largest value / median, past which a linear axis flattens most of a curve


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def take(self, index: np.ndarray) -> "Series":
        return Series(self.steps[index], self.values[index])

    def finite(self) -> "Series":
        return self.take(np.isfinite(self.values))

    def thinned(self) -> "Series":
        """The ends, and the lowest and highest point of each bucket, so that no spike is lost."""
        count = len(self.steps)
        if count <= 2 * _BUCKETS:
            return self
        kept = [0, count - 1]
        for bucket in np.array_split(np.arange(count), _BUCKETS):
            values = self.values[bucket]
            kept += [bucket[values.argmin()], bucket[values.argmax()]]
        return self.take(np.unique(kept))

    def smoothed(self) -> "Series":
        """A centred mean, which does not lag. It narrows at the start, where a loss falls fastest."""
        count = len(self.steps)
        centres = np.linspace(0, count - 1, min(count, _BUCKETS)).round().astype(int)
        reaches = np.minimum(centres, max(3, count // 60))
        means = [self.values[at - reach : at + reach + 1].mean() for at, reach in zip(centres, reaches, strict=True)]
        return Series(self.steps[centres], np.array(means))


@dataclass(frozen=True)
class Line:
    role: str  # raw, smoothed, plain or validation: the template's class
    points: list[tuple[float, float]]
    dotted: bool


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    logarithmic: bool
    non_finite_count: int
    non_finite_at: list[float]


def charts_of(history: list[Metrics]) -> list[Chart]:
    series = _series_by_key(history)
    return [_chart(plot, series, int(history[-1]["step"])) for plot in PLOTS if plot.key in series]


def _series_by_key(history: list[Metrics]) -> dict[str, Series]:
    columns: dict[str, tuple[list[int], list[float]]] = {
        key: ([], []) for plot in PLOTS for key in (plot.key, plot.validation_key)
    }
    for metrics in history:
        for step, values in readings(metrics):
            if values.get("seconds"):
                values["tokens_per_second"] = values["tokens"] / values["seconds"]
            for key in values.keys() & columns.keys():
                columns[key][0].append(step)
                columns[key][1].append(values[key])
    return {key: Series(np.array(steps), np.array(values, float)) for key, (steps, values) in columns.items() if steps}


def _chart(plot: Plot, series: dict[str, Series], last_step: int) -> Chart:
    measured = [series[key] for key in (plot.key, plot.validation_key) if key in series]
    training, *validation = (one.finite() for one in measured)
    if plot.smoothed and len(training.steps) >= _FEWEST_STEPS_TO_SMOOTH:
        drawn = {"raw": training.thinned(), "smoothed": training.smoothed()}
    else:
        drawn = {"plain": training.thinned()}
    if validation:
        drawn["validation"] = validation[0].thinned()
    axis = _ValueAxis(np.concatenate([one.values for one in (training, *validation)]))

    def across(steps: np.ndarray) -> list[float]:
        return (100 * steps / last_step).round(2).tolist()

    lines = [
        Line(
            role,
            points=list(zip(across(steps), axis.down(values), strict=True)),
            dotted=len(steps) <= (_MOST_DOTS if role == "validation" else 1),
        )
        for role, (steps, values) in drawn.items()
        if len(steps)
    ]
    step_ticks = np.arange(0, last_step + 1, max(1, _round_spacing(last_step)))
    non_finite = np.concatenate([one.steps[~np.isfinite(one.values)] for one in measured])
    return Chart(
        title=plot.title,
        lines=lines,
        x_ticks=list(zip(across(step_ticks), map(_tick_text, step_ticks), strict=True)),
        y_ticks=list(zip(axis.down(axis.ticks), map(_tick_text, axis.ticks), strict=True)) if lines else [],
        logarithmic=axis.logarithmic,
        non_finite_count=len(non_finite),
        non_finite_at=sorted({round(2 * x) / 2 for x in across(non_finite)}),
    )


class _ValueAxis:
    def __init__(self, values: np.ndarray) -> None:
        low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
        self.logarithmic = bool(low > 0 and high > _LOG_SCALE_SPREAD * np.median(values))
        if self.logarithmic:
            low, high = math.floor(math.log10(low)), math.log10(high)
            self.ticks = 10.0 ** np.arange(low, high + 1e-9, max(1, _round_spacing(high - low)))
        else:
            if high - low <= 1e-3 * abs(high):  # nearly constant: rounding noise must not fill the plot
                low, high = (low - abs(low) / 4, high + abs(high) / 4) if high else (0.0, 1.0)
            spacing = _round_spacing(high - low)
            self.ticks = spacing * np.arange(math.floor(low / spacing + 0.2), math.floor(high / spacing + 0.2) + 1)
            low, high = min(low, self.ticks[0]), max(high, self.ticks[-1])
        self._low, self._high = low, high + 0.04 * (high - low)

    def down(self, values: np.ndarray) -> list[float]:
        heights = np.log10(values) if self.logarithmic else values
        return (100 * (self._high - heights) / (self._high - self._low)).round(2).tolist()


def _round_spacing(span: float) -> float:
    """1, 2 or 5 times a power of ten, which cuts the span into six parts or fewer."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= span / 6)


def _tick_text(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e9:
        mantissa, exponent = f"{value:.4e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    scale, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if abs(value) >= 1e3 else (1, "")
    return f"{value / scale:.5g}{suffix}"
