"""Plays many groups side by side, and scores each as soon as it ends."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from graftwork.config.reward_specs import reward_name
from graftwork.data.dataset import PromptDataset
from graftwork.data.encoder import EncodedPrompt, RowEncoder
from graftwork.engine import DEFAULT_ADAPTER, Engine, ModelConfig
from graftwork.errors import UserError
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.rewards.scorer import RewardScorer, RewardScores, all_columns, rewards_by_sample
from graftwork.trainers.rewards.values import mean
from graftwork.trainers.rollouts.agents import AgentPlayer
from graftwork.trainers.rollouts.episodes import EnvironmentPlayer
from graftwork.trainers.rollouts.player import Player
from graftwork.trainers.rollouts.records import RolloutGroup
from graftwork.trainers.rollouts.sampling_loop import Policy, SamplingLoop
from graftwork.trainers.user_code.failures import PATIENCE, FailureMonitor
from graftwork.trainers.user_code.ranks import WorkerRanks
from graftwork.trainers.user_code.tasks import cancel_and_wait

log = logging.getLogger(__name__)

# Given the seeds of the groups that have finished, returns those of the groups to hand over, or None to wait for more.
Choice = Callable[[Collection[int]], Sequence[int] | None]


class _ScoredGroup(NamedTuple):
    group: RolloutGroup
    scores: dict[str, RewardScores]  # by reward function, or by the player's name
    played_at: float  # on the sampling loop's clock of idle time


class RolloutCollector:
    """Loads the user's code at once, to find mistakes early. `stack` ends its processes. Every rank makes each call."""

    def __init__(
        self, config: ModelConfig, encoder: RowEncoder, datasets: Sequence[PromptDataset], stack: ExitStack
    ) -> None:
        settings, rl = config.settings, config.settings.rl
        if config.reward_models and not encoder.processor.optional_tokenizer:
            raise UserError(f"A reward model reads text, and {settings.model} has no tokenizer. Put one in its folder.")
        self.trainer_state = {"global_step": 0, "max_steps": 0, "epoch": 0.0}  # as TRL's reward functions read it
        self._keeps_sampler = bool(config.trainable and rl.max_staleness)
        self._loop = stack.enter_context(SamplingLoop())
        self._tasks: dict[int, asyncio.Task[_ScoredGroup]] = {}  # by the group's seed
        self._player, self._scorer, self._ranks = Player(), None, WorkerRanks.of(settings)
        stack.callback(self._loop.call_here, self._close)
        if rl.environment:
            self._player = EnvironmentPlayer(settings, encoder, datasets, self._ranks)
        if rl.agent:
            self._player = AgentPlayer(settings, encoder.processor.now, all_columns(datasets), self._ranks)
        self._loop.call_here(self._ranks.links.open)

        async def start_player() -> bool:
            await self._player.start()
            return self._player.gives_state

        gives_state = self._loop.call(start_player)
        if rl.reward:
            self._scorer = RewardScorer(settings, datasets, gives_state, config.reward_models.values(), self._ranks)
            self._loop.call(self._scorer.start)
        self._weights = dict(zip(rl.reward, rl.reward_weights, strict=False))  # empty if the setting is
        self._monitors = {spec: FailureMonitor(f"rl.reward={spec}") for spec in rl.reward}
        if name := self._player.name:
            self._monitors = {name: FailureMonitor(f"rl.{name}={getattr(rl, name)}")} | self._monitors
        self._none_batches = dict.fromkeys(rl.reward, 0.0)  # since the start; -inf once a function has given a reward

    def collect(
        self, engine: Engine, prompts: list[EncodedPrompt], seeds: list[int], n: int, adapter: str = DEFAULT_ADAPTER
    ) -> tuple[list[RolloutGroup], Metrics]:
        """Returns `n` rollouts for each prompt and its seed, and their metrics."""
        new = dict(zip(seeds, prompts, strict=True))
        groups, metrics = self.advance(engine, new, n, adapter, lambda done: seeds if new.keys() <= {*done} else None)
        return list(groups.values()), metrics

    def advance(
        self, engine: Engine, new: Mapping[int, EncodedPrompt], n: int, adapter: str, choose: Choice
    ) -> tuple[dict[int, RolloutGroup], Metrics]:
        """Starts a group for each seed in `new`, and runs all until `choose` takes some. The others carry on."""
        policy = Policy.of(engine, adapter, self._loop)
        run = partial(self._loop.run, engine.config, lambda: self._advance(policy, new, n, choose))
        groups, metrics = run(engine.sampler) if self._keeps_sampler else engine.with_sampler(run, adapter)
        for seed, group in groups.items() if not self._player.name else ():
            for rollout, sample in zip(group.rollouts, self._loop.take_samples(seed), strict=True):
                rollout.samples = [sample]
        return groups, metrics

    async def _advance(
        self, policy: Policy, new: Mapping[int, EncodedPrompt], n: int, choose: Choice
    ) -> tuple[dict[int, RolloutGroup], Metrics]:
        start, idle_before = time.perf_counter(), self._loop.idle_seconds
        for seed, prompt in new.items():
            self._tasks[seed] = asyncio.create_task(self._play_and_score(policy, prompt, seed, n, self.trainer_state))
        while True:
            finished = {seed: task.result() for seed, task in self._tasks.items() if task.done()}
            if (seeds := choose(finished)) is not None:
                break
            running = [task for task in self._tasks.values() if not task.done()]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        chosen = [self._tasks.pop(seed).result() for seed in seeds]
        # The sampler's idle time is spent waiting until the last episode has ended, and scoring from then on.
        idle, played_at = self._loop.idle_seconds, max(idle_before, *(scored.played_at for scored in chosen))
        seconds = {
            "sampling_seconds": time.perf_counter() - start - (idle - idle_before),
            "waiting_seconds": played_at - idle_before,
            "scoring_seconds": idle - played_at,
        }
        return {seed: finished[seed].group for seed in seeds}, self._review(chosen) | seconds

    async def _play_and_score(
        self, policy: Policy, prompt: EncodedPrompt, seed: int, n: int, state: Mapping[str, float]
    ) -> _ScoredGroup:
        rollouts, scores = await self._player.play(policy, prompt, seed, n), {}
        played_at = self._loop.idle_seconds
        if name := self._player.name:
            errors = {index: rollout.error for index, rollout in enumerate(rollouts) if rollout.error}
            scores[name] = RewardScores([rollout.own_reward for rollout in rollouts], set(errors), [*errors.values()])
        if self._scorer:
            scores |= await self._scorer.score(rollouts, state, seed)
        extras = {column: values for scored in scores.values() for column, values in scored.extras.items()}
        for index, (rollout, rewards) in enumerate(zip(rollouts, rewards_by_sample(scores, n), strict=True)):
            rollout.rewards, rollout.state = rewards, None  # the state need not travel to the other ranks
            rollout.samples = rollout.samples if self._player.name else []  # nor do samples that they have already
            rollout.weights = self._weights
            rollout.extras = {column: values[index] for column, values in extras.items() if index in values}
            if not math.isfinite(rollout.reward or 0):  # weighted terms of opposite signs may overflow to NaN
                raise UserError(
                    f"{prompt.origin}: {rollout.describe_rewards()}, whose sum is too large for a float. "
                    f"Scale the rewards down{', or lower rl.reward_weights' if self._weights else ''}."
                )
        return _ScoredGroup(RolloutGroup(prompt, rollouts), scores, played_at)

    def _review(self, batch: Sequence[_ScoredGroup]) -> Metrics:
        """Stops the run if some code keeps failing. Returns the metrics of each source of reward."""
        metrics: Metrics = {"reward_failures": 0}
        names = [spec if spec == self._player.name else reward_name(spec) for spec in self._monitors]
        for (spec, monitor), name in zip(self._monitors.items(), names, strict=True):
            groups = [scored.scores[spec] for scored in batch]
            errors = [error for scores in groups for error in scores.errors]
            values = [value for scores in groups for value in scores.values]
            monitor.end_batch(errors, sum(len(scores.failed) for scores in groups), len(values))
            metrics["reward_failures"] += len(errors)
            given = [value for value in values if value is not None]
            if len(names) > 1 and given:
                metrics[f"rewards/{name if names.count(name) == 1 else spec}"] = mean(given)
            for logged in dict.fromkeys(key for scores in groups for key in scores.metrics):
                metrics[f"rewards/{logged}"] = mean([one.metrics[logged] for one in groups if logged in one.metrics])
            if spec in self._none_batches:
                self._none_batches[spec] = -math.inf if given else self._none_batches[spec] + 1
                if self._none_batches[spec] == PATIENCE:
                    log.warning("rl.reward=%s has given None for every sample so far.", spec)
        return metrics

    async def _close(self) -> None:
        self._ranks.links.hang_up()
        await cancel_and_wait(*self._tasks.values())
        await asyncio.gather(self._player.close(), *([self._scorer.close()] if self._scorer else []))
        await self._ranks.close()
