"""A projection and its low-rank updates, as kernels take them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Self, cast

import torch
from torch import Tensor

from graftwork.batch.noise import draw
from graftwork.ops.compact import Compact

_LEVELS = 2**16  # each 64-bit draw decides four elements


@dataclass(frozen=True)
class Dropout:
    rate: float
    keys: Tensor  # [rows]
    first_column: int = 0  # of the whole input, where a rank has only part of it

    def mask(self, like: Tensor, rows: slice = slice(None)) -> Tensor:
        """What to multiply `like`, the input's `rows`, by: 0 or 1 / (1 - rate)."""
        first, skipped = divmod(self.first_column, 4)
        end = skipped + like.shape[1]
        bits = draw(self.keys[rows, None], torch.arange(first + 1, first + (end + 3) // 4 + 1, device=like.device))
        dropped = min(round(self.rate * _LEVELS), _LEVELS - 1)
        kept = bits.view(torch.int16)[:, skipped:end] >= dropped - _LEVELS // 2
        return kept.to(like.dtype).mul_(_LEVELS / (_LEVELS - dropped))


@dataclass(frozen=True)
class LowRankTerm:
    """Adds `scale * (dropout(x) @ a.T) @ b.T` to the output's `columns`. The product `b @ a` is never formed."""

    a: Tensor  # [rank, in] or [experts, rank, in]
    b: Tensor  # [columns, rank] or [experts, columns, rank]
    scale: float
    columns: slice
    dropout: Dropout | None

    def drop(self, x: Tensor, rows: slice = slice(None)) -> Tensor:
        return x if self.dropout is None else x * self.dropout.mask(x, rows)


@dataclass(frozen=True)
class Adapted:
    weight: Tensor | None  # [out, in] or [experts, out, in]
    terms: Sequence[LowRankTerm]
    compact: Compact | None = None  # in place of the weight. With neither, it is the updates alone

    @classmethod
    def of(cls, matrices: Tensor | Compact, terms: Sequence[LowRankTerm] = ()) -> Self:
        return cls(matrices, terms) if isinstance(matrices, Tensor) else cls(None, terms, matrices)

    @property
    def matrices(self) -> Tensor | Compact:
        return cast(Tensor, self.weight) if self.compact is None else self.compact

    @property
    def has_base(self) -> bool:
        return self.weight is not None or self.compact is not None

    @property
    def drops(self) -> bool:
        return any(term.dropout for term in self.terms)

    @property
    def trains_weight(self) -> bool:
        return self.weight is not None and self.weight.requires_grad and torch.is_grad_enabled()

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.weight, *(factor for term in self.terms for factor in (term.a, term.b))]

    def holding(self, tensors: Iterator[Any]) -> Self:
        """The same projection over the next `tensors`, which come in the order of `self.tensors`."""
        weight = next(tensors)
        return replace(
            self, weight=weight, terms=[replace(term, a=next(tensors), b=next(tensors)) for term in self.terms]
        )


def emptied(projections: Sequence[Adapted]) -> list[Adapted]:
    """For a backward pass, whose tensors are kept by `save_for_backward` alone, so that recomputation can free them."""
    return [each.holding(repeat(None)) for each in projections]
