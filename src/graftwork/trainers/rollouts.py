"""From prompts to groups of rollouts: samples, or multi-turn episodes, with their rewards."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graftwork.data.dataset import PromptDataset
from graftwork.data.encoder import EncodedPrompt, RowEncoder
from graftwork.data.messages import Message
from graftwork.engine import DEFAULT_ADAPTER, Engine, ModelConfig, Sample
from graftwork.errors import UserError
from graftwork.rng import derive_key
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.rewards.client import (
    CallError,
    EnvironmentClient,
    RewardClient,
    RewardScores,
    rewards_by_sample,
)
from graftwork.trainers.rewards.values import mean


@dataclass
class Rollout:
    sample: Sample
    rewards: dict[str, float]  # by reward function; empty if the rollout is left out of its group
    extras: dict[str, Any]  # what the reward functions logged about it
    advantage: float | None = None  # the trainer sets this, unless the rollout is not trained on

    @property
    def reward(self) -> float | None:
        return sum(self.rewards.values(), 0.0) if self.rewards else None

    def describe_rewards(self) -> str:
        return " and ".join(f"{spec} returned {reward:g}" for spec, reward in self.rewards.items())

    @property
    def length(self) -> int:
        """The tokens that the model sampled, without those of an environment."""
        return sum(self.sample.sampled)


class RolloutGroup(NamedTuple):
    prompt: EncodedPrompt
    rollouts: list[Rollout]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]


class RolloutCollector:
    """Loads the reward functions and the environment at once, to find mistakes early. `stack` ends their processes."""

    def __init__(
        self, config: ModelConfig, encoder: RowEncoder, datasets: Sequence[PromptDataset], stack: ExitStack
    ) -> None:
        settings, rl = config.settings, config.settings.rl
        self._encoder, self._longest_prompt = encoder, config.longest_prompt()
        self._rewards = stack.enter_context(RewardClient(settings, datasets)) if rl.reward else None
        self._environment = stack.enter_context(EnvironmentClient(rl, datasets)) if rl.environment else None
        self.trainer_state = {"global_step": 0, "max_steps": 0, "epoch": 0.0}  # as TRL's reward functions read it

    def collect(
        self, engine: Engine, prompts: list[EncodedPrompt], seeds: list[int], n: int, adapter: str = DEFAULT_ADAPTER
    ) -> tuple[list[RolloutGroup], Metrics]:
        """Returns `n` rollouts for each prompt and its seed, and the reward functions' own metrics."""
        repeated = [prompt for prompt in prompts for _ in range(n)]
        scores: dict[str, RewardScores] = {}
        try:
            ids = [prompt.ids for prompt in prompts]
            sampled = engine.sample(ids, seed=seeds, adapter=adapter, keep_cache=self._environment is not None, n=n)
            samples = [sample for group in sampled for sample in group]
            if self._environment:
                episode_seeds = [derive_key(seed, "episode", index) for seed in seeds for index in range(n)]
                scores["environment"] = self._play_episodes(engine, repeated, samples, episode_seeds, adapter)
        finally:
            if self._environment:  # otherwise nothing was cached, and the next step can replay the same graphs
                engine.free_cache()
        if self._rewards:
            completions = [(sample.text, sample.completion_ids) for sample in samples]
            scores |= self._rewards.score(repeated, completions, n, self.trainer_state, derive_key(*seeds))

        extras = {column: values for scored in scores.values() for column, values in scored.extras.items()}
        groups = []
        for start in range(0, len(samples), n):
            indices = range(start, start + n)
            rollouts = [
                Rollout(samples[index], rewards, {column: values[index] for column, values in extras.items()})
                for index, rewards in zip(indices, rewards_by_sample(scores, indices), strict=True)
            ]
            for rollout in rollouts:
                if math.isinf(rollout.reward or 0):
                    raise UserError(
                        f"{repeated[start].origin}: {rollout.describe_rewards()}, whose sum is too large for a float. "
                        "Scale the rewards down."
                    )
            groups.append(RolloutGroup(repeated[start], rollouts))
        return groups, _reward_metrics(scores)

    def _play_episodes(
        self, engine: Engine, prompts: Sequence[EncodedPrompt], samples: list[Sample], seeds: list[int], adapter: str
    ) -> RewardScores:
        """Extends each first turn in `samples` to a whole episode, in place, and returns the environment's rewards.

        Sampled tokens are never encoded again. An episode that runs out of turns, tokens or context is unfinished.
        """
        environment, encoder, max_turns = self._environment, self._encoder, engine.settings.rl.max_turns
        assert environment
        scores = RewardScores([None] * len(samples))
        turns = dict(enumerate(samples))  # the latest turn of each episode that is still going
        replies: list[list[str]] = [[] for _ in samples]
        for number in range(1, max_turns + 1):
            observations: dict[int, list[int]] = {}
            for index, turn in turns.items():
                prompt, ids = prompts[index], turn.completion_ids
                replies[index].append(encoder.processor.decode_reply(ids))
                seed = derive_key(seeds[index], "environment")
                outcome = environment.step(index, prompt, replies[index], seed)
                if isinstance(outcome, CallError):
                    scores.failed.add(index)
                elif not isinstance(outcome, str):
                    scores.values[index] = outcome
                else:
                    reply, observation = Message("assistant", replies[index][-1]), Message(environment.role, outcome)
                    tokens = encoder.encode_continuation(prompt, ids, reply, [observation], ())
                    length = len(turn.prompt_ids) + len(ids) + len(tokens)
                    if number < max_turns and turn.finish == "stop" and length <= self._longest_prompt:
                        observations[index] = tokens
                    else:
                        scores.values[index] = environment.unfinished_reward
                        samples[index] = replace(samples[index], finish="length")
            if not observations:
                break
            contexts = [turns[i].prompt_ids + turns[i].completion_ids + tokens for i, tokens in observations.items()]
            turn_seeds = [derive_key(seeds[index], "turn", number) for index in observations]
            groups = engine.sample(contexts, seed=turn_seeds, adapter=adapter, keep_cache=True, n=1)
            turns = {index: turn for index, (turn,) in zip(observations, groups, strict=True)}
            for index, tokens in observations.items():
                text = encoder.tokenizer.decode(tokens, keep_special_tokens=False)
                samples[index] = samples[index].continued(tokens, text, turns[index])
        scores.failures = len(scores.failed)
        environment.end_batch(len(samples))
        return scores


def _reward_metrics(by_function: dict[str, RewardScores]) -> Metrics:
    metrics: Metrics = {"reward_failures": sum(scores.failures for scores in by_function.values())}
    names = [spec.rpartition(":")[2] for spec in by_function]
    for (spec, scores), name in zip(by_function.items(), names, strict=True):
        values = [value for value in scores.values if value is not None]
        if len(by_function) > 1 and values:
            metrics[f"rewards/{name if names.count(name) == 1 else spec}"] = mean(values)
        metrics |= {f"rewards/{logged}": value for logged, value in scores.metrics.items()}
    return metrics
