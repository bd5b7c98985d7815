"""The training loop that every algorithm shares, and the step of SFT. The others have files of their own."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from graftwork.config.settings import Settings
from graftwork.engine import BatchResult, Engine, Example, LocalBatch, examples_of
from graftwork.trainers.answers import choose_questions, sample_answers
from graftwork.trainers.by_source import measure_by_source
from graftwork.trainers.callbacks import HeldOutAnswer, Metrics
from graftwork.trainers.evaluation import ExampleRows, loss_and_token_accuracy
from graftwork.trainers.run import StepResult, TrainingRun
from graftwork.trainers.splits import DataSplit, LazyRows, Subset
from graftwork.trainers.validations import check_can_choose, main_metric

Item = TypeVar("Item")
BatchOutcome = tuple[LocalBatch[Any], BatchResult, Metrics]  # first what this replica has trained on


class Trainer(ABC, Generic[Item]):
    def __init__(self, settings: Settings, run: TrainingRun, split: DataSplit[Item]) -> None:
        self.settings, self.run, self.split = settings, run, split
        run.row_counts = len(split.train), len(split.held_out or ())
        self.position = run.position  # rows taken so far, over all epochs
        self.row_at = split.train.reader(settings.seed if settings.data.shuffle else None)
        epoch_steps = len(split.train) / settings.train.batch_size
        if not settings.is_rl:  # an epoch of SFT or DPO ends with a short batch, whereas RL's batches are all full
            epoch_steps = math.ceil(epoch_steps)
        epochs = settings.train.epochs or 1
        self.total_steps = settings.train.steps or max(1, math.ceil(round(epochs * epoch_steps, 9)))
        check_can_choose(settings, split.held_out is not None, self.total_steps)

    @abstractmethod
    def training_step(self, engine: Engine, step: int, lr: float) -> StepResult:
        """Put the work before the first update inside `run.signals.interruptible()`, where it is safe to stop."""

    @abstractmethod
    def evaluate(self, engine: Engine, rows: Subset[Item]) -> Metrics: ...

    def before_training(self, engine: Engine) -> None:
        """Not called on a resume."""

    def after_training(self, engine: Engine) -> None:
        """Called once the result has been written."""

    def next_rows(self, count: int) -> LazyRows[Item]:
        self.position += count
        return LazyRows(self.row_at, range(self.position - count, self.position))

    def train(self) -> None:
        run = self.run
        if not run.prepare(self.total_steps, self.split.fingerprints):
            return
        with run.training(self.total_steps, self.split.facts, self.after_training) as engine:
            if not run.steps_done:
                self.before_training(engine)
            validated = f"eval_{main_metric(self.settings)}" in run.last_metrics
            if run.last_metrics and self._validates_after(run.steps_done) and not validated:  # it was interrupted
                run.add_to_last_metrics(self._validate(engine, "eval_"))
            for step in range(run.steps_done + 1, self.total_steps + 1):
                if run.stopped_early:
                    break
                initial = self._validate(engine, "initial_eval_") if step == 1 else {}
                start, lr, reads = time.perf_counter(), self._learning_rate(step), engine.weight_reads
                with run.stepping():
                    result = self.training_step(engine, step, lr)
                epoch = (self.position - len(result.carried_rows)) / len(self.split.train)
                progress = {"epoch": epoch, "seconds": time.perf_counter() - start}
                if reads and (now := engine.weight_reads):
                    progress["weights_read_gib"] = (now.bytes - reads.bytes) / 2**30
                    progress["weights_wait"] = (now.seconds_waited - reads.seconds_waited) / progress["seconds"]
                metrics = {"step": step, **result.metrics, "lr": lr, **progress, **initial}
                run.count_step(result._replace(metrics=metrics), self.position)
                run.end_step(self._validate(engine, "eval_") if self._validates_after(step) else {})

    def _learning_rate(self, step: int) -> float:
        """Steps count from 1. The decay would reach 0 one step after the last, so that no step is wasted."""
        optim, peak = self.run.settings.optim, self.run.settings.learning_rate
        warmup = optim.warmup_steps or 0
        if step <= warmup:
            return peak * (step / warmup)
        progress = (step - 1 - warmup) / (self.total_steps - warmup)
        decays = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return peak * decays[optim.schedule]

    def _validates_after(self, step: int) -> bool:
        every = self.settings.train.eval_every
        return self.split.held_out is not None and (step == self.total_steps or bool(every and step % every == 0))

    def _validate(self, engine: Engine, prefix: str) -> Metrics:
        if self.split.held_out is None:
            return {}
        with self.run.signals.interruptible():
            per_token = not (self.settings.is_rl or self.settings.preference)
            metrics = measure_by_source(partial(self.evaluate, engine), self.split.held_out, per_token=per_token)
        return {prefix + name: value for name, value in metrics.items()}


class SftTrainer(Trainer[list[Example]]):
    def training_step(self, engine: Engine, step: int, lr: float) -> StepResult:
        with self.run.signals.interruptible():
            left_in_epoch = len(self.split.train) - self.position % len(self.split.train)
            rows = self.next_rows(min(self.settings.train.batch_size, left_in_epoch))
            own, result, metrics = self.forward_backward(engine, rows)
        (tokens,) = engine.replicas.sum(sum(len(example.tokens) for unit in own for example in examples_of(unit)))
        metrics |= {
            "loss": result.loss,
            "grad_norm": engine.optim_step(lr),
            "tokens": int(tokens),
            "trained_tokens": result.trained_tokens,
            **({} if result.aux_loss is None else {"aux_loss": result.aux_loss}),
        }
        return StepResult(metrics, result.expert_load)

    def forward_backward(self, engine: Engine, rows: LazyRows[list[Example]]) -> BatchOutcome:
        own = engine.replicas.share(rows)
        return own, engine.forward_backward(own), {}

    def evaluate(self, engine: Engine, rows: ExampleRows) -> Metrics:
        return loss_and_token_accuracy(engine, rows)

    def before_training(self, engine: Engine) -> None:
        self.run.answers.before = self._answer_held_out_rows(engine)

    def after_training(self, engine: Engine) -> None:
        run = self.run
        run.answers.after_step = run.loaded_step or run.steps_done
        run.answers.after = self._answer_held_out_rows(engine)

    def _answer_held_out_rows(self, engine: Engine) -> Sequence[HeldOutAnswer]:
        run, count = self.run, self.settings.report.answers
        if self.settings.preference or not count:
            return ()
        if self.split.held_out is None:
            run.answers.why_missing = "The run has no held-out rows. Give data.eval or data.holdout."
            return ()
        with run.signals.interruptible():
            questions = choose_questions(self.split.held_out.parts, count)
            answers = sample_answers(engine, questions, run.sizer.fits_samples)
        run.answers.why_missing = answers if isinstance(answers, str) else ""
        return () if isinstance(answers, str) else answers
