"""The callbacks of a training run: progress in the terminal, TensorBoard, and Weights & Biases."""

import importlib
import logging
import math
import sys
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from graftwork.config.settings import Settings
from graftwork.data.printable import escape_unprintable
from graftwork.errors import UserError
from graftwork.report.metrics import (
    format_duration,
    format_loss,
    format_rate,
    format_small,
    format_when,
    split_by_step,
    tokens_per_second,
    validation_results,
)
from graftwork.report.page import ReportPage, describe_choice
from graftwork.report.time_split import speed_hint
from graftwork.trainers.callbacks import Metrics, RunStart, RunState, TrainerCallback
from graftwork.trainers.validations import main_metric

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0
_THROUGHPUT_STEPS = 20


class _BarWithFigures(Progress):
    """The figures have a line of their own, since with the bar they would not fit in 80 columns."""

    figures = ""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        if self.figures:
            yield Text(self.figures)


class ProgressDisplay:
    """Shows a live progress bar on a terminal, and prints plain lines anywhere else."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._recent: deque[Metrics] = deque(maxlen=_THROUGHPUT_STEPS)
        self._has_hinted = False
        self._bar = _BarWithFigures(
            TextColumn("step {task.completed:,}/{task.total:,}"),
            BarColumn(bar_width=30),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=console,
            refresh_per_second=4,
            redirect_stdout=False,  # stdout is for results
        )

    def on_train_begin(self, run: RunStart) -> None:
        self._run, self._metric = run, main_metric(run.settings)
        self._print_facts(run.facts)
        self._task = self._bar.add_task("", total=run.total_steps, completed=run.steps_done)
        if self._console.is_interactive:
            self._bar.start()

    def on_step_end(self, metrics: Metrics) -> None:
        step, total, now = int(metrics["step"]), self._run.total_steps, self._console.get_time()
        if not self._recent:
            self._first_step = step
            self._first_step_ended = self._next_line_due = now
        self._recent.append(metrics)
        # The time left is estimated from the wall clock, to include validation and saving, but not the slow first step.
        timed_steps = step - self._first_step
        step_seconds = (now - self._first_step_ended) / timed_steps if timed_steps else metrics["seconds"]
        figures, left = self._figures(metrics), f"{format_duration(step_seconds * (total - step))} left"

        results = dict(validation_results([metrics], self._metric))
        if 0 in results:
            self._print_validation(0, metrics)
        if self._console.is_interactive:
            self._bar.figures = figures
            self._bar.update(self._task, completed=step, description=left)
        elif now >= self._next_line_due or step == total or step in results:
            self._print_line(f"step {step:,}/{total:,}  {figures}  {left}")
            self._next_line_due = now + _SECONDS_BETWEEN_LINES
        if step in results:
            self._print_validation(step, metrics)
        # The first step also starts the workers, so it says little of the others.
        if timed_steps and not self._has_hinted and (hint := speed_hint([*self._recent][1:], self._run.settings)):
            self._print_line(hint)
            self._has_hinted = True

    def on_save(self, state: RunState) -> None:
        pass

    def on_train_end(self, state: RunState) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        if results := validation_results(state.history, self._metric):
            ends = dict([results[0], results[-1]])
            summary = ", ".join(f"{format_loss(loss)} {format_when(step)}" for step, loss in ends.items())
            self._print_line(f"Held-out {self._metric}: {summary}", style="bold")
        for sentence in describe_choice(state, self._run.settings):
            self._print_line(sentence)
        if state.warnings:
            titles = ", ".join(warning.title for warning in state.warnings)
            self._print_line(f"Warnings in this run: {titles}", style="yellow")

    def _figures(self, metrics: Metrics) -> str:
        figures = [
            f"{self._metric} {format_loss(metrics.get(self._metric, math.nan))}",
            *([f"length {metrics['length']:,.1f}"] if "length" in metrics else []),
            f"lr {format_small(metrics['lr'])}",
            f"grad norm {format_small(metrics['grad_norm'])}",
            f"{format_rate(tokens_per_second(self._recent))} tokens/s",
        ]
        return "  ".join(figures)

    def _print_facts(self, facts: dict[str, str]) -> None:
        if self._console.is_interactive:
            table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
            for label, text in facts.items():
                table.add_row(Text(label), Text(escape_unprintable(text, self._console.encoding)))
            self._console.print(table)
        else:
            indent = max(map(len, facts), default=0) + 2
            for label, text in facts.items():
                self._print_line(label.ljust(indent) + text.replace("\n", "\n" + " " * indent))

    def _print_validation(self, step: int, metrics: Metrics) -> None:
        key, values = f"eval_{self._metric}", dict(split_by_step(metrics))[step]
        apart = {name.removeprefix(f"{key}/"): value for name, value in values.items() if name.startswith(f"{key}/")}
        sources = f" ({', '.join(f'{name} {format_loss(value)}' for name, value in apart.items())})" if apart else ""
        self._print_line(f"validation {self._metric} {format_loss(values[key])} {format_when(step)}{sources}")

    def _print_line(self, line: str, style: str = "") -> None:
        line = escape_unprintable(line, self._console.encoding)
        self._console.print(Text(line, style), soft_wrap=not self._console.is_interactive)


def _require_package(package: str) -> None:
    """`package` is also the name of its `report.*` setting and of graftwork's extra that installs it."""
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise UserError(
            f"report.{package} needs the {package} package ({error}). "
            f"Install graftwork with its `{package}` extra, or remove report.{package}."
        ) from error


