"""Holds an environment and its running episodes, inside a worker process."""

import traceback
from collections.abc import Sequence
from typing import NamedTuple

from graftwork.config.seed_sources import eval_sources, train_sources
from graftwork.config.settings import Settings
from graftwork.config.sources import gym_task
from graftwork.errors import RunError
from graftwork.trainers.environments.gym import GymEnvironment
from graftwork.trainers.environments.openenv import OpenEnvEnvironment
from graftwork.trainers.environments.protocol import (
    AtCapacity,
    Ending,
    Environment,
    Episode,
    Observation,
    Opening,
    Reply,
    Task,
)
from graftwork.trainers.environments.step_form import StepEnvironment
from graftwork.trainers.environments.tool_form import ToolEnvironment, has_tool_form
from graftwork.trainers.user_code.calls import load_callable, seed_generators


class EpisodeKey(NamedTuple):
    number: int  # which no other episode of the run has
    task: Task
    seed: int


def load_environment(settings: Settings, columns: Sequence[str]) -> Environment:
    spec = settings.rl.environment
    assert spec
    if gym_task(spec) is not None:
        sources = (*train_sources(settings), *eval_sources(settings))
        return GymEnvironment([gym_task(source.path) or "" for source in sources])
    if spec.startswith("openenv:"):
        return OpenEnvEnvironment(f"rl.environment={spec}", spec.removeprefix("openenv:"), settings.rl.timeout)
    what, loaded = f"rl.environment={spec}", load_callable("rl.environment", spec, may_be_dict=True)
    if has_tool_form(loaded):
        return ToolEnvironment(what, loaded, columns, keeps_state=bool(settings.rl.reward))
    return StepEnvironment(what, loaded, columns)


class EnvironmentHost:
    """It has one episode at a time, unless `rl.isolate` is off."""

    def __init__(self, settings: Settings, columns: Sequence[str]) -> None:
        self._environment = load_environment(settings, columns)
        self.description = self._environment.traits
        self._episodes: dict[int, Episode] = {}

    def open(self, key: EpisodeKey) -> Opening | AtCapacity:
        seed_generators(key.task.seed)  # so that an environment which draws its task gives a group the same one
        self._episodes[key.number] = self._environment.begin(key.task)
        return self._episodes[key.number].open()

    def step(self, key: EpisodeKey, replies: Sequence[Reply]) -> Observation | Ending:
        """Answers the last of the episode's replies."""
        episode = self._find(key, replies[:-1])
        seed_generators(key.seed + len(replies))
        return episode.step(replies[-1])

    def cut_short(self, key: EpisodeKey, replies: Sequence[Reply]) -> Ending:
        episode = self._find(key, replies)
        seed_generators(key.seed + len(replies) + 1)
        return episode.cut_short()

    def end(self, number: int) -> None:
        """An episode has its result by now, so a failure to close it is only shown."""
        if episode := self._episodes.pop(number, None):
            try:
                episode.close()
            except Exception:
                traceback.print_exc()

    def close(self) -> None:
        for number in list(self._episodes):
            self.end(number)

    def _find(self, key: EpisodeKey, earlier: Sequence[Reply]) -> Episode:
        """Begins an episode that has no opening. One that was lost with an earlier process is replayed."""
        if key.number not in self._episodes:
            if (earlier or self.description.has_opening) and not self.description.can_replay:
                raise RunError("The episode was lost when its process died.")
            seed_generators(key.seed)
            self._episodes[key.number] = self._environment.begin(key.task)
            for turn in range(len(earlier)):
                self.step(key, earlier[: turn + 1])
        return self._episodes[key.number]
