"""A batch's forward and backward passes, a micro-batch at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graftwork.batch.packing import MicroBatch
from graftwork.config.settings import Recompute
from graftwork.errors import NotFiniteError
from graftwork.models.decoder import Decoder
from graftwork.nn.moe import Routing
from graftwork.train.losses import Loss, load_balance


@dataclass(frozen=True)
class BatchResult:
    loss: float  # the summed loss over the normalizer
    trained_tokens: int
    aux_loss: float | None  # the router's load-balancing loss, before its coefficient
    expert_load: dict[int, Tensor]  # layer -> tokens that each expert computed


def forward(
    decoder: Decoder, batch: MicroBatch, recompute: Recompute = "none", route_all: bool = False
) -> tuple[Tensor, dict[int, Routing]]:
    """The targets' log-probabilities. With `route_all`, the last layer too routes every token."""
    hidden, routings = decoder(batch.tokens, batch.layout, None if route_all else batch.outputs, recompute)
    if route_all:
        hidden = hidden.index_select(0, batch.outputs)
    return decoder.logprobs(hidden, batch.targets, batch.layout.adapter.at(batch.outputs)), routings


@torch.enable_grad()
def accumulate(
    decoder: Decoder,
    batches: Sequence[MicroBatch],
    loss: Loss,
    normalizer: float,
    recompute: Recompute,
    aux_coef: float,
) -> BatchResult:
    batch_counts = _count_routes(decoder, batches) if aux_coef and len(batches) > 1 else None
    totals = torch.zeros(2, dtype=torch.float64, device=decoder.runtime.device)  # the loss and the auxiliary loss
    load: dict[int, Tensor] = {}
    for batch in batches:
        logprobs, routings = forward(decoder, batch, recompute, route_all=bool(aux_coef))
        terms = zip(logprobs.split(batch.counts), batch.weights.split(batch.counts), batch.units, strict=True)
        objective = torch.stack([loss(*term) for term in terms]).sum() / normalizer
        totals[0] += objective.detach()
        counts = {layer: routing.counts for layer, routing in routings.items()}
        if aux_coef:
            balance = load_balance(routings, batch_counts or counts)
            totals[1] += balance.detach()
            objective = objective + aux_coef * balance
        objective.backward()
        load = add_loads(load, counts)
    mean, aux_loss = totals.tolist()
    if not math.isfinite(mean):
        raise NotFiniteError(f"The loss is not finite ({mean}).")
    tokens = sum(len(batch.weights) for batch in batches)
    return BatchResult(
        mean, tokens, aux_loss if aux_coef else None, {layer: each.cpu() for layer, each in load.items()}
    )


def add_loads(total: dict[int, Tensor], more: dict[int, Tensor]) -> dict[int, Tensor]:
    return total | {layer: counts.long() + total.get(layer, 0) for layer, counts in more.items()}


@torch.no_grad()
def _count_routes(decoder: Decoder, batches: Sequence[MicroBatch]) -> dict[int, Tensor]:
    """A pass ahead of the gradient's: each micro-batch's balancing loss needs the whole batch's counts."""
    total: dict[int, Tensor] = {}
    for batch in batches:
        routings = decoder(batch.tokens, batch.layout)[1]
        total = add_loads(total, {layer: routing.counts for layer, routing in routings.items()})
    return total
