"""Sets runs side by side: the settings in which they differ, their results, and their curves."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from graftwork.config.parse import flatten
from graftwork.config.settings import SETTINGS, Settings
from graftwork.config.training import training_values
from graftwork.report.charts import CHART_SPECS, Chart, Curve, Series, by_source, colored, draw_chart, series_by_key
from graftwork.report.metrics import (
    final_mean,
    format_duration,
    format_loss,
    format_rate,
    split_by_step,
    tokens_per_second,
)
from graftwork.report.runs import RecordedRun
from graftwork.report.templates import render_page
from graftwork.report.time_split import time_split
from graftwork.trainers.health import HealthMonitor
from graftwork.trainers.validations import Validations

Table = dict[str, list[str]]  # a row's label -> a cell for each run

_NONE = "-"  # in the cell of a run that has no such setting or result
_OWN_TO_EACH_ALGORITHM = ("loss", "margin", "teacher_kl")


def differing_settings(runs: Sequence[RecordedRun]) -> Table:
    """A setting that only some runs read is shown if it differs among those, or from its default."""
    values, defaults = [_settings_of(run) for run in runs], flatten(Settings(model="any"))
    table = {}
    for key in SETTINGS:
        cells = [_format_setting(own[key]) if key in own else None for own in values]
        is_unread = any(own and key not in own for own in values)
        distinct = {*cells, _format_setting(defaults[key]) if is_unread else None} - {None}
        if key != "output" and len(distinct) > 1:
            table[key] = [_NONE if cell is None else cell for cell in cells]
    return table


def _settings_of(run: RecordedRun) -> dict[str, Any]:
    if not run.settings:
        return {}
    # A warm start's recipe has no rank or targets, so the defaults would stand in for its adapter's.
    unknown = "adapter_shape" if run.settings.adapter else None
    return {key: value for key, value in training_values(run.settings).items() if SETTINGS[key].on_resume != unknown}


def _format_setting(value: Any) -> str:
    if value in (None, [], {}):
        return "unset"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return ",".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def results(runs: Sequence[RecordedRun]) -> Table:
    columns = [dict(_results_of(run)) for run in runs]
    rows = sorted(dict.fromkeys(row for column in columns for row in column), key=lambda row: row[0])
    return {label: [column.get((rank, label), _NONE) for column in columns] for rank, label in rows}


def _results_of(run: RecordedRun) -> Iterator[tuple[tuple[int, str], str]]:
    """Yields ((the rank of its group of rows, a label), a cell)."""
    history = run.history
    yield (0, "status"), run.status
    if not history:
        return
    yield (0, "steps"), f"{run.last_step:,}"
    if run.kept_step:
        yield (0, "result kept from step"), f"{run.kept_step:,}"
    metric = next((key for key in ("reward", "teacher_kl") if any(key in line for line in history)), "loss")
    yield (1, f"training {metric}"), format_loss(final_mean(history, metric)[0])

    validations: dict[str, dict[int, float]] = {}
    for step, values in (entry for line in history for entry in split_by_step(line)):
        for key in [key for key in values if key.startswith("eval_") and not key.startswith("eval_left_out")]:
            validations.setdefault(key, {})[step] = values[key]
    measures = [key.partition("/")[0] for key in validations]  # a source's metric follows its total
    for key, by_step in sorted(validations.items(), key=lambda entry: measures.index(entry[0].partition("/")[0])):
        last = run.kept_step if run.kept_step and run.kept_step in by_step else max(by_step)
        yield (2, key), " -> ".join(format_loss(by_step[step]) for step in sorted({0, last} & by_step.keys()))
    if run.settings and (ranked := (own := Validations(run.settings, history)).ranked()):
        yield (3, f"best {own.key}"), f"{format_loss(own.values[ranked[0]])} at step {ranked[0]:,}"

    yield (4, "tokens/s"), format_rate(tokens_per_second(history))
    yield (4, "time in steps"), format_duration(sum(line["seconds"] for line in history))
    for phase in time_split(history):
        yield (4, f"share of {phase.name}"), f"{phase.share:.0%}"
    if run.settings:
        titles = [warning.title for warning in HealthMonitor(run.settings, history).warnings]
        yield (5, "warnings"), "\n".join(titles) or "none"


def comparison_charts(runs: Sequence[RecordedRun]) -> list[Chart]:
    """The validations come first. Algorithms whose losses mean different things get a chart each."""
    held_out: dict[str, list[Curve]] = {}
    training: dict[str, list[Curve]] = {}
    all_series = [series_by_key(run.history) for run in runs]
    algorithms = [_algorithm_of(run.settings) if run.settings else "unknown" for run in runs]
    is_mixed = len({algorithm for algorithm, run in zip(algorithms, runs, strict=True) if run.history}) > 1
    for spec in CHART_SPECS:
        for index, (run, series) in enumerate(zip(runs, all_series, strict=True)):
            kind = f" ({algorithms[index]})" if is_mixed and spec.key in _OWN_TO_EACH_ALGORITHM else ""
            validations: dict[str, Series | None] = {"": series.get(spec.validation_key)}
            if len(sources := by_source(series, spec)) > 1:
                validations |= {f", {name}": one for name, one in sources.items()}
            for source, one in validations.items():
                if one:
                    curve = Curve(colored(index), run.name, one, is_validation=True)
                    held_out.setdefault(spec.held_out_title + source + kind, []).append(curve)
            if one := spec.training_series(series):
                training.setdefault(spec.title + kind, []).append(
                    Curve(colored(index), run.name, one, spec.smooths(one))
                )
    return [
        draw_chart(title, curves, max(1, *(int(curve.measured.steps[-1]) for curve in curves)))
        for title, curves in (held_out | training).items()
    ]


def _algorithm_of(settings: Settings) -> str:
    return "distill on data" if settings.distills_on_data else settings.algorithm


def comparison_page(runs: Sequence[RecordedRun], settings: Table, outcomes: Table) -> bytes:
    names = [(colored(index), run.name) for index, run in enumerate(runs)]
    return render_page("comparison", runs=names, settings=settings, results=outcomes, charts=comparison_charts(runs))
