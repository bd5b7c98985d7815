"""Metrics and outputs over a whole data set, for validation and the commands. Rows are read a window at a time.

For a metric, each data replica reads and scores its own share of a window, and only the sums are exchanged.
"""

import math
from collections.abc import Iterator
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork.data.dataset import ExampleDataset
from graftwork.data.encoder import EncodedPrompt
from graftwork.engine import (
    DEFAULT_ADAPTER,
    DEFAULT_MICRO_BATCH_TOKENS,
    Engine,
    Example,
    LocalBatch,
    Replay,
)
from graftwork.errors import UserError
from graftwork.rng import derive_key
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.rewards.values import mean
from graftwork.trainers.rollouts.collector import RolloutCollector
from graftwork.trainers.rollouts.reporting import sample_fields
from graftwork.trainers.rollouts.teacher_scores import score_with_teacher
from graftwork.trainers.splits import LazyRows, Subset

ExampleRows = Subset[list[Example]]
PromptRows = Subset[EncodedPrompt]

_BATCHES_PER_WINDOW = 8
_NEARLY_GREEDY = Replay(temperature=2**-13)  # dividing by a power of two rounds nothing
_LOG_OF_A_MAJORITY = math.log(0.51)  # of two tokens that tie, neither counts


def summed_logprobs(engine: Engine, examples: LocalBatch[Example], adapter: str) -> Tensor:
    """The weighted sum of each example's log-probabilities."""
    scores = zip(engine.score(examples, adapter=adapter, weighted_only=True), examples, strict=True)
    sums = [score.double() @ torch.from_numpy(one.weights[one.weights != 0]).double() for score, one in scores]
    return torch.tensor(sums, dtype=torch.float64)


def with_reference(engine: Engine, examples: LocalBatch[Example], adapter: str) -> LocalBatch[Example]:
    """The examples with the adapter's log-probabilities as the loss input `reference_logprobs`."""

    def extended(example: Example, logprobs: Tensor) -> Example:
        reference = np.zeros_like(example.weights)
        reference[example.weights != 0] = logprobs.numpy()
        inputs = {**example.loss_inputs, "reference_logprobs": reference}
        return Example(example.tokens, example.weights, example.replay, loss_inputs=inputs)

    return LocalBatch(map(extended, examples, engine.score(examples, adapter=adapter, weighted_only=True)))


def mean_loss(engine: Engine, rows: ExampleRows, adapter: str = DEFAULT_ADAPTER) -> Metrics:
    total, tokens = 0.0, 0.0
    for own in map(engine.replicas.share, example_windows(engine, rows)):
        total -= float(summed_logprobs(engine, own, adapter).sum())
        tokens += sum(example.trained_tokens for example in own)
    total, tokens = engine.replicas.sum(total, tokens)
    return {"loss": total / tokens, "perplexity": math.exp(min(total / tokens, 700))}


def loss_and_token_accuracy(engine: Engine, rows: ExampleRows) -> Metrics:
    """Token accuracy is the share of trained tokens that are the model's top choice, given the true tokens before them.

    Each example is also scored at a temperature near 0, where its top choice has nearly all of the probability. That
    works under every parallel layout, and two copies in a micro-batch share all but their last layer and the head.
    """
    total = right = tokens = 0.0
    for own in map(engine.replicas.share, example_windows(engine, rows)):
        greedy = [Example(example.tokens, example.weights, _NEARLY_GREEDY) for example in own]
        scores = engine.score(LocalBatch(chain.from_iterable(zip(own, greedy, strict=True))), weighted_only=True)
        if own:
            weights = np.concatenate([example.weights[example.weights != 0] for example in own])
            total -= float(torch.cat(scores[::2]).double() @ torch.from_numpy(weights).double())
            right += int((torch.cat(scores[1::2]) > _LOG_OF_A_MAJORITY).sum())
            tokens += len(weights)
    total, right, tokens = engine.replicas.sum(total, right, tokens)
    return {"loss": total / tokens, "token_accuracy": right / tokens}


def choice_accuracy(engine: Engine, rows: ExampleRows, adapter: str = DEFAULT_ADAPTER) -> Metrics:
    """The share of rows whose right choice (the first) has strictly the highest logprob, in total and per token."""
    right = right_per_token = 0.0
    for window in example_windows(engine, rows):
        questions: LazyRows[list[tuple[Example, ...]]] = LazyRows.mapping(lambda row: [tuple(row)], window)
        own = engine.replicas.share(questions)
        scores = summed_logprobs(engine, LocalBatch(chain.from_iterable(own)), adapter)
        for row, sums in zip(own, scores.split(list(map(len, own))), strict=True):
            means = sums / torch.tensor([example.trained_tokens for example in row])
            right += bool(sums[0] > sums[1:].max())
            right_per_token += bool(means[0] > means[1:].max())
    right, right_per_token = engine.replicas.sum(right, right_per_token)
    return {"accuracy": right / len(rows), "accuracy_per_token": right_per_token / len(rows)}


