"""Inkling's attention: no rotation, but a score for each distance, and short convolutions on keys and values."""

from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor, nn

from graftwork.batch.layout import Layout
from graftwork.nn.attention import Attention, AttentionSpec
from graftwork.nn.convolution import ShortConvolution
from graftwork.nn.linear import Linear, Split, project
from graftwork.nn.weighted import Weighted
from graftwork.ops.runtime import Runtime
from graftwork.ops.scoring import Scoring
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


@dataclass(frozen=True, kw_only=True)
class RelativeAttentionSpec(AttentionSpec):
    relative_dim: int
    reach: int  # distances that have a score
    taps: int
    sharpens_after: int | None = None  # tokens, beyond which scores grow with the logarithm of the position
    sharpening: float = 0.0

    @property
    def is_plain(self) -> bool:
        return False

    def carried_bytes(self, tp: int, dtype: torch.dtype) -> int:
        return (self.taps - 1) * sum(heads * width for heads, width in self.cached(tp)) * dtype.itemsize

    def build(self, hidden: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return RelativeAttention(self, hidden, layer, mesh)

    def active_parameters(self, hidden: int) -> int:
        return super().active_parameters(hidden) + self.heads * self.relative_dim * hidden

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        return replace(super().shrunk(degrees, to), relative_dim=3, reach=8, sharpens_after=self.sharpens_after and 16)


class RelativeAttention(Attention):
    spec: RelativeAttentionSpec

    def __init__(self, spec: RelativeAttentionSpec, hidden: int, layer: int, mesh: Mesh) -> None:
        super().__init__(spec, hidden, layer, mesh)
        self.r_proj = Linear(hidden, spec.heads * spec.relative_dim, mesh, Split("outputs", mesh.tensor))
        self.k_sconv, self.v_sconv = (ShortConvolution(self.k_proj.shard, spec.taps) for _ in range(2))
        self.rel_logits_proj = Weighted()
        table = Shard(Region.whole([spec.relative_dim, spec.reach]), mesh.tensor, mesh.data)
        self.rel_logits_proj.declare("proj", table, "exact")

    def forward(self, x: Tensor, layout: Layout, recompute: bool) -> Tensor:
        spec, projections = self.spec, (self.q_proj, self.k_proj, self.v_proj, self.r_proj)
        q, k, v, relative = project(self.ranks.enter(x), layout.adapter, *projections)
        q, k, v = (
            each.unflatten(1, (-1, spec.head_dim)) for each in (q, self.k_sconv(k, layout), self.v_sconv(v, layout))
        )
        q, relative = self.q_norm(q), relative.unflatten(1, (-1, spec.relative_dim))
        if spec.sharpens_after:
            growth = ((layout.positions[:, None, None] + 1) / spec.sharpens_after).clamp(min=1).log()
            q, relative = ((each * (1 + spec.sharpening * growth)).to(x.dtype) for each in (q, relative))
        scoring = Scoring(relative=relative, by_distance=cast(Tensor, self.rel_logits_proj.proj))
        return self.o_proj(self.attend(q, self.k_norm(k), v, layout, scoring).flatten(1), layout.adapter)
