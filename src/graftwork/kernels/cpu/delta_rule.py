"""The bindings of delta_rule.cpp, and the steps around the delta rule in forms whose bits no batch can change.

Shapes: T tokens, B sequences, N heads, K key size, V value size, C channels, W the convolution's kernel size.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from graftwork.kernels import delta_mixer, delta_rule
from graftwork.kernels.base import Kernels
from graftwork.kernels.cpu.activation import CpuSigmoid
from graftwork.kernels.cpu.program import call, values
from graftwork.kernels.delta_rule import DeltaInputs

_SOFTPLUS_THRESHOLD = 20  # above it softplus(x) is x, as in PyTorch


class CpuDeltaRule(Kernels):
    def convolve(self, window: Tensor, weight: Tensor) -> Tensor:
        return _CpuConvolution.apply(window, weight)

    def softplus(self, x: Tensor) -> Tensor:
        return _CpuSoftplus.apply(x)

    def delta_qkv(self, qkv: Tensor, state_shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        return delta_mixer.split_qkv(_CpuSilu.apply(qkv), state_shape, dtype, self._l2_normalize)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, uses_silu: bool) -> Tensor:
        openness = (_CpuSilu if uses_silu else CpuSigmoid).apply(gate.float())
        return (self.rms_norm(x.float(), weight, eps).flatten(1) * openness).to(gate.dtype)

    def chunked_delta_rule(
        self, inputs: DeltaInputs, lengths: Sequence[int], states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        return delta_rule.run_in_spans(_CpuSpan.apply, inputs, lengths, states)

    def recurrent_delta_rule(self, inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
        states = states.contiguous()
        return _advance(inputs, states, states), states

    def _l2_normalize(self, x: Tensor, scale: float) -> Tensor:
        """An L2 norm is an RMS norm times the square root of the width."""
        width = x.shape[-1]
        return self.rms_norm(x, x.new_full([width], scale * width**-0.5), delta_mixer.L2_EPS / width)


def _advance(inputs: DeltaInputs, initial_states: Tensor, final_states: Tensor) -> Tensor:
    """Run B sequences of equal length, outside autograd. Both states are contiguous [B, N, K, V], and may be one."""
    q, k, v, log_decay, beta = (tensor.contiguous() for tensor in inputs)
    (sequences, heads, key_dim, value_dim), tokens, decays = initial_states.shape, len(q), log_decay.shape[2]
    assert q.shape == k.shape == (tokens, heads, key_dim) and v.shape == (tokens, heads, value_dim)
    assert log_decay.shape[:2] == beta.shape == (tokens, heads) and decays in (1, key_dim)
    assert log_decay.dtype == beta.dtype == initial_states.dtype == torch.float32
    output = torch.empty_like(v)
    tensors = *values(q), *values(k), *values(v), *values(output), log_decay, beta, initial_states, final_states
    sizes = sequences, tokens // sequences, heads, key_dim, value_dim, decays
    call("delta_rule", *tensors, *sizes, delta_rule.MIN_LOG_DECAY)
    return output


class _CpuSpan(torch.autograd.Function):
    """One span of one sequence. The backward pass recomputes it in the chunked form, and differentiates that."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(state, *inputs)
        final_state = state.new_empty(state.shape)
        return _advance(DeltaInputs(*inputs), state.contiguous()[None], final_state[None]), final_state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):  # in place of any caller's
            outputs = delta_rule.chunked_span(*leaves)
        return torch.autograd.grad(outputs, leaves, d_outputs)


def _convolve(window: Tensor, taps: Tensor) -> Tensor:
    """[..., W - 1 + T, C] and taps [W, C] -> fp32 [..., T, C], outside autograd."""
    *batch, rows, channels = window.shape
    assert taps.shape[1] == channels
    output = window.new_empty(*batch, rows - len(taps) + 1, channels, dtype=torch.float32)
    sizes = window.shape[:-2].numel(), output.shape[-2], *taps.shape
    call("convolve", *values(window.contiguous()), taps.float().contiguous(), output, *sizes)
    return output


class _CpuConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, window: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(window if ctx.needs_input_grad[1] else None, weight)
        return _convolve(window, weight[:, 0].T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        window, weight = ctx.saved_tensors
        history, length = weight.shape[2] - 1, dy.shape[-2]
        d_window = _convolve(F.pad(dy, (0, 0, history, history)), weight[:, 0].T.flip(0))
        if window is None:
            return d_window, None
        d_taps = [(window.narrow(-2, shift, length) * dy).flatten(0, -2).sum(0) for shift in range(history + 1)]
        return d_window, torch.stack(d_taps, dim=1)[:, None]


class _CpuSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return CpuSigmoid.apply(x).mul_(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return torch.ops.aten.silu_backward(dy, *ctx.saved_tensors)


class _CpuSoftplus(torch.autograd.Function):
    """PyTorch's softplus rounds the last elements of each thread's share differently. Its exp and log1p do not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clamp(max=_SOFTPLUS_THRESHOLD).exp_().log1p_().clamp_(min=x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return torch.ops.aten.softplus_backward(dy, *ctx.saved_tensors, 1, _SOFTPLUS_THRESHOLD)
