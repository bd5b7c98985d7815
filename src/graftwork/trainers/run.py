"""What happens around a trainer's steps: logging, checkpoints, resuming, and stopping cleanly."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from graftwork.config.parse import flatten, to_recipe, with_overrides
from graftwork.config.settings import SETTINGS, Settings
from graftwork.config.training import training_values, undoes_failed_steps
from graftwork.distributed import parallel_state
from graftwork.distributed.meeting import MeetingPoint
from graftwork.engine import Engine, Example, ModelConfig, RowLengths, Sizer, open_teacher, summarize
from graftwork.errors import NotFiniteError, RunError, UserError
from graftwork.files import folders
from graftwork.hub import pinned_revisions
from graftwork.trainers import resume
from graftwork.trainers.best_step import BestStep
from graftwork.trainers.callbacks import (
    HealthWarning,
    HeldOutAnswer,
    HeldOutAnswers,
    Metrics,
    RunStart,
    RunState,
    TrainerCallback,
)
from graftwork.trainers.checkpointer import Checkpointer
from graftwork.trainers.expert_use import ExpertUse
from graftwork.trainers.health import HealthMonitor
from graftwork.trainers.run_card import RunCard, card_files
from graftwork.trainers.run_folder import RunFolder
from graftwork.trainers.signals import Interrupted, StopSignals
from graftwork.trainers.validations import Validations

log = logging.getLogger(__name__)

_PROBE_TOKENS = 16  # of the made-up row that shows whether the weights have diverged


class StepResult(NamedTuple):
    metrics: Metrics
    expert_load: dict[int, Tensor]
    rollouts: bytes | memoryview = b""  # lines for rollouts.jsonl, on rank 0
    samples: Sequence[Mapping[str, Any]] = ()  # for the report
    carried_rows: Sequence[int] = ()  # the positions of rows that have been taken, but not yet trained on


class TrainingRun:
    """A run's saved state and its progress since. Making one reads the last checkpoint's notes, but no weights."""

    def __init__(self, settings: Settings, folder: RunFolder, callbacks: Sequence[TrainerCallback]) -> None:
        self._given, self._folder, self._callbacks = settings, folder, callbacks
        self._world = parallel_state.get_world_group()
        self._on_rank0 = self._world.run_on_rank0  # only rank 0 changes the folder
        self.result = folder.path / ("adapter" if settings.tuning == "lora" else "model")
        self._saved = saved = folder.last_checkpoint()
        self._origin = origin = self._on_rank0(lambda: folder.result_origin(self.result, saved))
        self._result_step = max(origin.step, 1) if origin else 0
        self.resumed_from = saved.folder if saved else None
        self._notes = saved.notes if saved else {}
        self._earlier_settings = saved.notes["settings"] if saved else origin.settings if origin else {}
        with pinned_revisions(self._notes.get("revisions")) as self._revisions:  # older checkpoints record none
            self.config = ModelConfig(resume.continue_warm_start(settings, self._earlier_settings, saved))
            open_teacher(self.config)
            if settings.is_rl:
                self.config.find_reward_models()
        folder.check_inputs_are_spared(self.result, settings, self.config)
        # Chat templates may print the date. A resumed run keeps its first date, so that its tokens stay the same.
        first_clock = datetime.fromisoformat(saved.notes["clock"]) if saved else origin and origin.clock
        self.config.clock = first_clock or self.config.clock
        self.steps_done: int = self._notes.get("step", 0)
        self.position: int = self._notes.get("position", 0)  # rows taken, over all epochs
        self.carried_rows: Sequence[int] = self._notes.get("carried_rows", ())
        self._samples = self._notes.get("samples", ())
        self._experts = ExpertUse(self._notes)
        self.answers = HeldOutAnswers([HeldOutAnswer(*answer) for answer in self._notes.get("answers", ())])
        self.loaded_step: int | None = None  # an earlier step, once the engine has gone back to it for the result
        self._kept_step: int | None = None
        self._unlogged: StepResult | None = None  # a finished step, while it is being validated
        self._is_half_applied = False  # whether the engine holds part of a step that has failed
        self.signals = StopSignals()
        self.row_counts = (0, 0)  # to train on and held out, which the trainer fills in

    def fit_to_memory(self, rows: RowLengths) -> None:
        """Sizes the run, or refuses it. Call it once the data has been read, and before `training`."""
        self.config.choose_token_rows(self._saved)
        earlier = resume.earlier_sizes(self._notes.get("sizes"), self.config)
        self.sizer = Sizer.for_this_machine(self.config, rows, earlier)

    def prepare(self, total_steps: int, data: Mapping[str, str]) -> bool:
        """Checks the run against what its folder holds, and returns False if there is nothing to do.

        `data` holds a fingerprint for each data setting.
        """
        settings = self.settings = self._resolved_settings(total_steps)
        self._card = RunCard(settings, self.config, self._warm_start, self._revisions)
        # A resume may omit `adapter=`, unless that adapter is the reference policy.
        if not self._saved or settings.adapter or settings.uses_reference:
            data = {**data, "adapter": self.config.adapter.warm_start_fingerprint()}
        self._data = {**self._notes.get("data", {}), **data}
        is_finished = not self._saved and self._origin and self._origin.is_result_of(settings, data, total_steps)
        if is_finished and self._folder.is_sound(self.result):
            log.info("%s is the finished result of this run, so there is nothing to train.", self.result)
            return False
        self._on_rank0(lambda: self._check_resume(data, total_steps))
        return True

    @contextmanager
    def training(
        self, total_steps: int, facts: Mapping[str, str], after_export: Callable[[Engine], None]
    ) -> Iterator[Engine]:
        """Yields the engine as of `steps_done`, and saves and exports however the loop ends. Call `prepare` first.

        `after_export` is called only if all went well.
        """
        settings, self._engine, self._total_steps = self.settings, Engine(self.sizer), total_steps
        if teacher := self._engine.teacher_fingerprint:  # its weights have to be read for this, so it comes late
            resume.check_same_teacher(self._data.setdefault("distill.teacher", teacher), teacher)
        if self._saved:
            self._engine.load(self._saved)
        meeting_point = MeetingPoint(self._world)

        length = f"{total_steps:,}" + (f", resuming after {self.steps_done:,}" if self._saved else "")
        facts = {**facts, "Memory": self.sizer.describe(), "Steps": length, "Output": str(self._folder.path)}
        summary = summarize(self.config) | facts
        if not settings.adapter:  # the config may name the checkpoint, for the adapter's shape
            summary.pop("Warm start", None)
        with ExitStack() as stack:
            self.signals.install(stack)
            self._history = self._on_rank0(lambda: self._folder.begin(self._recipe_text(), self.steps_done))
            self._review_history()
            self._checkpointer = Checkpointer(self._engine, self._folder, self.steps_done, self._best)
            for callback in self._callbacks:
                callback.on_train_begin(RunStart(settings, self._folder.path, summary, self.steps_done, total_steps))
                stack.callback(lambda callback=callback: callback.on_train_end(self._state))  # type: ignore[misc]
            for warning in self._health.warnings:
                if not warning.has_passed:
                    log.warning("%s", warning)
            try:
                yield self._engine
                self._checkpointer.wait()
            except BaseException as error:
                failure = self._save_after(error) if meeting_point.all_arrive() else ""
                self._checkpointer.wait_alone()
                self._raise_with_outcome(error, failure)
            try:
                self._save()
                self._checkpointer.prune()
                self._export()
            except (RunError, UserError) as error:
                self._raise_with_outcome(error)
            with suppress(Interrupted):  # the run is complete, and only its report will lack something
                after_export(self._engine)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Wraps a step's work, to tell whether an error leaves the engine as the last finished step left it."""
        can_undo, updates = undoes_failed_steps(self.settings), self._engine.steps
        with self._engine.undo_on_error() if can_undo else nullcontext():
            try:
                yield
            except BaseException as error:
                # Another error may have come from the middle of the optimizer's own step.
                is_between_updates = self.signals.is_interruptible or isinstance(error, NotFiniteError)
                self._is_half_applied = not can_undo and not (is_between_updates and self._engine.steps == updates)
                raise

    def count_step(self, step: StepResult, position: int) -> None:
        """From here on the step is finished, and is saved even if its validation fails."""
        self.steps_done += 1
        self.position, self._samples, self._unlogged = position, step.samples, step
        self.carried_rows = step.carried_rows
        self._history.append(step.metrics | self._experts.add(step.expert_load))

    def end_step(self, validation: Metrics) -> None:
        self._history[-1] |= validation
        self._validations.add(self._history[-1])
        arisen = self._log_step()
        self._notify(lambda callback: callback.on_step_end(self._history[-1]))
        for warning in arisen:
            log.warning("%s", warning)
        self._checkpointer.end_step(self.steps_done)
        is_best = bool(validation) and self._checkpointer.is_best(self.steps_done)
        if is_best or ((every := self.settings.train.save_every) and self.steps_done % every == 0):
            self._save(in_background=self.steps_done < self._total_steps)

    @property
    def stopped_early(self) -> bool:
        return self.steps_done < self._total_steps and self._validations.is_out_of_patience

    @property
    def last_metrics(self) -> Metrics:
        """Empty if the line of the last finished step is no longer in the log."""
        return self._history[-1] if self._history and self._history[-1]["step"] == self.steps_done else {}

    def add_to_last_metrics(self, more: Metrics) -> None:
        self._history[-1] |= more
        self._on_rank0(lambda: self._folder.metrics.amend(self.steps_done, more))
        self._validations.add(self._history[-1])
        for warning in self._health.add_to_last(more):
            log.warning("%s", warning)

    def _review_history(self) -> None:
        self._health = HealthMonitor(self.settings, self._history)
        self._validations = Validations(self.settings, self._history)
        # The log is the user's to edit or delete, so the checkpoint has these too.
        self._validations.values |= dict(self._notes.get("validations", ()))
        keeps_best = self.settings.train.keep_best
        self._best = BestStep(self._validations, self._folder, self.result, self._origin) if keeps_best else None

    def _check_resume(self, data: Mapping[str, str], total_steps: int) -> None:
        if self._saved:
            resume.check_same_settings(self._notes["settings"], self.settings)
            resume.check_same_data(self._notes["data"], data, self.config.adapter.how_to_start_from(self._saved.folder))
        else:
            self._folder.check_can_start_again()
        if self.steps_done > total_steps:
            raise UserError(
                f"This run is at step {self.steps_done}, past the {total_steps} asked for. Raise train.steps."
            )
        folders.check_replaceable(self.result)
        if self._origin and self._origin.step > self.steps_done:
            resume.check_result_is_continued(self.result, self._origin, self.settings, total_steps)

    def _save_after(self, error: BaseException) -> str:
        """Saves and exports the last finished step. Returns what stood in the way, if anything. All ranks call it."""
        problems = []
        for attempt in (self._checkpointer.wait, partial(self._save_last_step, error)):
            try:
                problems.append(attempt() or "")
            except (Exception, SystemExit) as failure:  # it must not hide the error that ended the run
                problems.append("" if str(failure) == str(error) else f"Saving failed: {str(failure) or repr(failure)}")
        return " ".join(filter(None, dict.fromkeys(problems)))

    def _save_last_step(self, error: BaseException) -> str:
        if self._world.all_reduce_max(self._is_half_applied):
            return "The step that failed had begun to change the weights, so they were not saved."
        if not self.steps_done:
            return ""
        self._log_step()
        self._save()
        if not isinstance(error, NotFiniteError):
            self._export()
        elif self._has_diverged():
            return self._checkpointer.set_aside_diverged()
        elif not self._result_step:  # weights that are in doubt replace no earlier result
            self._export()
        return ""

    def _has_diverged(self) -> bool:
        """Tells weights that fail on any row from a batch that is at fault. It changes the optimizer's state."""
        if self.steps_done == self._notes.get("step"):  # a resume has failed at once, and would do so again
            return True
        length = min(_PROBE_TOKENS, self.config.vocab_size, self.config.context_length)
        try:
            self._engine.forward_backward([Example(range(length))])
            self._engine.optim_step(0)
        except NotFiniteError:
            return True
        return False

    def _raise_with_outcome(self, error: BaseException, failure: str = "") -> NoReturn:
        """Raises `error` again, and tells the user what was saved and how to go on."""
        advice = "Lower optim.lr." if isinstance(error, NotFiniteError) else ""
        before_restart = f"move {self.result} away, and " if self._result_step else ""
        way_on = self._checkpointer.how_to_resume(self.steps_done, before_restart)
        outcome = " ".join(filter(None, (advice, failure, self._where_the_best_is(), way_on)))
        if isinstance(error, UserError | RunError):
            separator = "" if str(error)[-1:].isspace() else " "
            raise (UserError if isinstance(error, UserError) else RunError)(f"{error}{separator}{outcome}") from error
        if not isinstance(error, Interrupted):
            error.add_note(outcome)  # other ranks than 0 do not log
            log.warning("%s", outcome)
        elif failure:
            raise RunError(outcome) from error
        else:
            log.info("%s", outcome)
        raise error

    def _where_the_best_is(self) -> str:
        """For a run that ends without an export. It needs no other rank, since one may have failed."""
        saved = self._folder.saved_steps() if self._best and not self._kept_step else ()
        best = next((step for step in self._validations.ranked() if step in saved), None)
        return f"The best validation is that of {self._folder.checkpoint(best)}." if best else ""

    def _log_step(self) -> list[HealthWarning]:
        """Returns the warnings that the step is the first to give."""
        if not (step := self._unlogged):
            return []
        self._unlogged = None
        self._on_rank0(lambda: self._folder.rollouts.start_append(step.rollouts))
        self._on_rank0(lambda: self._folder.metrics.append(self._history[-1:]))
        return self._health.add(self._history[-1])

    def _notify(self, event: Callable[[TrainerCallback], None]) -> None:
        """Only rank 0 has callbacks. An error in one is raised on every rank, so that they can save together."""

        def notify() -> None:
            try:
                for callback in self._callbacks:
                    event(callback)
            except (Exception, SystemExit) as error:
                if self._world.size == 1 or isinstance(error, UserError | RunError):
                    raise
                raise RunError(f"Reporting failed:\n\n{traceback.format_exc()}\n") from error

        self._on_rank0(notify)

    def _export(self) -> None:
        """Under `train.keep_best` the engine may go back to an earlier step, so the last one must have been saved."""
        if self.steps_done < self._result_step:  # a run that fell back to an older checkpoint must first catch up
            return
        checkpoint, kept = (self._best.open(), self._best.find()) if self._best else (None, None)
        if checkpoint and kept != self.steps_done:
            self._engine.load(checkpoint, optimizer=False)
            self.loaded_step = kept
        if checkpoint or not kept:
            self._engine.export(self.result, overwrite=True, files=self._card_files(kept or self.steps_done))
        else:
            log.info("Only %s holds step %d, so its files are left as they are.", self.result, kept)
        self._kept_step = kept
        choice = {"kept_step": kept, "stopped_early": self.stopped_early}
        has_chosen_anew = self._origin and self._origin.model_dump(include={*choice}) != choice
        if self.steps_done > self._result_step or has_chosen_anew:
            origin = resume.ResultOrigin.model_validate(self._provenance | choice)
            self._on_rank0(lambda: self._folder.record_result(origin))

    def _card_files(self, step: int) -> dict[str, str]:
        return self._on_rank0(lambda: card_files(self.result, self._card.text(self._history, step, self.row_counts)))

    def _save(self, in_background: bool = False) -> None:
        if not self._checkpointer.needs_saving(self.steps_done):
            return
        progress = {"position": self.position, "samples": self._samples, **self._experts.notes}
        progress |= {"validations": list(self._validations.values.items()), "answers": self.answers.before}
        progress["card"] = self._card.text(self._history, self.steps_done, self.row_counts)
        progress |= {"carried_rows": self.carried_rows} if self.carried_rows else {}
        progress["sizes"] = resume.record_sizes(self.config)
        state = replace(self._state, history=list(self._history), warnings=list(self._health.warnings))
        on_saved = partial(self._notify, lambda callback: callback.on_save(state))
        self._checkpointer.save(self.steps_done, self._provenance | progress, on_saved, in_background)

    @property
    def _provenance(self) -> dict[str, Any]:
        """How the current weights came about. Both a checkpoint and the result record it."""
        settings = flatten(self.settings) | {"adapter": self._warm_start}
        return {
            "step": self.steps_done,
            "clock": self.config.clock.isoformat(),
            "settings": settings,
            "data": self._data,
            **({"revisions": self._revisions} if self._revisions else {}),  # commits on the hub, by id
        }

    @property
    def _warm_start(self) -> str | None:
        """The `adapter=` that the run began with, even if this resume has left it out."""
        return self._given.adapter or self._earlier_settings.get("adapter")

    @property
    def _state(self) -> RunState:
        findings = self._health.warnings, self.answers, self._kept_step, self.stopped_early
        return RunState(self._history, self._experts.total, self._samples, *findings)

    def _resolved_settings(self, total_steps: int) -> Settings:
        settings = self.config.settings
        warmup = settings.optim.warmup_steps
        if warmup is None:  # a run that is extended does not warm up again
            warmup = self._earlier_settings.get("optim.warmup_steps", min(total_steps // 20, 100))
        elif warmup > total_steps:
            log.warning(
                "optim.warmup_steps=%d outlasts the run's %d steps: optim.lr is never reached.", warmup, total_steps
            )
        resolved = {
            "adapter": self._given.adapter,
            "output": str(self._folder.path),
            "resume": False,
            "dtype": self.config.runtime.dtype_name,
            "data.max_length": self.config.max_length,
            "train.epochs": None if settings.train.steps else settings.train.epochs or 1,
            "optim.lr": settings.learning_rate,
            "optim.warmup_steps": warmup,
            "lora.dropout": self.config.adapter.settings.lora.dropout,
        }
        return with_overrides(settings, resolved)

    def _recipe_text(self) -> str:
        """Leaves out the keys that the run does not read, such as the adapter's shape in a warm start."""
        values = training_values(self.settings)
        if self._warm_start:
            values = {key: value for key, value in values.items() if SETTINGS[key].on_resume != "adapter_shape"}
        return to_recipe(values)
