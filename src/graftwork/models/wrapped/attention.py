"""graftwork's attention behind transformers' attention interface, which lets a model take packed rows and the KV cache.

Shapes: T tokens, Q query heads, G KV heads, D head size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graftwork.kernels.attention import ScoreModifiers, pad_head_dim
from graftwork.layers.attention import attend
from graftwork.models.wrapped.context import current_call

IMPLEMENTATION = "graftwork"  # the name under which transformers' interfaces know graftwork's functions
_HARMLESS_TENSORS = {"position_ids", "cache_position"}


class CannotPackError(Exception):
    """The model's attention is not of a kind that graftwork's kernels compute."""


class _CausalMask(NamedTuple):
    """Takes the place of a mask tensor. A model that computes with its mask fails on this, and is then not packed."""

    window: int | None


def use_packed_attention(model: nn.Module) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = IMPLEMENTATION


def _describe_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _CausalMask:
    # Attention in chunks has a `local_size` too. Unlike a window, it hides the second token from the first one after.
    if local_size and local_size > 1 and not mask_function(*torch.tensor([0, 0, local_size, 1])):
        raise CannotPackError("it attends in chunks")
    return _CausalMask(local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query [1, Q, T, D], key and value [1, G, T, D] -> [1, T, Q, D]. `s_aux` holds attention sinks."""
    unknown = [name for name in others.keys() - _HARMLESS_TENSORS if isinstance(others[name], Tensor)]
    if unknown or softcap or not isinstance(attention_mask, _CausalMask):
        raise CannotPackError("its attention changes the scores or the mask")
    call, window = current_call(), attention_mask.window
    assert call.packed
    width = max(key.shape[3], value.shape[3])  # latent attention's differ, and the kernels need one
    q, k, v = (pad_head_dim(heads.squeeze(0).transpose(0, 1), width) for heads in (query, key, value))
    index = len(call.attended)
    call.attended.append(((k.shape[1], width), (v.shape[1], width)))
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    sinks = None if s_aux is None else ScoreModifiers(s_aux.float())
    output = attend(call.kernels, q, k, v, call.packed, index, scale, window, sinks)
    return (output if width == value.shape[3] else output[..., : value.shape[3]]).contiguous().unsqueeze(0), None
