"""Picks the keys that each query of sparse attention sees. Of keys that score alike, the earlier wins.

A key's score is the weighted sum over heads of relu(q . k).
Shapes: T tokens, N heads, D their width, L keys, K selected keys.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.layout import CacheUse, Segment
from graftwork.ops.paths import Paths, prefill_paths, tree_paths
from graftwork.ops.scored_attention import block_rows
from graftwork.ops.scoring import distances_of_last


def longest_path(context: Sequence[Segment] | CacheUse, device: torch.device) -> int:
    """Or a little more, where a decode block is padded."""
    if not isinstance(context, CacheUse):
        return int(tree_paths(tuple(context), device).lengths.max())
    return max([len(each.path) for each in context.prefills] + [each.distances.shape[1] for each in context.decodes])


def select(q: Tensor, weights: Tensor, keys: Tensor, context: Sequence[Segment] | CacheUse, count: int) -> Tensor:
    """fp32 q [T, N, D] and weights [T, N], and keys [tokens or slots, D] -> distances [T, K], as `Scoring` takes."""
    if not isinstance(context, CacheUse):
        return torch.cat(list(_along(q, weights, keys, tree_paths(tuple(context), q.device), count)))
    found, (_, *decoded) = list[Tensor](), context.rows
    if context.prefills:
        found += _along(q, weights, keys, prefill_paths(context), count)
    for rows, block in zip(decoded, context.decodes, strict=True):
        slots, height = block.slots, q.shape[1] + q.shape[2]
        parts = (
            each.split(block_rows(height, slots.shape[1])) for each in (q[rows], weights[rows], slots, block.distances)
        )
        found += (_best(a, b, keys[own], distances, count) for a, b, own, distances in zip(*parts, strict=True))
    return torch.cat(found)


def _along(q: Tensor, weights: Tensor, keys: Tensor, paths: Paths, count: int) -> Iterator[Tensor]:
    end = 0
    for queries, path in zip(paths.queries.tolist(), paths.steps.split(paths.lengths.tolist()), strict=True):
        own, height, end = keys[path], block_rows(q.shape[1], len(path)), end + queries
        for start in range(end - queries, end, height):
            rows = slice(start, min(start + height, end))
            seen = len(path) - (end - rows.stop)
            yield _best(q[rows], weights[rows], own[:seen], distances_of_last(rows.stop - start, seen, q.device), count)


def _best(q: Tensor, weights: Tensor, keys: Tensor, distances: Tensor, count: int) -> Tensor:
    """`keys` are [L, D], or each query's own [T, L, D]."""
    scores = (weights[:, None] @ (q @ keys.float().mT).relu_())[:, 0].masked_fill_(distances < 0, -torch.inf)
    best = distances.gather(1, scores.argsort(dim=1, descending=True, stable=True)[:, :count])
    return F.pad(best, (0, count - best.shape[1]), value=-1).int()
