"""Saves a run's checkpoints, prunes them, and knows which one a resume would go on from."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from graftwork.distributed import parallel_state
from graftwork.engine import Engine, PendingSave
from graftwork.errors import RunError, UserError
from graftwork.trainers.best_step import BestStep
from graftwork.trainers.run_folder import RunFolder


class _SaveInFlight(NamedTuple):
    step: int
    pending: PendingSave
    on_saved: Callable[[], None]


class Checkpointer:
    """Every rank must call each method, except `wait_alone` and `how_to_resume`.

    A checkpoint counts as saved only once it is in its place. When that is noticed depends on timing, so nothing that
    decides a run's result may depend on it.
    """

    def __init__(self, engine: Engine, folder: RunFolder, saved_step: int, best: BestStep | None) -> None:
        self._engine, self._folder, self._best = engine, folder, best
        self._on_rank0 = parallel_state.get_world_group().run_on_rank0
        self._saved_step = self._ended_step = saved_step
        self._pruned_step = 0
        self._in_flight: _SaveInFlight | None = None
        self._failed_step: int | None = None  # whose write in the background has failed

    def needs_saving(self, step: int) -> bool:
        return step != (self._in_flight.step if self._in_flight else self._saved_step)

    def is_best(self, step: int) -> bool:
        in_flight = [self._in_flight.step] if self._in_flight else []
        return bool(self._best and self._best.find(step, *in_flight) == step)

    def save(self, step: int, notes: Mapping[str, Any], on_saved: Callable[[], None], in_background: bool) -> None:
        """First waits for the save before it. `on_saved` is called on this thread, by whichever call sees it done."""
        self.wait()
        if (failed := self._failed_step) and failed < step and self._best and self._best.find(failed, step) == failed:
            raise RunError(f"Step {failed} had the best validation, and a later checkpoint would skip it.")
        for lines in (self._folder.rollouts, self._folder.metrics):
            self._on_rank0(lines.sync)
        folder = self._folder.checkpoint(step)
        if in_background:
            self._in_flight = _SaveInFlight(step, self._engine.start_save(folder, notes, overwrite=True), on_saved)
        else:
            self._engine.save(folder, notes, overwrite=True)
            self._count_as_saved(step)
            on_saved()

    def end_step(self, step: int) -> None:
        """Never waits. It raises the error of a write that has failed since the last call."""
        self._ended_step = step
        if not self._in_flight or self._in_flight.pending.is_done():
            self.wait()

    def wait(self) -> None:
        if in_flight := self._in_flight:
            try:
                in_flight.pending.wait()
            except (RunError, UserError):
                self._in_flight, self._failed_step = None, in_flight.step
                raise
            self._in_flight = None
            self._count_as_saved(in_flight.step)
            in_flight.on_saved()
        # Old checkpoints go only once a step from the newest has succeeded.
        if self._pruned_step < self._saved_step < self._ended_step:
            self.prune()

    def wait_alone(self) -> None:
        """For a rank that cannot reach the others' main threads. Their writers may still finish the checkpoint."""
        if in_flight := self._in_flight:
            in_flight.pending.join()
            # The folder decides, since a writer that has lost a rank may have renamed it before it failed.
            if in_flight.step in self._folder.saved_steps():
                self._count_as_saved(in_flight.step)

    def prune(self) -> None:
        best, keep = self._best.find() if self._best else None, self._engine.settings.train.keep_checkpoints
        self._pruned_step = self._saved_step
        self._on_rank0(partial(self._folder.prune, self._saved_step, keep, best))

    def set_aside_diverged(self) -> str:
        step = self._saved_step
        aside = self._on_rank0(lambda: self._folder.set_aside(step))
        earlier = self._folder.last_checkpoint()
        self._saved_step = earlier.notes["step"] if earlier else 0
        return f"The weights of step {step} have diverged, and are kept in {aside}."

    def how_to_resume(self, steps_done: int, before_restart: str) -> str:
        stopped, checkpoint = f"The run stopped after step {steps_done}", self._folder.checkpoint(self._saved_step)
        if not self._saved_step:
            return f"{stopped}, with no checkpoint to go on from; {before_restart}resume=true starts it again."
        if self._saved_step == steps_done:
            return f"Saved step {steps_done} in {checkpoint}. Add resume=true to the same command to go on."
        return f"{stopped}. {checkpoint} is whole, and resume=true goes on from it."

    def _count_as_saved(self, step: int) -> None:
        self._saved_step = step
        self._folder.damaged_steps.discard(step)
