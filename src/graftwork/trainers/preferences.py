"""Training on preferences: on pairs of answers (DPO, IPO, SimPO and ORPO), and on labelled answers (KTO).

An algorithm's loss is the entry of its name in `LOSSES`, and its options are the section of its name in the settings.
A loss tells an answer that is rejected or undesirable by its negative weights.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.config.sections.objectives import KtoSettings, PreferenceSettings
from graftwork.config.settings import Settings
from graftwork.distributed.parallel_state import get_world_group
from graftwork.distributed.shared_work import sum_over
from graftwork.engine import (
    DEFAULT_ADAPTER,
    START_ADAPTER,
    Engine,
    Example,
    IndexedRows,
    LocalBatch,
    Loss,
    LossUnit,
    examples_of,
)
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.evaluation import ExampleRows, example_windows, summed_logprobs, with_reference
from graftwork.trainers.splits import LazyRows
from graftwork.trainers.trainer import BatchOutcome, SftTrainer

log = logging.getLogger(__name__)

Rows = IndexedRows[Sequence[Example]]

# Held-out rows swap answers within groups of this size. It is fixed, so that no micro-batch size changes a metric.
_KL_GROUP_ROWS = 64
_BALANCED = (2 / 3, 2)  # the weight of all desirable answers over that of all others; KTO's paper advises 1 to 4/3


class PreferenceTrainer(SftTrainer):
    """The reference, for an algorithm that has one, is the policy that the run started from."""

    def train(self) -> None:
        if isinstance(options := self.settings.preference, KtoSettings):
            rows = self.split.train
            _check_balance(LazyRows(rows.reader(self.settings.seed), range(len(rows))), options)
        super().train()

    def forward_backward(self, engine: Engine, rows: LazyRows[list[Example]]) -> BatchOutcome:
        loss, metrics = _loss_for(engine, [rows], DEFAULT_ADAPTER, START_ADAPTER)
        own = _own_units(engine, rows, START_ADAPTER)
        result = engine.forward_backward(own, loss, normalizer=engine.replicas.sum(len(own))[0])
        return own, result, {"loss": result.loss} | _margin_metrics(engine, list(result.notes.values())) | metrics

    def evaluate(self, engine: Engine, rows: ExampleRows) -> Metrics:
        return preference_metrics(engine, rows)


def preference_metrics(
    engine: Engine, rows: ExampleRows, adapter: str = DEFAULT_ADAPTER, reference: str = START_ADAPTER
) -> Metrics:
    """The algorithm's loss over all of `rows` as one batch, its margins, and SFT's loss on the better answers."""
    loss, metrics = _loss_for(engine, rows.windows(_KL_GROUP_ROWS, 1), adapter, reference)
    # The SFT term is a mean over the tokens of all windows, so it is added at the end.
    sft_coef, loss = loss.options["sft_coef"], Loss(loss.name, **loss.options | {"sft_coef": 0})
    margins, total, chosen_sum, chosen_tokens = [], 0.0, 0.0, 0.0
    for window in example_windows(engine, rows):
        units = _own_units(engine, window, reference)
        scores = iter(engine.score(_answers_of(units), adapter=adapter, weighted_only=True))
        for unit in units:
            logprobs = torch.cat([next(scores) for _ in examples_of(unit)])
            weights = torch.cat([torch.from_numpy(one.weights[one.weights != 0]) for one in examples_of(unit)])
            value, margin = loss(logprobs, weights, unit)
            margins.append(margin)
            total += float(value)
            chosen_sum += float(logprobs[weights > 0].double().sum())
            chosen_tokens += int((weights > 0).sum())
    total, count, chosen_sum, chosen_tokens = engine.replicas.sum(total, len(margins), chosen_sum, chosen_tokens)
    chosen = {"chosen_loss": -chosen_sum / chosen_tokens} if chosen_tokens else {}
    mean = {"loss": total / count + sft_coef * chosen.get("chosen_loss", 0)}
    return mean | _margin_metrics(engine, margins) | chosen | metrics


def _options(settings: Settings) -> PreferenceSettings:
    assert settings.preference is not None
    return settings.preference


def _margin_metrics(engine: Engine, own_margins: list[Tensor]) -> Metrics:
    margins = torch.stack(own_margins).double() if own_margins else torch.zeros(0)
    total, right, count = engine.replicas.sum(float(margins.sum()), int((margins > 0).sum()), len(margins))
    return {"margin": total / count, "accuracy": right / count}


def _loss_for(engine: Engine, groups: Iterable[Rows], adapter: str, reference: str) -> tuple[Loss, Metrics]:
    """The loss for a batch that comes in `groups`, and as metrics what it takes from the batch as a whole."""
    name, options = engine.settings.algorithm, _options(engine.settings)
    if not isinstance(options, KtoSettings):
        return Loss(name, **options.model_dump()), {}
    baseline = _kl_baseline(engine, groups, adapter, reference)
    return Loss(name, **options.model_dump(), kl_baseline=baseline), {"kl_baseline": baseline}


def _own_units(engine: Engine, rows: Rows, reference: str) -> LocalBatch[LossUnit]:
    """A pair is one unit, so it stays in one micro-batch, where its prompt is computed once."""
    options = _options(engine.settings)
    own = engine.replicas.share(LazyRows.mapping(lambda row: [tuple(row)] if options.takes_pairs else row, rows))
    answers = _answers_of(own)
    if options.takes_pairs:
        answers[1::2] = [Example(rejected.tokens, -rejected.weights) for rejected in answers[1::2]]
    if options.scoring_passes:
        answers = with_reference(engine, answers, reference)
    return LocalBatch(zip(answers[::2], answers[1::2], strict=True) if options.takes_pairs else answers)


def _answers_of(units: Iterable[LossUnit]) -> LocalBatch[Example]:
    return LocalBatch(answer for unit in units for answer in examples_of(unit))


def _kl_baseline(engine: Engine, groups: Iterable[Rows], adapter: str, reference: str) -> float:
    """KTO's estimate of the KL divergence: the mean log-ratio of answers to other rows' prompts, and at least 0.

    It is computed before the training pass and has no gradient, so it is the same for any micro-batches and ranks.
    """
    total = count = 0.0
    for rows in groups:
        numbers = range(len(rows))
        mismatched = partial(_mismatched, LazyRows(cache(rows.__getitem__), numbers), engine.config.max_length)
        own = engine.replicas.share(LazyRows(mismatched, numbers))
        if engine.replicas.sum(len(own))[0]:
            live, start = (summed_logprobs(engine, own, name) for name in (adapter, reference))
            total, count = total + float((live - start).sum()), count + len(own)
    total, count = engine.replicas.sum(total, count)
    return max(0.0, total / count) if count else 0.0


def _mismatched(rows: Rows, max_length: int, index: int) -> Iterator[Example]:
    """A row's prompt, with the answers of the nearest row before it, in a circle, that has another prompt."""
    prompt, earlier = _prompt(rows[index][0]), (rows[other] for other in range(index - 1, index - len(rows), -1))
    for answer in next((row for row in earlier if not np.array_equal(_prompt(row[0]), prompt)), ()):
        start = len(_prompt(answer))
        tokens = np.concatenate([prompt, answer.tokens[start:]])
        is_trained = np.concatenate([np.zeros(len(prompt) - 1, bool), answer.weights[start - 1 :] != 0])
        yield Example(tokens[:max_length], is_trained[: max_length - 1])


def _prompt(answer: Example) -> NDArray[np.int64]:
    return answer.tokens[: (answer.weights != 0).argmax() + 1]


def _check_balance(rows: Rows, options: KtoSettings) -> None:
    world = get_world_group()
    labels = [answer.weights.sum() > 0 for index in world.shard_range(len(rows)) for answer in rows[index]]
    desirable, undesirable = map(int, sum_over(world, labels.count(True), labels.count(False)))
    counts = f"The training rows have {desirable:,} desirable and {undesirable:,} undesirable answers"
    if not (desirable and undesirable):
        log.warning("%s, so KTO has nothing to tell apart. Check the labels.", counts)
        return
    ratio = desirable * options.desirable_weight / (undesirable * options.undesirable_weight)
    if _BALANCED[0] <= ratio <= _BALANCED[1]:
        log.info("%s.", counts)
    elif ratio < 1:
        log.warning("%s. To balance them, set kto.desirable_weight=%.3g.", counts, options.desirable_weight / ratio)
    else:
        log.warning("%s. To balance them, set kto.undesirable_weight=%.3g.", counts, options.undesirable_weight * ratio)
