"""One low-rank update, as kernels take it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from graftwork.batch.noise import draw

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
