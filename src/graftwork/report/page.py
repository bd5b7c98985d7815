"""Writes report.html: a whole run on one page that needs no network and no scripts."""

import logging
import math
from typing import NamedTuple

import jinja2

from graftwork.config.parse import to_recipe
from graftwork.config.settings import Settings
from graftwork.config.training import training_values
from graftwork.errors import RunError
from graftwork.files import write_atomically
from graftwork.report.charts import LOAD_LEGEND, build_charts, layer_loads
from graftwork.report.metrics import (
    format_duration,
    format_loss,
    format_rate,
    format_when,
    main_metric,
    tokens_per_second,
    validation_results,
)
from graftwork.trainers.callbacks import Metrics, RunStart, RunState

log = logging.getLogger(__name__)


class Headline(NamedTuple):
    label: str
    value: str
    note: str


class ReportPage:
    def __init__(self) -> None:
        self._run: RunStart | None = None
        self._template = jinja2.Environment(
            loader=jinja2.PackageLoader("graftwork.report", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        ).get_template("page.html.jinja")

    def on_train_begin(self, run: RunStart) -> None:
        self._run = run

    def on_step_end(self, metrics: Metrics) -> None:
        pass

    def on_save(self, state: RunState) -> None:
        self._write(state)

    def on_train_end(self, state: RunState) -> None:
        self._write(state)

    def _write(self, state: RunState) -> None:
        run = self._run
        assert run is not None
        page = self._template.render(
            name=run.folder.resolve().name,
            model=run.settings.model,
            headlines=_headlines(state.history, run.total_steps, main_metric(run.settings)),
            samples=state.samples,
            charts=build_charts(state.history),
            layers=layer_loads(state.expert_load),
            load_legend=LOAD_LEGEND,
            facts=run.facts,
            settings=_settings_blocks(run.settings),
        )
        try:
            write_atomically(run.folder / "report.html", [page.encode(errors="replace")])  # a path may not be UTF-8
        except RunError as error:
            log.warning("report.html was not written. %s", error)


def _headlines(history: list[Metrics], total_steps: int, metric: str) -> list[Headline]:
    if not history:
        return [Headline("Steps", "0", f"of {total_steps:,}")]
    last = history[-1]
    values = [line[metric] for line in history if metric in line] or [math.nan]
    recent = values[-min(max(1, len(values) // 20), 100) :]
    headlines = [
        Headline("Steps", f"{last['step']:,.0f}", f"of {total_steps:,} · epoch {last['epoch']:.3g}"),
        Headline(
            f"Training {metric}",
            format_loss(sum(recent) / len(recent)),
            f"mean of the last {len(recent)} steps" if len(recent) > 1 else "at the last step",
        ),
    ]
    if results := validation_results(history, metric):
        (first_step, first_loss), (last_step, last_loss) = results[0], results[-1]
        note = (
            f"from {format_loss(first_loss)} {format_when(first_step)}" if len(results) > 1 else format_when(last_step)
        )
        headlines.append(Headline(f"Held-out {metric}", format_loss(last_loss), note))
    tokens, trained, seconds = (sum(line[key] for line in history) for key in ("tokens", "trained_tokens", "seconds"))
    return [
        *headlines,
        Headline("Tokens", _format_count(tokens), f"{_format_count(trained)} trained on"),
        Headline("Time in steps", format_duration(seconds), f"{format_rate(tokens_per_second(history))} tokens/s"),
    ]


def _format_count(count: float) -> str:
    if count < 1e6:
        return f"{count:,.0f}"
    return f"{count / 1e6:.1f}M" if count < 1e9 else f"{count / 1e9:.2f}B"


def _settings_blocks(settings: Settings) -> list[str]:
    """Returns the settings as blocks of YAML: one for the top-level keys, then one for each section."""
    sections: dict[str, dict[str, object]] = {}
    for key, value in training_values(settings).items():
        sections.setdefault(key.rpartition(".")[0], {})[key] = value
    return [to_recipe(values) for values in sections.values()]
