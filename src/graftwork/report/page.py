"""Writes report.html: a whole run on one page that needs no network and no scripts."""

import logging
from pathlib import Path
from typing import NamedTuple

from graftwork.config.parse import to_recipe
from graftwork.config.settings import Settings
from graftwork.config.training import training_values
from graftwork.errors import RunError
from graftwork.files import write_atomically
from graftwork.report.charts import LOAD_LEGEND, build_charts, layer_loads
from graftwork.report.metrics import (
    final_mean,
    format_duration,
    format_loss,
    format_rate,
    format_when,
    tokens_per_second,
    validation_results,
)
from graftwork.report.templates import render_page
from graftwork.report.time_split import speed_hint, time_split
from graftwork.report.transcript import transcript
from graftwork.trainers.callbacks import HeldOutAnswer, HeldOutAnswers, Metrics, RunStart, RunState
from graftwork.trainers.validations import main_metric

log = logging.getLogger(__name__)


class Headline(NamedTuple):
    label: str
    value: str
    note: str


class ReportPage:
    def __init__(self) -> None:
        self._run: RunStart | None = None
        self._has_been_named = False

    def on_train_begin(self, run: RunStart) -> None:
        self._run = run

    def on_step_end(self, metrics: Metrics) -> None:
        pass

    def on_save(self, state: RunState) -> None:
        assert self._run is not None
        is_midway = bool(state.history) and state.history[-1]["step"] < self._run.total_steps
        if (path := self._write(state)) and is_midway and not self._has_been_named:
            log.info("Report so far: %s", path)
            self._has_been_named = True

    def on_train_end(self, state: RunState) -> None:
        if path := self._write(state):
            log.info("Report: %s", path)

    def _write(self, state: RunState) -> Path | None:
        run = self._run
        assert run is not None
        page = render_page(
            "page",
            name=run.folder.resolve().name,
            model=run.settings.model,
            warnings=sorted(state.warnings, key=lambda warning: warning.has_passed),
            remarks=_remarks(state, run.settings),
            headlines=_headlines(state.history, run.total_steps, main_metric(run.settings), state.kept_step),
            answers=state.answers,
            answer_pairs=_answer_pairs(state.answers),
            samples=[(sample, transcript(sample.get("messages") or ())) for sample in state.samples],
            phases=[(phase, format_duration(phase.seconds)) for phase in time_split(state.history)],
            speed_hint=speed_hint(state.history, run.settings),
            charts=build_charts(state.history),
            layers=layer_loads(state.expert_load),
            load_legend=LOAD_LEGEND,
            facts=run.facts,
            settings=_settings_blocks(run.settings),
        )
        try:
            write_atomically(path := run.folder / "report.html", [page])
        except RunError as error:
            log.warning("report.html was not written. %s", error)
            return None
        return path


def describe_choice(state: RunState, settings: Settings) -> list[str]:
    """Sentences on what `train.patience` and `train.keep_best` did."""
    sentences, metric = [], main_metric(settings)
    if state.stopped_early:
        sentences.append(
            f"Stopped early, since train.patience={settings.train.patience} validations brought no new best. "
            "To go on, raise it and add resume=true."
        )
    if step := state.kept_step:
        results = dict(validation_results(state.history, metric))
        figure = f" ({format_loss(results[step])})" if step in results else ""
        sentences.append(f"The result is that of step {step:,}, the best by held-out {metric}{figure}.")
        if {0, step} <= results.keys() and (results[step] - results[0]) * (-1 if metric == "reward" else 1) > 0:
            sentences.append(f"The model was better before training ({format_loss(results[0])}).")
    return sentences


def _remarks(state: RunState, settings: Settings) -> list[str]:
    remarks = ["No health check has given a warning."] if state.history and not state.warnings else []
    if settings.is_rl and not settings.rl.kl_coef:
        remarks.append("The KL from the starting policy is not measured, since rl.kl_coef is 0.")
    return remarks + describe_choice(state, settings)


def _answer_pairs(answers: HeldOutAnswers) -> list[tuple[HeldOutAnswer | None, HeldOutAnswer | None]]:
    """Matches them by prompt, since a resume may have changed `report.answers`."""
    before = {answer.prompt: answer for answer in answers.before}
    return [(before.get(after.prompt), after) for after in answers.after] or [(one, None) for one in answers.before]


def _headlines(history: list[Metrics], total_steps: int, metric: str, kept_step: int | None) -> list[Headline]:
    if not history:
        return [Headline("Steps", "0", f"of {total_steps:,}")]
    last = history[-1]
    mean, steps = final_mean(history, metric)
    headlines = [
        Headline("Steps", f"{last['step']:,.0f}", f"of {total_steps:,} · epoch {last['epoch']:.3g}"),
        Headline(
            f"Training {metric}",
            format_loss(mean),
            f"mean of the last {steps} steps" if steps > 1 else "at the last step",
        ),
    ]
    measures = (metric, f"Held-out {metric}", format_loss), ("token_accuracy", "Token accuracy", "{:.1%}".format)
    for key, label, show in measures:
        if results := dict(validation_results(history, key)):
            first, step = min(results), kept_step if kept_step in results else max(results)
            note = f"from {show(results[first])} {format_when(first)}" if step != first else format_when(step)
            kept = f" at step {step:,}" if step != max(results) else ""
            headlines.append(Headline(label + kept, show(results[step]), note))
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
