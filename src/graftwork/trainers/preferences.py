"""Training on preferences: on pairs of answers (DPO, IPO, SimPO and ORPO), and on labelled answers (KTO).

An algorithm's loss is the entry of its name in `LOSSES`, and its options are the section of its name in the settings.
A loss tells an answer that is rejected or undesirable by its negative weights.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from graftwork.config.sections.objectives import KtoSettings, PreferenceSettings
from graftwork.config.settings import Settings
from graftwork.engine import DEFAULT_ADAPTER, START_ADAPTER, BatchResult, Engine, Example, Loss, LossUnit, examples_of
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.evaluation import ExampleRows, example_windows, summed_logprobs
from graftwork.trainers.trainer import SftTrainer

log = logging.getLogger(__name__)

Rows = Sequence[Sequence[Example]]

# Held-out rows swap answers within groups of this size. It is fixed, so that no micro-batch size changes a metric.
_KL_GROUP_ROWS = 64
_BALANCED = (2 / 3, 2)  # the weight of all desirable answers over that of all others; KTO's paper advises 1 to 4/3


class PreferenceTrainer(SftTrainer):
    """The reference, for an algorithm that has one, is the policy that the run started from."""

    def train(self) -> None:
        if isinstance(options := self.settings.preference, KtoSettings):
            rows = self.split.train
            _check_balance(islice(rows.stream(self.settings.seed, 0), len(rows)), options)
        super().train()

    def forward_backward(self, engine: Engine, rows: list[list[Example]]) -> tuple[BatchResult, Metrics]:
        loss, metrics = _loss_for(engine, [rows], DEFAULT_ADAPTER, START_ADAPTER)
        units = _loss_units(engine, rows, START_ADAPTER)
        result = engine.forward_backward(units, loss, normalizer=len(units))
        return result, {"loss": result.loss} | _margin_metrics(result.notes.values()) | metrics

    def evaluate(self, engine: Engine, rows: ExampleRows) -> Metrics:
        return preference_metrics(engine, rows)


def preference_metrics(
    engine: Engine, rows: ExampleRows, adapter: str = DEFAULT_ADAPTER, reference: str = START_ADAPTER
) -> Metrics:
    """The algorithm's loss over all of `rows` as one batch, its margins, and SFT's loss on the better answers."""
    groups = (list(group.values()) for group in rows.windows(_KL_GROUP_ROWS, lambda _: 1))
    loss, metrics = _loss_for(engine, groups, adapter, reference)
    # The SFT term is a mean over the tokens of all windows, so it is added at the end.
    sft_coef, loss = loss.options["sft_coef"], Loss(loss.name, **loss.options | {"sft_coef": 0})
    outputs, chosen_sum, chosen_tokens = [], 0.0, 0
    for window in example_windows(engine, rows):
        units = _loss_units(engine, list(window.values()), reference)
        answers = [answer for unit in units for answer in examples_of(unit)]
        scores = iter(engine.score(answers, adapter=adapter, weighted_only=True))
        for unit in units:
            logprobs = torch.cat([next(scores) for _ in examples_of(unit)])
            weights = torch.cat([torch.from_numpy(one.weights[one.weights != 0]) for one in examples_of(unit)])
            outputs.append(loss(logprobs, weights, unit))
            chosen_sum += float(logprobs[weights > 0].double().sum())
            chosen_tokens += int((weights > 0).sum())
    values, margins = zip(*outputs, strict=True)
    chosen_loss = -chosen_sum / max(chosen_tokens, 1)
    total = {"loss": float(torch.stack(values).mean()) + sft_coef * chosen_loss}
    return total | _margin_metrics(margins) | ({"chosen_loss": chosen_loss} if chosen_tokens else {}) | metrics


def _options(settings: Settings) -> PreferenceSettings:
    assert settings.preference is not None
    return settings.preference


def _margin_metrics(margins: Iterable[Tensor]) -> Metrics:
    stacked = torch.stack(list(margins))
    return {"margin": float(stacked.mean()), "accuracy": float((stacked > 0).double().mean())}


def _loss_for(engine: Engine, groups: Iterable[Rows], adapter: str, reference: str) -> tuple[Loss, Metrics]:
    """The loss for a batch that comes in `groups`, and as metrics what it takes from the batch as a whole."""
    name, options = engine.settings.algorithm, _options(engine.settings)
    if not isinstance(options, KtoSettings):
        return Loss(name, **options.model_dump()), {}
    baseline = _kl_baseline(engine, groups, adapter, reference)
    return Loss(name, **options.model_dump(), kl_baseline=baseline), {"kl_baseline": baseline}


def _loss_units(engine: Engine, rows: Rows, reference: str) -> list[LossUnit]:
    """A pair is one unit, so it stays in one micro-batch, where its prompt is computed once."""
    options = _options(engine.settings)
    if options.takes_pairs:
        rows = [(chosen, Example(rejected.tokens, -rejected.weights)) for chosen, rejected in rows]
    answers = [answer for row in rows for answer in row]
    if options.scoring_passes:
        answers = list(map(_with_reference, answers, engine.score(answers, adapter=reference, weighted_only=True)))
    return [*zip(answers[::2], answers[1::2], strict=True)] if options.takes_pairs else [*answers]


def _with_reference(answer: Example, logprobs: Tensor) -> Example:
    reference = np.zeros_like(answer.weights)
    reference[answer.weights != 0] = logprobs.numpy()
    return Example(answer.tokens, answer.weights, loss_inputs={"reference_logprobs": reference})


def _kl_baseline(engine: Engine, groups: Iterable[Rows], adapter: str, reference: str) -> float:
    """KTO's estimate of the KL divergence: the mean log-ratio of answers to other rows' prompts, and at least 0.

    It is computed before the training pass and has no gradient, so it is the same for any micro-batches and ranks.
    """
    total, count = 0.0, 0
    for rows in groups:
        if mismatched := list(_mismatched(rows, engine.config.max_length)):
            live, start = (summed_logprobs(engine, [mismatched], name)[0] for name in (adapter, reference))
            total, count = total + float((live - start).sum()), count + len(mismatched)
    return max(0.0, total / count) if count else 0.0


def _mismatched(rows: Rows, max_length: int) -> Iterator[Example]:
    """Each row's prompt, with the answers of the nearest row before it, in a circle, that has another prompt."""
    prompts = [row[0].tokens[: _prompt_length(row[0])] for row in rows]
    for index, prompt in enumerate(prompts):
        earlier = range(index - 1, index - len(rows), -1)
        for answer in next((rows[other] for other in earlier if not np.array_equal(prompts[other], prompt)), ()):
            start = _prompt_length(answer)
            tokens = np.concatenate([prompt, answer.tokens[start:]])
            is_trained = np.concatenate([np.zeros(len(prompt) - 1, bool), answer.weights[start - 1 :] != 0])
            yield Example(tokens[:max_length], is_trained[: max_length - 1])


def _prompt_length(answer: Example) -> int:
    return int(np.flatnonzero(answer.weights)[0]) + 1


def _check_balance(rows: Iterable[list[Example]], options: KtoSettings) -> None:
    labels = [answer.weights.sum() > 0 for row in rows for answer in row]
    desirable = int(np.count_nonzero(labels))
    undesirable = len(labels) - desirable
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
