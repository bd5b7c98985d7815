"""Norms, rotations and SwiGLU under autograd, on rowwise.cpp. Tensors that come in are contiguous fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.ops.activation import ACTIVATIONS, Activation
from graftwork.ops.cpu.library import call

SWIGLU = ACTIVATIONS["silu"]


class Norm(torch.autograd.Function):
    """With a frozen weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert weight.shape == x.shape[-1:]
        y, inverses = torch.empty_like(x), x.new_empty(x.shape[:-1])
        call("rms_norm", x, weight, y, inverses, inverses.numel(), x.shape[-1], eps)
        ctx.save_for_backward(x, weight, inverses)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverses = ctx.saved_tensors
        dx = torch.empty_like(x)
        call("rms_norm_backward", x, weight, inverses, dy.contiguous(), dx, inverses.numel(), x.shape[-1])
        return dx, None, None


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        tokens, heads, width = x.shape
        assert cos.shape == sin.shape == (tokens, 1, width // 2)
        call("rotate", x, cos, sin, y := torch.empty_like(x), tokens, heads, width // 2, direction)
        ctx.save_for_backward(cos, sin)
        ctx.direction = direction
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return Rotation.apply(dy.contiguous(), *ctx.saved_tensors, -ctx.direction), None, None, None


class Swiglu(torch.autograd.Function):
    """Keeps the two inputs alone."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        call("swiglu", gate, up, gate.shape[1], None, output := torch.empty_like(gate), *gate.shape)
        ctx.save_for_backward(gate, up)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = torch.empty_like(gate), torch.empty_like(up)
        call("swiglu_backward", gate, up, gate.shape[1], None, d_output.contiguous(), d_gate, d_up, None, *gate.shape)
        return d_gate, d_up


def gated(activation: Activation, pre: Tensor, factors: Tensor) -> Tensor:
    """For pre = [gate | up], outside autograd: the activation times each row's factor."""
    gate, up = pre.chunk(2, dim=1)
    if activation != SWIGLU:
        return activation(gate, up).mul_(factors[:, None])
    call("swiglu", gate, up, pre.shape[1], factors, output := pre.new_empty(gate.shape), *gate.shape)
    return output


def gated_backward(activation: Activation, pre: Tensor, factors: Tensor, d_output: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `pre` and `factors`. May overwrite `d_output`."""
    if activation != SWIGLU:
        output, pull_back = activation.replay(pre)
        d_factors = output.mul_(d_output).sum(1)
        return pull_back(d_output.mul_(factors[:, None])), d_factors
    d_pre, d_factors = torch.empty_like(pre), torch.empty_like(factors)
    inputs, gradients = pre.chunk(2, dim=1), d_pre.chunk(2, dim=1)
    call("swiglu_backward", *inputs, pre.shape[1], factors, d_output, *gradients, d_factors, *d_output.shape)
    return d_pre, d_factors
