"""Reinforcement learning on groups of samples: GRPO, GSPO, DAPO, Dr. GRPO and CISPO."""

import logging
import time
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple, get_args

import torch

from graftwork.config.settings import RlAlgorithmName, Settings
from graftwork.data.encoder import EncodedPrompt
from graftwork.engine import LOSSES, START_ADAPTER, BatchResult, Engine, Example, Loss, Sample, add_expert_loads
from graftwork.errors import UserError
from graftwork.rng import derive_key
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.evaluation import mean_reward, sample_fields
from graftwork.trainers.rewards.values import mean, safe_unit
from graftwork.trainers.rollouts import RolloutCollector, RolloutGroup
from graftwork.trainers.run import StepResult, TrainingRun
from graftwork.trainers.splits import DataSplit, Subset
from graftwork.trainers.trainer import Trainer

log = logging.getLogger(__name__)

_STD_EPSILON = 1e-6
_MAX_ADVANTAGE = 1e15  # the gradient grows with it, and its squared norm must fit in fp32
_REPORTED_SAMPLES = 3  # the report shows this many of a step's best samples, and of its worst
_PATIENCE = 3  # steps without a reward before the run stops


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
}
assert set(RL_ALGORITHMS) == set(get_args(RlAlgorithmName)), "each name that `algorithm=` accepts needs an entry"


