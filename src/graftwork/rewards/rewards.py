"""Scores a batch of groups with functions of TRL's signature."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graftwork.batch.noise import key_of
from graftwork.config.settings import Settings
from graftwork.rewards.failures import FailureWatch
from graftwork.rewards.worker import CallError, CallTimeoutError, Worker

_TIMEOUTS_TO_GIVE_UP = 3  # in a row, among one batch's single calls


@dataclass
class Scores:
    """One function's verdict on a batch."""

    values: list[float | None]
    failed: set[int] = field(default_factory=set)  # samples whose call raised or timed out
    failures: int = 0  # calls that did
    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)


class Rewards:
    def __init__(self, settings: Settings, columns: Collection[str]) -> None:
        rl = settings.rl
        self._worker = Worker(
            rl.timeout, "load_rewards", rl.reward, sorted(columns), settings.data.completion, rl.regex
        )
        self._watches = {spec: FailureWatch(f"rl.reward={spec}") for spec in rl.reward}

    def score(self, arguments: Mapping[str, list[Any]], state: Mapping[str, int], seed: int) -> dict[str, Scores]:
        """`arguments` has a list for each keyword, with an entry for each sample."""
        return {spec: self._score(spec, arguments, state, seed) for spec in self._watches}

    def close(self) -> None:
        self._worker.close()

    def _score(self, spec: str, arguments: Mapping[str, list[Any]], state: Mapping[str, int], seed: int) -> Scores:
        count, errors = len(arguments["completions"]), []
        try:
            values, metrics, extras = self._worker.call("reward", spec, arguments, state, seed)
            scores = Scores(values, metrics=metrics, extras={k: v for k, v in extras.items() if len(v) == count})
        except CallError as error:
            # One bad sample must not cost the batch, so each is tried alone, in an order that mixes the groups.
            errors, scores, timeouts = [error], Scores([None] * count, set(range(count))), 0
            for index in sorted(range(count), key=lambda index: key_of(seed, index)):
                alone = {key: values[index : index + 1] for key, values in arguments.items()}
                try:
                    (scores.values[index],), _, _ = self._worker.call("reward", spec, alone, state, key_of(seed, index))
                    scores.failed.remove(index)
                    timeouts = 0
                except CallError as again:
                    errors.append(again)
                    timeouts += isinstance(again, CallTimeoutError)
                    if timeouts == _TIMEOUTS_TO_GIVE_UP:
                        break
        scores.failures = len(errors)
        self._watches[spec].note(errors, len(scores.failed), count)
        return scores


def total(verdicts: Sequence[Scores], group: range) -> list[float | None]:
    """The sum for each sample of a group, or None for one that is left out.

    A function that returns None for the whole group does not apply to its prompt, as with TRL's mixed tasks. A None
    for only some samples, or a failure, leaves those out: adding nothing would rank them as if they had scored 0.
    """
    applying = [each for each in verdicts if any(each.values[at] is not None or at in each.failed for at in group)]
    columns = [[each.values[at] for each in applying] for at in group]
    return [sum(filter(None, values), 0.0) if values and None not in values else None for values in columns]
