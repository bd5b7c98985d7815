"""Grouped-query softmax attention with rotary positions.

Tensor ranks split the heads. Where they outnumber the key/value heads, neighbours hold copies of one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor, nn

from graftwork.batch.layout import CacheUse, Layout
from graftwork.nn.linear import Linear, Split, project
from graftwork.nn.norm import RMSNorm
from graftwork.nn.rotary import Rope, Rotary
from graftwork.nn.weighted import Weighted
from graftwork.ops.runtime import Runtime
from graftwork.ops.scored_attention import scored_cached_attention, scored_tree_attention
from graftwork.ops.scoring import Scoring
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None: queries and keys are not normalised
    qk_norm_around_one: bool = False
    gated: bool = False  # each head's query is followed by the gate of its output
    sinks: bool = False
    name: str = "self_attn"

    @property
    def is_plain(self) -> bool:
        """The fused kernels cover it."""
        return not self.sinks

    def cached(self, tp: int) -> tuple[tuple[int, int], ...]:
        """Heads and width of each tensor that a token leaves in a rank's cache."""
        return ((max(1, self.kv_heads // tp), self.head_dim),) * 2

    def carried_bytes(self, tp: int, dtype: torch.dtype) -> int:
        """What a whole sequence leaves there, whatever its length."""
        return 0

    def build(self, hidden: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return Attention(self, hidden, layer, mesh)

    def active_parameters(self, hidden: int) -> int:
        return ((2 + self.gated) * self.heads + 2 * self.kv_heads) * self.head_dim * hidden

    def layout_problems(self, degrees: Degrees) -> Iterator[str]:
        if self.heads % degrees.tp:
            yield f"parallel.tp={degrees.tp} does not divide the model's {self.heads} attention heads"
        if self.kv_heads % degrees.tp and degrees.tp % self.kv_heads:
            yield f"parallel.tp={degrees.tp} neither divides nor is a multiple of the {self.kv_heads} key/value heads"

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        kv_heads = to.tp // 2 if degrees.tp > self.kv_heads else 2 * to.tp
        heads = 2 * to.tp * (2 if self.heads > self.kv_heads else 1)
        rope = self.rope and self.rope.shrunk(3 if 2 * len(self.rope.frequencies) == self.head_dim else 2)
        return replace(self, heads=heads, kv_heads=kv_heads, head_dim=6, rope=rope, window=self.window and 8)


class Attention(Weighted):
    def __init__(self, spec: AttentionSpec, hidden: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.layer, self.ranks = spec, layer, mesh.tensor
        keys = Split("outputs", mesh.tensor, copies=mesh.runs[max(1, mesh.tensor.size // spec.kv_heads)])
        queries = spec.heads * spec.head_dim * (1 + spec.gated)
        self.q_proj = Linear(hidden, queries, mesh, Split("outputs", mesh.tensor), spec.qkv_bias)
        self.k_proj = Linear(hidden, spec.kv_heads * spec.head_dim, mesh, keys, spec.qkv_bias)
        self.v_proj = Linear(hidden, spec.kv_heads * spec.head_dim, mesh, keys, spec.qkv_bias)
        self.o_proj = Linear(spec.heads * spec.head_dim, hidden, mesh, Split("inputs", mesh.tensor), spec.output_bias)
        eps, around_one = spec.qk_norm_eps, spec.qk_norm_around_one
        self.q_norm, self.k_norm = (
            nn.Identity() if eps is None else RMSNorm(spec.head_dim, eps, mesh, mesh.tensor, around_one)
            for _ in range(2)
        )
        if spec.rope:
            self.rotary = Rotary(spec.rope)
        if spec.sinks:
            region = Region.whole([spec.heads]).cut(0, mesh.tensor.rank, mesh.tensor.size)
            self.declare("sinks", Shard(region, replicas=mesh.data), "exact")

    def forward(self, x: Tensor, layout: Layout, recompute: bool) -> Tensor:
        """It keeps little beyond what its projections give, so `recompute` has nothing to cover."""
        spec = self.spec
        projected = project(self.ranks.enter(x), layout.adapter, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (each.unflatten(1, (-1, spec.head_dim)) for each in projected)
        q, gate = q.unflatten(1, (-1, 2)).unbind(2) if spec.gated else (q, None)
        q, k = self.rotary(self.q_norm(q), layout), self.rotary(self.k_norm(k), layout)
        mixed = self.attend(q, k, v, layout, Scoring(cast(Tensor, self.sinks)) if spec.sinks else None)
        return self.o_proj((mixed if gate is None else mixed * gate.sigmoid()).flatten(1), layout.adapter)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring | None) -> Tensor:
        context, rule = layout.context, (self.spec.scale, self.spec.window)
        if isinstance(context, CacheUse):
            if scoring is None:
                return self.kernels.cached_attention(q, k, v, context, self.layer, *rule)
            return scored_cached_attention(q, k, v, context, self.layer, *rule, scoring)
        if scoring is None:
            return self.kernels.tree_attention(q, k, v, context, *rule)
        return scored_tree_attention(q, k, v, context, *rule, scoring)
