"""Grouped-query softmax attention with rotary positions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from graftwork.batch.layout import CacheUse, Layout
from graftwork.nn.linear import Linear
from graftwork.nn.norm import RMSNorm
from graftwork.ops.attention import tree_attention
from graftwork.ops.cached_attention import cached_attention
from graftwork.ops.rotary import rotate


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

    @property
    def cached(self) -> tuple[tuple[int, int], ...]:
        """Heads and width of each tensor that a token leaves in the cache."""
        return ((self.kv_heads, self.head_dim),) * 2

    def build(self, hidden: int, layer: int) -> nn.Module:
        return Attention(self, hidden, layer)


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, hidden: int, layer: int) -> None:
        super().__init__()
        self.spec, self.layer = spec, layer
        self.q_proj = Linear(hidden, spec.heads * spec.head_dim, spec.qkv_bias)
        self.k_proj = Linear(hidden, spec.kv_heads * spec.head_dim, spec.qkv_bias)
        self.v_proj = Linear(hidden, spec.kv_heads * spec.head_dim, spec.qkv_bias)
        self.o_proj = Linear(spec.heads * spec.head_dim, hidden, spec.output_bias)
        self.q_norm, self.k_norm = (
            nn.Identity() if spec.qk_norm_eps is None else RMSNorm(spec.head_dim, spec.qk_norm_eps) for _ in range(2)
        )
        # A buffer, so that it is on the device once; it is no part of a checkpoint.
        self.frequencies = nn.Buffer(torch.tensor(spec.rope.frequencies, device="cpu"), persistent=False)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        spec = self.spec
        q, k, v = (
            projection(x, layout.adapter).unflatten(1, (-1, spec.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        angles = layout.positions[:, None, None] * self.frequencies
        cos, sin = ((wave * spec.rope.magnitude).to(x.dtype) for wave in (angles.cos(), angles.sin()))
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        if isinstance(layout.context, CacheUse):
            mixed = cached_attention(q, k, v, layout.context, self.layer, spec.scale, spec.window)
        else:
            mixed = tree_attention(q, k, v, layout.context, spec.scale, spec.window)
        return self.o_proj(mixed.flatten(1), layout.adapter)
