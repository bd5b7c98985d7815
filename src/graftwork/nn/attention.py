"""Grouped-query softmax attention with rotary positions.

Tensor ranks split the heads. Where they outnumber the key/value heads, neighbours hold copies of one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from graftwork.batch.layout import CacheUse, Layout
from graftwork.nn.linear import Linear, Split, project
from graftwork.nn.norm import RMSNorm
from graftwork.ops.runtime import Runtime
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.mesh import Mesh


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each of a head's pairs
    magnitude: float = 1.0


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None: queries and keys are not normalised
    name: str = "self_attn"

    def cached(self, tp: int) -> tuple[tuple[int, int], ...]:
        """Heads and width of each tensor that a token leaves in a rank's cache."""
        return ((max(1, self.kv_heads // tp), self.head_dim),) * 2

    def carried_bytes(self, tp: int, dtype: torch.dtype) -> int:
        """What a whole sequence leaves there, whatever its length."""
        return 0

    def build(self, hidden: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return Attention(self, hidden, layer, mesh)

    def active_parameters(self, hidden: int) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_dim * hidden

    def layout_problems(self, degrees: Degrees) -> Iterator[str]:
        if self.heads % degrees.tp:
            yield f"parallel.tp={degrees.tp} does not divide the model's {self.heads} attention heads"
        if self.kv_heads % degrees.tp and degrees.tp % self.kv_heads:
            yield f"parallel.tp={degrees.tp} neither divides nor is a multiple of the {self.kv_heads} key/value heads"

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        kv_heads = to.tp // 2 if degrees.tp > self.kv_heads else 2 * to.tp
        heads = 2 * to.tp * (2 if self.heads > self.kv_heads else 1)
        rope = replace(self.rope, frequencies=(self.rope.frequencies * 3)[:3])
        return replace(self, heads=heads, kv_heads=kv_heads, head_dim=6, rope=rope, window=self.window and 8)


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, hidden: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.layer, self.ranks = spec, layer, mesh.tensor
        keys = Split("outputs", mesh.tensor, copies=mesh.runs[max(1, mesh.tensor.size // spec.kv_heads)])
        self.q_proj = Linear(hidden, spec.heads * spec.head_dim, mesh, Split("outputs", mesh.tensor), spec.qkv_bias)
        self.k_proj = Linear(hidden, spec.kv_heads * spec.head_dim, mesh, keys, spec.qkv_bias)
        self.v_proj = Linear(hidden, spec.kv_heads * spec.head_dim, mesh, keys, spec.qkv_bias)
        self.o_proj = Linear(spec.heads * spec.head_dim, hidden, mesh, Split("inputs", mesh.tensor), spec.output_bias)
        self.q_norm, self.k_norm = (
            nn.Identity() if spec.qk_norm_eps is None else RMSNorm(spec.head_dim, spec.qk_norm_eps, mesh, mesh.tensor)
            for _ in range(2)
        )
        # A buffer, so that it is on the device once; it is no part of a checkpoint.
        self.frequencies = nn.Buffer(torch.tensor(spec.rope.frequencies, device="cpu"), persistent=False)

    def forward(self, x: Tensor, layout: Layout, recompute: bool) -> Tensor:
        """It keeps little beyond what its projections give, so `recompute` has nothing to cover."""
        spec, kernels = self.spec, self.o_proj.kernels
        projected = project(self.ranks.enter(x), layout.adapter, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (each.unflatten(1, (-1, spec.head_dim)) for each in projected)
        cos, sin = layout.shared(spec.rope, lambda: self._waves(layout.positions, x.dtype))
        q, k = kernels.rotate(self.q_norm(q), cos, sin), kernels.rotate(self.k_norm(k), cos, sin)
        if isinstance(layout.context, CacheUse):
            mixed = kernels.cached_attention(q, k, v, layout.context, self.layer, spec.scale, spec.window)
        else:
            mixed = kernels.tree_attention(q, k, v, layout.context, spec.scale, spec.window)
        return self.o_proj(mixed.flatten(1), layout.adapter)

    def _waves(self, positions: Tensor, dtype: torch.dtype) -> list[Tensor]:
        angles = positions[:, None, None] * self.frequencies
        return [(wave * self.spec.rope.magnitude).to(dtype) for wave in (angles.cos(), angles.sin())]
