"""Multi-head latent attention (MLA): keys and values are expanded from one short vector a token.

The cache holds that vector alone. A decoding step never expands it: the expansion moves onto the query and the output.
Only a key's shared part is rotated. Tensor ranks split the heads, and each computes the latents whole.

Shapes: T tokens, B samples, N heads, R a latent's width, S a key's shared part, P its own part, V a value's width.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse, CacheUse, Layout, Segment
from graftwork.nn.indexer import Indexer, IndexerSpec
from graftwork.nn.linear import Linear, Split
from graftwork.nn.norm import RMSNorm
from graftwork.nn.recompute import call
from graftwork.nn.rotary import Rope, Rotary
from graftwork.ops.attention import attend_to_path
from graftwork.ops.cached_attention import decode_attention
from graftwork.ops.runtime import Runtime
from graftwork.ops.scored_attention import scored_path, scored_tree_attention
from graftwork.ops.scoring import Scoring
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.mesh import Mesh

_LATENT_EPS = 1e-6  # whatever the model's other norms use


@dataclass(frozen=True)
class LatentAttentionSpec:
    heads: int
    query_rank: int | None  # None: queries come straight from the hidden state
    latent: int
    own_key_dim: int
    shared_key_dim: int
    value_dim: int
    gated: bool = False
    bias: bool = False
    rope: Rope | None = None
    sharpening: float = 1.0  # of the scores
    indexer: IndexerSpec | None = None
    reuses_selection: bool = False  # it has no indexer, and sees the keys that the layer before saw
    name: str = "self_attn"

    @property
    def key_dim(self) -> int:
        return self.own_key_dim + self.shared_key_dim

    def cached(self, tp: int) -> tuple[tuple[int, int], ...]:
        return (1, self.latent + self.shared_key_dim), *([(1, self.indexer.head_dim)] if self.indexer else [])

    def carried_bytes(self, tp: int, dtype: torch.dtype) -> int:
        return 0

    def build(self, hidden: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return LatentAttention(self, hidden, layer, mesh)

    def active_parameters(self, hidden: int) -> int:
        queries = self.heads * self.key_dim * (self.query_rank or hidden) + hidden * (self.query_rank or 0)
        keys = hidden * (self.latent + self.shared_key_dim) + self.latent * self.heads * (
            self.own_key_dim + self.value_dim
        )
        return queries + keys + (1 + self.gated) * hidden * self.heads * self.value_dim

    def layout_problems(self, degrees: Degrees) -> Iterator[str]:
        if self.heads % degrees.tp:
            yield f"parallel.tp={degrees.tp} does not divide the model's {self.heads} attention heads"

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        toy = replace(self, heads=2 * to.tp, latent=7, own_key_dim=6, shared_key_dim=4, value_dim=5)
        indexer = self.indexer and IndexerSpec(8, 6, 16, self.indexer.rope.shrunk(2))
        return replace(toy, query_rank=self.query_rank and 9, rope=self.rope and self.rope.shrunk(2), indexer=indexer)


class LatentAttention(nn.Module):
    def __init__(self, spec: LatentAttentionSpec, hidden: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.layer, self.ranks = spec, layer, mesh.tensor
        self.scale, self.rotary = spec.sharpening * spec.key_dim**-0.5, spec.rope and Rotary(spec.rope)
        by_head = Split("outputs", mesh.tensor)
        if spec.query_rank:
            self.q_a_proj = Linear(hidden, spec.query_rank, mesh, bias=spec.bias)
            self.q_a_layernorm = RMSNorm(spec.query_rank, _LATENT_EPS, mesh)
            self.q_b_proj = Linear(spec.query_rank, spec.heads * spec.key_dim, mesh, by_head)
        else:
            self.q_proj = Linear(hidden, spec.heads * spec.key_dim, mesh, by_head)
        self.kv_a_proj_with_mqa = Linear(hidden, spec.latent + spec.shared_key_dim, mesh, bias=spec.bias)
        self.kv_a_layernorm = RMSNorm(spec.latent, _LATENT_EPS, mesh)
        self.kv_b_proj = Linear(spec.latent, spec.heads * (spec.own_key_dim + spec.value_dim), mesh, by_head)
        if spec.gated:
            self.g_proj = Linear(hidden, spec.heads * spec.value_dim, mesh, by_head)
        self.o_proj = Linear(spec.heads * spec.value_dim, hidden, mesh, Split("inputs", mesh.tensor), spec.bias)
        if spec.indexer and spec.query_rank:
            self.indexer = Indexer(spec.indexer, hidden, spec.query_rank, layer, mesh)

    def forward(self, x: Tensor, layout: Layout, recompute: bool) -> Tensor:
        """`recompute` covers the expansion of the latents, and the attention."""
        spec, use, entered = self.spec, layout.adapter, self.ranks.enter(x)
        queries = self.ranks.enter(self.q_a_layernorm(self.q_a_proj(x, use))) if spec.query_rank else entered
        latent, shared = self.kv_a_proj_with_mqa(x, use).split([spec.latent, spec.shared_key_dim], dim=1)
        shared = self.rotary(shared[:, None], layout)[:, 0] if self.rotary else shared
        latents = self.ranks.enter(torch.cat([self.kv_a_layernorm(latent), shared], dim=1))  # [T, R + S]
        scoring = self._scoring(x, queries, layout)
        if isinstance(layout.context, CacheUse):
            mixed = self._cached(self._queries(queries, layout), latents, layout.context, use, scoring)
        else:
            mixed = call(self._tree, queries, latents, layout, layout.context, scoring, recompute=recompute)
        return self.o_proj(mixed * self.g_proj(entered, use).sigmoid() if spec.gated else mixed, use)

    def _scoring(self, x: Tensor, queries: Tensor, layout: Layout) -> Scoring | None:
        """The layout keeps each layer's, for the next layer and for recomputation."""

        def find() -> Scoring | None:
            if self.spec.reuses_selection:
                return layout.derived(("scoring", self.layer - 1))
            selected = self.indexer(x, queries, layout) if self.spec.indexer else None
            return None if selected is None else Scoring(selected=selected)

        return layout.shared(("scoring", self.layer), find)

    def _tree(
        self, queries: Tensor, latents: Tensor, layout: Layout, segments: Sequence[Segment], scoring: Scoring | None
    ) -> Tensor:
        (k, v), q = self._keys_and_values(latents, layout.adapter), self._queries(queries, layout)
        if scoring is None:
            return self.o_proj.kernels.tree_attention(q, k, v, segments, self.scale, None).flatten(1)
        return scored_tree_attention(q, k, v, segments, self.scale, None, scoring).flatten(1)

    def _cached(self, q: Tensor, latents: Tensor, cache: CacheUse, use: AdapterUse, scoring: Scoring | None) -> Tensor:
        stored = cache.layers[self.layer][0].index_copy_(1, cache.slots, latents[None])  # [1, slots, R + S]
        outputs, row = [], 0
        for length, path in cache.prefills:
            (k, v), rows = self._keys_and_values(stored[0, path], use.of_row(row)), slice(row, row := row + length)
            if scoring is None:
                outputs += attend_to_path(q[rows], k, v, self.scale, len(path))
            else:
                outputs += scored_path(q[rows], k, v, self.scale, None, scoring.at(rows))
        if cache.decodes:
            outputs.append(self._decode(q[row:], stored, cache, use.at(slice(row, None)), scoring))
        return torch.cat(outputs).flatten(1)

    def _decode(self, q: Tensor, stored: Tensor, cache: CacheUse, use: AdapterUse, scoring: Scoring | None) -> Tensor:
        """All heads attend to the latents themselves, as keys and as values."""
        spec = self.spec
        terms = [  # in a mix, an adapter's scale is zero for the others' samples
            (term, (use.mix.owners == owner)[:, None].to(q.dtype) * term.scale if use.mix else term.scale)
            for owner, slot in enumerate(use.slots)
            for term in self.kv_b_proj.terms(AdapterUse(slot), q.dtype)
        ]

        def by_head(matrix: Tensor) -> Sequence[Tensor]:
            """[N (P + V), width] -> [N, P, width] and [N, V, width]"""
            return matrix.unflatten(0, (q.shape[1], -1)).split([spec.own_key_dim, spec.value_dim], dim=1)

        own, shared = q.transpose(0, 1).split([spec.own_key_dim, spec.shared_key_dim], dim=2)
        to_keys, to_values = by_head(self.kv_b_proj.widened(q.dtype))
        absorbed = own @ to_keys  # [N, B, R]
        for term, scale in terms:
            absorbed += (own @ by_head(term.b)[0] * scale) @ term.a
        blocks = torch.cat([absorbed, shared], dim=2).transpose(0, 1).split([len(each.cells) for each in cache.decodes])
        mixed = torch.cat(
            [
                decode_attention(
                    each, stored, stored[..., : spec.latent], block, self.scale, None, scoring and scoring.at(rows)
                )
                for each, block, rows in zip(blocks, cache.decodes, cache.rows[1:], strict=True)
            ]
        ).transpose(0, 1)
        values = mixed @ to_values.mT  # [N, B, V]
        for term, scale in terms:
            values += (mixed @ term.a.T * scale) @ by_head(term.b)[1].mT
        return values.transpose(0, 1)

    def _queries(self, queries: Tensor, layout: Layout) -> Tensor:
        spec = self.spec
        q = (self.q_b_proj if spec.query_rank else self.q_proj)(queries, layout.adapter).unflatten(
            1, (-1, spec.key_dim)
        )
        if not self.rotary:
            return q
        own, shared = q.split([spec.own_key_dim, spec.shared_key_dim], dim=2)
        return torch.cat([own, self.rotary(shared, layout)], dim=2)

    def _keys_and_values(self, latents: Tensor, use: AdapterUse) -> tuple[Tensor, Tensor]:
        spec = self.spec
        latent, shared = latents.split([spec.latent, spec.shared_key_dim], dim=1)
        expanded = self.kv_b_proj(latent, use).unflatten(1, (-1, spec.own_key_dim + spec.value_dim))
        own, values = expanded.split([spec.own_key_dim, spec.value_dim], dim=2)
        return torch.cat([own, shared[:, None].expand(-1, own.shape[1], -1)], dim=2), values
