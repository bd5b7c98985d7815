"""Ways to steer the backward pass: activation checkpointing, a borrowed gradient, and a matmul with a frozen weight."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

Result = TypeVar("Result")


def maybe_checkpoint(function: Callable[..., Result], *arguments: Any, recompute: bool = True) -> Result:
    """Call `function`. With `recompute`, save only its arguments, and call it again in the backward pass."""
    if recompute and torch.is_grad_enabled():
        # Dropout masks follow from keys in the batch, so there is no generator state to restore.
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
    return function(*arguments)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def with_gradient_of(reference: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Return the value of `compute()` with the gradient of `reference`, which differs from it only by rounding."""
    return _ReplaceValue.apply(reference, compute)


class _ReplaceValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replaced: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None]:
        return d_output, None


class FrozenMatmul(torch.autograd.Function):
    """Differentiates `matmul(x, *operands)` with respect to x alone, as `matmul_backward(dy, *operands)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matmul: Callable[..., Tensor], matmul_backward: Any, *operands: Any) -> Tensor:
        ctx.matmul_backward, ctx.operands = matmul_backward, operands
        return matmul(x, *operands)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.matmul_backward(dy, *ctx.operands), None, None, *[None] * len(ctx.operands)
