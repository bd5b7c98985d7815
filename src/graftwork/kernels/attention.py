"""Causal attention in PyTorch, over a tree of segments (training) or a paged KV cache (sampling).

A token's path is the list of keys that it can see: those of its ancestor segments, then its own segment's. Attention
runs one path at a time, so no mask ever spans a whole packed batch.

Shapes: T tokens, Q query heads, G KV heads, R = Q / G, D head size, L keys. B, P and C are as in `DecodeBlock`.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from graftwork.batch.forward_batch import DecodeBlock, KVCacheMetadata, Prefill, Segment

_QUERY_BLOCK = 512  # queries per mask: it bounds the mask's size, and lets a sliding window skip old keys
# SDPA would prefer cuDNN on Hopper, which compiles a kernel for each new length.
_GPU_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, eq=False)
class AttentionPaths:
    """A batch as the fused kernels take it: runs of consecutive queries, each of which ends its own path."""

    query_lengths: NDArray[np.int64]  # [runs]
    path_lengths: NDArray[np.int64]  # [runs]
    groups: NDArray[np.int64]  # [runs] equal for runs in the same tree, or for samples of the same prompt
    key_rows: Tensor  # all paths, concatenated: token indices in training, cache slots in sampling

    def runs(self, queries: slice = slice(None)) -> Iterator[tuple[slice, range, Tensor]]:
        """For each run with some of `queries`: their rows among those, their positions in the path, and the path."""
        first, _, step = queries.indices(int(self.query_lengths.sum()))
        start = row = 0
        for length, path in zip(
            self.query_lengths.tolist(), self.key_rows.split(self.path_lengths.tolist()), strict=True
        ):
            if positions := range(len(path) - length + (first - start) % step, len(path), step):
                yield slice(row, row + len(positions)), positions, path
            start, row = start + length, row + len(positions)


@lru_cache(maxsize=8)  # every layer asks for the same paths
def tree_paths(segments: Sequence[Segment], device: torch.device) -> AttentionPaths:
    paths: list[NDArray[np.int64]] = []
    roots: list[int] = []
    start = 0
    for index, (length, parent) in enumerate(segments):
        own = np.arange(start, start + length)
        paths.append(own if parent is None else np.concatenate([paths[parent], own]))
        roots.append(index if parent is None else roots[parent])
        start += length
    query_lengths = np.array([segment.length for segment in segments])
    key_rows = torch.from_numpy(np.concatenate(paths)).to(device, non_blocking=True)
    return AttentionPaths(query_lengths, np.array([len(path) for path in paths]), np.array(roots), key_rows)


def prefill_paths(cache: KVCacheMetadata) -> AttentionPaths:
    return cache.memoize("prefills", lambda: cached_paths(cache.prefills))


def cached_paths(prefills: Sequence[Prefill]) -> AttentionPaths:
    query_lengths, slots = [prefill.length for prefill in prefills], [prefill.slots for prefill in prefills]
    path_lengths = np.array([len(path) for path in slots])
    return AttentionPaths(np.array(query_lengths), path_lengths, np.arange(len(slots)), torch.cat(slots))


class ScoreModifiers(NamedTuple):
    """Sinks, a relative position bias, sparse key selection and a soft cap, which PyTorch's flash attention lacks."""

    sinks: Tensor | None = None  # [Q] the score of an extra key that every query sees, and whose value is zero
    relative: Tensor | None = None  # [T, Q, size] `relative @ by_distance` is the bias for each distance
    by_distance: Tensor | None = None  # [size, max distance]
    selected: Tensor | None = None  # [T, top-k] distances back to the only visible keys; negative for padding
    soft_cap: float | None = None  # a score becomes `soft_cap * tanh(score / soft_cap)`, before any bias

    def for_rows(self, rows: slice) -> Self:
        relative, selected = (None if tensor is None else tensor[rows] for tensor in (self.relative, self.selected))
        return self._replace(relative=relative, selected=selected)

    def for_heads(self, heads: slice) -> Self:
        sinks = None if self.sinks is None else self.sinks[heads]
        return self._replace(sinks=sinks, relative=None if self.relative is None else self.relative[:, heads])

    def bias_by_distance(self) -> Tensor | None:
        """fp32 [T, Q, max distance]"""
        if self.relative is None or self.by_distance is None:
            return None
        return self.relative.float() @ self.by_distance.float()

    def softmax(self, scores: Tensor, distances: Tensor, window: int | None) -> Tensor:
        """Turn fp32 scores [T, Q, L] into probabilities. `distances` [T, L] are below L, and negative where masked."""
        masked, length = is_masked(distances, window), distances.shape[1]
        if self.soft_cap:
            scores = (scores / self.soft_cap).tanh() * self.soft_cap
        if self.relative is not None and self.by_distance is not None:
            table = F.pad(self.by_distance[:, :length].float(), (0, 1))  # the bias is zero beyond the max distance
            columns = distances.clamp(0, table.shape[1] - 1)[:, None].expand_as(scores)
            scores = scores + (self.relative.float() @ table).gather(2, columns)
        if self.selected is not None:
            chosen = masked.new_zeros(len(masked), 1 + length).scatter_(1, self.selected.long().clamp(min=-1) + 1, True)
            masked = masked | ~chosen.gather(1, distances.clamp(min=-1) + 1)
        scores = scores.masked_fill(masked[:, None], -torch.inf)
        if self.sinks is None:
            return scores.softmax(2)
        return torch.cat([scores, self.sinks[:, None].expand(len(scores), -1, 1)], dim=2).softmax(2)[..., :-1]


