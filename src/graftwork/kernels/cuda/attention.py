"""Attention on CUDA, with its probes.

Flash attention serves plain sequences, FlexAttention serves shared prefixes and score modifiers, and Triton decodes.
A lone query, as in an idle rank's pass, stays off FlexAttention, which would compile a kernel that no probe checks.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from graftwork.batch.forward_batch import DecodeBlock, KVCacheMetadata, Prefill, Segment
from graftwork.kernels.attention import AttentionPaths, ScoreModifiers, cached_paths, tree_paths
from graftwork.kernels.base import Kernels
from graftwork.kernels.cuda import decode, flex, varlen
from graftwork.kernels.cuda.block_mask import Forest
from graftwork.kernels.cuda.self_check import CheckedKernels, ProbeInputs

_NO_MODIFIERS = ScoreModifiers()
_WINDOW = 20  # replaces the model's sliding window, which a probe's short sequences would never fill
_SLOTS = 256


class AttentionSizes(NamedTuple):
    """What a probe must have in common with a layer to run the same compiled kernel."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    scale: float
    window: int | None = None
    has_sinks: bool = False
    max_distance: int = 0
    top_k: int = 0
    soft_cap: float | None = None

    @classmethod
    def of(
        cls, q: Tensor, kv_heads: int, v: Tensor, scale: float, window: int | None, mods: ScoreModifiers | None
    ) -> Self:
        sinks, _, by_distance, selected, soft_cap = mods or _NO_MODIFIERS
        max_distance, top_k = (0 if table is None else table.shape[1] for table in (by_distance, selected))
        modifiers = sinks is not None, max_distance, top_k, soft_cap
        return cls(q.shape[1], kv_heads, q.shape[2], v.shape[2], scale, window and _WINDOW, *modifiers)

    @property
    def fits_flash(self) -> bool:
        is_plain = not (self.has_sinks or self.max_distance or self.top_k or self.soft_cap)
        return is_plain and max(self.dim, self.value_dim) <= varlen.MAX_HEAD_DIM


class CudaAttention(CheckedKernels):
    has_paged_decode = True

    def tree_attention(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None
    ) -> Tensor:
        sizes = AttentionSizes.of(q, k.shape[1], v, scale, window, None)
        shares_keys = any(segment.parent is not None for segment in segments)
        if not shares_keys and sizes.fits_flash and self.passes(probe_packed_attention, q, sizes):
            lengths = tuple(segment.length for segment in segments)
            return varlen.attend(q, k, v, lengths, lengths, scale, window)
        if len(q) > 1 and self.passes(probe_tree_attention, q, sizes):
            return flex.attend(q, k, v, _tree_forest(segments), scale, window, _NO_MODIFIERS)
        return super().tree_attention(q, k, v, segments, scale, window)

    def modified_tree_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Sequence[Segment],
        scale: float,
        window: int | None,
        mods: ScoreModifiers,
    ) -> Tensor:
        sizes = AttentionSizes.of(q, k.shape[1], v, scale, window, mods)
        if len(q) == 1 or not self.passes(probe_tree_attention, q, sizes):
            return super().modified_tree_attention(q, k, v, segments, scale, window, mods)
        return flex.attend(q, k, v, _tree_forest(segments), scale, window, mods)

    def write_kv_cache(self, k: Tensor, v: Tensor, cache: KVCacheMetadata, layer: int) -> tuple[Tensor, Tensor]:
        if not self.passes(probe_cache_write, k, *k.shape[1:]):
            return super().write_kv_cache(k, v, cache, layer)
        keys, values = cache.layers[layer][:2]
        decode.write_kv_cache(k, v, keys, values, cache.slot_mapping)
        return keys, values

    def prefill_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        paths: AttentionPaths,
        scale: float,
        window: int | None,
        mods: ScoreModifiers | None = None,
    ) -> Tensor:
        sizes = AttentionSizes.of(q, len(keys), values, scale, window, mods)
        if not self._prefills(q, sizes):
            return super().prefill_attention(q, keys, values, paths, scale, window, mods)
        k, v = (cached.transpose(0, 1).index_select(0, paths.key_rows) for cached in (keys, values))
        query_lengths, key_lengths = tuple(paths.query_lengths.tolist()), tuple(paths.path_lengths.tolist())
        return _attend_to_paths(q, k, v, query_lengths, key_lengths, sizes, window, mods)

    def path_attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, mods: ScoreModifiers | None
    ) -> list[Tensor]:
        sizes = AttentionSizes.of(q, k.shape[1], v, scale, None, mods)
        if not self._prefills(q, sizes):
            return super().path_attention(q, k, v, scale, mods)
        return [_attend_to_paths(q, k, v, (len(q),), (len(k),), sizes, None, mods)]

    def decode_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        block: DecodeBlock,
        scale: float,
        window: int | None,
        mods: ScoreModifiers | None = None,
    ) -> Tensor:
        if not self.passes(probe_decode_attention, q, AttentionSizes.of(q, len(keys), values, scale, window, mods)):
            self.has_paged_decode = False
            return super().decode_attention(q, keys, values, block, scale, window, mods)
        return decode.decode_attention(q, keys, values, block, scale, window, mods or _NO_MODIFIERS)

    def _prefills(self, q: Tensor, sizes: AttentionSizes) -> bool:
        return (sizes.fits_flash or len(q) > 1) and self.passes(probe_prefill_attention, q, sizes)


