"""Attention over a paged cache. Its twin is `tree_attention` over the same tokens.

Shapes: T tokens, V key/value heads, R query heads for each, D head width; the rest as in `DecodeBlock`.
"""

import torch
from torch import Tensor

from graftwork.batch.layout import CacheUse, DecodeBlock
from graftwork.ops.attention import attend_to_path
from graftwork.ops.paths import Paths
from graftwork.ops.scoring import Scoring, is_hidden


def write_cache(k: Tensor, v: Tensor, cache: CacheUse, layer: int) -> tuple[Tensor, Tensor]:
    """Returns the layer's keys and values, [V, slots, D].

    All tokens are written before any reads, so a prompt can continue one that is prefilled in the same pass.
    """
    keys, values = cache.layers[layer]
    return keys.index_copy_(1, cache.slots, k.transpose(0, 1)), values.index_copy_(1, cache.slots, v.transpose(0, 1))


def prefill_attention(
    q: Tensor, keys: Tensor, values: Tensor, paths: Paths, scale: float, window: int | None
) -> Tensor:
    outputs = []
    for queries, path in zip(q.split(paths.queries.tolist()), paths.steps.split(paths.lengths.tolist()), strict=True):
        k, v = (each.index_select(1, path).transpose(0, 1) for each in (keys, values))
        outputs += attend_to_path(queries, k, v, scale, window or len(path))
    return torch.cat(outputs)


def decode_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block: DecodeBlock,
    scale: float,
    window: int | None,
    scoring: Scoring | None = None,
) -> Tensor:
    """All of a group's samples meet their prompt's keys in one product, and one softmax spans prompt and completion."""
    heads, (prompts, prompt_length) = len(keys), block.prompt_slots.shape

    def read(cached: Tensor, slots: Tensor) -> Tensor:
        return cached.index_select(1, slots.flatten()).unflatten(1, slots.shape).float()

    def by_prompt(x: Tensor, matrices: Tensor) -> Tensor:
        """x [V, B, R, in] times its prompt's matrix [V, G, in, out] -> [V, B, R, out]."""
        product = x.index_select(1, block.grid).view(heads, prompts, -1, x.shape[-1]) @ matrices
        return product.view(heads, len(block.grid), x.shape[2], -1).index_select(1, block.cells)

    grouped = (q.float() * scale).unflatten(1, (heads, -1)).transpose(0, 1).contiguous()  # [V, B, R, D]
    scores = torch.cat(
        [by_prompt(grouped, read(keys, block.prompt_slots).mT), grouped @ read(keys, block.own_slots).mT], dim=-1
    )
    if scoring is None:
        weights = scores.masked_fill_(is_hidden(block.distances, window)[:, None], -torch.inf).softmax(-1)
    else:
        weights = scoring.weights(scores.transpose(0, 1).flatten(1, 2), block.distances, window)
        weights = weights.unflatten(1, (heads, -1)).transpose(0, 1)
    mixed = by_prompt(weights[..., :prompt_length], read(values, block.prompt_slots))
    mixed += weights[..., prompt_length:] @ read(values, block.own_slots)
    return mixed.transpose(0, 1).flatten(1, 2).to(q.dtype)
