"""Reinforcement learning on groups of samples: GRPO, GSPO, DAPO, Dr. GRPO, CISPO and on-policy distillation.

A token's advantage is its sample's within the group, plus with a teacher its log-ratio of teacher to sampler.
Every rank holds all groups, but goes through only a stretch of them, and builds only its replica's examples.
"""

import logging
import math
import time
from collections import ChainMap
from collections.abc import Sequence
from functools import reduce
from itertools import compress
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from graftwork.config.settings import RlAlgorithmName, Settings
from graftwork.data.encoder import EncodedPrompt
from graftwork.distributed.parallel_state import get_world_group
from graftwork.distributed.shared_work import gather_on_rank0, gather_table
from graftwork.engine import (
    LOSSES,
    START_ADAPTER,
    BatchResult,
    Engine,
    Example,
    LocalBatch,
    Loss,
    Sample,
    add_expert_loads,
)
from graftwork.errors import UserError
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.evaluation import measure_samples, with_reference
from graftwork.trainers.json_log import encode_lines
from graftwork.trainers.rewards.values import mean, safe_unit
from graftwork.trainers.rollouts.collector import RolloutCollector
from graftwork.trainers.rollouts.pipeline import GroupOrigin, GroupPipeline, NumberedRows
from graftwork.trainers.rollouts.records import Rollout, RolloutGroup
from graftwork.trainers.rollouts.reporting import (
    Summaries,
    best_and_worst,
    is_informative,
    rollout_lines,
    rollout_metrics,
    summarize_groups,
)
from graftwork.trainers.rollouts.teacher_scores import score_with_teacher
from graftwork.trainers.run import StepResult, TrainingRun
from graftwork.trainers.splits import DataSplit, LazyRows, Subset
from graftwork.trainers.trainer import Trainer

log = logging.getLogger(__name__)

_STD_EPSILON = 1e-6
_MAX_ADVANTAGE = 1e15  # the gradient grows with it, and its squared norm must fit in fp32
_NO_CLIP = 1e30
_PATIENCE = 3  # steps without a reward before the run stops
_SUMMED = "reward_failures", "sampling_seconds", "waiting_seconds", "scoring_seconds"  # over the rollouts of a step
# Stands in where every episode has failed before its first turn. Its mask leaves no gradient.
_NO_GRADIENT = Example([0, 0], loss_inputs={"logprobs": [0], "advantages": [0], "mask": [0]})


class RlAlgorithm(NamedTuple):
    loss: str  # its entry in the engine's table of losses
    # The summed loss is divided by the number of samples, by their tokens, or by the most tokens that they could have.
    normalizer: Literal["samples", "tokens", "token_limit"]
    scales_advantages: bool = True  # by the standard deviation of the group's rewards

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """If a group's rewards are all equal, there is nothing to compare, and each sample gets 0."""
        if len(set(rewards)) < 2:
            return [0.0] * len(rewards)
        unit = safe_unit(rewards)
        rewards = [reward / unit for reward in rewards]
        center, scale = fmean(rewards), stdev(rewards) + _STD_EPSILON / unit if self.scales_advantages else 1 / unit
        return [(reward - center) / scale for reward in rewards]


RL_ALGORITHMS = {
    "grpo": RlAlgorithm("grpo", "samples"),
    "gspo": RlAlgorithm("gspo", "samples"),
    "dapo": RlAlgorithm("ppo", "tokens"),
    "dr_grpo": RlAlgorithm("ppo", "token_limit", scales_advantages=False),
    "cispo": RlAlgorithm("cispo", "tokens"),
    "distill": RlAlgorithm("ppo", "tokens"),  # which by default clips nothing
}
assert set(RL_ALGORITHMS) == {*get_args(RlAlgorithmName), "distill"}, (
    "each name that `algorithm=` accepts needs an entry"
)


class Minibatch(NamedTuple):
    """What one optimizer step trains on."""

    examples: LocalBatch[Example]
    loss: Loss
    normalizer: int
    tokens: int  # including those of samples that are skipped for having no gradient