def is_masked(distances: Tensor, window: int | None) -> Tensor:
    return distances < 0 if window is None else (distances < 0) | (distances >= window)


def causal_distances(queries: int, keys: int, device: torch.device) -> Tensor:
    """Return query position minus key position, [queries, keys], where the queries are the last of the keys."""
    return torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)


def pad_head_dim(x: Tensor, size: int) -> Tensor:
    return F.pad(x, (0, size - x.shape[2])) if x.shape[2] < size else x


def attend_to_path(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> list[Tensor]:
    """Attend from the last tokens of a path to its keys and values. The output comes as a list of blocks of rows."""
    prefix = len(k) - len(q)
    if window >= len(k) and prefix <= len(q):
        # The causal kernel needs no mask and skips masked blocks, which is worth padding with a few dummy queries.
        padded = F.pad(q, (0, 0, 0, 0, prefix, 0)) if prefix else q
        output = _sdpa(padded, k, v, scale, None)
        return [output[prefix:] if prefix else output]

    outputs = []
    for block, queries in enumerate(q.split(_QUERY_BLOCK)):
        first = prefix + block * _QUERY_BLOCK
        visible = slice(max(0, first - window + 1), first + len(queries))
        mask = _band_mask(len(queries), visible.stop - visible.start, window, q.dtype, q.device)
        outputs.append(_sdpa(queries, k[visible], v[visible], scale, mask))
    return outputs


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    if not q.is_cpu and (mask is not None or q.dtype == torch.float32):
        # Only the flash backend supports GQA. Without it, SDPA would fall back to materializing every score.
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    value_dim, head_dim = v.shape[2], max(k.shape[2], v.shape[2])  # the fused backends need one size for all three
    q, k, v = (pad_head_dim(tensor, head_dim) for tensor in (q, k, v))
    q, k, v = (tensor.unsqueeze(0).transpose(1, 2) for tensor in (q, k, v))
    with nullcontext() if q.is_cpu else sdpa_kernel(_GPU_BACKENDS):
        output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    output = output.transpose(1, 2).squeeze(0)
    return output[..., :value_dim] if value_dim < head_dim else output


@lru_cache(maxsize=32)  # every layer asks for the same masks, and saves them for its backward pass
def _band_mask(queries: int, keys: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    masked = is_masked(causal_distances(queries, keys, device), window)
    return torch.zeros(queries, keys, dtype=dtype, device=device).masked_fill_(masked, -torch.inf)


def write_kv_cache(k: Tensor, v: Tensor, cache: KVCacheMetadata, layer: int) -> tuple[Tensor, Tensor]:
    """Store the new keys and values, and return the layer's whole key cache and value cache, [G, slots, D] each.

    All tokens are written before any is read, so a prompt can extend another that is prefilled in the same pass.
    """
    (keys, values), slots = cache.layers[layer][:2], cache.slot_mapping
    return keys.index_copy_(1, slots, k.transpose(0, 1)), values.index_copy_(1, slots, v.transpose(0, 1))


def decode_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block: DecodeBlock,
    scale: float,
    window: int | None,
    modifiers: ScoreModifiers | None = None,
) -> Tensor:
    """Attend from one new token per sample. All samples of a prompt share one matmul with that prompt's keys."""
    kv_heads, (prompts, prompt_length) = len(keys), block.prompt_slots.shape

    def read(cached: Tensor, slots: Tensor) -> Tensor:
        return cached.index_select(1, slots.flatten()).unflatten(1, slots.shape).float()

    def matmul_by_prompt(x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each sample of x [G, B, R, in] by its prompt's matrix in [G, prompts, in, out]."""
        y = x.index_select(1, block.grid).view(kv_heads, prompts, -1, x.shape[-1]) @ matrices
        return y.view(kv_heads, len(block.grid), x.shape[2], -1).index_select(1, block.cells)

    grouped = (q.float() * scale).unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous()  # [G, B, R, D]
    scores = matmul_by_prompt(grouped, read(keys, block.prompt_slots).mT)
    scores = torch.cat([scores, grouped @ read(keys, block.completion_slots).mT], dim=-1)  # [G, B, R, P + C]
    if modifiers is None:
        weights = scores.masked_fill_(is_masked(block.distances, window)[:, None], -torch.inf).softmax(-1)
    else:
        weights = modifiers.softmax(scores.transpose(0, 1).flatten(1, 2), block.distances, window)
        weights = weights.unflatten(1, (kv_heads, -1)).transpose(0, 1)
    output = matmul_by_prompt(weights[..., :prompt_length], read(values, block.prompt_slots))
    output += weights[..., prompt_length:] @ read(values, block.completion_slots)
    return output.transpose(0, 1).flatten(1, 2).to(q.dtype)
