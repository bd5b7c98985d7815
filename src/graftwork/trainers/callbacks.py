"""The callbacks of a training run, and what they are given. `graftwork.report` implements them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from graftwork.config.settings import Settings

Metrics = dict[str, float]  # one line of metrics.jsonl


@dataclass(frozen=True)
class RunStart:
    settings: Settings  # with every default filled in
    folder: Path
    facts: dict[str, str]  # label -> text: the model, kernels, targets, trainable parameters, data
    steps_done: int  # above 0 on a resume
    total_steps: int


class HealthWarning(NamedTuple):
    title: str
    figures: str
    advice: str
    first_step: int
    has_passed: bool = False  # whether its check has since found nothing wrong

    def __str__(self) -> str:
        return f"{self.title}. {self.figures} {self.advice}"


class HeldOutAnswer(NamedTuple):
    prompt: str
    reference: str  # the row's own answer
    text: str
    is_cut: bool


@dataclass
class HeldOutAnswers:
    """Each side is empty until it has been sampled."""

    before: Sequence[HeldOutAnswer] = ()
    after: Sequence[HeldOutAnswer] = ()
    after_step: int = 0
    why_missing: str = ""


@dataclass(frozen=True)
class RunState:
    history: list[Metrics]  # every step so far, including those before a resume
    expert_load: dict[int, list[int]]  # layer -> tokens routed to each expert so far; empty for a dense model
    samples: Sequence[Mapping[str, Any]] = ()  # prompt, text and reward of the last step's best, then its worst
    warnings: Sequence[HealthWarning] = ()
    answers: HeldOutAnswers = field(default_factory=HeldOutAnswers)
    kept_step: int | None = None  # that the result holds, under train.keep_best
    stopped_early: bool = False  # by train.patience


class TrainerCallback(Protocol):
    def on_train_begin(self, run: RunStart) -> None: ...

    def on_step_end(self, metrics: Metrics) -> None: ...

    def on_save(self, state: RunState) -> None:
        """Called once a checkpoint is in its place, which may be some steps later. `state` is that of its step."""

    def on_train_end(self, state: RunState) -> None:
        """Called however the run ends, even after an error."""
