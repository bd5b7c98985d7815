"""Causal attention over a tree of segments, one segment at a time: no mask ever spans the pack.

Shapes: T tokens, Q query heads, G key/value heads, D head width.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.layout import Segment
from graftwork.ops.scoring import distances_of_last, is_hidden

_QUERY_BLOCK = 512  # bounds a mask's height, and skips the keys that a window has left behind


def tree_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None
) -> Tensor:
    """q [T, Q, D], k and v [T, G, D] -> [T, Q, D]. A token sees the last `window` tokens of its path, itself too."""
    lengths = [segment.length for segment in segments]
    keys, values = list(k.split(lengths)), list(v.split(lengths))
    outputs = []
    for index, (segment, queries) in enumerate(zip(segments, q.split(lengths), strict=True)):
        if segment.parent is not None:
            keys[index] = torch.cat([keys[segment.parent], keys[index]])
            values[index] = torch.cat([values[segment.parent], values[index]])
        outputs += attend_to_path(queries, keys[index], values[index], scale, window or len(keys[index]))
    return torch.cat(outputs)


def attend_to_path(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> list[Tensor]:
    """The queries are the last tokens of the path that k and v cover. Returns their outputs in blocks."""
    inherited = len(k) - len(q)
    if window >= len(k) and inherited <= len(q):
        # The causal kernel skips hidden blocks and needs no mask, which is worth a few idle queries.
        padded = F.pad(q, (0, 0, 0, 0, inherited, 0)) if inherited else q
        output = _attend(padded, k, v, scale, None)
        return [output[inherited:] if inherited else output]

    outputs = []
    for block, queries in enumerate(q.split(_QUERY_BLOCK)):
        first = inherited + block * _QUERY_BLOCK
        seen = slice(max(0, first - window + 1), first + len(queries))
        mask = _band_mask(len(queries), seen.stop - seen.start, window, q.dtype, q.device)
        outputs.append(_attend(queries, k[seen], v[seen], scale, mask))
    return outputs


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    if q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # Only the flash kernel takes grouped heads. Without it they would fall to the kernel that holds every score.
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    value_width, width = v.shape[2], max(k.shape[2], v.shape[2])  # the fused kernels take one width for all three
    q, k, v = (F.pad(each, (0, width - each.shape[2])) if each.shape[2] < width else each for each in (q, k, v))
    q, k, v = (tensor.unsqueeze(0).transpose(1, 2) for tensor in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    output = output.transpose(1, 2).squeeze(0)
    return output[..., :value_width] if value_width < width else output


@lru_cache(maxsize=32)  # every layer asks for the same masks, and keeps them for its backward pass
def _band_mask(queries: int, keys: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    hidden = is_hidden(distances_of_last(queries, keys, device), window)
    return torch.zeros(queries, keys, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
