"""Qwen's gated delta net: the delta rule with one decay a head, and several value heads for each key head.

Tensor ranks split the key heads. Shapes: T tokens, G key heads, N value heads, K key width, V value width.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse, CacheUse, Layout, Segment
from graftwork.nn.delta_mixer import DeltaMixer
from graftwork.nn.linear import Linear, Split, project
from graftwork.nn.recompute import call
from graftwork.nn.weighted import Weighted
from graftwork.ops.norm import rms_norm
from graftwork.ops.runtime import Runtime
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm_eps: float
    fuses_inputs: bool  # two projections whose rows go key head by key head, in place of four
    name: str = "linear_attn"

    @property
    def qkv(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.heads * self.value_dim

    def cached(self, tp: int) -> tuple[tuple[int, int], ...]:
        return ()

    def carried_bytes(self, tp: int, dtype: torch.dtype) -> int:
        return (4 * self.heads * self.key_dim * self.value_dim + (self.taps - 1) * sum(self.qkv) * dtype.itemsize) // tp

    def build(self, hidden: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return GatedDeltaNet(self, hidden, runtime, mesh)

    def active_parameters(self, hidden: int) -> int:
        return hidden * (sum(self.qkv) + 2 * self.heads * (self.value_dim + 1))

    def layout_problems(self, degrees: Degrees) -> Iterator[str]:
        if self.key_heads % degrees.tp:
            yield f"parallel.tp={degrees.tp} does not divide the model's {self.key_heads} linear attention key heads"

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        # A head's output can be near zero, where the usual epsilon would let the norm magnify rounding.
        return replace(self, key_heads=2 * to.tp, heads=4 * to.tp, key_dim=6, value_dim=5, norm_eps=0.01)


class GatedDeltaNet(DeltaMixer):
    def __init__(self, spec: GatedDeltaNetSpec, hidden: int, runtime: Runtime, mesh: Mesh) -> None:
        ranks, values = mesh.tensor, spec.qkv[2]

        def split(*blocks: int) -> Shard:
            return Shard(Region.whole([sum(blocks)]).cut(0, ranks.rank, ranks.size, blocks), replicas=mesh.data)

        state_shape = spec.heads // ranks.size, spec.key_dim, spec.value_dim
        super().__init__(split(*spec.qkv), spec.taps, state_shape, runtime.delta)
        self.spec, self.ranks, by_head = spec, ranks, Split("outputs", ranks)
        if spec.fuses_inputs:
            self.in_proj_qkvz = Linear(hidden, sum(spec.qkv) + values, mesh, by_head)
            self.in_proj_ba = Linear(hidden, 2 * spec.heads, mesh, by_head)
        else:
            self.in_proj_qkv = Linear(hidden, sum(spec.qkv), mesh, by_head._replace(blocks=spec.qkv))
            self.in_proj_z = Linear(hidden, values, mesh, by_head)
            self.in_proj_b, self.in_proj_a = (Linear(hidden, spec.heads, mesh, by_head) for _ in range(2))
        self.declare("dt_bias", split(spec.heads), "exact")
        self.declare("A_log", split(spec.heads), "exact")
        self.norm = Weighted()
        self.norm.declare("weight", Shard(Region.whole([spec.value_dim]), ranks, mesh.data), "exact")
        self.out_proj = Linear(values, hidden, mesh, Split("inputs", ranks))

    def forward(self, x: Tensor, layout: Layout, recompute: bool) -> Tensor:
        """`recompute` covers all that lies between the projections."""
        projected = self._projected(self.ranks.enter(x), layout.adapter)
        return self.out_proj(call(self._mix, *projected, layout.context, recompute=recompute), layout.adapter)

    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        spec = self.spec
        parts = convolved.split([each // self.ranks.size for each in spec.qkv], dim=1)
        widths = spec.key_dim, spec.key_dim, spec.value_dim
        return [each.unflatten(1, (-1, width)) for each, width in zip(parts, widths, strict=True)]

    def log_decay(self, forget: Tensor) -> Tensor:
        return (-cast(Tensor, self.A_log).exp() * F.softplus(forget + cast(Tensor, self.dt_bias)))[..., None]

    def _projected(self, x: Tensor, use: AdapterUse) -> Sequence[Tensor]:
        """q, k and v side by side, the output's gate, and the logits of the write strength and of the decay."""
        spec = self.spec
        if not spec.fuses_inputs:
            return project(x, use, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        projected = project(x, use, self.in_proj_qkvz, self.in_proj_ba)
        wide, narrow = (each.unflatten(1, (spec.key_heads // self.ranks.size, -1)) for each in projected)
        widths = [each // spec.key_heads for each in (*spec.qkv, spec.qkv[2])]
        q, k, v, *others = (each.flatten(1) for each in (*wide.split(widths, dim=2), *narrow.chunk(2, dim=2)))
        return torch.cat([q, k, v], dim=1), *others

    def _mix(
        self, qkv: Tensor, gate: Tensor, beta: Tensor, forget: Tensor, context: Sequence[Segment] | CacheUse
    ) -> Tensor:
        normed = rms_norm(self.scan((qkv, forget, beta), context).float(), self.norm.weight, self.spec.norm_eps)
        return (normed.flatten(1) * F.silu(gate.float())).to(gate.dtype)
