"""RMS normalisation over the last axis."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In fp32, makes half of the plain form's passes over memory and keeps only x for the backward pass."""
    return _Norm.apply(x, weight, eps) if x.dtype == torch.float32 else plain_rms_norm(x, weight, eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = ctx.saved_tensors
        products = dy * x
        d_weight = inverse.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
        along_x = (products @ weight)[..., None] * inverse.square() / x.shape[-1]
        return torch.mul(dy, weight, out=products).addcmul_(x, along_x, value=-1).mul_(inverse), d_weight, None
