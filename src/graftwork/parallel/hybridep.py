"""Dispatch through DeepEP's HybridEP, which fuses the sort by expert with the exchange.

It needs the same number of tokens on every rank, so they are padded with rows that go nowhere, and trimmed again.
Shapes: T tokens, P padded tokens, E the group's experts, H hidden, N rows that arrive here.
"""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.parallel.dispatch import Delivery
from graftwork.parallel.group import Group

_TOKEN_MULTIPLE = 64  # the kernels need 4, and older builds size their buffers in 64s
_MULTIPROCESSORS = 20


def is_installed() -> bool:
    try:
        return hasattr(import_module("deep_ep"), "HybridEPBuffer")
    except ImportError:
        return False


@cache
def _buffer(group: Group, hidden: int, experts: int) -> Any:
    """One serves all layers, and grows by itself."""
    return import_module("deep_ep").HybridEPBuffer(
        group=group.handle,
        hidden_dim=hidden,
        max_num_of_tokens_per_rank=2048,
        num_local_experts=experts,
        use_fp8=False,
        num_sms_dispatch_api=_MULTIPROCESSORS,
        num_sms_combine_api=_MULTIPROCESSORS,
    )


@dataclass
class _Trip:
    """What a dispatch leaves for its combine, and for both backward passes."""

    buffer: Any
    experts: int
    handle: Any = None
    counts: Any = None  # rows for each of this rank's experts


@dataclass(frozen=True)
class HybridEp:
    group: Group
    experts: int  # on each rank

    def __call__(self, x: Tensor, gates: Tensor, choices: Tensor, tags: Tensor | None) -> Delivery:
        assert tags is None, "the buffer carries neither dropout keys nor adapters"
        reach = self.group.size * self.experts
        extra = -(-self.group.max(len(x)) // _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE - len(x)
        columns = choices.where((choices >= 0) & (choices < reach), reach)  # a spare column takes the others

        def spread(values: Tensor) -> Tensor:
            """[T, K] -> [P, E]"""
            table = values.new_zeros(len(x), reach + 1).scatter(1, columns, values)
            return F.pad(table[:, :reach], (0, 0, 0, extra)).contiguous()

        trip = _Trip(_buffer(self.group, x.shape[1], self.experts), self.experts)
        chosen = spread(torch.ones_like(choices, dtype=torch.bool))
        rows, probabilities = _Dispatch.apply(trip, F.pad(x, (0, 0, 0, extra)), chosen, spread(gates))
        experts = torch.repeat_interleave(trip.counts.to(x.device, torch.int64), output_size=len(rows))
        return Delivery(rows, experts, probabilities, None, lambda results: _Combine.apply(trip, results)[: len(x)])


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, x: Tensor, chosen: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        ctx.trip = trip
        rows, probabilities, _, trip.counts, trip.handle = trip.buffer.dispatch_with_permute(
            hidden=x, routing_map=chosen, probs=gates, scaling_factor=None, num_of_experts_per_rank=trip.experts
        )
        return rows, probabilities

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_probabilities: Tensor) -> tuple[Tensor | None, ...]:
        dx, d_gates = ctx.trip.buffer.combine_with_unpermute(
            hidden=d_rows.contiguous(), probs=d_probabilities.contiguous(), handle=ctx.trip.handle
        )
        return None, dx, None, d_gates


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, results: Tensor) -> Tensor:
        ctx.trip, ctx.rows = trip, len(results)
        return trip.buffer.combine_with_unpermute(hidden=results.contiguous(), handle=trip.handle)[0]

    @staticmethod
    def backward(ctx: Any, d_sums: Tensor) -> tuple[None, Tensor]:
        d_results, *_ = ctx.trip.buffer.dispatch_with_permute(
            hidden=d_sums.contiguous(), scaling_factor=None, handle=ctx.trip.handle, num_permuted_tokens=ctx.rows
        )
        return None, d_results
