"""Qwen4's sparse attention: grouped-query attention over the groups of keys that a small indexer selects."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, KVCacheMetadata, LoraContext
from graftwork.distributed.mesh import Mesh, ParallelDims
from graftwork.kernels.attention import ScoreModifiers
from graftwork.kernels.blockwise_attention import longest_path
from graftwork.kernels.group_selection import GroupSelector
from graftwork.kernels.runtime import Runtime
from graftwork.layers.attention import Attention, AttentionSpec
from graftwork.layers.context_parallel import gather_indexer_keys
from graftwork.layers.linear import GateLinear
from graftwork.layers.norm import RMSNorm
from graftwork.layers.rotary import RotaryEmbedding


@dataclass(frozen=True)
class GroupIndexerSpec:
    heads: int
    head_dim: int
    group_size: int
    top_groups: int


@dataclass(frozen=True, kw_only=True)
class IndexedAttentionSpec(AttentionSpec):
    indexer: GroupIndexerSpec

    def kv_cache_shapes(self, tp: int) -> tuple[tuple[int, int], ...]:
        return *super().kv_cache_shapes(tp), (1, self.indexer.head_dim)

    def build(self, hidden_size: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return IndexedAttention(self, hidden_size, layer, mesh)

    def scaled_down(self, dims: ParallelDims, toy_dims: ParallelDims) -> Self:
        return replace(super().scaled_down(dims, toy_dims), indexer=GroupIndexerSpec(16, 6, 3, 6))


class GroupIndexer(nn.Module):
    """It gets no gradient, and every TP rank runs all of it, in fp32. The KV cache holds its keys before any norm."""

    def __init__(self, attention: IndexedAttentionSpec, hidden_size: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        assert attention.rope and attention.qk_norm_eps
        self.spec, self.layer, self.cp = attention.indexer, layer, mesh.cp
        self.rotary = RotaryEmbedding(attention.rope)
        self.index_qk_proj = GateLinear(hidden_size, (self.spec.heads + 1) * self.spec.head_dim, mesh)
        self.q_layernorm, self.k_layernorm = (
            RMSNorm(self.spec.head_dim, attention.qk_norm_eps, mesh, zero_centered=True) for _ in range(2)
        )
        for module in (self.index_qk_proj, self.q_layernorm, self.k_layernorm):
            module.storage_kinds["weight"] = "fp32_frozen"

    @torch.no_grad()
    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor | None:
        """Return the value for `ScoreModifiers.selected`, or None if every query sees all of its keys."""
        spec, context = self.spec, batch.context
        heads = self.index_qk_proj(x.float(), batch.lora.without_shard).unflatten(1, (-1, spec.head_dim))
        keys = heads[:, -1].to(x.dtype)  # rounded as in the KV cache, also in training
        if isinstance(context, KVCacheMetadata):
            keys = context.layers[self.layer][-1][0].index_copy_(0, context.slot_mapping, keys)
        if longest_path(context, x.device) < (spec.top_groups + 1) * spec.group_size:
            return None
        q = self.rotary(heads[:, :-1], batch, self.q_layernorm.operands)
        keys, own = gather_indexer_keys(self.cp, batch, keys)
        return GroupSelector(spec.group_size, spec.top_groups, self._finish_keys)(q, keys, context, own)

    def _finish_keys(self, means: Tensor) -> Tensor:
        """A group's key takes the position of its first token."""
        starts = torch.arange(means.shape[1], device=means.device).repeat(len(means)) * self.spec.group_size
        batch = ForwardBatch(starts, (), LoraContext())
        return self.rotary(means.flatten(0, 1)[:, None], batch, self.k_layernorm.operands).view_as(means)


class IndexedAttention(Attention):
    def __init__(self, spec: IndexedAttentionSpec, hidden_size: int, layer: int, mesh: Mesh) -> None:
        super().__init__(spec, hidden_size, layer, mesh)
        self.indexer = GroupIndexer(spec, hidden_size, layer, mesh)

    def _score_modifiers(self, x: Tensor, batch: ForwardBatch) -> ScoreModifiers | None:
        if self.layer not in batch.selections:
            batch.selections[self.layer] = self.indexer(x, batch)
        selected = batch.selections[self.layer]
        return None if selected is None else ScoreModifiers(selected=selected)
