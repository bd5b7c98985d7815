"""Softmax and linear attention, in training and sampling. Shapes: T tokens, Q query heads, G KV heads, D head size."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.forward_batch import DecodeBlock, KVCacheMetadata, Segment
from graftwork.kernels import attention, delta_mixer, delta_rule
from graftwork.kernels.attention import AttentionPaths, ScoreModifiers, attend_to_path
from graftwork.kernels.blockwise_attention import (
    blockwise_attend_along_paths,
    blockwise_attend_to_path,
    blockwise_tree_attention,
)
from graftwork.kernels.delta_rule import DeltaInputs
from graftwork.kernels.rowwise import residual_mix, rms_norm


class AttentionKernels:
    has_paged_decode = False  # whether `decode_attention` is known to read the KV cache in place, without copying it

    def tree_attention(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None
    ) -> Tensor:
        """q [T, Q, D], k and v [T, G, D] -> [T, Q, D]. A token sees the last `window` tokens up to itself."""
        lengths = [segment.length for segment in segments]
        keys, values = list(k.split(lengths)), list(v.split(lengths))
        outputs = []
        for index, (segment, queries) in enumerate(zip(segments, q.split(lengths), strict=True)):
            if segment.parent is not None:
                keys[index] = torch.cat([keys[segment.parent], keys[index]])
                values[index] = torch.cat([values[segment.parent], values[index]])
            outputs += attend_to_path(queries, keys[index], values[index], scale, window or len(keys[index]))
        return torch.cat(outputs)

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
        return blockwise_tree_attention(q, k, v, segments, scale, window, mods)

    def cached_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: KVCacheMetadata, layer: int, scale: float, window: int | None
    ) -> Tensor:
        return self.modified_cached_attention(q, k, v, cache, layer, scale, window, None)

    def modified_cached_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KVCacheMetadata,
        layer: int,
        scale: float,
        window: int | None,
        mods: ScoreModifiers | None,
    ) -> Tensor:
        """Write k and v to the KV cache, then attend from the batch's prefill tokens and from its decode tokens."""
        keys, values = self.write_kv_cache(k, v, cache, layer)
        outputs = []
        if cache.prefills:
            rows, paths = cache.rows[0], attention.prefill_paths(cache)
            row_mods = mods and mods.for_rows(rows)
            outputs.append(self.prefill_attention(q[rows], keys, values, paths, scale, window, row_mods))
        for rows, block in zip(cache.rows[1:], cache.decodes, strict=True):
            row_mods = mods and mods.for_rows(rows)
            outputs.append(self.decode_attention(q[rows], keys, values, block, scale, window, row_mods))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def write_kv_cache(self, k: Tensor, v: Tensor, cache: KVCacheMetadata, layer: int) -> tuple[Tensor, Tensor]:
        return attention.write_kv_cache(k, v, cache, layer)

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
        if mods is not None:
            k, v = keys.transpose(0, 1), values.transpose(0, 1)
            return blockwise_attend_along_paths(q, k, v, paths, scale, window, mods)
        outputs, path_slots = [], paths.key_rows.split(paths.path_lengths.tolist())
        for queries, slots in zip(q.split(paths.query_lengths.tolist()), path_slots, strict=True):
            k, v = (cached.index_select(1, slots).transpose(0, 1) for cached in (keys, values))
            outputs += attend_to_path(queries, k, v, scale, window or len(slots))
        return torch.cat(outputs)

    def path_attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, mods: ScoreModifiers | None
    ) -> list[Tensor]:
        """Attend from the last tokens of one path to its k and v [L, G, D]. The output comes as blocks of rows."""
        if mods is None:
            return attend_to_path(q, k, v, scale, len(k))
        return blockwise_attend_to_path(q, k, v, scale, None, mods)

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
        """`values` has the shape of `keys`, or for MLA is a view of its first columns."""
        return attention.decode_attention(q, keys, values, block, scale, window, mods)

    def residual_mix(self, entries: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
        return residual_mix(entries, query, eps)

    def causal_conv1d(
        self, x: Tensor, lengths: Sequence[int], histories: Sequence[Tensor], weight: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Convolve packed sequences, each after its history. Return the fp32 output and each one's next history."""
        windows = [torch.cat(pair) for pair in zip(histories, x.split(list(lengths)), strict=True)]
        finals = [window[length:] for window, length in zip(windows, lengths, strict=True)]
        return torch.cat([self.convolve(window, weight) for window in windows]), finals

    def convolve(self, window: Tensor, weight: Tensor) -> Tensor:
        return delta_mixer.convolve(window, weight)

    def softplus(self, x: Tensor) -> Tensor:
        return F.softplus(x)

    def delta_qkv(self, qkv: Tensor, state_shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        return delta_mixer.delta_qkv(qkv, state_shape, dtype)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, uses_silu: bool) -> Tensor:
        return delta_mixer.apply_gate(rms_norm(x.float(), weight, eps), gate, uses_silu)

    def chunked_delta_rule(
        self, inputs: DeltaInputs, lengths: Sequence[int], states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        return delta_rule.chunked_delta_rule(inputs, lengths, states)

    def recurrent_delta_rule(self, inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
        return delta_rule.recurrent_delta_rule(inputs, states)
