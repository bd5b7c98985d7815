"""Writes to the paged KV cache and decodes from it, in Triton. Every shape is fixed, so a CUDA graph can replay it.

Shapes: B samples, Q query heads, G KV heads, D key size, V value size, S splits of a sample's keys.
"""

from __future__ import annotations

import torch
from torch import Tensor

from graftwork.batch.forward_batch import DecodeBlock
from graftwork.kernels.attention import ScoreModifiers
from graftwork.kernels.cuda.launch import bytes_of, cdiv, jit, launch, next_power_of_2, tl

_HEADS = 16  # query heads of one program: the fewest rows that a tensor core multiplies
_PROGRAMS = 512  # enough to give each of an H100's 132 multiprocessors several
_MAX_SPLITS, _MIN_KEYS_PER_SPLIT = 32, 128
NO_WINDOW = 2**31 - 1


def write_kv_cache(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Copy k and v [tokens, G, D] to their `slots` of the contiguous caches [G, slots, D]."""
    k, v = _with_dense_rows(k), _with_dense_rows(v)
    tokens, heads, width = k.shape
    strides = *k.stride()[:2], *v.stride()[:2], slots.stride(0)
    sizes = keys.shape[1], heads, width, next_power_of_2(heads), next_power_of_2(width)
    extra_bytes = bytes_of([k, v]) - bytes_of([keys, values])
    launch(_write_cache_kernel, (tokens,), k, v, keys, values, slots, *strides, *sizes, extra_bytes=extra_bytes)


def decode_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block: DecodeBlock,
    scale: float,
    window: int | None,
    mods: ScoreModifiers,
) -> Tensor:
    """Attend from q [B, Q, D] to the contiguous caches [G, slots, D], which are read in place.

    For MLA, `values` is a view of the first V columns of `keys`, and both come from one read. A small batch is split
    over its keys, and a second kernel merges the splits by their log-sum-exps.
    """
    q, (samples, heads, width), (kv_heads, num_slots, value_width) = _with_dense_rows(q), q.shape, values.shape
    prompts, prompt_width = block.prompt_slots.shape
    repeats, window, is_latent = heads // kv_heads, window or NO_WINDOW, value_width < width
    bias = mods.bias_by_distance()
    selected = None if mods.selected is None else mods.selected.contiguous()
    max_keys = min(block.distances.shape[1], window) if selected is None else selected.shape[1]
    programs = samples * kv_heads * cdiv(repeats, _HEADS)
    splits = max(1, min(_PROGRAMS // programs, max_keys // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS))
    output = q.new_empty(samples, heads, value_width)
    partials = q.new_empty(samples, heads, splits, value_width, dtype=torch.float32) if splits > 1 else output
    logsumexps = q.new_empty(samples, heads, splits, dtype=torch.float32) if splits > 1 else None
    tables = [table.contiguous() for table in (block.prompt_slots, block.completion_slots, block.distances)]
    # Each key that a sample reads costs its slot number too. Nothing else of the caches and tables is read.
    key_bytes = (width if is_latent else 2 * width) * keys.itemsize + block.completion_slots.itemsize
    launch(
        _decode_kernel,
        (samples, programs // samples, splits),
        q,
        keys,
        values,
        partials,
        logsumexps,
        *tables,
        block.cells.contiguous(),
        mods.sinks,
        bias,
        selected,
        *q.stride()[:2],
        num_slots,
        prompt_width,
        block.completion_slots.shape[1],
        len(block.grid) // prompts,
        window,
        scale,
        KV_HEADS=kv_heads,
        REPEATS=repeats,
        WIDTH=width,
        VALUE_WIDTH=value_width,
        MAX_DISTANCE=0 if bias is None else bias.shape[2],
        TOP_K=0 if selected is None else selected.shape[1],
        SOFT_CAP=mods.soft_cap or 0,
        HEADS_BLOCK=_HEADS,
        VALUE_BLOCK=max(16, next_power_of_2(value_width)),
        REST_BLOCK=max(16, next_power_of_2(width - value_width)),
        KEYS_BLOCK=64 if width <= 128 else 32,
        num_stages=2 if width > 256 else 3,
        flop=2 * samples * heads * max_keys * (width + value_width),
        extra_bytes=samples * kv_heads * max_keys * key_bytes - bytes_of([keys, values, *tables]),
    )
    if splits > 1:
        sizes = splits, value_width, _MAX_SPLITS, next_power_of_2(value_width)
        launch(_merge_splits_kernel, (samples * heads,), partials, logsumexps, output, *sizes)
    return output


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()


@jit(do_not_specialize=["slots_stride", "num_slots"])
def _write_cache_kernel(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    k_token_stride: int,
    k_head_stride: int,
    v_token_stride: int,
    v_head_stride: int,
    slots_stride: int,
    num_slots: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, HEADS_BLOCK)[:, None].to(tl.int64), tl.arange(0, WIDTH_BLOCK)[None, :]
    is_real = (heads < HEADS) & (columns < WIDTH)
    entries = (heads * num_slots + tl.load(slots + token * slots_stride)) * WIDTH + columns
    tl.store(keys + entries, tl.load(k + token * k_token_stride + heads * k_head_stride + columns, is_real), is_real)
    tl.store(values + entries, tl.load(v + token * v_token_stride + heads * v_head_stride + columns, is_real), is_real)


@jit
def capped(scores: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    if SOFT_CAP > 0:  # Triton's own language has no tanh
        scores = SOFT_CAP * (1 - 2 / (1 + tl.exp(tl.minimum(scores * (2 / SOFT_CAP), 80.0))))
    return scores


@jit
def add_key_block(
    scores: tl.tensor, values: tl.tensor, row_max: tl.tensor, total: tl.tensor, weighted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax. A row whose scores are all -inf keeps its three results exactly."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
    total = total * rescale + tl.sum(weights, 1)
    return new_max, total, weighted * rescale[:, None] + tl.dot(weights.to(values.dtype), values)


@jit(do_not_specialize=["num_slots", "prompt_width", "completion_width", "cells_per_prompt", "window"])
def _decode_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,  # [B, Q, S, V]
    logsumexps: tl.tensor,  # [B, Q, S], or None for one split
    prompt_slots: tl.tensor,
    completion_slots: tl.tensor,
    distances: tl.tensor,
    cells: tl.tensor,
    sinks: tl.tensor,  # this and the next two may be None
    bias: tl.tensor,
    selected: tl.tensor,
    sample_stride: int,
    head_stride: int,
    num_slots: int,
    prompt_width: int,
    completion_width: int,
    cells_per_prompt: int,
    window: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    REPEATS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
    KEYS_BLOCK: tl.constexpr,
) -> None:
    """Walks back from the new token, so that padding and keys beyond the window cost nothing. Splits take turns."""
    sample, kv_head = tl.program_id(0).to(tl.int64), (tl.program_id(1) % KV_HEADS).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    repeats = tl.program_id(1) // KV_HEADS * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)
    heads, is_head = kv_head * REPEATS + repeats, repeats < REPEATS
    rows = sample * KV_HEADS * REPEATS + heads
    columns, rest = tl.arange(0, VALUE_BLOCK)[None, :], VALUE_WIDTH + tl.arange(0, REST_BLOCK)[None, :]
    query_rows = q + sample * sample_stride + heads[:, None] * head_stride
    queries = tl.load(query_rows + columns, is_head[:, None] & (columns < VALUE_WIDTH), 0.0)
    if VALUE_WIDTH < WIDTH:
        rest_queries = tl.load(query_rows + rest, is_head[:, None] & (rest < WIDTH), 0.0)

    # The distances to the first slot of the prompt and to that of the completion give their lengths.
    distance_row = distances + sample * (prompt_width + completion_width)
    completion_length = tl.load(distance_row + prompt_width).to(tl.int32) + 1
    length = tl.maximum(tl.load(distance_row).to(tl.int32) + 1, completion_length)
    prompt_end = prompt_slots + tl.load(cells + sample) // cells_per_prompt * prompt_width + length - 1
    completion_end = completion_slots + sample * completion_width + completion_length - 1
    reach = tl.minimum(length, window)

    row_max = tl.full((HEADS_BLOCK,), -1e30, tl.float32)  # finite, since a whole block may be masked
    total, weighted = tl.zeros((HEADS_BLOCK,), tl.float32), tl.zeros((HEADS_BLOCK, VALUE_BLOCK), tl.float32)
    if sinks is not None:
        row_max = tl.where(split == 0, tl.load(sinks + heads, is_head, 0.0).to(tl.float32), row_max)
        total += tl.where(split == 0, 1.0, 0.0)
    for start in range(split * KEYS_BLOCK, TOP_K if TOP_K else reach, splits * KEYS_BLOCK):
        distance = start + tl.arange(0, KEYS_BLOCK)
        if selected is not None:
            distance = tl.load(selected + sample * TOP_K + distance, distance < TOP_K, -1)
        is_visible, in_completion = (distance >= 0) & (distance < reach), distance < completion_length
        slots = tl.load(completion_end - distance, is_visible & in_completion, 0)
        slots += tl.load(prompt_end - distance, is_visible & ~in_completion, 0)
        entries = (kv_head * num_slots + slots[:, None]) * WIDTH
        is_read = is_visible[:, None] & (columns < VALUE_WIDTH)
        block_keys = tl.load(keys + entries + columns, is_read, 0.0)
        scores = tl.dot(queries, tl.trans(block_keys))
        if VALUE_WIDTH < WIDTH:
            rest_keys = tl.load(keys + entries + rest, is_visible[:, None] & (rest < WIDTH), 0.0)
            scores += tl.dot(rest_queries, tl.trans(rest_keys))
            block_values = block_keys
        else:
            block_values = tl.load(values + entries + columns, is_read, 0.0)
        scores = capped(scores * scale, SOFT_CAP)
        if bias is not None:
            has_bias = is_head[:, None] & (is_visible & (distance < MAX_DISTANCE))[None, :]
            scores += tl.load(bias + rows[:, None] * MAX_DISTANCE + distance[None, :], has_bias, 0.0)
        scores = tl.where(is_visible[None, :], scores, float("-inf"))
        row_max, total, weighted = add_key_block(scores, block_values, row_max, total, weighted)

    total = tl.maximum(total, 1.0)  # the largest score has weight 1, so this changes only a split without keys
    rows = rows * splits + split
    is_output = is_head[:, None] & (columns < VALUE_WIDTH)
    tl.store(output + rows[:, None] * VALUE_WIDTH + columns, weighted / total[:, None], is_output)
    if logsumexps is not None:
        tl.store(logsumexps + rows, row_max + tl.log(total), is_head)


@jit(do_not_specialize=["splits"])
def _merge_splits_kernel(
    partials: tl.tensor,
    logsumexps: tl.tensor,
    output: tl.tensor,
    splits: int,
    WIDTH: tl.constexpr,
    SPLITS_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
) -> None:
    row, split, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS_BLOCK), tl.arange(0, WIDTH_BLOCK)
    sums = tl.load(logsumexps + row * splits + split, split < splits, float("-inf"))
    weights = tl.exp(sums - tl.max(sums, 0))
    is_read = (split < splits)[:, None] & (columns < WIDTH)[None, :]
    parts = tl.load(partials + (row * splits + split[:, None]) * WIDTH + columns[None, :], is_read, 0.0)
    tl.store(output + row * WIDTH + columns, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), columns < WIDTH)
