"""Projections. Each owns its weight and its adapters, so nothing around it has a case for LoRA.

A weight is cast to its input's type as it is used, which lets full tuning hold fp32 weights and compute in bf16.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse
from graftwork.nn.adapter import WHOLE, LowRank
from graftwork.ops.grouped import Routes, grouped_linear
from graftwork.ops.low_rank import LowRankTerm
from graftwork.ops.runtime import GroupedKernel
from graftwork.ops.streamed_experts import StackedProjection


class Projection(nn.Module):
    def __init__(self, shape: Sequence[int], parts: Sequence[str] = ()) -> None:
        """`shape` is [out, in] or [experts, out, in]. `parts` names equal blocks of the output."""
        super().__init__()
        self.weight = nn.Parameter(torch.empty(*shape))
        self.adapters = nn.ModuleDict()  # slot -> part -> LowRank
        self.parts = tuple(parts)

    def columns(self, part: str) -> slice:
        width = self.weight.shape[-2]
        if part == WHOLE:
            return slice(0, width)
        width //= len(self.parts)
        return slice(self.parts.index(part) * width, (self.parts.index(part) + 1) * width)

    def factor_shapes(self, part: str, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        *experts, _, in_features = self.weight.shape
        columns = self.columns(part)
        return (*experts, rank, in_features), (*experts, columns.stop - columns.start, rank)

    def attach(self, slot: str, part: str, low_rank: LowRank) -> None:
        self.adapters[slot] = nn.ModuleDict(self.attached(slot) | {part: low_rank})

    def attached(self, slot: str | None) -> dict[str, LowRank]:
        if slot is None or slot not in self.adapters:
            return {}
        return cast(dict[str, LowRank], dict(self.adapters[slot].named_children()))

    def terms(self, use: AdapterUse, dtype: torch.dtype) -> list[LowRankTerm]:
        attached = self.attached(use.slot)
        return [low_rank.term(self.columns(part), dtype, use.noise) for part, low_rank in attached.items()]


class Linear(Projection):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__((out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None

    def forward(self, x: Tensor, use: AdapterUse) -> Tensor:
        y = F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))
        for term in self.terms(use, x.dtype):
            # The scale goes on the rank-r product, the smallest tensor in both directions.
            y.addmm_(F.linear(term.drop(x), term.a) * term.scale, term.b.T)
        return y


class GroupedLinear(Projection):
    """One weight an expert, applied to rows that are sorted by expert."""

    def forward(self, x: Tensor, routes: Routes, use: AdapterUse, kernel: GroupedKernel) -> Tensor:
        y = grouped_linear(x, self.weight.to(x.dtype), routes, kernel)
        for term in self.terms(use, x.dtype):
            low = grouped_linear(term.drop(x), term.a, routes, kernel) * term.scale
            y[:, term.columns] += grouped_linear(low, term.b, routes, kernel)
        return y

    def stacked(self, use: AdapterUse, dtype: torch.dtype) -> StackedProjection:
        return StackedProjection(self.weight.to(dtype), self.terms(use, dtype))
