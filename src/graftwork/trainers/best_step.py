"""Finds the weights that `train.keep_best` makes the result: the best validated ones that the run still has."""

import logging
from pathlib import Path

from graftwork.distributed import parallel_state
from graftwork.engine import SavedState
from graftwork.trainers.resume import ResultOrigin
from graftwork.trainers.run_folder import RunFolder
from graftwork.trainers.validations import Validations

log = logging.getLogger(__name__)


class BestStep:
    """Every rank must call each method."""

    def __init__(self, validations: Validations, folder: RunFolder, result: Path, origin: ResultOrigin | None) -> None:
        self._validations, self._folder = validations, folder
        self._on_rank0 = parallel_state.get_world_group().run_on_rank0
        # A result that has outlived its checkpoint is not given up for a worse one.
        self._in_result = {origin.kept_step or origin.step} if origin and folder.is_sound(result) else set()
        self.open()  # finds damage now, so that later steps are measured against weights that exist
        if (ranked := validations.ranked()) and self.find() != ranked[0]:
            log.warning(
                "Step %d had the best validation, but has no sound checkpoint. train.keep_best chooses among the "
                "other steps.",
                ranked[0],
            )

    def find(self, *unsaved: int) -> int | None:
        """The best step, if any has been validated. `unsaved` are further candidates."""
        held = self._on_rank0(self._folder.saved_steps) | self._in_result | set(unsaved)
        return next((step for step in self._validations.ranked() if step in held), None)

    def open(self) -> SavedState | None:
        """The checkpoint of the step that `find` gives from then on, or None if only the result holds that step."""
        while (step := self.find()) and step in self._on_rank0(self._folder.saved_steps):
            if checkpoint := self._folder.first_sound_checkpoint([step]):
                return checkpoint
        return None
