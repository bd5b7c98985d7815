"""An adapter's factors: as plain tensors between files and models, and as parameters inside a projection."""

from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from graftwork.batch.noise import draw, key_of
from graftwork.ops.low_rank import Dropout, LowRankTerm
from graftwork.parallel.shard import Held, Shard

WHOLE = "whole"


class Site(NamedTuple):
    """Where a pair of factors acts: a projection, by its Hugging Face name, or one part of a packed one."""

    projection: str
    part: str = WHOLE

    @property
    def name(self) -> str:
        """`...experts.gate_up_proj` for the whole, `...experts.gate_proj` for its first half."""
        return self.projection if self.part == WHOLE else f"{self.projection.rpartition('.')[0]}.{self.part}"

    @property
    def parameter_names(self) -> tuple[str, str]:
        return f"{self.name}.lora_A", f"{self.name}.lora_B"


@dataclass(frozen=True)
class Factors:
    """The update `alpha / rank * b @ a`."""

    a: Tensor  # [rank, in] or [experts, rank, in]
    b: Tensor  # [out, rank] or [experts, out, rank]
    alpha: float

    @property
    def is_shared(self) -> bool:
        """One of the two has a single entry, which serves all experts."""
        return self.a.shape[:-2] != self.b.shape[:-2]

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


Adapter = dict[Site, Factors]


class LowRank(nn.Module):
    """This rank's part of one site's fp32 factors. They are cast to the compute type as they are used."""

    def __init__(
        self, site: Site, whole: Factors, shards: tuple[Shard, Shard], dropout: float, device: torch.device
    ) -> None:
        super().__init__()
        self.a, self.b = (
            nn.Parameter(shard.region.take(factor).to(device, torch.float32).contiguous())
            for factor, shard in zip((whole.a, whole.b), shards, strict=True)
        )
        self.held = Held(self.a, shards[0]), Held(self.b, shards[1])
        self.scale, self.dropout = whole.scale, dropout
        self._stream, self._first_column = key_of(site.name), shards[0].region.spans[-1][0].start

    def snapshot(self) -> Self:
        """A frozen copy."""
        other = copy(self)
        other._parameters = {}
        other.a, other.b = (nn.Parameter(each.detach().clone(), requires_grad=False) for each in (self.a, self.b))
        other.held = Held(other.a, self.held[0].shard), Held(other.b, self.held[1].shard)
        return other

    def term(self, columns: slice, dtype: torch.dtype, noise: Tensor | None) -> LowRankTerm:
        dropout = None
        if noise is not None and self.dropout:
            dropout = Dropout(self.dropout, draw(noise, self._stream), self._first_column)
        return LowRankTerm(self.a.to(dtype), self.b.to(dtype), self.scale, columns, dropout)