def mean_teacher_kl(engine: Engine, rows: ExampleRows, adapter: str = DEFAULT_ADAPTER) -> Metrics:
    """KL(teacher, adapter) over the vocabulary, in a mean over the trained tokens."""
    total = tokens = 0.0
    for own in map(engine.replicas.share, example_windows(engine, rows)):
        for values in engine.teacher_kl(own, adapter=adapter):
            total, tokens = total + float(values.double().sum()), tokens + len(values)
    total, tokens = engine.replicas.sum(total, tokens)
    return {"teacher_kl": total / tokens}


def teacher_kl_and_loss(engine: Engine, rows: ExampleRows, adapter: str = DEFAULT_ADAPTER) -> Metrics:
    return mean_teacher_kl(engine, rows, adapter) | mean_loss(engine, rows, adapter)


def measure_samples(
    engine: Engine, rows: PromptRows, collector: RolloutCollector, n: int, adapter: str = DEFAULT_ADAPTER
) -> Metrics:
    """The mean reward, and with a teacher the mean KL to it for each sampled token.

    Each row has the seed that `generate` gives it, so every validation draws with the same randomness.
    """
    rewards: list[float] = []
    divergences: list[tuple[float, int]] = []  # each rollout's mean, and its length
    tokens, teacher = 0, engine.config.teacher
    for window, seeds in _prompt_windows(engine, rows, n):
        groups, _ = collector.collect(engine, list(window.values()), seeds, n, adapter)
        if teacher:
            divergences += [(rollout.teacher_kl, rollout.length) for rollout in score_with_teacher(engine, groups)]
        for group in groups:
            rewards += group.rewards
            tokens += sum(rollout.length for rollout in group.rollouts)
    if teacher and not divergences:
        raise UserError(f"Every episode on {rows.dataset.source} failed, so the teacher had nothing to score.")
    if not rewards and (engine.settings.uses_reward or not teacher):
        raise UserError(
            f"rl.reward gave None for every sample of {rows.dataset.source}. Check the column that it reads."
        )
    samples = len(rows) * n
    return {
        **({"reward": mean(rewards)} if rewards else {}),
        **({"teacher_kl": fmean(*zip(*divergences, strict=True))} if teacher else {}),
        "length": tokens / samples,
        "left_out": samples - len(rewards or divergences),
    }


def score_lines(engine: Engine, rows: ExampleRows) -> Iterator[dict[str, Any]]:
    """A line for each branch of each row, in order."""
    for window in example_windows(engine, rows, is_shared_out=False):
        numbered = [(row, example) for row, examples in window.by_number().items() for example in examples]
        scores = engine.score([example for _, example in numbered])
        for (row, example), logprobs in zip(numbered, scores, strict=True):
            tokens, weights = example.tokens.tolist(), example.weights.tolist()
            yield {"row": row, "tokens": tokens, "logprobs": logprobs.tolist(), "weights": weights}


def sample_lines(engine: Engine, rows: PromptRows) -> Iterator[dict[str, Any]]:
    """A line for each sample of each row, in order."""
    for window, seeds in _prompt_windows(engine, rows, engine.settings.sampling.n or 1):
        groups = engine.sample([prompt.ids for prompt in window.values()], seed=seeds)
        for row, group in zip(window, groups, strict=True):
            yield from ({"row": row} | sample_fields(sample) for sample in group)


def example_windows(engine: Engine, rows: ExampleRows, is_shared_out: bool = True) -> Iterator[ExampleRows]:
    """Each has a few micro-batches for every replica, or in all if a rank is to hold the whole of it."""
    chosen = max(engine.config.micro_batch_tokens, DEFAULT_MICRO_BATCH_TOKENS)
    tokens = _BATCHES_PER_WINDOW * (engine.settings.train.micro_batch_tokens or chosen)
    tokens *= engine.config.parallel_dims.dp_cp if is_shared_out else 1
    assert isinstance(rows.dataset, ExampleDataset)
    return rows.windows(tokens, rows.dataset.row_tokens(rows.indices))


def _prompt_windows(engine: Engine, rows: PromptRows, n: int) -> Iterator[tuple[dict[int, EncodedPrompt], list[int]]]:
    for window in map(Subset.by_number, rows.windows(_BATCHES_PER_WINDOW * engine.settings.sampling.max_batch, n)):
        yield window, [derive_key(engine.settings.seed, "row", row) for row in window]
