"""An environment that is a class with a `step` method, which takes the model's text and returns text or a reward."""

import inspect
from collections.abc import Collection
from typing import Any

from graftwork.errors import UserError
from graftwork.trainers.environments.protocol import (
    Ending,
    Environment,
    EnvironmentTraits,
    Episode,
    Observation,
    Reply,
    Task,
    encodable,
)
from graftwork.trainers.rewards.values import as_reward_value
from graftwork.trainers.user_code.calls import awaited, passing_named_arguments


class StepEnvironment(Environment):
    traits = EnvironmentTraits(can_replay=True)

    def __init__(self, what: str, factory: Any, columns: Collection[str]) -> None:
        self.what, self.role = what, getattr(factory, "role", "tool")
        if not callable(getattr(factory, "step", None)) or self.role not in ("tool", "user"):
            raise UserError(
                f'{what} should be a class with a step method, whose role may be "tool" or "user", '
                "or one with a reset method and tools."
            )
        self._make = passing_named_arguments(what, factory, columns)
        unfinished = getattr(factory, "unfinished_reward", 0.0)
        self.unfinished_reward = as_reward_value(unfinished, f"unfinished_reward of {what}")

    def begin(self, task: Task) -> Episode:
        return _StepEpisode(self, self._make(**task.row), task.origin)


class _StepEpisode(Episode):
    def __init__(self, environment: StepEnvironment, instance: Any, origin: str) -> None:
        self._environment, self._instance, self._source = environment, instance, f"{origin}: {environment.what}"

    def step(self, reply: Reply) -> Observation | Ending:
        outcome = awaited(self._instance.step(reply.text))
        if isinstance(outcome, str):
            return Observation([{"role": self._environment.role, "content": encodable(outcome)}])
        return Ending(as_reward_value(outcome, self._source, "Return text to show, a finite number"))

    def cut_short(self) -> Ending:
        return Ending(self._environment.unfinished_reward)

    def close(self) -> None:
        close = getattr(self._instance, "close", None)
        if callable(close) and not inspect.signature(close).parameters:
            awaited(close())