def _tree_forest(segments: Sequence[Segment]) -> Forest:
    return Forest(tuple(segments), tuple(segment.length for segment in segments))


def _attend_to_paths(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_lengths: tuple[int, ...],
    key_lengths: tuple[int, ...],
    sizes: AttentionSizes,
    window: int | None,
    mods: ScoreModifiers | None,
) -> Tensor:
    if sizes.fits_flash:
        return varlen.attend(q, k, v, query_lengths, key_lengths, sizes.scale, window)
    forest = Forest(tuple(Segment(length, None) for length in key_lengths), query_lengths)
    return flex.attend(q, k, v, forest, sizes.scale, window, mods or _NO_MODIFIERS)


def probe_packed_attention(kernels: Kernels, inputs: ProbeInputs, sizes: AttentionSizes) -> Sequence[Tensor]:
    return _probe_training(kernels, inputs, sizes, (Segment(140, None), Segment(1, None), Segment(9, None)))


def probe_tree_attention(kernels: Kernels, inputs: ProbeInputs, sizes: AttentionSizes) -> Sequence[Tensor]:
    """Its mask has blocks that are skipped, blocks that are partly visible, and without a window a full block."""
    segments = Segment(140, None), Segment(120, 0), Segment(1, 0), Segment(20, 1), Segment(9, None)
    return _probe_training(kernels, inputs, sizes, segments)


def _probe_training(
    kernels: Kernels, inputs: ProbeInputs, sizes: AttentionSizes, segments: tuple[Segment, ...]
) -> Sequence[Tensor]:
    paths = tree_paths(segments, inputs.device)
    mods, tokens = random_modifiers(inputs, sizes, _positions(paths)), int(paths.query_lengths.sum())
    shapes = (sizes.heads, sizes.dim), (sizes.kv_heads, sizes.dim), (sizes.kv_heads, sizes.value_dim)
    q, k, v = (inputs.normal(tokens, *shape) for shape in shapes)
    if mods is None:
        return inputs.with_gradients(kernels.tree_attention(q, k, v, segments, sizes.scale, sizes.window), q, k, v)
    output = kernels.modified_tree_attention(q, k, v, segments, sizes.scale, sizes.window, mods)
    trained = [tensor for tensor in mods if isinstance(tensor, Tensor) and tensor.requires_grad]
    # The gradients of fp32 parameters are only as exact as the attention's dtype.
    return [result.to(q.dtype) for result in inputs.with_gradients(output, q, k, v, *trained)]


