"""Grouped-query softmax attention, with RoPE or with Inkling's relative positions.

TP splits the heads, and the output projection all-reduces. If the ranks outnumber the KV heads, adjacent ranks
replicate one KV head. Context parallelism splits a TP rank's heads again, only for the attention itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, KVCacheMetadata, LoraContext
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.mesh import Mesh, ParallelDims
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.kernels.attention import ScoreModifiers
from graftwork.kernels.base import Kernels
from graftwork.kernels.runtime import Runtime
from graftwork.layers.base import ShardedModule
from graftwork.layers.context_parallel import attend_by_heads, splitting_ranks
from graftwork.layers.joined import JoinedLinears
from graftwork.layers.linear import Linear, TPSplit
from graftwork.layers.norm import ColumnParallelRMSNorm, RMSNorm, UnweightedRMSNorm
from graftwork.layers.recurrent import ShortConvolution
from graftwork.layers.rotary import RopeSpec, RotaryEmbedding

KeysAndValues = tuple[Tensor, ...]  # [tokens, KV heads, head size] each, after norms and RoPE; or an empty tuple


class QueryGrowth(NamedTuple):
    """Queries are scaled by `1 + rate * log(1 + position // period)`."""

    rate: float
    period: int


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec | None
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None leaves queries and keys unnormalized
    qk_norm_zero_centered: bool = False
    qk_norm_spans_heads: bool = False  # one norm over all heads of a token, instead of one for each head
    v_norm_eps: float | None = None  # of a norm on each head's value, which has no weight
    qkv_limit: float | None = None  # queries, keys and values are clamped to this, before RoPE
    packs_qkv: bool = False  # the three projections are one weight, qkv_proj
    values_from_keys: bool = False  # there is no v_proj, and the output of k_proj serves as both
    # A layer that reuses has only q_proj, and takes the K and V of the last layer that stores and has the same window.
    kv_sharing: Literal["store", "reuse"] | None = None
    query_growth: QueryGrowth | None = None
    soft_cap: float | None = None  # of the scores
    gated: bool = False  # q_proj also gives a gate for each head's output, right after that head's query
    sinks: bool = False
    name: str = "self_attn"

    @property
    def kv_projections(self) -> tuple[str, ...]:
        return () if self.kv_sharing == "reuse" else ("k_proj",) if self.values_from_keys else ("k_proj", "v_proj")

    def kv_cache_shapes(self, tp: int) -> tuple[tuple[int, int], ...]:
        """The (heads, width) of each tensor that one token adds to a rank's KV cache."""
        return () if self.kv_sharing == "reuse" else ((max(1, self.kv_heads // tp), self.head_dim),) * 2

    def recurrent_state_bytes(self, tp: int, dtype: torch.dtype) -> int:
        """The size on one rank of the state that a sequence keeps whatever its length."""
        return 0

    def build(self, hidden_size: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return Attention(self, hidden_size, layer, mesh)

    def active_parameters(self, hidden_size: int) -> int:
        return ((2 + self.gated) * self.heads + len(self.kv_projections) * self.kv_heads) * self.head_dim * hidden_size

    def parallelism_errors(self, dims: ParallelDims) -> Iterator[str]:
        if self.heads % dims.tp:
            yield f"parallel.tp={dims.tp} does not divide the model's {self.heads} attention heads"
        if self.kv_heads % dims.tp and dims.tp % self.kv_heads:
            yield f"parallel.tp={dims.tp} neither divides nor is a multiple of the {self.kv_heads} key/value heads"
        elif self.kv_heads % dims.tp and self.packs_qkv:
            yield f"parallel.tp={dims.tp} does not divide the {self.kv_heads} key/value heads that qkv_proj packs"

    def scaled_down(self, dims: ParallelDims, toy_dims: ParallelDims) -> Self:
        kv_heads = toy_dims.tp // 2 if dims.tp > self.kv_heads else toy_heads(toy_dims)
        heads = toy_heads(toy_dims) * (2 if self.heads > self.kv_heads else 1)
        rope = self.rope and self.rope.scaled_down(3 if 2 * len(self.rope.frequencies) == self.head_dim else 2)
        toy = replace(self, heads=heads, kv_heads=kv_heads, head_dim=6, rope=rope, window=self.window and 8)
        # With random weights, a sharper softmax than the usual one would magnify rounding from layer to layer.
        scale = min(self.scale, toy.head_dim**-0.5)
        return replace(toy, scale=scale, query_growth=self.query_growth and self.query_growth._replace(period=16))


def toy_heads(toy_dims: ParallelDims) -> int:
    """For `verify`: several heads on each TP rank, which context-parallel ranks cannot split evenly."""
    return toy_dims.tp * (toy_dims.cp + 1)


def attend(
    kernels: Kernels,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: ForwardBatch,
    layer: int,
    scale: float,
    window: int | None,
    modifiers: ScoreModifiers | None,
    cp: RankGroup = SINGLE_RANK,
) -> Tensor:
    """Attend over this layer's KV cache when sampling, and over the tree of packed segments when training."""
    context = batch.context
    if isinstance(context, KVCacheMetadata):
        if modifiers is None:
            return kernels.cached_attention(q, k, v, context, layer, scale, window)
        return kernels.modified_cached_attention(q, k, v, context, layer, scale, window, modifiers)

    def over_tree(q: Tensor, k: Tensor, v: Tensor, modifiers: ScoreModifiers | None) -> Tensor:
        if modifiers is None:
            return kernels.tree_attention(q, k, v, context, scale, window)
        return kernels.modified_tree_attention(q, k, v, context, scale, window, modifiers)

    if splitting_ranks(cp, batch).size > 1:
        return attend_by_heads(over_tree, cp, q, k, v, modifiers)
    return over_tree(q, k, v, modifiers)


class Attention(ShardedModule):
    sinks: nn.Parameter
    k_proj: Linear
    v_proj: Linear

    def __init__(self, spec: AttentionSpec, hidden_size: int, layer: int, mesh: Mesh) -> None:
        """`layer` is the one whose KV cache it uses."""
        super().__init__()
        self.spec, self.layer = spec, layer
        self.tp, self.cp = mesh.tp, mesh.cp
        q_size, kv_size = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        by_head = TPSplit("column", mesh.tp)
        if spec.packs_qkv:
            blocks = q_size, kv_size, kv_size
            self.qkv_proj = Linear(hidden_size, sum(blocks), mesh, by_head._replace(blocks=blocks), spec.qkv_bias)
        else:
            kv_split = by_head._replace(replicas=mesh.tp_subgroups[max(1, mesh.tp.size // spec.kv_heads)])
            self.q_proj = Linear(hidden_size, q_size * (1 + spec.gated), mesh, by_head, spec.qkv_bias)
            for name in spec.kv_projections:
                self.add_module(name, Linear(hidden_size, kv_size, mesh, kv_split, spec.qkv_bias))
            self.joined = JoinedLinears(self.q_proj, *(getattr(self, name) for name in spec.kv_projections))
        self.o_proj = Linear(q_size, hidden_size, mesh, TPSplit("row", mesh.tp), spec.output_bias)
        self.q_norm = self._norm_after("q_proj", mesh)
        self.k_norm = self._norm_after("k_proj", mesh) if spec.kv_projections else nn.Identity()
        self.v_norm = nn.Identity() if spec.v_norm_eps is None else UnweightedRMSNorm(spec.v_norm_eps)
        if spec.rope:
            self.rotary = RotaryEmbedding(spec.rope)
        if spec.sinks:
            region = Region.full([spec.heads]).split(0, mesh.tp.rank, mesh.tp.size)
            self.add_parameter("sinks", ShardSpec(region, dp_group=mesh.dp_cp), "fp32")

    def forward(self, x: Tensor, batch: ForwardBatch, recompute: bool) -> Tensor:
        """`recompute` is ignored, because attention saves little beyond the outputs of its projections."""
        return self.with_kv(x, batch)[0]

    def with_kv(self, x: Tensor, batch: ForwardBatch, kv: KeysAndValues = ()) -> tuple[Tensor, KeysAndValues]:
        """Return the output, and the keys and values. A layer that reuses those of another is given them."""
        spec, x = self.spec, self.tp.copy_to_tp(x, batch.lora.is_sharded)
        q, *own = self._project(x, batch.lora)
        q, gate = q.unflatten(1, (-1, 2)).unbind(2) if spec.gated else (q, None)
        q = self._rotate(q, self.q_norm, batch)
        if growth := spec.query_growth:
            q = q * (1 + growth.rate * (batch.positions[:, None, None] // growth.period).log1p()).to(q.dtype)
        k, v = kv or (self._rotate(own[0], self.k_norm, batch), self.v_norm(own[-1]))
        output = self.attend(q, k, v, batch, self._score_modifiers(x, batch))
        if gate is not None:
            output = output * self.kernels.sigmoid(gate)
        return self.o_proj(output.flatten(1), batch.lora), (k, v)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch, modifiers: ScoreModifiers | None) -> Tensor:
        return attend(self.kernels, q, k, v, batch, self.layer, self.spec.scale, self.spec.window, modifiers, self.cp)

    def _norm_after(self, projection: str, mesh: Mesh) -> nn.Module:
        spec = self.spec
        if spec.qk_norm_eps is None:
            return nn.Identity()
        if spec.qk_norm_spans_heads:
            return ColumnParallelRMSNorm(getattr(self, projection).shard, spec.qk_norm_eps, mesh.tp)
        return RMSNorm(spec.head_dim, spec.qk_norm_eps, mesh, mesh.tp, spec.qk_norm_zero_centered)

    def _project(self, x: Tensor, lora: LoraContext) -> list[Tensor]:
        """The queries and any keys and values of its own, each as [tokens, heads, head size]."""
        spec = self.spec
        if spec.packs_qkv:
            outputs = list(
                self.qkv_proj(x, lora).split([size // self.tp.size for size in self.qkv_proj.split.blocks], 1)
            )
        else:
            outputs = self.joined(x, lora)
        if spec.qk_norm_spans_heads:
            outputs[:2] = self.q_norm(outputs[0]), self.k_norm(outputs[1])
        if spec.qkv_limit:
            outputs = [flat.clamp(-spec.qkv_limit, spec.qkv_limit) for flat in outputs]
        return [flat.unflatten(1, (-1, spec.head_dim)) for flat in outputs]

    def _rotate(self, heads: Tensor, norm: nn.Module, batch: ForwardBatch) -> Tensor:
        """A norm of single heads is applied here, since one kernel can do both."""
        if not isinstance(norm, RMSNorm):
            return self.rotary(heads, batch) if self.spec.rope else heads
        return self.rotary(heads, batch, norm.operands) if self.spec.rope else norm(heads)

    def _score_modifiers(self, x: Tensor, batch: ForwardBatch) -> ScoreModifiers | None:
        spec = self.spec
        if not (spec.sinks or spec.soft_cap):
            return None
        return ScoreModifiers(self.sinks if spec.sinks else None, soft_cap=spec.soft_cap)


@dataclass(frozen=True, kw_only=True)
class RelativeAttentionSpec(AttentionSpec):
    """Inkling's attention: a learned score per distance instead of RoPE, and short convolutions on keys and values."""

    relative_dim: int
    max_distance: int  # the number of distances that have a score
    conv_kernel_size: int
    log_scaling_start: int | None = None  # beyond this position, scores grow with the logarithm of the position
    log_scaling_alpha: float = 0.0

    def recurrent_state_bytes(self, tp: int, dtype: torch.dtype) -> int:
        channels = sum(heads * width for heads, width in self.kv_cache_shapes(tp))
        return (self.conv_kernel_size - 1) * channels * dtype.itemsize

    def build(self, hidden_size: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return RelativeAttention(self, hidden_size, layer, mesh)

    def active_parameters(self, hidden_size: int) -> int:
        return super().active_parameters(hidden_size) + self.heads * self.relative_dim * hidden_size

    def scaled_down(self, dims: ParallelDims, toy_dims: ParallelDims) -> Self:
        toy = super().scaled_down(dims, toy_dims)
        return replace(toy, relative_dim=3, max_distance=8, log_scaling_start=self.log_scaling_start and 16)


class RelativeAttention(Attention):
    spec: RelativeAttentionSpec

    def __init__(self, spec: RelativeAttentionSpec, hidden_size: int, layer: int, mesh: Mesh) -> None:
        super().__init__(spec, hidden_size, layer, mesh)
        self.r_proj = Linear(hidden_size, spec.heads * spec.relative_dim, mesh, TPSplit("column", mesh.tp))
        self.joined = JoinedLinears(self.q_proj, self.k_proj, self.v_proj, self.r_proj)
        self.k_sconv = ShortConvolution(self.k_proj.shard, spec.conv_kernel_size, mesh.cp)
        self.v_sconv = ShortConvolution(self.v_proj.shard, spec.conv_kernel_size, mesh.cp)
        self.rel_logits_proj = ShardedModule()
        table = ShardSpec(Region.full([spec.relative_dim, spec.max_distance]), mesh.tp, mesh.dp_cp)
        self.rel_logits_proj.add_parameter("proj", table, "fp32")

    def forward(self, x: Tensor, batch: ForwardBatch, recompute: bool) -> Tensor:
        spec = self.spec
        q, k, v, relative = self.joined(self.tp.copy_to_tp(x, batch.lora.is_sharded), batch.lora)
        k, v = self.k_sconv(k, batch), self.v_sconv(v, batch)
        q, k, v = (flat.unflatten(1, (-1, spec.head_dim)) for flat in (q, k, v))
        q = self.q_norm(q)
        relative = relative.unflatten(1, (-1, spec.relative_dim))
        if spec.log_scaling_start:
            growth = ((batch.positions[:, None, None] + 1) / spec.log_scaling_start).clamp(min=1).log()
            factor = 1 + spec.log_scaling_alpha * growth
            q, relative = (q * factor).to(x.dtype), (relative * factor).to(x.dtype)
        modifiers = ScoreModifiers(relative=relative, by_distance=cast(Tensor, self.rel_logits_proj.proj))
        return self.o_proj(self.attend(q, self.k_norm(k), v, batch, modifiers).flatten(1), batch.lora)
