"""Ranks a run's validations, for `train.keep_best` and `train.patience`. This module imports no torch."""

import logging
from collections.abc import Iterable

from graftwork.config.settings import Settings
from graftwork.errors import UserError
from graftwork.trainers.callbacks import Metrics

log = logging.getLogger(__name__)


def main_metric(settings: Settings) -> str:
    return "reward" if settings.uses_reward else "teacher_kl" if settings.algorithm == "distill" else "loss"


def check_can_choose(settings: Settings, has_validation: bool, total_steps: int) -> None:
    train = settings.train
    if not (given := [key for key in ("keep_best", "patience") if getattr(train, key)]):
        return
    if not has_validation:
        raise UserError(f"train.{given[0]} goes by validation rows. Give data.eval or data.holdout, or remove it.")
    earlier = (total_steps - 1) // train.eval_every if train.eval_every else 0  # validations before the last step
    if earlier < (train.patience + 1 if train.patience else 1):
        log.warning(
            "train.eval_every=%d validates too seldom in %d steps for train.%s to have an effect. Lower it.",
            train.eval_every,
            total_steps,
            given[-1],
        )


class Validations:
    """The held-out loss, reward or KL to the teacher, after each step that was validated.

    The validation before training is not among them, since it has no weights of the run's own to keep.
    """

    def __init__(self, settings: Settings, history: Iterable[Metrics] = ()) -> None:
        self.key, self._sign = f"eval_{main_metric(settings)}", -1 if settings.uses_reward else 1
        self._patience = settings.train.patience
        self.values: dict[int, float] = {}  # by step
        for line in history:
            self.add(line)

    def add(self, line: Metrics) -> None:
        if self.key in line:
            self.values[int(line["step"])] = line[self.key]

    def ranked(self) -> list[int]:
        """The steps, from the best. Of equal ones the earliest is best."""
        return sorted(self.values, key=lambda step: (self._sign * self.values[step], step))

    @property
    def is_out_of_patience(self) -> bool:
        if not (self._patience and self.values):
            return False
        best = self.ranked()[0]
        return sum(step > best for step in self.values) >= self._patience
