"""An adapter's factors: as plain tensors between files and models, and as parameters inside a projection."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from graftwork.batch.noise import draw, key_of
from graftwork.ops.low_rank import Dropout, LowRankTerm

WHOLE = "whole"


class Site(NamedTuple):
    """Where a pair of factors acts: a projection, by its Hugging Face name, or one part of a packed one."""

    projection: str
    part: str = WHOLE

    @property
    def name(self) -> str:
        """`...experts.gate_up_proj` for the whole, `...experts.gate_proj` for its first half."""
        return self.projection if self.part == WHOLE else f"{self.projection.rpartition('.')[0]}.{self.part}"


@dataclass(frozen=True)
class Factors:
    """The update `alpha / rank * b @ a`."""

    a: Tensor  # [rank, in] or [experts, rank, in]
    b: Tensor  # [out, rank] or [experts, out, rank]
    alpha: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


Adapter = dict[Site, Factors]


class LowRank(nn.Module):
    """One site's fp32 factors. They are cast to the compute type as they are used."""

    def __init__(self, site: Site, factors: Factors, dropout: float, device: torch.device) -> None:
        super().__init__()
        self.a = nn.Parameter(factors.a.to(device, torch.float32).contiguous())
        self.b = nn.Parameter(factors.b.to(device, torch.float32).contiguous())
        self.alpha, self.dropout = factors.alpha, dropout
        self._stream = key_of(site.name)

    @property
    def factors(self) -> Factors:
        return Factors(self.a, self.b, self.alpha)

    def term(self, columns: slice, dtype: torch.dtype, noise: Tensor | None) -> LowRankTerm:
        dropout = Dropout(self.dropout, draw(noise, self._stream)) if noise is not None and self.dropout else None
        return LowRankTerm(self.a.to(dtype), self.b.to(dtype), self.factors.scale, columns, dropout)
