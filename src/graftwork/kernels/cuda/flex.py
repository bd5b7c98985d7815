"""FlexAttention, for what flash attention cannot do: score modifiers, and trees whose shared keys are stored once.

Shapes: T queries, L keys, Q query heads, G KV heads, D key size, V value size.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from graftwork.kernels.attention import ScoreModifiers, pad_head_dim
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.cuda.block_mask import BLOCK, Forest, ForestMask, forest_mask
from graftwork.kernels.cuda.launch import KernelCost, bytes_of
from graftwork.kernels.cuda.meta_kernel import KernelFootprint, MetaKernel

_MIN_HEAD_DIM = 16
_BITS = 32  # distances in one word of a selection's bitmap
# By head sizes, modifiers, and the inputs that need gradients. Inductor also compiles the same kernel once more for
# fewer than 128 queries, since it considers its decoding kernel for those even where `BACKEND` rules that out.
_MAX_VARIANTS = 256


def attend(
    q: Tensor, k: Tensor, v: Tensor, forest: Forest, scale: float, window: int | None, mods: ScoreModifiers
) -> Tensor:
    """q [T, Q, D], k [L, G, D] and v [L, G, V] -> [T, Q, V]"""
    mask, value_dim = forest_mask(forest, window, q.device), v.shape[2]
    q, k, v = (pad_head_dim(tensor, _MIN_HEAD_DIM) for tensor in (q, k, v))
    # The table of a relative bias is many times the size of q, so the backward pass makes it again.
    output = maybe_checkpoint(_attend, q, k, v, mask, scale, *mods, recompute=mods.relative is not None)
    return output[..., :value_dim] if value_dim < _MIN_HEAD_DIM else output


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: ForestMask, scale: float, *modifiers: Any) -> Tensor:
    mods = ScoreModifiers(*modifiers)
    bias = mods.bias_by_distance()
    bitmap = None if mods.selected is None else _selection_bitmap(mods.selected, mask.longest_path)
    if q.is_meta:
        return _attend_on_meta(q, k, v, mask, mods.sinks, bias, bitmap)
    # The axes that depend on the batch are symbolic from the first call on, and every other size is a constant.
    for tensor in (q, k, v, *mask.queries, *mask.keys, *([] if bias is None else [bias])):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    for tensor in mask.blocks:
        torch._dynamo.maybe_mark_dynamic(tensor, list(range(2, tensor.ndim)))
    if bitmap is not None:
        torch._dynamo.maybe_mark_dynamic(bitmap, [0, 1])
    options = _kernel_options(q.device, q.shape[2], bias is not None)
    tables = mask.blocks, mask.queries, mask.keys
    return _compiled()(q, k, v, *tables, scale, mods.sinks, bias, bitmap, options, mods.soft_cap)


@cache
def _kernel_options(device: torch.device, head_dim: int, has_bias: bool) -> dict[str, Any]:
    """Inductor's default tiles leave no shared memory for the tables that the mask and the modifiers read.

    With heads of 128, the backward pass with a bias would need 262 KiB of an H100's 227, and the plain forward pass
    100.5 KiB of an RTX 4090's 99.
    """
    options: dict[str, Any] = {"BACKEND": "TRITON"}  # or a short batch gets the decoding kernel, which no probe checks
    if has_bias:
        options["num_stages"] = 2
    if device.type != "cpu" and torch.get_device_module(device).get_device_capability(device)[0] not in (9, 10):
        options["fwd_num_stages"] = 2
        if head_dim > 128:
            tiles = "fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2"
            options |= dict.fromkeys(tiles, 32)
    return options


@cache
def _compiled() -> Callable[..., Tensor]:
    compiled = torch.compile(_flex_attention, dynamic=False, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS)(compiled)


def _flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: tuple[Tensor, ...],
    queries: tuple[Tensor, ...],
    keys: tuple[Tensor, ...],
    scale: float,
    sinks: Tensor | None,
    bias: Tensor | None,
    bitmap: Tensor | None,
    kernel_options: dict[str, Any],
    soft_cap: float | None = None,
) -> Tensor:
    (segments, positions, first_visible), (key_segments, subtree_ends, key_positions) = queries, keys

    def mask_mod(_: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        segment, key_position = segments[query], key_positions[key]
        is_ancestor = (key_segments[key] <= segment) & (segment < subtree_ends[key])
        return is_ancestor & (first_visible[query] <= key_position) & (key_position <= positions[query])

    def score_mod(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if soft_cap:
            score = torch.tanh(score / soft_cap) * soft_cap
        if bias is None and bitmap is None:
            return score
        distance = (positions[query] - key_positions[key]).abs()  # a masked key must also give an index in range
        if bias is not None:
            # Far keys add their zero gradients all along the table, since atomic adds to one entry would queue up.
            score = score + torch.where(distance < bias.shape[2], bias[query, head, distance % bias.shape[2]], 0.0)
        if bitmap is not None:
            is_selected = ((bitmap[query, distance // _BITS] >> (distance % _BITS)) & 1) == 1
            score = torch.where(is_selected, score, -float("inf"))
        return score

    block_mask = BlockMask((q.shape[0], k.shape[0]), *blocks, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=mask_mod)  # type: ignore[misc, arg-type]
    output, aux = flex_attention(  # type: ignore[call-overload]
        q[None].transpose(1, 2),
        k[None].transpose(1, 2),
        v[None].transpose(1, 2),
        score_mod=None if bias is None and bitmap is None and not soft_cap else score_mod,
        block_mask=block_mask,
        scale=scale,
        enable_gqa=True,
        kernel_options=kernel_options,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    output = output.squeeze(0).transpose(0, 1)
    if sinks is None or aux.lse is None:
        return output
    kept = torch.sigmoid(aux.lse.squeeze(0).T - sinks)  # the share of the probability that the sink leaves to the keys
    return (output * kept[..., None]).to(q.dtype)


def _selection_bitmap(selected: Tensor, longest_path: int) -> Tensor:
    """Turn each query's distinct distances [T, top-k] into one bit for each distance, as int32 [T, words]."""
    distances = selected.clamp(min=0)
    bits = (selected >= 0).int() << (distances % _BITS)
    words = longest_path // _BITS + 2  # never 1, which would be compiled as a case of its own
    return selected.new_zeros(len(selected), words).scatter_add_(1, (distances // _BITS).long(), bits)


def _attend_on_meta(
    q: Tensor, k: Tensor, v: Tensor, mask: ForestMask, sinks: Tensor | None, bias: Tensor | None, bitmap: Tensor | None
) -> Tensor:
    inputs = [tensor for tensor in (q, k, v, sinks, bias, bitmap) if tensor is not None]
    output, logsumexps = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)
    saved = [*inputs, logsumexps, output if sinks is None else torch.empty_like(output)]
    scores, key_dim, value_dim = mask.num_blocks * BLOCK**2 * q.shape[1], k.shape[2], v.shape[2]
    # The sinks rescale the output in kernels of their own. The backward pass computes each score twice.
    extra_bytes, extra_launches = (0, 0) if sinks is None else (2 * output.nbytes, 2)
    nbytes = bytes_of(saved) + extra_bytes
    forward = KernelCost("flex_attention", nbytes, 2 * scores * (key_dim + value_dim), 1 + extra_launches)
    backward_flop = 2 * scores * (4 * key_dim + 3 * value_dim)
    backward = KernelCost("flex_attention_backward", 2 * nbytes, backward_flop, 3 + extra_launches)
    return MetaKernel.apply(KernelFootprint([output], saved, forward, backward), *inputs)[0]
