"""Attention under a `Scoring`. Scores exist for a block of queries at a time, and again in the backward pass.

Shapes: T tokens, Q query heads, G key/value heads, D head width, L keys.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from graftwork.batch.layout import CacheUse, Segment
from graftwork.ops.cached_attention import decode_attention, write_cache
from graftwork.ops.paths import Paths, prefill_paths, tree_paths
from graftwork.ops.scoring import Scoring, distances_of_last

BLOCK_SCORES, MOST_ROWS = 2**25, 128


def scored_tree_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None, scoring: Scoring
) -> Tensor:
    return _along(q, k, v, tree_paths(tuple(segments), q.device), scale, window, scoring)


def scored_cached_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: CacheUse, layer: int, scale: float, window: int | None, scoring: Scoring
) -> Tensor:
    cached, (prefilled, *decoded), outputs = write_cache(k, v, cache, layer), cache.rows, []
    if cache.prefills:
        paths = prefill_paths(cache)
        keys, values = (each.transpose(0, 1) for each in cached)
        outputs.append(_along(q[prefilled], keys, values, paths, scale, window, scoring.at(prefilled)))
    for rows, block in zip(decoded, cache.decodes, strict=True):
        outputs.append(decode_attention(q[rows], *cached, block, scale, window, scoring.at(rows)))
    return torch.cat(outputs)


def scored_path(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, scoring: Scoring) -> list[Tensor]:
    """As `attend_to_path`."""
    reach, outputs = window or len(k), []
    height = block_rows(q.shape[1], min(len(k), reach + MOST_ROWS))
    for start, queries in zip(range(0, len(q), height), q.split(height), strict=True):
        first = len(k) - len(q) + start
        seen = slice(max(0, first - reach + 1), first + len(queries))
        inputs = queries, k[seen], v[seen], scale, window, *scoring.at(slice(start, start + height))
        if torch.is_grad_enabled():
            outputs.append(checkpoint(_block, *inputs, use_reentrant=False, preserve_rng_state=False))
        else:
            outputs.append(_block(*inputs))
    return outputs


def block_rows(heads: int, keys: int) -> int:
    return max(1, min(MOST_ROWS, BLOCK_SCORES // (heads * keys)))


def _along(q: Tensor, k: Tensor, v: Tensor, paths: Paths, scale: float, window: int | None, scoring: Scoring) -> Tensor:
    keys, values = (each.index_select(0, paths.steps).split(paths.lengths.tolist()) for each in (k, v))
    outputs, start = [], 0
    for queries, *path in zip(q.split(paths.queries.tolist()), keys, values, strict=True):
        rows = slice(start, start := start + len(queries))
        outputs += scored_path(queries, path[0], path[1], scale, window, scoring.at(rows))
    return torch.cat(outputs)


def _block(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, *scoring: Tensor | None) -> Tensor:
    grouped = (q.float() * scale).unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("tgrd,lgd->tgrl", grouped, k.float()).flatten(1, 2)
    weights = Scoring(*scoring).weights(scores, distances_of_last(len(q), len(k), q.device), window)
    return torch.einsum("tgrl,lgd->tgrd", weights.to(v.dtype).unflatten(1, (k.shape[1], -1)), v).flatten(1, 2)