class RlTrainer(Trainer[EncodedPrompt]):
    """`settings` must have been through `for_training`, which fills in the algorithm's defaults."""

    def __init__(
        self, settings: Settings, run: TrainingRun, split: DataSplit[EncodedPrompt], collector: RolloutCollector
    ) -> None:
        super().__init__(settings, run, split)
        rl = settings.rl
        self._collector = collector
        restarted = {position: self.row_at(position) for position in sorted(run.carried_rows)}
        self._pipeline = GroupPipeline(settings, collector, self._numbered_rows, restarted)
        self._algorithm = RL_ALGORITHMS[settings.algorithm]
        if settings.has_teacher and settings.algorithm == "gspo":  # the paper's variant for advantages by token
            self._algorithm = self._algorithm._replace(loss="gspo_token")
        clip = {
            "clip_low_threshold": 0 if rl.clip_low is None else 1 - rl.clip_low,
            "clip_high_threshold": _NO_CLIP if rl.clip_high is None else 1 + rl.clip_high,
        }
        self._clip = {key: value for key, value in clip.items() if key in LOSSES[self._algorithm.loss].options}
        self._steps_without_reward = 0

    def training_step(self, engine: Engine, step: int, lr: float) -> StepResult:
        with self.run.signals.interruptible():
            start = time.perf_counter()
            by_origin, summaries, metrics = self._roll_out(engine, step)
            groups, metrics["rollout_seconds"] = list(by_origin.values()), time.perf_counter() - start
            if self.settings.has_teacher:
                metrics |= self._consult_teacher(engine, groups)
            advantages = self._advantages(groups).reshape(summaries.shape)
            # A minibatch holds whole groups, so that each prompt is still computed once.
            count = min(self.settings.rl.minibatches, len(groups))
            parts = (slice(index, None, count) for index in range(count))
            minibatches = [self._minibatch(engine, groups[part], summaries[part], advantages[part]) for part in parts]
            results = [engine.forward_backward(minibatches[0].examples, minibatches[0].loss, minibatches[0].normalizer)]
        grad_norms = [engine.optim_step(lr)]
        for minibatch in (minibatches * self.settings.rl.epochs)[1:]:
            results.append(engine.forward_backward(minibatch.examples, minibatch.loss, minibatch.normalizer))
            grad_norms.append(engine.optim_step(lr))
        metrics = (
            self._update_metrics(engine, results, grad_norms, sum(batch.tokens for batch in minibatches)) | metrics
        )
        if self.settings.rl.max_staleness:
            metrics["logprob_gap"] = _gap_to_snapshot(engine, by_origin)
            metrics["staleness"] = fmean(step - origin.step for origin in by_origin)
        metrics["training_seconds"] = time.perf_counter() - start - metrics["rollout_seconds"]
        expert_load = reduce(add_expert_loads, (result.expert_load for result in results))
        world = get_world_group()
        own_lines = rollout_lines(step, list(by_origin), groups, world.shard_range(len(groups)), self.settings.rl)
        lines = gather_on_rank0(world, encode_lines(own_lines))
        samples = best_and_worst(groups, summaries, self.settings.rl)
        return StepResult(metrics, expert_load, lines, samples, self._pipeline.carried_rows)

    def evaluate(self, engine: Engine, rows: Subset[EncodedPrompt]) -> Metrics:
        return measure_samples(engine, rows, self._collector, n=1)

    def _numbered_rows(self, count: int) -> NumberedRows:
        return {position: self.row_at(position) for position in self.next_rows(count).positions}

    def _roll_out(self, engine: Engine, step: int) -> tuple[dict[GroupOrigin, RolloutGroup], Summaries, Metrics]:
        """Returns the groups to train on, and the metrics of all that were sampled, including any that were dropped."""
        size, rl = self.settings.train.batch_size, self.settings.rl
        epoch = (self.position - len(self._pipeline.carried_rows)) / len(self.split.train)
        self._collector.trainer_state = {"global_step": step - 1, "max_steps": self.total_steps, "epoch": epoch}
        sampled: dict[GroupOrigin, RolloutGroup] = {}
        rounds: list[Metrics] = []
        tables, has_text = [], engine.processor().optional_tokenizer is not None
        for _ in range(1 + (rl.resample or 0)):  # DAPO's dynamic sampling
            groups, metrics = self._pipeline.take(engine, step, self.total_steps - step)
            sampled |= groups
            rounds.append(metrics)
            tables.append(summarize_groups(list(groups.values()), has_text))
            summaries = np.concatenate(tables) if len(tables) > 1 else tables[0]
            if (informative := is_informative(summaries)).sum() >= size:
                break

        metrics = {
            key: (sum if key in _SUMMED else mean)([logged[key] for logged in rounds if key in logged])
            for key in ChainMap(*rounds)
        } | rollout_metrics(summaries, rl)
        if self.settings.uses_reward:
            self._check_rewards(step, "reward" in metrics)
        else:
            del metrics["flat_group_share"]
        if rl.resample and informative.any():
            return dict([*compress(sampled.items(), informative)][:size]), summaries[informative][:size], metrics
        return groups, tables[-1], metrics

    def _advantages(self, groups: list[RolloutGroup]) -> NDArray[np.float64]:
        """Each rollout's advantage, or NaN if it is not trained on. A rank also sets those of its stretch of groups."""

        def describe(stretch: range) -> NDArray[np.float64]:
            for index in stretch if self.settings.uses_reward else ():
                self._assign_advantages(groups[index])
            rollouts = [rollout for index in stretch for rollout in groups[index].rollouts]
            # A rollout that has no reward still learns from the teacher, unless its episode has failed.
            for rollout in rollouts:
                is_masked = self.settings.rl.mask_truncated and rollout.is_truncated
                if rollout.teacher_logprobs and rollout.advantage is None and not is_masked:
                    rollout.advantage = 0.0
            return np.array([rollout.advantage for rollout in rollouts], np.float64)

        return gather_table(get_world_group(), len(groups), describe)

    def _assign_advantages(self, group: RolloutGroup) -> None:
        rl, limit = self.settings.rl, self.settings.token_limit
        rewarded, rewards = [rollout for rollout in group.rollouts if rollout.reward is not None], group.rewards
        if rl.overlong_tokens:  # DAPO's penalty, which grows to 1 over the last tokens of the limit
            for index, rollout in enumerate(rewarded):
                rewards[index] -= max(0, rollout.length - limit + rl.overlong_tokens) / rl.overlong_tokens
        advantages = self._algorithm.advantages(rewards)
        if any(abs(advantage) > _MAX_ADVANTAGE for advantage in advantages):
            largest = max(rewarded, key=lambda rollout: abs(rollout.reward or 0))
            raise UserError(
                f"{group.prompt.origin}: {largest.describe_rewards()}. algorithm={self.settings.algorithm} does not "
                f"scale advantages, so the gradient would overflow. Keep a group's rewards within {_MAX_ADVANTAGE:g} "
                "of each other."
            )
        for rollout, advantage in zip(rewarded, advantages, strict=True):
            if not (rl.mask_truncated and rollout.is_truncated):
                rollout.advantage = advantage

    def _consult_teacher(self, engine: Engine, groups: list[RolloutGroup]) -> Metrics:
        scored = score_with_teacher(engine, groups)
        lengths, failed = [rollout.length for rollout in scored], sum(len(one.rollouts) for one in groups) - len(scored)
        metrics = {"teacher_kl": fmean([rollout.teacher_kl for rollout in scored], lengths)} if scored else {}
        return metrics | ({} if self.settings.uses_reward else {"left_out": failed})

    def _loss_inputs(self, rollout: Rollout, sample: Sample, advantage: float, is_split: bool) -> dict[str, Any]:
        """`is_split` tells whether some episode of the minibatch has several samples."""
        is_trained = not math.isnan(advantage)
        inputs: dict[str, Any] = {"logprobs": sample.sampled_logprobs, "advantages": advantage if is_trained else 0.0}
        if rollout.teacher_logprobs and is_trained:
            taught = rollout.teacher_logprobs[[one is sample for one in rollout.samples].index(True)]
            inputs["advantages"] += self.settings.distill.coef * np.subtract(taught, sample.sampled_logprobs)
        if self._algorithm.loss == "gspo_token":  # it sums over the tokens, where GSPO takes their mean
            inputs |= {"mask": 1 / rollout.length, "sequence_ratio_mask": 1}
        elif self._algorithm.normalizer == "samples" and is_split:
            inputs["mask"] = sum(sample.sampled) / rollout.length  # the branches' means add up to the episode's
        return inputs

    def _minibatch(
        self, engine: Engine, groups: list[RolloutGroup], summaries: Summaries, advantages: NDArray[np.float64]
    ) -> Minibatch:
        branches, n = summaries["samples"], summaries.shape[1]
        is_counted = ~np.isnan(advantages) & (branches > 0)
        # Without a KL term or a teacher, a sample of advantage 0 has no gradient and is skipped. One is always
        # computed, so that the gap between the trainer's and the sampler's log-probabilities is measured.
        has_kl = bool(self.settings.rl.kl_coef and is_counted.any())
        is_chosen = is_counted if has_kl or self.settings.has_teacher else is_counted & (advantages != 0)
        most_samples, is_split = None if is_chosen.any() else 1, bool((branches[is_chosen] > 1).any())
        computed = np.flatnonzero(branches)[:1] if most_samples else np.flatnonzero(is_chosen)

        def examples_at(index: int) -> list[Example]:
            group, place = divmod(int(computed[index]), n)
            rollout, advantage = groups[group].rollouts[place], float(advantages[group, place])
            samples = rollout.samples[:most_samples]
            return [sample.example(**self._loss_inputs(rollout, sample, advantage, is_split)) for sample in samples]

        rows = LazyRows(examples_at, range(len(computed)))
        examples = engine.replicas.share(rows if len(rows) else [[_NO_GRADIENT]])
        if has_kl:
            examples = with_reference(engine, examples, START_ADAPTER)
        loss = Loss(self._algorithm.loss, **self._clip, **({"kl_coef": self.settings.rl.kl_coef} if has_kl else {}))
        samples, tokens = int(is_counted.sum()), int(summaries["length"][is_counted].sum())
        normalizers = {"samples": samples, "tokens": tokens, "token_limit": samples * self.settings.token_limit}
        return Minibatch(examples, loss, normalizers[self._algorithm.normalizer] or 1, tokens)

    def _update_metrics(
        self, engine: Engine, results: list[BatchResult], grad_norms: list[float], tokens: int
    ) -> Metrics:
        # [this replica's samples + 1, (gap, clipped, KL)], since it may have none
        stats = [torch.stack([torch.zeros(3), *result.notes.values()]) for result in results]
        sums = engine.replicas.sum(*torch.cat(stats).sum(0).tolist())
        _, clipped, kl = (total / max(tokens * self.settings.rl.epochs, 1) for total in sums)
        (gap,) = engine.replicas.max(float(stats[0][:, 0].max()))
        aux_losses = [result.aux_loss for result in results if result.aux_loss is not None]
        return {
            "loss": fmean(result.loss for result in results),
            "grad_norm": fmean(grad_norms),
            "logprob_gap": gap,  # later minibatches are off-policy, so their gap is no fault
            "clip_share": clipped,
            **({"kl": kl} if self.settings.rl.kl_coef else {}),
            **({"aux_loss": fmean(aux_losses)} if aux_losses else {}),
            "trained_tokens": tokens,
        }

    def _check_rewards(self, step: int, has_rewards: bool) -> None:
        self._steps_without_reward = 0 if has_rewards else self._steps_without_reward + 1
        if self._steps_without_reward >= min(_PATIENCE, self.total_steps):
            if self.settings.rl.agent and not self.settings.rl.reward:
                raise UserError("rl.agent returns None from every episode. Return the reward, or give rl.reward.")
            raise UserError(
                "rl.reward gives None for every sample, so there is nothing to train. Check the column that it reads."
            )
        if not has_rewards:
            log.warning("No sample of step %d has a reward.", step)


def _gap_to_snapshot(engine: Engine, groups: dict[GroupOrigin, RolloutGroup]) -> float:
    """A stale sample is off-policy, so the trainer is checked against the sampler on the weights that drew it."""
    for origin, group in groups.items():
        for sample in (sample for rollout in group.rollouts for sample in rollout.samples):
            (scores,) = engine.score([sample.example()], adapter=origin.adapter, weighted_only=True, replay_routes=True)
            return float((scores - torch.tensor(sample.sampled_logprobs)).abs().max())
    return 0.0
