"""Kimi's delta attention (KDA): the delta rule with a decay for each key channel. Tensor ranks split the heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.layout import CacheUse, Layout, Segment
from graftwork.nn.delta_mixer import DeltaMixer
from graftwork.nn.linear import Linear, Split
from graftwork.nn.recompute import call
from graftwork.nn.weighted import Weighted
from graftwork.ops.norm import rms_norm
from graftwork.ops.runtime import Runtime
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


@dataclass(frozen=True)
class DeltaAttentionSpec:
    heads: int
    head_dim: int
    taps: int
    norm_eps: float
    least_log_decay: float | None = None  # with it the log-decay is a scaled sigmoid, and without it a softplus
    full_rank_gate: bool = False
    forget_gate_name: str | None = None  # of the module that holds the decay's weights, if not the block itself
    name: str = "self_attn"

    def cached(self, tp: int) -> tuple[tuple[int, int], ...]:
        return ()

    def carried_bytes(self, tp: int, dtype: torch.dtype) -> int:
        return self.heads // tp * self.head_dim * (4 * self.head_dim + 3 * (self.taps - 1) * dtype.itemsize)

    def build(self, hidden: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return DeltaAttention(self, hidden, runtime, mesh)

    def active_parameters(self, hidden: int) -> int:
        wide = self.heads * self.head_dim
        low_rank = self.head_dim * (hidden + wide)
        return hidden * (4 * wide + self.heads) + low_rank + (hidden * wide if self.full_rank_gate else low_rank)

    def layout_problems(self, degrees: Degrees) -> Iterator[str]:
        if self.heads % degrees.tp:
            yield f"parallel.tp={degrees.tp} does not divide the model's {self.heads} delta attention heads"

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        # A head's output can be near zero, where the usual epsilon would let the norm magnify rounding.
        return replace(self, heads=4 * to.tp, head_dim=6, norm_eps=0.01)


class DeltaAttention(DeltaMixer):
    def __init__(self, spec: DeltaAttentionSpec, hidden: int, runtime: Runtime, mesh: Mesh) -> None:
        wide, by_head = spec.heads * spec.head_dim, Split("outputs", mesh.tensor)

        def split(size: int, blocks: int = 1) -> Shard:
            return Shard(Region.whole([size]).cut(0, mesh.tensor.rank, mesh.tensor.size, blocks), replicas=mesh.data)

        state_shape = spec.heads // mesh.tensor.size, spec.head_dim, spec.head_dim
        super().__init__(split(3 * wide, blocks=3), spec.taps, state_shape, runtime.delta)
        self.spec, self.ranks = spec, mesh.tensor
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, wide, mesh, by_head) for _ in range(3))
        if spec.forget_gate_name:
            self.add_module(spec.forget_gate_name, Weighted())
        self._forget.f_a_proj = Linear(hidden, spec.head_dim, mesh)
        self._forget.f_b_proj = Linear(spec.head_dim, wide, mesh, by_head)
        self._forget.declare("dt_bias", split(wide), "exact")
        self._forget.declare("A_log", split(spec.heads), "exact")
        self.b_proj = Linear(hidden, spec.heads, mesh, by_head)
        if spec.full_rank_gate:
            self.g_proj = Linear(hidden, wide, mesh, by_head)
        else:
            self.g_a_proj, self.g_b_proj = (
                Linear(hidden, spec.head_dim, mesh),
                Linear(spec.head_dim, wide, mesh, by_head),
            )
        self.o_norm = Weighted()
        self.o_norm.declare("weight", Shard(Region.whole([spec.head_dim]), mesh.tensor, mesh.data), "exact")
        self.o_proj = Linear(wide, hidden, mesh, Split("inputs", mesh.tensor))

    def forward(self, x: Tensor, layout: Layout, recompute: bool) -> Tensor:
        """`recompute` covers all that lies between the projections."""
        use, entered = layout.adapter, self.ranks.enter(x)

        def low_rank(down: object, up: object) -> Tensor:
            return cast(Linear, up)(self.ranks.enter(cast(Linear, down)(x, use)), use)

        qkv = torch.cat([projection(entered, use) for projection in (self.q_proj, self.k_proj, self.v_proj)], dim=1)
        forget = low_rank(self._forget.f_a_proj, self._forget.f_b_proj)
        gate = self.g_proj(entered, use) if self.spec.full_rank_gate else low_rank(self.g_a_proj, self.g_b_proj)
        mixed = call(self._mix, qkv, forget, self.b_proj(entered, use), gate, layout.context, recompute=recompute)
        return self.o_proj(mixed, use)

    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        return convolved.unflatten(1, (3, -1, self.spec.head_dim)).unbind(1)

    def log_decay(self, forget: Tensor) -> Tensor:
        rate, least = cast(Tensor, self._forget.A_log).exp()[:, None], self.spec.least_log_decay
        forget = (forget + cast(Tensor, self._forget.dt_bias)).unflatten(1, (-1, self.spec.head_dim))
        return -rate * F.softplus(forget) if least is None else least * torch.sigmoid(rate * forget)

    @property
    def _forget(self) -> Weighted:
        return cast(Weighted, self.get_submodule(self.spec.forget_gate_name or ""))

    def _mix(
        self, qkv: Tensor, forget: Tensor, beta: Tensor, gate: Tensor, context: Sequence[Segment] | CacheUse
    ) -> Tensor:
        normed = rms_norm(self.scan((qkv, forget, beta), context).float(), self.o_norm.weight, self.spec.norm_eps)
        return (normed.flatten(1) * gate.float().sigmoid()).to(gate.dtype)
