"""One Triton kernel for attention's forward pass in training, prefill and decoding.

A query adds its keys in blocks that are counted from the start of its own sequence, wherever those keys are stored.
Its tile may visit blocks that it cannot see, which change nothing. So its result depends on its path alone.

Shapes: T queries, Q query heads, G KV heads, D head size, L stored keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graftwork.batch.forward_batch import DecodeBlock, KVCacheMetadata, Segment
from graftwork.kernels.attention import AttentionPaths, ScoreModifiers, prefill_paths, tree_paths
from graftwork.kernels.cuda.decode import NO_WINDOW, add_key_block, capped
from graftwork.kernels.cuda.launch import aligned, cdiv, jit, launch, next_power_of_2, tl


class QueryTiles(NamedTuple):
    """Consecutive queries of one path each. A program takes one tile through the heads that share a KV head."""

    table: Tensor  # [tiles, 4] the first query's row, the number of queries, the first one's position, the path's start
    key_rows: Tensor  # all paths, each in the order of positions: token indices in training, cache slots in sampling
    num_keys: int  # at most so many are read by all tiles together, for the cost model


def attend_in_tree(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None, mods: ScoreModifiers
) -> Tensor:
    """q [T, Q, D], k and v [T, G, D] -> [T, Q, D], outside autograd."""
    tiles = _tree_tiles(tuple(segments), _tile_shape(q, k.shape[1])[0], q.device)
    return _attend(q, aligned(k).transpose(0, 1), aligned(v).transpose(0, 1), tiles, scale, window, mods)


def attend_in_cache(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    cache: KVCacheMetadata,
    scale: float,
    window: int | None,
    mods: ScoreModifiers,
) -> Tensor:
    """Attend from the prefill tokens and the decode tokens of q [T, Q, D] to the caches [G, slots, D], in place."""
    tokens = _tile_shape(q, len(keys))[0]
    tiles = cache.memoize((QueryTiles, tokens), lambda: _cache_tiles(cache, tokens))
    return _attend(q, keys, values, tiles, scale, window, mods)


def _tile_shape(q: Tensor, kv_heads: int) -> tuple[int, int, int]:
    """Return the queries and the heads of one program, and its rows, which have room for every pair of those."""
    rows = 64 if q.shape[2] <= 128 else 32 if q.shape[2] <= 256 else 16  # their sums must fit the registers
    heads = min(q.shape[1] // kv_heads, rows)
    return rows // heads, heads, rows


@lru_cache(maxsize=8)  # every layer asks for the same tiles
def _tree_tiles(segments: tuple[Segment, ...], tokens: int, device: torch.device) -> QueryTiles:
    return _path_tiles(tree_paths(segments, device), tokens)


def _path_tiles(paths: AttentionPaths, tokens: int) -> QueryTiles:
    queries, keys = paths.query_lengths, paths.path_lengths
    counts = -(-queries // tokens)
    runs = np.arange(len(counts)).repeat(counts)
    offsets = (np.arange(len(runs)) - (counts.cumsum() - counts)[runs]) * tokens  # of each tile within its run
    sizes, positions = np.minimum(queries[runs] - offsets, tokens), (keys - queries)[runs] + offsets
    table = np.stack([(queries.cumsum() - queries)[runs] + offsets, sizes, positions, (keys.cumsum() - keys)[runs]], 1)
    on_device = torch.from_numpy(table).to(paths.key_rows.device, non_blocking=True)
    return QueryTiles(on_device, paths.key_rows, int((positions + sizes).sum()))


def _cache_tiles(cache: KVCacheMetadata, tokens: int) -> QueryTiles:
    parts = [_path_tiles(prefill_paths(cache), tokens)] if cache.prefills else []
    for rows, block in zip(cache.rows[1:], cache.decodes, strict=True):
        parts.append(_decode_tiles(block, rows.start, sum(len(part.key_rows) for part in parts)))
    tables, key_rows, num_keys = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else QueryTiles(torch.cat(tables), torch.cat(key_rows), sum(num_keys))


def _decode_tiles(block: DecodeBlock, first_row: int, first_key: int) -> QueryTiles:
    """A tile for each sample. No shape depends on a value, so a CUDA graph can record this."""
    distances, (samples, width) = block.distances, block.distances.shape
    positions, rows = distances.amax(1), torch.arange(samples, device=distances.device)
    columns = (positions[:, None] - distances).where(distances >= 0, width)  # a spare column takes the padding
    paths = distances.new_zeros(samples, width + 1).scatter_(1, columns, block.slots)
    table = torch.stack([first_row + rows, torch.ones_like(rows), positions, first_key + rows * (width + 1)], 1)
    return QueryTiles(table, paths.flatten(), samples * width)


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, tiles: QueryTiles, scale: float, window: int | None, mods: ScoreModifiers
) -> Tensor:
    """`keys` and `values` are [G, L, D], and are contiguous in that order or with their first two axes swapped."""
    assert mods.relative is None and mods.selected is None and keys.shape == values.shape
    q, (kv_heads, _, width), window = aligned(q), keys.shape, window or NO_WINDOW
    (_, heads, rows), repeats, output = _tile_shape(q, kv_heads), q.shape[1] // kv_heads, torch.empty_like(q)
    grid = len(tiles.table), kv_heads * cdiv(repeats, heads)
    keys_read = min(tiles.num_keys, window * grid[0]) * grid[1]
    launch(
        _invariant_attention_kernel,
        grid,
        q,
        keys,
        values,
        output,
        tiles.table,
        tiles.key_rows,
        None if mods.sinks is None else aligned(mods.sinks),
        keys.stride(0) // width,
        keys.stride(1) // width,
        window,
        scale,
        KV_HEADS=kv_heads,
        REPEATS=repeats,
        WIDTH=width,
        SOFT_CAP=mods.soft_cap or 0,
        HEADS=heads,
        ROWS=rows,
        WIDTH_BLOCK=max(16, next_power_of_2(width)),
        KEYS_BLOCK=64 if width <= 128 else 32,
        num_stages=2,
        flop=4 * keys_read * rows * width,
        extra_bytes=2 * (min(keys_read * width * keys.itemsize, keys.nbytes) - keys.nbytes),
    )
    return output


# The strides count vectors of WIDTH, and are not specialized, so that training and sampling run one compiled kernel.
@jit(do_not_specialize=["head_stride", "key_stride", "window"])
def _invariant_attention_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    key_rows: tl.tensor,
    sinks: tl.tensor,  # may be None
    head_stride: int,
    key_stride: int,
    window: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    REPEATS: tl.constexpr,
    WIDTH: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    KEYS_BLOCK: tl.constexpr,
) -> None:
    tile, kv_head = tiles + 4 * tl.program_id(0), (tl.program_id(1) % KV_HEADS).to(tl.int64)
    count, first_position = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    path, end = key_rows + tl.load(tile + 3), first_position + count
    tokens, repeats = tl.arange(0, ROWS) // HEADS, tl.program_id(1) // KV_HEADS * HEADS + tl.arange(0, ROWS) % HEADS
    heads, is_row = kv_head * REPEATS + repeats, (tokens < count) & (repeats < REPEATS)
    columns = tl.arange(0, WIDTH_BLOCK)[None, :]
    own = ((tl.load(tile) + tokens) * KV_HEADS * REPEATS + heads)[:, None] * WIDTH + columns
    is_own = is_row[:, None] & (columns < WIDTH)
    queries = tl.load(q + own, is_own, 0.0)

    row_max = tl.full((ROWS,), -1e30, tl.float32)  # finite, since a whole block may be masked
    total, weighted = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH_BLOCK), tl.float32)
    if sinks is not None:
        row_max, total = tl.load(sinks + heads, is_row, 0.0).to(tl.float32), total + 1
    oldest = tl.maximum(first_position - window + 1, 0)
    for start in range(oldest // KEYS_BLOCK * KEYS_BLOCK, end, KEYS_BLOCK):
        positions = start + tl.arange(0, KEYS_BLOCK)
        is_key = (positions >= oldest) & (positions < end)
        stored = kv_head * head_stride + tl.load(path + positions, is_key, 0) * key_stride
        entries, is_read = stored[:, None] * WIDTH + columns, is_key[:, None] & (columns < WIDTH)
        scores = capped(tl.dot(queries, tl.trans(tl.load(keys + entries, is_read, 0.0))) * scale, SOFT_CAP)
        distances = (first_position + tokens)[:, None] - positions[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))
        block_values = tl.load(values + entries, is_read, 0.0)
        row_max, total, weighted = add_key_block(scores, block_values, row_max, total, weighted)
    tl.store(output + own, weighted / tl.where(is_row, total, 1.0)[:, None], is_own)
