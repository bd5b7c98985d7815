"""Multi-head latent attention (MLA), and the indexer that makes it sparse.

Keys and values are expanded from one short latent vector per token, and the KV cache holds only that vector. A decoding
step never expands it, but absorbs the expansion into the query and the output. Each key has a part of its own
("nope") and a part that all heads share, which alone gets RoPE. TP splits the heads, and every rank computes the whole
latent.

Absorbing rounds differently from expanding. So under `batch_invariant` the cache holds the expanded keys and values.

Shapes: T tokens, B decoded tokens, N heads, R kv_lora_rank, S qk_rope_head_dim, P qk_nope_head_dim, V v_head_dim.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, KVCacheMetadata, LoraContext
from graftwork.distributed.mesh import Mesh, ParallelDims
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.kernels.attention import ScoreModifiers
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.blockwise_attention import longest_path, select_top_keys
from graftwork.kernels.runtime import Runtime
from graftwork.layers.attention import attend, toy_heads
from graftwork.layers.base import ShardedModule
from graftwork.layers.context_parallel import gather_indexer_keys
from graftwork.layers.linear import GateLinear, Linear, TPSplit
from graftwork.layers.norm import RMSNorm
from graftwork.layers.rotary import RopeSpec, RotaryEmbedding

_NORM_EPS = 1e-6  # for the norms in this file, whatever the config's rms_norm_eps is


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    head_dim: int
    top_k: int
    rope: RopeSpec


class Indexer(nn.Module):
    """Selects the keys that each query sees. It gets no gradient, and every TP rank runs all of it, in fp32."""

    def __init__(self, spec: IndexerSpec, hidden_size: int, q_lora_rank: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.layer, self.cp = spec, layer, mesh.cp
        self.rotary = RotaryEmbedding(spec.rope)
        self.wq_b = GateLinear(q_lora_rank, spec.heads * spec.head_dim, mesh)
        self.wk = GateLinear(hidden_size, spec.head_dim, mesh)
        self.weights_proj = GateLinear(hidden_size, spec.heads, mesh)
        for projection in (self.wq_b, self.wk, self.weights_proj):
            projection.storage_kinds["weight"] = "fp32_frozen"
        self.k_norm = ShardedModule()
        for name in ("weight", "bias"):
            self.k_norm.add_parameter(name, ShardSpec(Region.full([spec.head_dim]), dp_group=mesh.dp_cp), "fp32_frozen")

    @torch.no_grad()
    def forward(self, x: Tensor, q_input: Tensor, batch: ForwardBatch) -> Tensor | None:
        """Return the value for `ScoreModifiers.selected`, or None if no sequence is longer than `top_k`."""
        spec, context = self.spec, batch.context
        x_fp32, lora = x.float(), batch.lora.without_shard
        keys = self.wk(x_fp32, lora)
        keys = F.layer_norm(keys, [spec.head_dim], self.k_norm.weight, cast(Tensor, self.k_norm.bias), _NORM_EPS)
        keys = self.rotary(keys[:, None], batch)[:, 0].to(x.dtype)  # rounded as in the KV cache, also in training
        if isinstance(context, KVCacheMetadata):
            keys = context.layers[self.layer][-1][0].index_copy_(0, context.slot_mapping, keys)
        if longest_path(context, x.device) <= spec.top_k:
            return None
        q = self.rotary(self.wq_b(q_input.float(), lora).unflatten(1, (-1, spec.head_dim)), batch)
        keys, own = gather_indexer_keys(self.cp, batch, keys)
        return select_top_keys(q, self.weights_proj(x_fp32, lora), keys, context, spec.top_k, own)


@dataclass(frozen=True)
class LatentAttentionSpec:
    heads: int
    q_lora_rank: int | None  # None projects the queries straight from the hidden state
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    gated: bool = False
    bias: bool = False
    rope: RopeSpec | None = None
    scale_multiplier: float = 1.0  # of the softmax scale
    indexer: IndexerSpec | None = None
    reuses_selection: bool = False  # the layer has no indexer, and sees the keys that the previous layer saw
    name: str = "self_attn"
    caches_expanded: bool = False  # the KV cache holds each head's key and value, and not the latent

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    def kv_cache_shapes(self, tp: int) -> tuple[tuple[int, int], ...]:
        shapes = [(1, self.kv_lora_rank + self.qk_rope_head_dim)]
        if self.caches_expanded:
            shapes = [(self.heads // tp, self.qk_head_dim), (self.heads // tp, self.v_head_dim)]
        return (*shapes, (1, self.indexer.head_dim)) if self.indexer else tuple(shapes)

    def recurrent_state_bytes(self, tp: int, dtype: torch.dtype) -> int:
        return 0

    def build(self, hidden_size: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return LatentAttention(self, hidden_size, layer, mesh)

    def active_parameters(self, hidden_size: int) -> int:
        q = self.heads * self.qk_head_dim * (self.q_lora_rank or hidden_size) + hidden_size * (self.q_lora_rank or 0)
        kv_a = hidden_size * (self.kv_lora_rank + self.qk_rope_head_dim)
        kv_b = self.kv_lora_rank * self.heads * (self.qk_nope_head_dim + self.v_head_dim)
        return q + kv_a + kv_b + (1 + self.gated) * hidden_size * self.heads * self.v_head_dim

    def parallelism_errors(self, dims: ParallelDims) -> Iterator[str]:
        if self.heads % dims.tp:
            yield f"parallel.tp={dims.tp} does not divide the model's {self.heads} attention heads"

    def scaled_down(self, dims: ParallelDims, toy_dims: ParallelDims) -> Self:
        toy = replace(
            self, heads=toy_heads(toy_dims), kv_lora_rank=7, qk_nope_head_dim=6, qk_rope_head_dim=4, v_head_dim=5
        )
        rope = self.rope and self.rope.scaled_down(2)
        indexer = self.indexer and IndexerSpec(8, 6, 16, self.indexer.rope.scaled_down(2))
        return replace(toy, q_lora_rank=self.q_lora_rank and 9, rope=rope, indexer=indexer)


class LatentAttention(ShardedModule):
    def __init__(self, spec: LatentAttentionSpec, hidden_size: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.layer = spec, layer
        self.tp, self.cp = mesh.tp, mesh.cp
        self.scale = spec.scale_multiplier * spec.qk_head_dim**-0.5
        self.rotary = spec.rope and RotaryEmbedding(spec.rope)
        by_head = TPSplit("column", mesh.tp)
        if spec.q_lora_rank:
            self.q_a_proj = Linear(hidden_size, spec.q_lora_rank, mesh, bias=spec.bias)
            self.q_a_layernorm = RMSNorm(spec.q_lora_rank, _NORM_EPS, mesh)
            self.q_b_proj = Linear(spec.q_lora_rank, spec.heads * spec.qk_head_dim, mesh, by_head)
        else:
            self.q_proj = Linear(hidden_size, spec.heads * spec.qk_head_dim, mesh, by_head)
        self.kv_a_proj_with_mqa = Linear(hidden_size, spec.kv_lora_rank + spec.qk_rope_head_dim, mesh, bias=spec.bias)
        self.kv_a_layernorm = RMSNorm(spec.kv_lora_rank, _NORM_EPS, mesh)
        kv_size = spec.heads * (spec.qk_nope_head_dim + spec.v_head_dim)
        self.kv_b_proj = Linear(spec.kv_lora_rank, kv_size, mesh, by_head)
        if spec.gated:
            self.g_proj = Linear(hidden_size, spec.heads * spec.v_head_dim, mesh, by_head)
        self.o_proj = Linear(spec.heads * spec.v_head_dim, hidden_size, mesh, TPSplit("row", mesh.tp), spec.bias)
        if spec.indexer and spec.q_lora_rank:
            self.indexer = Indexer(spec.indexer, hidden_size, spec.q_lora_rank, layer, mesh)

    def forward(self, x: Tensor, batch: ForwardBatch, recompute: bool) -> Tensor:
        """`recompute` applies to the expansion of the latents and to the attention."""
        spec, lora = self.spec, batch.lora
        to_tp = partial(self.tp.copy_to_tp, is_sharded=lora.is_sharded)
        x_tp = to_tp(x) if spec.gated or spec.indexer or not spec.q_lora_rank else x  # otherwise nothing reads it
        q_input = to_tp(self.q_a_layernorm(self.q_a_proj(x, lora))) if spec.q_lora_rank else x_tp
        kv_latent, k_rope = self.kv_a_proj_with_mqa(x, lora).split([spec.kv_lora_rank, spec.qk_rope_head_dim], dim=1)
        if self.rotary:
            k_rope = self.rotary(k_rope[:, None], batch.of_shard)[:, 0]
        latents = to_tp(torch.cat([self.kv_a_layernorm(kv_latent), k_rope], dim=1))  # [T, R + S]
        selection = self._select_keys(x_tp, q_input, batch)
        if isinstance(batch.context, KVCacheMetadata) and not spec.caches_expanded:
            output = self._attend_cached(self._queries(q_input, batch), latents, batch.context, lora, selection)
        else:
            output = maybe_checkpoint(self._attend_expanded, q_input, latents, batch, selection, recompute=recompute)
        return self.o_proj(output * self.kernels.sigmoid(self.g_proj(x_tp, lora)) if spec.gated else output, lora)

    def _select_keys(self, x: Tensor, q_input: Tensor, batch: ForwardBatch) -> ScoreModifiers | None:
        if self.spec.reuses_selection:
            batch.selections[self.layer] = batch.selections[self.layer - 1]
        elif self.spec.indexer and self.layer not in batch.selections:
            batch.selections[self.layer] = self.indexer(x, q_input, batch)
        selected = batch.selections.get(self.layer)
        return None if selected is None else ScoreModifiers(selected=selected)

    def _attend_expanded(
        self, q_input: Tensor, latents: Tensor, batch: ForwardBatch, selection: ScoreModifiers | None
    ) -> Tensor:
        k, v = self._expand_kv(latents, batch.lora)
        q = self._queries(q_input, batch)
        return attend(self.kernels, q, k, v, batch, self.layer, self.scale, None, selection, self.cp).flatten(1)

    def _attend_cached(
        self, q: Tensor, latents: Tensor, cache: KVCacheMetadata, lora: LoraContext, selection: ScoreModifiers | None
    ) -> Tensor:
        kv_cache = cache.layers[self.layer][0].index_copy_(1, cache.slot_mapping, latents[None])  # [1, slots, R + S]
        outputs, start = [], 0
        for length, slots in cache.prefills:
            # On a GPU, reading which adapter the prompt uses would wait for the device.
            prompt_lora = lora.for_row(start) if q.is_cpu else lora.select(torch.full_like(slots, start))
            k, v = self._expand_kv(kv_cache[0, slots], prompt_lora)
            rows = slice(start, start + length)
            outputs += self.kernels.path_attention(q[rows], k, v, self.scale, selection and selection.for_rows(rows))
            start += length
        if cache.decodes:
            outputs.append(self._decode(q[start:], kv_cache, cache, lora.select(slice(start, None)), selection))
        return torch.cat(outputs).flatten(1)

    def _decode(
        self, q: Tensor, kv_cache: Tensor, cache: KVCacheMetadata, lora: LoraContext, selection: ScoreModifiers | None
    ) -> Tensor:
        """Absorb `kv_b_proj` and its adapters, so that all heads use the cached latents as keys and as values."""
        spec, mapping = self.spec, lora.mapping
        terms = [  # with several adapters, each one's scale is zero on the rows of the others
            (term, (mapping.adapter_indices == index)[:, None].to(q.dtype) * term.scale if mapping else term.scale)
            for index, adapter in enumerate(lora.adapters)
            for term in self.kv_b_proj.lora_terms(LoraContext(adapter), q.dtype)
        ]

        def by_head(matrix: Tensor) -> Sequence[Tensor]:
            """[N (P + V), width] -> [N, P, width] and [N, V, width]"""
            return matrix.unflatten(0, (q.shape[1], -1)).split([spec.qk_nope_head_dim, spec.v_head_dim], dim=1)

        q_nope, q_rope = q.transpose(0, 1).split([spec.qk_nope_head_dim, spec.qk_rope_head_dim], dim=2)
        factors = None  # DoRA's, of the keys and of the values, each [N, width, B]
        if any(map(self.kv_b_proj.needs_own_code, lora.adapters)):
            ones = q.new_ones(len(q), self.kv_b_proj.shard.region.local_shape[0], dtype=torch.float32)
            factors = by_head(self.kv_b_proj.apply_variants(ones, ones, lora).T)
            q_nope = (q_nope * factors[0].mT).to(q.dtype)
        k_weight, v_weight = by_head(self.kv_b_proj.dense_weight(q.dtype))
        absorbed = q_nope @ k_weight  # [N, B, R]
        for term, scale in terms:
            absorbed += (q_nope @ by_head(term.b)[0] * scale) @ term.a
        queries = torch.cat([absorbed, q_rope], dim=2).transpose(0, 1)  # [B, N, R + S]
        block_queries = queries.split([len(block.cells) for block in cache.decodes])
        v_cache, decode = kv_cache[..., : spec.kv_lora_rank], self.kernels.decode_attention
        outputs = [
            decode(query, kv_cache, v_cache, block, self.scale, None, selection and selection.for_rows(rows))
            for query, block, rows in zip(block_queries, cache.decodes, cache.rows[1:], strict=True)
        ]
        attended = torch.cat(outputs).transpose(0, 1)  # [N, B, R]
        values = attended @ v_weight.mT  # [N, B, V]
        for term, scale in terms:
            values += (attended @ term.a.T * scale) @ by_head(term.b)[1].mT
        return ((values * factors[1].mT).to(q.dtype) if factors else values).transpose(0, 1)

    def _queries(self, q_input: Tensor, batch: ForwardBatch) -> Tensor:
        spec = self.spec
        projection = self.q_b_proj if spec.q_lora_rank else self.q_proj
        q = projection(q_input, batch.lora).unflatten(1, (-1, spec.qk_head_dim))
        if not self.rotary:
            return q
        q_nope, q_rope = q.split([spec.qk_nope_head_dim, spec.qk_rope_head_dim], dim=2)
        return torch.cat([q_nope, self.rotary(q_rope, batch)], dim=2)

    def _expand_kv(self, latents: Tensor, lora: LoraContext) -> tuple[Tensor, Tensor]:
        spec = self.spec
        kv_latent, k_rope = latents.split([spec.kv_lora_rank, spec.qk_rope_head_dim], dim=1)
        expanded = self.kv_b_proj(kv_latent, lora).unflatten(1, (-1, spec.qk_nope_head_dim + spec.v_head_dim))
        k_nope, v = expanded.split([spec.qk_nope_head_dim, spec.v_head_dim], dim=2)
        return torch.cat([k_nope, k_rope[:, None].expand(-1, k_nope.shape[1], -1)], dim=2), v
