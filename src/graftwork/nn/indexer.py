"""The indexer of sparse attention, which picks the keys that a query sees. No gradient reaches it, so it never trains.

Every tensor rank runs all of it, in fp32.
"""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.layout import CacheUse, Layout
from graftwork.nn.linear import Steering
from graftwork.nn.rotary import Rope, Rotary
from graftwork.nn.weighted import Weighted
from graftwork.ops.selection import longest_path, select
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard

_KEY_EPS = 1e-6


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    head_dim: int
    top_k: int
    rope: Rope


class Indexer(nn.Module):
    def __init__(self, spec: IndexerSpec, hidden: int, query_rank: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.layer, self.rotary = spec, layer, Rotary(spec.rope)
        self.wq_b = Steering(query_rank, spec.heads * spec.head_dim, mesh)
        self.wk, self.weights_proj = Steering(hidden, spec.head_dim, mesh), Steering(hidden, spec.heads, mesh)
        for projection in (self.wq_b, self.wk, self.weights_proj):
            projection.storages["weight"] = "fixed"
        self.k_norm = Weighted()
        for name in ("weight", "bias"):
            self.k_norm.declare(name, Shard(Region.whole([spec.head_dim]), replicas=mesh.data), "fixed")

    @torch.no_grad()
    def forward(self, x: Tensor, queries: Tensor, layout: Layout) -> Tensor | None:
        """As `Scoring.selected`, or None while every key is selected."""
        spec, use, context, wide = self.spec, layout.adapter, layout.context, x.float()
        keys = F.layer_norm(
            self.wk(wide, use), [spec.head_dim], self.k_norm.weight, cast(Tensor, self.k_norm.bias), _KEY_EPS
        )
        keys = self.rotary(keys[:, None], layout)[:, 0].to(x.dtype)  # as the cache holds them
        if isinstance(context, CacheUse):
            keys = context.layers[self.layer][-1][0].index_copy_(0, context.slots, keys)
        if longest_path(context, x.device) <= spec.top_k:
            return None
        q = self.rotary(self.wq_b(queries.float(), use).unflatten(1, (-1, spec.head_dim)), layout)
        return select(q, self.weights_proj(wide, use), keys, context, spec.top_k)
