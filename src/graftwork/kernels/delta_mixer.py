"""The steps before and after the delta rule, as pure functions that CUDA fuses.

Shapes: T tokens, C channels, W the convolution's kernel size, N value heads, K key size, V value size.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

L2_EPS = 1e-6


def convolve(window: Tensor, weight: Tensor) -> Tensor:
    """A depthwise convolution with the fp32 weight [C, 1, W]: [..., W - 1 + T, C] -> fp32 [..., T, C]"""
    taps = weight[:, 0].T.contiguous()
    length = window.shape[-2] - len(taps) + 1
    total = window[..., :length, :] * taps[0]
    for shift in range(1, len(taps)):
        total.addcmul_(window[..., shift : shift + length, :], taps[shift])
    return total


def delta_qkv(qkv: Tensor, state_shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Activate the convolved qkv [T, C], and split it into q and k [T, N, K], both normalized, and v [T, N, V].

    `state_shape` is (N, K, V). There may be fewer key heads than N, which are then repeated.
    """
    return split_qkv(F.silu(qkv), state_shape, dtype, _l2_normalize)


def split_qkv(
    qkv: Tensor, state_shape: Sequence[int], dtype: torch.dtype, l2_normalize: Callable[[Tensor, float], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The part of `delta_qkv` that follows the activation."""
    heads, key_dim, value_dim = state_shape
    key_size = (qkv.shape[1] - heads * value_dim) // 2
    q, k, v = qkv.split([key_size, key_size, heads * value_dim], dim=1)
    q = l2_normalize(q.unflatten(1, (-1, key_dim)), key_dim**-0.5).to(dtype)
    k = l2_normalize(k.unflatten(1, (-1, key_dim)), 1).to(dtype)
    if (repeats := heads // k.shape[1]) > 1:
        q, k = q.repeat_interleave(repeats, dim=1), k.repeat_interleave(repeats, dim=1)
    return q, k, v.unflatten(1, (heads, value_dim)).to(dtype)


def apply_gate(normed: Tensor, gate: Tensor, uses_silu: bool) -> Tensor:
    """fp32 normed [T, N, V] times the SiLU or the sigmoid of gate [T, N V], in the gate's dtype."""
    return (normed.flatten(1) * (F.silu(gate.float()) if uses_silu else gate.float().sigmoid())).to(gate.dtype)


def _l2_normalize(x: Tensor, scale: float) -> Tensor:
    return x * (torch.rsqrt(x.square().sum(2, keepdim=True) + L2_EPS) * scale)
