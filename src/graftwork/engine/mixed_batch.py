"""Runs the examples of several adapters in shared passes, as a server does for its clients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graftwork.batch.example import Example
from graftwork.engine.adapters import AdapterRegistry
from graftwork.engine.batch_runner import BatchRunner
from graftwork.engine.losses import Loss, TableLosses, value_and_note
from graftwork.errors import UserError


class MixedExample(NamedTuple):
    """An example in a batch that several adapters share."""

    example: Example
    loss: Loss
    adapter: str


class ExampleResult(NamedTuple):
    logprobs: Tensor  # [scored targets]
    loss: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(self.logprobs.isfinite().all())


def run_mixed(
    runner: BatchRunner, registry: AdapterRegistry, batch: Sequence[MixedExample], backward: bool
) -> list[ExampleResult]:
    names, examples = list(dict.fromkeys(item.adapter for item in batch)), [item.example for item in batch]
    adapters = [registry.trainable(name) for name in names]
    if any(adapter.config.settings.lora.dropout for adapter in adapters):
        raise UserError("A mixed batch cannot have LoRA dropout. Add its adapters with dropout=0.")
    indices = [names.index(item.adapter) for item in batch]
    if backward:
        losses = TableLosses([item.loss for item in batch], examples, isolated=True)
        scores = runner.accumulate(examples, adapters, losses, 1, adapter_indices=indices).notes
    else:
        scores = runner.score(examples, adapters, adapter_indices=indices)
    results = []
    for index, (example, loss, _) in enumerate(batch):
        weights = torch.from_numpy(example.weights.ravel()[example.scored_indices()])
        value, _ = value_and_note(loss(scores[index], weights, example))
        results.append(ExampleResult(scores[index], float(value)))
        if backward and not results[-1].is_finite:
            adapters[indices[index]].zero_grad()
    return results
