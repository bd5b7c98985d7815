"""Attention with `ScoreModifiers`, and the top-k key selection of sparse attention.

Both need explicit scores, so they take one block of queries at a time. The backward pass recomputes the scores.
Shapes: T tokens, N indexer heads, D head size, L keys, K selected keys.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.forward_batch import KVCacheMetadata, Segment
from graftwork.kernels.attention import AttentionPaths, ScoreModifiers, causal_distances, prefill_paths, tree_paths
from graftwork.kernels.autograd import maybe_checkpoint

MAX_BLOCK_SCORES, MAX_BLOCK_ROWS = 2**25, 128


def block_rows(heads: int, keys: int) -> int:
    """Return how many queries fit in one block of scores."""
    return max(1, min(MAX_BLOCK_ROWS, MAX_BLOCK_SCORES // (heads * keys)))


def blockwise_tree_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None, mods: ScoreModifiers
) -> Tensor:
    return blockwise_attend_along_paths(q, k, v, tree_paths(tuple(segments), q.device), scale, window, mods)


def blockwise_attend_to_path(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, mods: ScoreModifiers
) -> list[Tensor]:
    """Like `attend_to_path`, with score modifiers."""
    reach, outputs = window or len(k), []
    size = block_rows(q.shape[1], min(len(k), reach + MAX_BLOCK_ROWS))
    for start, queries in zip(range(0, len(q), size), q.split(size), strict=True):
        first = len(k) - len(q) + start
        visible = slice(max(0, first - reach + 1), first + len(queries))
        inputs = queries, k[visible], v[visible], scale, window, *mods.for_rows(slice(start, start + size))
        outputs.append(maybe_checkpoint(_attend_block, *inputs))
    return outputs


def blockwise_attend_along_paths(
    q: Tensor, k: Tensor, v: Tensor, paths: AttentionPaths, scale: float, window: int | None, mods: ScoreModifiers
) -> Tensor:
    keys, values = (tensor.index_select(0, paths.key_rows).split(paths.path_lengths.tolist()) for tensor in (k, v))
    outputs, start = [], 0
    for queries, path_keys, path_values in zip(q.split(paths.query_lengths.tolist()), keys, values, strict=True):
        rows = slice(start, start + len(queries))
        outputs += blockwise_attend_to_path(queries, path_keys, path_values, scale, window, mods.for_rows(rows))
        start = rows.stop
    return torch.cat(outputs)


def _attend_block(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, *mods: Any) -> Tensor:
    grouped = (q.float() * scale).unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("tgrd,lgd->tgrl", grouped, k.float()).flatten(1, 2)
    weights = ScoreModifiers(*mods).softmax(scores, causal_distances(len(q), len(k), q.device), window)
    return torch.einsum("tgrl,lgd->tgrd", weights.to(v.dtype).unflatten(1, (k.shape[1], -1)), v).flatten(1, 2)


def longest_path(context: Sequence[Segment] | KVCacheMetadata, device: torch.device) -> int:
    """Return the most keys that any query sees. The padding of a decode block counts too."""
    if not isinstance(context, KVCacheMetadata):
        return int(tree_paths(tuple(context), device).path_lengths.max())
    prefill_lengths = [len(prefill.slots) for prefill in context.prefills]
    return max(prefill_lengths + [block.distances.shape[1] for block in context.decodes])


def select_top_keys(
    q: Tensor, weights: Tensor, keys: Tensor, context: Sequence[Segment] | KVCacheMetadata, count: int, own: slice
) -> Tensor:
    """Find each query's best keys by the sum over heads of `weights * relu(q . k)`. In a tie the earlier key wins.

    fp32 q [T, N, D] and weights [T, N], and keys [tokens or slots, D] -> [T, K], for `ScoreModifiers.selected`.
    `own` says which of the batch's tokens the queries are those of.
    """
    if not isinstance(context, KVCacheMetadata):
        return torch.cat(list(_select_along_paths(q, weights, keys, tree_paths(tuple(context), q.device), count, own)))
    selected = (
        list(_select_along_paths(q, weights, keys, prefill_paths(context), count, own)) if context.prefills else []
    )
    for rows, block in zip(context.rows[1:], context.decodes, strict=True):
        size = block_rows(q.shape[1] + q.shape[2], block.distances.shape[1])  # a row needs its scores and its keys
        chunks = (tensor.split(size) for tensor in (q[rows], weights[rows], block.slots, block.distances))
        for queries, head_weights, slots, distances in zip(*chunks, strict=True):
            selected.append(_top_keys(queries, head_weights, keys[slots], distances, count))
    return torch.cat(selected)


def _select_along_paths(
    q: Tensor, weights: Tensor, keys: Tensor, paths: AttentionPaths, count: int, own: slice
) -> Iterator[Tensor]:
    for rows, positions, path in paths.runs(own):
        path_keys, size = keys[path], block_rows(q.shape[1], len(path))
        for start in range(0, len(positions), size):
            block, within = positions[start : start + size], slice(start, start + size)
            distances = as_tensor(block, q.device)[:, None] - torch.arange(block[-1] + 1, device=q.device)
            yield _top_keys(q[rows][within], weights[rows][within], path_keys[: block[-1] + 1], distances, count)


def as_tensor(positions: range, device: torch.device) -> Tensor:
    return torch.arange(positions.start, positions.stop, positions.step, device=device)


def _top_keys(q: Tensor, weights: Tensor, keys: Tensor, distances: Tensor, count: int) -> Tensor:
    """`keys` is [L, D], or [T, L, D] if each query has its own."""
    scores = (weights[:, None] @ (q @ keys.float().mT).relu_())[:, 0].masked_fill_(distances < 0, -torch.inf)
    best = distances.gather(1, scores.argsort(dim=1, descending=True, stable=True)[:, :count])
    return F.pad(best, (0, count - best.shape[1]), value=-1).int()
