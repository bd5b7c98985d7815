"""Lays out the report page's line charts, and its heat map of the tokens routed to each expert.

Positions in a chart are percentages of its size, measured from its top left corner.
"""

import base64
import math
import struct
import zlib
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from graftwork.report.metrics import split_by_step
from graftwork.report.time_split import PHASES
from graftwork.trainers.callbacks import Metrics


class ChartSpec(NamedTuple):
    key: str
    title: str
    smoothed: bool = True
    validation_key: str = ""
    hidden_at_zero: bool = False  # for what most runs log, but never have

    @property
    def held_out_title(self) -> str:
        return f"{self.title} on held-out rows"

    def training_series(self, series: dict[str, "Series"]) -> "Series | None":
        own = series.get(self.key)
        return None if own and self.hidden_at_zero and not own.values.any() else own

    def smooths(self, series: "Series") -> bool:
        return self.smoothed and len(series.finite().steps) >= _MIN_STEPS_TO_SMOOTH


# A chart is drawn when either of its keys occurs in the metrics. The first gets the page's full width.
CHART_SPECS = (
    ChartSpec("reward", "Reward", validation_key="eval_reward"),
    ChartSpec("teacher_kl", "KL to the teacher", validation_key="eval_teacher_kl"),
    ChartSpec("loss", "Loss", validation_key="eval_loss"),
    ChartSpec("token_accuracy", "Token accuracy", validation_key="eval_token_accuracy"),
    ChartSpec("margin", "Margin of the chosen answer", validation_key="eval_margin"),
    ChartSpec("accuracy", "Share of margins above 0", validation_key="eval_accuracy"),
    ChartSpec("chosen_loss", "SFT loss of the chosen answers", validation_key="eval_chosen_loss"),
    ChartSpec("kl_baseline", "KTO's KL baseline", validation_key="eval_kl_baseline"),
    ChartSpec("length", "Completion length", validation_key="eval_length"),
    ChartSpec("turns", "Turns in an episode"),
    ChartSpec("tool_calls", "Tool calls", hidden_at_zero=True),
    ChartSpec("tool_errors", "Tool calls that failed", hidden_at_zero=True),
    ChartSpec("reward_failures", "Failures of rewards and episodes", smoothed=False, hidden_at_zero=True),
    ChartSpec("staleness", "Steps that samples lag behind", hidden_at_zero=True),
    ChartSpec("entropy", "Entropy"),
    ChartSpec("truncated_share", "Share of samples cut off"),
    ChartSpec("flat_group_share", "Share of groups with equal rewards"),
    ChartSpec("clip_share", "Share of tokens clipped"),
    ChartSpec("kl", "KL from the starting policy"),
    ChartSpec("logprob_gap", "Sampler/trainer log-probability gap", smoothed=False),
    ChartSpec("aux_loss", "Load-balancing loss"),
    ChartSpec("dead_expert_share", "Share of experts with no token", smoothed=False),
    ChartSpec("lr", "Learning rate", smoothed=False),
    ChartSpec("grad_norm", "Gradient norm"),
    ChartSpec("tokens_per_second", "Tokens per second"),
    ChartSpec("weights_wait", "Share of a step spent waiting for weights"),
)

