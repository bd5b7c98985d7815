"""Scores one group at a time with every reward function, and finds the samples that make one fail."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from graftwork.config.settings import Settings
from graftwork.data.dataset import PromptDataset
from graftwork.engine import RewardModelSource
from graftwork.rng import derive_key
from graftwork.trainers.rewards.answers import AnswerFinder
from graftwork.trainers.rewards.builtin import BUILTINS
from graftwork.trainers.rewards.host import CALL_KEYS, RewardHost
from graftwork.trainers.rewards.reward_model import RewardModel
from graftwork.trainers.rollouts.records import Rollout
from graftwork.trainers.user_code.pool import WorkerPool
from graftwork.trainers.user_code.process import CallError, CallTimeoutError
from graftwork.trainers.user_code.rank_workers import Worker
from graftwork.trainers.user_code.ranks import WorkerRanks
from graftwork.trainers.user_code.tasks import gather_or_cancel

log = logging.getLogger(__name__)

_TIMEOUTS_TO_GIVE_UP = 5  # in a row within a group, or on single samples before the function has ever returned


@dataclass
class RewardScores:
    """One reward function's results for a group, or an environment's or an agent's."""

    values: list[float | None]
    failed: set[int] = field(default_factory=set)  # samples whose call raised or timed out
    errors: list[str] = field(default_factory=list)  # one for each call that failed
    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, dict[int, Any]] = field(default_factory=dict)  # by column, and then by sample


class RewardScorer:
    """`with_environments` says whether episodes end with a state, which functions may take as `environments`."""

    def __init__(
        self,
        settings: Settings,
        datasets: Sequence[PromptDataset],
        with_environments: bool = False,
        reward_models: Iterable[RewardModelSource] = (),
        ranks: WorkerRanks | None = None,
    ) -> None:
        rl = settings.rl
        # Each reward model has a process of its own, so that the functions' processes need not import torch.
        self._models = {source.spec: RewardModel(source, rl, ranks) for source in reward_models}
        functions = [spec for spec in rl.reward if spec not in self._models]
        self._specs, self._columns, self._with_environments = rl.reward, all_columns(datasets), with_environments
        if (hidden := [name for name in self._columns if name in CALL_KEYS]) and set(functions) - set(BUILTINS):
            log.warning(
                "Reward functions get an argument of the same name in place of the column %s. Rename it to pass it on.",
                " and ".join(hidden),
            )
        self._answers = {spec: AnswerFinder(spec, settings, datasets) for spec in rl.reward if spec in BUILTINS}
        offered = self._columns + ["environments"] * with_environments
        what = f"rl.reward={','.join(functions)}"
        setup = RewardHost, functions, offered, rl.regex
        shared = WorkerPool(what, rl, *setup, ranks=ranks, forks_on_demand=True, trials=len(functions))
        self._pools = dict.fromkeys(functions, shared) | {spec: model.pool for spec, model in self._models.items()}
        self._has_returned: set[str] = set()
        self._hung_samples = Counter[str]()

    async def start(self) -> None:
        for pool in dict.fromkeys(self._pools.values()):
            await pool.start()

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in set(self._pools.values())))

    async def score(self, group: Sequence[Rollout], state: Mapping[str, float], seed: int) -> dict[str, RewardScores]:
        """Calls the reward functions side by side. They do not see an episode that has failed."""
        results = await gather_or_cancel(*(self._score_with_retries(spec, group, state, seed) for spec in self._specs))
        return dict(zip(self._specs, results, strict=True))

    def _arguments(self, spec: str, rollouts: Sequence[Rollout]) -> dict[str, list[Any]]:
        prompts, completions = [one.prompt for one in rollouts], [one.completion for one in rollouts]
        if finder := self._answers.get(spec):
            return {"completions": completions, "answers": list(map(finder.answers, prompts))}
        states = [SimpleNamespace(**rollout.state or {}) for rollout in rollouts]
        return {
            **{column: [prompt.columns.get(column) for prompt in prompts] for column in self._columns},
            **({"environments": states} if self._with_environments else {}),
            "prompts": [prompt.content for prompt in prompts],
            "completions": completions,
            "completion_ids": [rollout.completion_ids for rollout in rollouts],
        }

    async def _call(
        self, worker: Worker, spec: str, rollouts: Sequence[Rollout], state: Mapping[str, float], seed: int
    ) -> Any:
        """Returns the rewards, and the metrics and columns that were logged."""
        if model := self._models.get(spec):
            return await model.rewards(worker, rollouts), {}, {}
        origins = [rollout.prompt.origin for rollout in rollouts]
        return await worker.call("reward", spec, self._arguments(spec, rollouts), origins, state, seed)

    async def _score_with_retries(
        self, spec: str, group: Sequence[Rollout], state: Mapping[str, float], seed: int
    ) -> RewardScores:
        """If the call fails, calls on single samples only find the bad ones.

        The rest are then scored together, since a reward function may compare a group's samples.
        """
        played = [index for index, rollout in enumerate(group) if not rollout.error]
        scores, timeouts = RewardScores([None] * len(group), failed=set(played)), 0

        async def attempt(indices: Sequence[int]) -> Any:
            nonlocal timeouts
            if not (rollouts := [group[index] for index in indices]):
                return None
            async with self._pools[spec].lease(is_retry=bool(scores.errors)) as worker:
                always_hangs = spec not in self._has_returned and self._hung_samples[spec] >= _TIMEOUTS_TO_GIVE_UP
                if timeouts == _TIMEOUTS_TO_GIVE_UP or (always_hangs and scores.errors):
                    return None
                try:
                    result = await self._call(worker, spec, rollouts, state, derive_key(seed, *indices))
                except CallError as error:
                    scores.errors.append(str(error))
                    timeouts += isinstance(error, CallTimeoutError)
                    self._hung_samples[spec] += isinstance(error, CallTimeoutError) and len(indices) == 1
                    return None
            timeouts = 0
            self._has_returned.add(spec)
            return result

        if not (result := await attempt(played)):
            played = [index for index in played if await attempt([index])]
            result = await attempt(played)
        if result:
            values, scores.metrics, extras = result
            for index, value in zip(played, values, strict=True):
                scores.values[index] = value
                scores.failed.remove(index)
            whole = {name: column for name, column in extras.items() if len(column) == len(played)}
            scores.extras = {name: dict(zip(played, column, strict=True)) for name, column in whole.items()}
        return scores


def all_columns(datasets: Sequence[PromptDataset]) -> list[str]:
    """The user's code is offered each of these for every row, with None where the row has no value."""
    return sorted({column for dataset in datasets for column in dataset.columns})


def rewards_by_sample(by_function: Mapping[str, RewardScores], count: int) -> list[dict[str, float]]:
    """The rewards that add up to the total of each sample of a group. A sample that is left out has none.

    A function that returns None for the whole group does not apply to its prompt, as with TRL's mixed tasks. A None
    for only some samples, or a failure, leaves those out: adding nothing would rank them as if they had scored 0.
    """
    applying = {spec: scores.values for spec, scores in by_function.items() if set(scores.values) != {None}}
    failed = {index for scores in by_function.values() for index in scores.failed}
    by_sample = [
        {spec: reward for spec, values in applying.items() if (reward := values[index]) is not None}
        for index in range(count)
    ]
    is_whole = [index not in failed and len(rewards) == len(applying) for index, rewards in enumerate(by_sample)]
    return [rewards if whole else {} for rewards, whole in zip(by_sample, is_whole, strict=True)]