class Minibatch(NamedTuple):
    """What one optimizer step trains on."""

    examples: list[Example]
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
        assert settings.sampling.n and rl.clip_low is not None and rl.clip_high is not None
        self._collector, self._group_size = collector, settings.sampling.n
        self._algorithm = RL_ALGORITHMS[settings.algorithm]
        clip = {"clip_low_threshold": 1 - rl.clip_low, "clip_high_threshold": 1 + rl.clip_high}
        self._clip = {key: value for key, value in clip.items() if key in LOSSES[self._algorithm.loss].options}
        self._steps_without_reward = 0

    def training_step(self, engine: Engine, step: int, lr: float) -> StepResult:
        with self.run.signals.interruptible():
            start = time.perf_counter()
            groups, metrics = self._roll_out(engine, step)
            metrics["rollout_seconds"] = time.perf_counter() - start
            for group in groups:
                self._assign_advantages(group)
            # A minibatch holds whole groups, so that each prompt is still computed once.
            count = min(self.settings.rl.minibatches, len(groups))
            minibatches = [self._minibatch(engine, groups[index::count]) for index in range(count)]
            results = [engine.forward_backward(minibatches[0].examples, minibatches[0].loss, minibatches[0].normalizer)]
        grad_norms = [engine.optim_step(lr)]
        for minibatch in (minibatches * self.settings.rl.epochs)[1:]:
            results.append(engine.forward_backward(minibatch.examples, minibatch.loss, minibatch.normalizer))
            grad_norms.append(engine.optim_step(lr))
        metrics = self._update_metrics(results, grad_norms, sum(batch.tokens for batch in minibatches)) | metrics
        expert_load = reduce(add_expert_loads, (result.expert_load for result in results))
        return StepResult(metrics, expert_load, list(self._rollout_lines(step, groups)), _best_and_worst(groups))

    def evaluate(self, engine: Engine, rows: Subset[EncodedPrompt]) -> Metrics:
        return mean_reward(engine, rows, self._collector, n=1)

    def _roll_out(self, engine: Engine, step: int) -> tuple[list[RolloutGroup], Metrics]:
        """Returns the groups to train on, and the metrics of all that were sampled, including any that were dropped."""
        size, resample = self.settings.train.batch_size, self.settings.rl.resample or 0
        epoch = self.position / len(self.split.train)
        self._collector.trainer_state = {"global_step": step - 1, "max_steps": self.total_steps, "epoch": epoch}
        sampled: list[RolloutGroup] = []
        rounds: list[Metrics] = []
        for _ in range(1 + resample):  # DAPO's dynamic sampling
            seeds = [derive_key(self.settings.seed, "rollout", self.position + index) for index in range(size)]
            groups, metrics = self._collector.collect(engine, self.next_rows(size), seeds, self._group_size)
            sampled += groups
            rounds.append(metrics)
            informative = [group for group in sampled if len(set(group.rewards)) > 1]
            if len(informative) >= size:
                break

        samples = [rollout.sample for group in sampled for rollout in group.rollouts]
        rewards = [reward for group in sampled for reward in group.rewards]
        self._check_rewards(step, bool(rewards))
        lengths = [sum(sample.sampled) for sample in samples]
        has_text = engine.processor().optional_tokenizer is not None
        metrics = {key: mean([logged[key] for logged in rounds if key in logged]) for key in ChainMap(*rounds)} | {
            **({"reward": mean(rewards), "reward_min": min(rewards), "reward_max": max(rewards)} if rewards else {}),
            "length": fmean(lengths),
            "entropy": fmean([sample.entropy for sample in samples], lengths),
            "truncated_share": fmean(sample.finish == "length" for sample in samples),
            "empty_share": fmean(_is_empty(sample, has_text) for sample in samples),
            "repeat_share": max(Counter(tuple(sample.completion_ids) for sample in samples).values()) / len(samples),
            "flat_group_share": 1 - len(informative) / len(sampled),
            "left_out": len(samples) - len(rewards),
            "reward_failures": sum(logged["reward_failures"] for logged in rounds),
            "tokens": sum(len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples),
        }
        return informative[:size] if resample and informative else groups, metrics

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
            if not (rl.mask_truncated and rollout.sample.finish == "length"):
                rollout.advantage = advantage

    def _minibatch(self, engine: Engine, groups: list[RolloutGroup]) -> Minibatch:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        counted = [rollout for rollout in rollouts if rollout.advantage is not None]
        # Without a KL term, a sample of advantage 0 has no gradient and is skipped. At least one sample is always
        # computed, so that the gap between the trainer's and the sampler's log-probabilities is measured.
        has_kl = bool(self.settings.rl.kl_coef and counted)
        computed = [rollout for rollout in counted if rollout.advantage or has_kl] or rollouts[:1]
        inputs: list[dict[str, Any]] = [
            {"logprobs": rollout.sample.sampled_logprobs, "advantages": rollout.advantage or 0.0}
            for rollout in computed
        ]
        if has_kl:
            plain = [rollout.sample.example() for rollout in computed]
            scores = engine.score(plain, adapter=START_ADAPTER, weighted_only=True)
            for values, reference in zip(inputs, scores, strict=True):
                values["reference_logprobs"] = reference.numpy()
        loss = Loss(self._algorithm.loss, **self._clip, **({"kl_coef": self.settings.rl.kl_coef} if has_kl else {}))
        examples = [rollout.sample.example(**values) for rollout, values in zip(computed, inputs, strict=True)]
        samples, tokens = len(counted), sum(rollout.length for rollout in counted)
        normalizers = {"samples": samples, "tokens": tokens, "token_limit": samples * self.settings.token_limit}
        return Minibatch(examples, loss, normalizers[self._algorithm.normalizer] or 1, tokens)

    def _update_metrics(self, results: list[BatchResult], grad_norms: list[float], tokens: int) -> Metrics:
        stats = [torch.stack(list(result.notes.values())) for result in results]  # [samples, (gap, clipped, KL)]
        _, clipped, kl = (torch.cat(stats).sum(0) / max(tokens * self.settings.rl.epochs, 1)).tolist()
        aux_losses = [result.aux_loss for result in results if result.aux_loss is not None]
        return {
            "loss": fmean(result.loss for result in results),
            "grad_norm": fmean(grad_norms),
            "logprob_gap": float(stats[0][:, 0].max()),  # later minibatches are off-policy, so their gap is no fault
            "clip_share": clipped,
            **({"kl": kl} if self.settings.rl.kl_coef else {}),
            **({"aux_loss": fmean(aux_losses)} if aux_losses else {}),
            "trained_tokens": tokens,
        }

    def _check_rewards(self, step: int, has_rewards: bool) -> None:
        self._steps_without_reward = 0 if has_rewards else self._steps_without_reward + 1
        if self._steps_without_reward >= min(_PATIENCE, self.total_steps):
            raise UserError(
                "rl.reward gives None for every sample, so there is nothing to train. Check the column that it reads."
            )
        if not has_rewards:
            log.warning("No sample of step %d has a reward.", step)

    def _rollout_lines(self, step: int, groups: list[RolloutGroup]) -> Iterator[dict[str, Any]]:
        for index, group in enumerate(groups):
            for rollout in group.rollouts:
                yield {
                    "step": step,
                    "group": index,
                    **sample_fields(rollout.sample),
                    "reward": rollout.reward,
                    "advantage": rollout.advantage,
                    **({"sampled": rollout.sample.sampled} if self.settings.rl.environment else {}),
                    **({"extras": rollout.extras} if rollout.extras else {}),
                }


def _is_empty(sample: Sample, has_text: bool) -> bool:
    """Without a tokenizer, only a sample that is just its stop token can be told to be empty."""
    return not sample.text.strip() if has_text else sample.finish == "stop" and len(sample.completion_ids) == 1


def _prompt_text(prompt: EncodedPrompt) -> str:
    """Of a chat, the report shows the last message. If that is a prefill, it shows the one before it too."""
    if isinstance(prompt.content, str):
        return prompt.content
    count = 2 if prompt.content[-1].get("role") == "assistant" else 1
    return "\n\n".join(str(message.get("content")) for message in prompt.content[-count:])


def _best_and_worst(groups: list[RolloutGroup]) -> list[dict[str, Any]]:
    shown: list[dict[str, Any]] = []
    for prompt, rollouts in groups:
        text = _prompt_text(prompt)
        shown += [{"prompt": text, "text": rollout.sample.text, "reward": rollout.reward} for rollout in rollouts]
    shown = sorted((line for line in shown if line["reward"] is not None), key=lambda line: -line["reward"])
    return shown[:_REPORTED_SAMPLES] + shown[_REPORTED_SAMPLES:][-_REPORTED_SAMPLES:]