_BUCKETS = 400
_MIN_STEPS_TO_SMOOTH = 20
_MAX_DOTS = 40
_COLORS = 8  # as in layout.html.jinja
_LOG_SCALE_SPREAD = 30  # a log scale is used if the largest value is this many times the median


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def take(self, index: np.ndarray) -> "Series":
        return Series(self.steps[index], self.values[index])

    def finite(self) -> "Series":
        return self.take(np.isfinite(self.values))

    def downsampled(self) -> "Series":
        """Keeps both ends, and the lowest and highest point of each bucket of steps, so that no spike is lost."""
        count = len(self.steps)
        if count <= 2 * _BUCKETS:
            return self
        kept = [0, count - 1]
        for bucket in np.array_split(np.arange(count), _BUCKETS):
            values = self.values[bucket]
            kept += [bucket[values.argmin()], bucket[values.argmax()]]
        return self.take(np.unique(kept))

    def smoothed(self) -> "Series":
        """A centered moving average, which does not lag. Its window narrows at the start, where a loss falls fast."""
        count = len(self.steps)
        centers = np.linspace(0, count - 1, min(count, _BUCKETS)).round().astype(int)
        radii = np.minimum(centers, max(3, count // 60))
        means = [self.values[i - radius : i + radius + 1].mean() for i, radius in zip(centers, radii, strict=True)]
        return Series(self.steps[centers], np.array(means))


@dataclass(frozen=True)
class ChartLine:
    role: str  # its CSS class: raw, smoothed, plain, validation, or a color
    label: str
    points: list[tuple[float, float]]
    dotted: bool


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[ChartLine]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    logarithmic: bool
    non_finite_count: int
    non_finite_at: list[float]


class Curve(NamedTuple):
    role: str  # its CSS classes
    label: str
    measured: Series
    is_smoothed: bool = False
    is_validation: bool = False


def build_charts(history: list[Metrics]) -> list[Chart]:
    series, charts = series_by_key(history), []
    for spec in CHART_SPECS:
        curves = []
        if training := spec.training_series(series):
            curves = [Curve("plain", "each step", training)]
            if spec.smooths(training):
                curves = [Curve("raw", "each step", training), Curve("smoothed", "smoothed", training, True)]
        if validation := series.get(spec.validation_key):
            curves.append(Curve("validation", "validation", validation, is_validation=True))
        if curves:
            charts.append(draw_chart(spec.title, curves, int(history[-1]["step"])))
        if len(sources := by_source(series, spec)) > 1:
            curves = [
                Curve(colored(index), *source, is_validation=True) for index, source in enumerate(sources.items())
            ]
            charts.append(draw_chart(f"{spec.held_out_title}, by source", curves, int(history[-1]["step"])))
        if spec.key == "reward":
            parts = {key.removeprefix("rewards/"): one for key, one in series.items() if key.startswith("rewards/")}
            charts += _chart_of_parts("By reward function, unweighted", parts)
    phases = {phase: series[key] for phase, key in PHASES.items() if key in series}
    return charts + _chart_of_parts("Seconds of a step", phases)


def _chart_of_parts(title: str, parts: dict[str, Series]) -> list[Chart]:
    """One chart with a curve for each part, or none if there are not several."""
    if len(parts) < 2:
        return []
    curves = [
        Curve(colored(index), label, one, len(one.steps) >= _MIN_STEPS_TO_SMOOTH)
        for index, (label, one) in enumerate(islice(parts.items(), 2 * _COLORS))
    ]
    return [draw_chart(title, curves, max(int(one.steps[-1]) for one in parts.values()))]


def by_source(series: dict[str, Series], spec: ChartSpec) -> dict[str, Series]:
    """The validations of each named source."""
    prefix = f"{spec.validation_key}/"
    return {key.removeprefix(prefix): one for key, one in series.items() if key.startswith(prefix)}


def colored(index: int) -> str:
    """The role of one of several curves of a kind."""
    return f"c{index % _COLORS}" + " dashed" * (index // _COLORS % 2)


def series_by_key(history: list[Metrics]) -> dict[str, Series]:
    columns: defaultdict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    for metrics in history:
        for step, values in split_by_step(metrics):
            if values.get("seconds"):
                values["tokens_per_second"] = values["tokens"] / values["seconds"]
            for key, value in values.items():
                columns[key][0].append(step)
                columns[key][1].append(_drawable(value))
    return {key: Series(np.array(steps), np.array(values, float)) for key, (steps, values) in columns.items()}


def _drawable(value: float) -> float:
    """An axis cannot be computed near the ends of the range of floats, which a reward may reach."""
    return math.inf if abs(value) > 1e300 else 0.0 if abs(value) < 1e-300 else value


def draw_chart(title: str, curves: list[Curve], last_step: int) -> Chart:
    finite = [curve.measured.finite() for curve in curves]
    whole = [series.smoothed() if curve.is_smoothed else series for curve, series in zip(curves, finite, strict=True)]
    axis = _ValueAxis(np.concatenate([series.values for series in whole]))

    def to_x(steps: np.ndarray) -> list[float]:
        return (100 * steps / last_step).round(2).tolist()

    lines = [
        ChartLine(
            curve.role,
            curve.label,
            points=list(zip(to_x(steps), axis.to_y(values), strict=True)),
            dotted=len(steps) <= (_MAX_DOTS if curve.is_validation else 1),
        )
        for curve, (steps, values) in zip(curves, map(Series.downsampled, whole), strict=True)
        if len(steps)
    ]
    measured = [curve.measured for curve in curves if curve.role != "raw"]  # that one is also there smoothed
    step_ticks = np.arange(0, last_step + 1, max(1, _round_spacing(last_step)))
    non_finite = np.concatenate([steps[~np.isfinite(values)] for steps, values in measured])
    return Chart(
        title=title,
        lines=lines,
        x_ticks=list(zip(to_x(step_ticks), map(_format_tick, step_ticks), strict=True)),
        y_ticks=list(zip(axis.to_y(axis.ticks), map(_format_tick, axis.ticks), strict=True)) if lines else [],
        logarithmic=axis.logarithmic,
        non_finite_count=len(non_finite),
        non_finite_at=sorted({round(2 * x) / 2 for x in to_x(non_finite)}),
    )


class _ValueAxis:
    def __init__(self, values: np.ndarray) -> None:
        low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
        self.logarithmic = bool(low > 0 and high > _LOG_SCALE_SPREAD * np.median(values))
        if self.logarithmic:
            low, high = math.floor(math.log10(low)), math.log10(high)
            self.ticks = 10.0 ** np.arange(low, high + 1e-9, max(1, _round_spacing(high - low)))
        else:
            if high - low <= 1e-3 * abs(high):  # nearly constant: rounding noise must not fill the chart
                low, high = (low - abs(low) / 4, high + abs(high) / 4) if high else (0.0, 1.0)
            spacing = _round_spacing(high - low)
            self.ticks = spacing * np.arange(math.floor(low / spacing + 0.2), math.floor(high / spacing + 0.2) + 1)
            low, high = min(low, self.ticks[0]), max(high, self.ticks[-1])
        self._low, self._high = low, high + 0.04 * (high - low)

    def to_y(self, values: np.ndarray) -> list[float]:
        heights = np.log10(values) if self.logarithmic else values
        return (100 * (self._high - heights) / (self._high - self._low)).round(2).tolist()


def _round_spacing(span: float) -> float:
    """Returns the smallest tick spacing of 1, 2 or 5 times a power of ten that cuts `span` into at most six parts."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= span / 6)


def _format_tick(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e9:
        mantissa, exponent = f"{value:.4e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    scale, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if abs(value) >= 1e3 else (1, "")
    return f"{value / scale:.5g}{suffix}"


# An expert's load is its token count over the layer's mean. The RGBA colors are translucent, to suit either theme.
_IDLE = (168, 85, 247, 255)
_SHADES = (
    *((37, 130, 235, alpha) for alpha in (255, 190, 125, 60)),
    (128, 128, 128, 24),
    *((240, 100, 20, alpha) for alpha in (60, 125, 190, 255)),
)
_EVEN_SHADE = len(_SHADES) // 2
_SHADES_PER_DOUBLING = 2
_PALETTE = np.array([*_SHADES, _IDLE], np.uint8)

# Pairs of a CSS color and a label. Each doubling of the load has a label.
LOAD_LEGEND = [
    (f"#{bytes(color).hex()}", label)
    for color, label in zip((_IDLE, *_SHADES), ("idle", "≤ ¼", "", "½", "", "1", "", "2", "", "≥ 4"), strict=True)
]


@dataclass(frozen=True)
class LayerLoad:
    layer: int
    experts: int
    busiest_ratio: float
    idle: int
    strip: str  # a PNG data URI with one pixel per expert, since one SVG shape per expert would take megabytes


def layer_loads(expert_load: dict[int, list[int]]) -> list[LayerLoad]:
    """Returns the load of each layer that has routed any tokens, in layer order."""
    return [_layer_load(layer, np.array(tokens)) for layer, tokens in sorted(expert_load.items()) if any(tokens)]


def _layer_load(layer: int, tokens: np.ndarray) -> LayerLoad:
    ratios, idle = tokens / tokens.mean(), tokens == 0
    shades = (_EVEN_SHADE + _SHADES_PER_DOUBLING * np.log2(np.where(idle, 1, ratios))).round()
    pixels = np.where(idle, len(_SHADES), shades.clip(0, len(_SHADES) - 1)).astype(np.uint8)
    strip = "data:image/png;base64," + base64.b64encode(_png_row(pixels)).decode()
    return LayerLoad(layer, len(tokens), float(ratios.max()), int(idle.sum()), strip)


def _png_row(pixels: np.ndarray) -> bytes:
    """Encodes palette indices as a PNG that is one pixel high."""
    chunks = (
        b"IHDR" + struct.pack(">2I5B", len(pixels), 1, 8, 3, 0, 0, 0),  # 8 bits per pixel, indexed color
        b"PLTE" + _PALETTE[:, :3].tobytes(),
        b"tRNS" + _PALETTE[:, 3].tobytes(),
        b"IDAT" + zlib.compress(b"\0" + pixels.tobytes()),  # a row starts with its filter type, here none
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
