"""A run's progress on stderr: a live bar on a terminal, plain lines elsewhere."""

import math
from collections import deque

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from graftwork.algorithms.events import Metrics, RunStart, RunState
from graftwork.report.figures import (
    duration_text,
    loss_text,
    main_measure,
    rate_text,
    tokens_per_second,
    validations,
    when_text,
)

_SECONDS_BETWEEN_LINES = 5.0
_THROUGHPUT_STEPS = 20


class ProgressDisplay:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._recent: deque[Metrics] = deque(maxlen=_THROUGHPUT_STEPS)
        self._bar = Progress(
            TextColumn("step {task.completed:,}/{task.total:,}"),
            BarColumn(bar_width=30),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=console,
            refresh_per_second=4,
            redirect_stdout=False,  # stdout is for results
        )

    def started(self, run: RunStart) -> None:
        self._run, self._measure = run, main_measure(run.settings)
        self._print_facts(run.facts)
        self._task = self._bar.add_task("", total=run.total_steps, completed=run.steps_done)
        if self._console.is_interactive:
            self._bar.start()

    def stepped(self, metrics: Metrics) -> None:
        step, total, now = int(metrics["step"]), self._run.total_steps, self._console.get_time()
        if not self._recent:
            self._first_step, self._first_step_ended, self._next_line_due = step, now, now
        self._recent.append(metrics)
        # The clock also counts validation and saving. It starts after the first step, which pays for warm-up.
        timed_steps = step - self._first_step
        pace = (now - self._first_step_ended) / timed_steps if timed_steps else metrics["seconds"]
        value, rate = loss_text(metrics.get(self._measure, math.nan)), rate_text(tokens_per_second(self._recent))
        figures = f"{self._measure} {value}  {rate} tokens/s  {duration_text(pace * (total - step))} left"

        results = dict(validations([metrics], self._measure))
        if 0 in results:
            self._print_validation(0, results[0])
        if self._console.is_interactive:
            self._bar.update(self._task, completed=step, description=figures)
        elif now >= self._next_line_due or step == total or step in results:
            self._print_line(f"step {step:,}/{total:,}  {figures}")
            self._next_line_due = now + _SECONDS_BETWEEN_LINES
        if step in results:
            self._print_validation(step, results[step])

    def saved(self, state: RunState) -> None:
        pass

    def closed(self, state: RunState) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        if results := validations(state.history, self._measure):
            ends = dict([results[0], results[-1]])
            summary = ", ".join(f"{loss_text(loss)} {when_text(step)}" for step, loss in ends.items())
            self._print_line(f"Held-out {self._measure}: {summary}", style="bold")

    def _print_facts(self, facts: dict[str, str]) -> None:
        if self._console.is_interactive:
            table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
            for label, text in facts.items():
                table.add_row(Text(label), Text(text))
            self._console.print(table)
        else:
            indent = max(map(len, facts), default=0) + 2
            for label, text in facts.items():
                self._print_line(label.ljust(indent) + text.replace("\n", "\n" + " " * indent))

    def _print_validation(self, step: int, loss: float) -> None:
        self._print_line(f"validation {self._measure} {loss_text(loss)} {when_text(step)}")

    def _print_line(self, line: str, style: str = "") -> None:
        self._console.print(Text(line, style), soft_wrap=not self._console.is_interactive)