class TensorBoardTracker:
    def __init__(self) -> None:
        _require_package("tensorboard")
        self._writer: Any = None

    def on_train_begin(self, run: RunStart) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        with self._disable_on_error():
            self._writer = EventFileWriter(str(run.folder / "tensorboard"), flush_secs=10)
            # TensorBoard discards older events from this step onward, which are the steps that a resume repeats.
            first_step = run.steps_done + 1 if run.steps_done else 0
            start = SessionLog(status=SessionLog.START)
            self._writer.add_event(Event(wall_time=time.time(), step=first_step, session_log=start))

    def on_step_end(self, metrics: Metrics) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        if self._writer:
            with self._disable_on_error():
                for step, values in split_by_step(metrics):
                    scalars = [Summary.Value(tag=key, simple_value=value) for key, value in values.items()]
                    self._writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))

    def on_save(self, state: RunState) -> None:
        if self._writer:
            with self._disable_on_error():
                self._writer.flush()

    def on_train_end(self, state: RunState) -> None:
        if self._writer:
            with self._disable_on_error():
                self._writer.close()

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        """Turns the tracker off after a failed write, which must neither end the run nor hide the run's own error."""
        try:
            yield
        except OSError as error:
            log.warning("TensorBoard events cannot be written, and the run goes on without them: %s", error)
            self._writer = None


class WandbTracker:
    def __init__(self, project: str) -> None:
        _require_package("wandb")
        import wandb

        self._project = project
        self._wandb_run: Any = None
        # Both checks happen here so that they fail before any weights load.
        with self._explain_start_errors():
            self._settings = wandb.Settings(project=project, console="off", quiet=True)
            wandb.login()

    def on_train_begin(self, run: RunStart) -> None:
        import wandb

        self._total_steps = run.total_steps
        id_file = run.folder / "wandb" / "run-id"
        with self._explain_start_errors():
            run_id = (id_file.read_text().strip() if id_file.exists() else "") or uuid.uuid4().hex[:12]
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(run_id)
            self._wandb_run = wandb.init(
                id=run_id,
                resume="allow",
                name=run.folder.resolve().name,
                dir=run.folder.resolve(),
                config=run.settings.model_dump(mode="json"),
                settings=self._settings,
            )
        # W&B's own step counter cannot go back, so it would discard the steps that a resume repeats.
        self._wandb_run.define_metric("*", step_metric="step")

    def on_step_end(self, metrics: Metrics) -> None:
        for step, values in split_by_step(metrics):
            self._wandb_run.log({"step": step, **values})

    def on_save(self, state: RunState) -> None:
        pass

    def on_train_end(self, state: RunState) -> None:
        if self._wandb_run is None:
            return
        complete = state.stopped_early or (bool(state.history) and state.history[-1]["step"] >= self._total_steps)
        try:
            self._wandb_run.finish(exit_code=0 if complete else 1)
        except Exception as error:  # must not hide the run's own error
            log.warning("The Weights & Biases run was not closed: %s", error)

    @contextmanager
    def _explain_start_errors(self) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # stdout is for results, not for a login prompt
                yield
        except Exception as error:  # the client raises its own, its service's and OS errors
            raise UserError(
                f"report.wandb={self._project}: Weights & Biases did not start ({error}). Check the project's name "
                "and `wandb login`, set WANDB_MODE=offline to log to the run's folder alone, or remove report.wandb."
            ) from error


def callbacks_for(settings: Settings, console: Console) -> list[TrainerCallback]:
    """Call this before any weights load: a tracker that is missing or not logged in raises UserError here."""
    callbacks: list[TrainerCallback] = [ReportPage(), ProgressDisplay(console)]  # they end in the reverse order
    if settings.report.tensorboard:
        callbacks.append(TensorBoardTracker())
    if settings.report.wandb:
        callbacks.append(WandbTracker(settings.report.wandb))
    return callbacks
