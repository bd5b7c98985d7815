"""A projection's weight and LoRA terms as the kernels take them, and LoRA for rows that use different adapters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.forward_batch import LoraMapping, Memoizing
from graftwork.kernels.grouped_gemm import SortedRoutes, grouped_linear
from graftwork.kernels.quantization import QuantizedWeight
from graftwork.rng import random_bits

_LEVELS = 2**16  # an element's dropout is decided by 16 random bits, so one 64-bit number decides four elements


@dataclass(frozen=True)
class KeyedDropout:
    """Dropout whose mask depends only on each row's key, so that packing and recomputation cannot change it."""

    rate: float
    keys: Tensor  # [rows]
    first_column: int = 0  # where this rank's shard of the input starts

    def mask(self, like: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return 0 or 1 / (1 - rate) for each element of `like`, which holds the given `rows` of the input."""
        first, skipped = divmod(self.first_column, 4)
        end = skipped + like.shape[1]
        counters = torch.arange(first + 1, first + (end + 3) // 4 + 1, device=like.device)
        dropped = min(round(self.rate * _LEVELS), _LEVELS - 1)
        kept = random_bits(self.keys[rows, None], counters).view(torch.int16)[:, skipped:end] >= dropped - _LEVELS // 2
        return kept.to(like.dtype).mul_(_LEVELS / (_LEVELS - dropped))


class AdapterRows(NamedTuple):
    """In a batch that mixes adapters, the rows whose entry in `indices` [rows] is `adapter`."""

    indices: Tensor
    adapter: int


@dataclass(frozen=True)
class LoraTerm:
    """Adds `scale * (dropout(x) @ a.T) @ b.T` to the output's `columns`. The matrix `b @ a` is never formed."""

    a: Tensor  # [rank, in] or [experts, rank, in]
    b: Tensor  # [columns, rank] or [experts, columns, rank]
    scale: float
    columns: slice
    dropout: KeyedDropout | None
    rows: AdapterRows | None = None  # the only rows that it applies to. This is for kernels with `mixes_adapters`

    def apply_dropout(self, x: Tensor, rows: slice = slice(None)) -> Tensor:
        return x if self.dropout is None else x * self.dropout.mask(x, rows)

    def expand(self, experts: int) -> Self:
        """Give A and B an entry for each expert, without copying a matrix that the experts share."""
        a, b = (m if m.shape[:-2] == (experts,) else m.expand(experts, -1, -1) for m in (self.a, self.b))
        return replace(self, a=a, b=b)


def join_terms(terms: Sequence[LoraTerm], width: int) -> LoraTerm | None:
    """One term over all `width` columns that equals the sum of experts' terms without dropout. Their ranks add up."""
    if not terms:
        return None
    if len(terms) == 1 and terms[0].b.shape[1] == width:
        return terms[0]
    a, scale = torch.cat([term.a for term in terms], dim=1), terms[0].scale or 1.0
    b, first = a.new_zeros(len(a), width, a.shape[1]), 0
    for term in terms:
        last = first + term.a.shape[1]
        b[:, term.columns, first:last] = term.b if term.scale == scale else term.b * (term.scale / scale)
        first = last
    return LoraTerm(a, b, scale, slice(0, width), None)


@dataclass(frozen=True)
class ProjectionOperands:
    """A projection's base weight, dense or quantized, and its LoRA terms."""

    weight: Tensor | QuantizedWeight  # [out, in] or [experts, out, in]
    terms: Sequence[LoraTerm] = ()

    @property
    def has_dropout(self) -> bool:
        return any(term.dropout for term in self.terms)

    @property
    def trains_weight(self) -> bool:
        return isinstance(self.weight, Tensor) and self.weight.requires_grad and torch.is_grad_enabled()

    @property
    def tensors(self) -> list[Tensor | None]:
        """The tensors that autograd must see: the dense weight, then A and B of each term."""
        dense = self.weight if isinstance(self.weight, Tensor) else None
        return [dense, *(matrix for term in self.terms for matrix in (term.a, term.b))]

    def with_tensors(self, tensors: Iterator[Any]) -> Self:
        """Return a copy that takes its tensors from the iterator, in the order of `self.tensors`."""
        dense = next(tensors)
        terms = [replace(term, a=next(tensors), b=next(tensors)) for term in self.terms]
        return type(self)(self.weight if isinstance(self.weight, QuantizedWeight) else dense, terms)


def without_tensors(projections: Sequence[ProjectionOperands]) -> list[ProjectionOperands]:
    """Strip operands for storing on `ctx`. Activation checkpointing can free only what `save_for_backward` holds."""
    return [projection.with_tensors(repeat(None)) for projection in projections]


@dataclass(frozen=True)
class MultiLoraTerms(Memoizing):
    """One projection's LoRA terms for each adapter of a `LoraMapping`. The adapters may differ in rank."""

    terms: Sequence[Sequence[LoraTerm]]


def add_multi_lora(
    y: Tensor, x: Tensor, lora: MultiLoraTerms, mapping: LoraMapping, routes: SortedRoutes | None
) -> Tensor:
    """Add each row's own adapter's update to y. With `routes`, the rows are sorted by expert.

    An adapter with no rows still gets a gradient, of zero.
    """
    linears: list[Callable[[Tensor, Tensor], Tensor]] = [F.linear] * len(mapping.adapters)
    if routes is not None:
        for index, experts in enumerate(routes.experts[mapping.order, None].split(mapping.sizes)):
            own_routes = SortedRoutes.sort(experts, len(routes.ends), routes.kernel if len(experts) else "loop")
            linears[index] = partial(grouped_linear, routes=own_routes)
    by_adapter = zip(x.index_select(0, mapping.order).split(mapping.sizes), lora.terms, linears, strict=True)
    updates = [_lora_update(rows, terms, linear, y.shape[1]) for rows, terms, linear in by_adapter]
    return y.index_add(0, mapping.order, torch.cat(updates))


def _lora_update(x: Tensor, terms: Sequence[LoraTerm], linear: Callable[..., Tensor], width: int) -> Tensor:
    total = None
    for term in terms:
        update = linear(linear(x, term.a) * term.scale, term.b)
        padding = term.columns.start, width - term.columns.stop
        update = F.pad(update, padding) if any(padding) else update
        total = update if total is None else total + update
    return x.new_zeros(len(x), width) if total is None else total