@torch.no_grad()
def probe_cache_write(kernels: Kernels, inputs: ProbeInputs, kv_heads: int, dim: int) -> Sequence[Tensor]:
    k, v = inputs.normal(3, 2, kv_heads, dim).unbind(1)
    slots, caches = torch.tensor([4, 0, 2]).to(inputs.device), [inputs.normal(kv_heads, 6, dim) for _ in range(2)]
    kernels.write_kv_cache(k, v, KVCacheMetadata({0: caches}, slots, (), (), ()), 0)
    return caches


@torch.no_grad()
def probe_prefill_attention(kernels: Kernels, inputs: ProbeInputs, sizes: AttentionSizes) -> Sequence[Tensor]:
    prefills = [Prefill(length, inputs.integers(_SLOTS, path)) for length, path in ((130, 130), (1, 20), (9, 140))]
    paths, q = cached_paths(prefills), inputs.normal(140, sizes.heads, sizes.dim).detach()
    keys, values = (inputs.normal(sizes.kv_heads, _SLOTS, dim) for dim in (sizes.dim, sizes.value_dim))
    mods = random_modifiers(inputs, sizes, _positions(paths))
    return [kernels.prefill_attention(q, keys, values, paths, sizes.scale, sizes.window, mods)]


@torch.no_grad()
def probe_decode_attention(kernels: Kernels, inputs: ProbeInputs, sizes: AttentionSizes) -> Sequence[Tensor]:
    """Decode two samples of a prompt of 70 tokens and one of a prompt of 3: short enough for one split, then longer."""
    keys = inputs.normal(sizes.kv_heads, _SLOTS, sizes.dim)
    values = keys[..., : sizes.value_dim] if sizes.value_dim < sizes.dim else inputs.normal(*keys.shape)
    grid, cells, outputs = torch.tensor([0, 1, 2, 0]), torch.arange(3), []
    for longest in (20, 200):
        prompt_lengths, completion_lengths = torch.tensor([[70, 70, 3], [longest, 1, 20]])[:, :, None]
        to_prompt_end = prompt_lengths - 1 - torch.arange(70)
        to_prompt = (to_prompt_end + completion_lengths).where(to_prompt_end >= 0, -1)
        distances = torch.cat([to_prompt, completion_lengths - 1 - torch.arange(longest)], dim=1)
        slots = inputs.integers(_SLOTS, 2, 70), inputs.integers(_SLOTS, 3, longest)
        block = DecodeBlock(*slots, *(table.to(inputs.device) for table in (distances, grid, cells)))
        q, mods = inputs.normal(3, sizes.heads, sizes.dim), random_modifiers(inputs, sizes, distances[:, 0])
        outputs.append(kernels.decode_attention(q, keys, values, block, sizes.scale, sizes.window, mods))
    return outputs


def _positions(paths: AttentionPaths) -> Tensor:
    """Return the position of each query, on the host."""
    runs = zip(paths.query_lengths.tolist(), paths.path_lengths.tolist(), strict=True)
    return torch.cat([torch.arange(path - queries, path) for queries, path in runs])


def random_modifiers(inputs: ProbeInputs, sizes: AttentionSizes, positions: Tensor) -> ScoreModifiers | None:
    mods = ScoreModifiers(soft_cap=sizes.soft_cap) if sizes.soft_cap else _NO_MODIFIERS
    if sizes.has_sinks:
        mods = mods._replace(sinks=inputs.normal(sizes.heads).float() + 2)
    if sizes.max_distance:
        relative, by_distance = inputs.normal(len(positions), sizes.heads, 4), inputs.normal(4, sizes.max_distance)
        mods = mods._replace(relative=relative, by_distance=by_distance.float() / 2)
    if sizes.top_k:  # each query sees itself and then every third key, starting from one of three
        distances = (3 * torch.arange(sizes.top_k) - positions[:, None] % 3).clamp(min=0)
        mods = mods._replace(selected=distances.where(distances <= positions[:, None], -1).int().to(inputs.device))
    return None if mods is _NO_MODIFIERS else mods
