"""RMSNorm, rotary embeddings and attention residuals, with hand-written backward passes that save memory.

Shapes: T tokens, H hidden size, D head size, J residual entries.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class NormOperands(NamedTuple):
    weight: Tensor  # in its stored dtype
    eps: float
    zero_centered: bool = False  # the scale is 1 + weight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.dtype == torch.float32:
        return _RmsNormFunction.apply(x, weight, eps)
    upcast = x.float()
    return weight * (upcast * torch.rsqrt(upcast.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


class _RmsNormFunction(torch.autograd.Function):
    """Makes half as many passes over memory as autograd would, and saves no activation but x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse_rms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        dy_x = dy * x
        d_weight = inverse_rms.flatten() @ dy_x.flatten(0, -2) if ctx.needs_input_grad[1] else None
        along_x = (dy_x @ weight)[..., None] * inverse_rms.square() / x.shape[-1]
        return torch.mul(dy, weight, out=dy_x).addcmul_(x, along_x, value=-1).mul_(inverse_rms), d_weight, None


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the two halves of each head in x [T, heads, D], by angles whose cos and sin are [T, 1, D / 2]."""
    return RotaryFunction.apply(_rotate, x, cos, sin)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    y = x * torch.cat([cos, cos], dim=-1)
    half = x.shape[-1] // 2
    y[..., :half].addcmul_(x[..., half:], sin, value=-direction)
    y[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return y


class RotaryFunction(torch.autograd.Function):
    """The backward pass of a rotation is the same rotation in the other direction."""

    @staticmethod
    def forward(ctx: Any, rotate: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.rotate = rotate
        return rotate(x, cos, sin, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.rotate(dy, *ctx.saved_tensors, -1), None, None


def residual_mix(entries: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
    """Average J residual entries [T, H] in fp32, weighted by a softmax over `rms_norm(entry) @ query`."""
    return ResidualMixFunction.apply(query, eps, *entries)


class ResidualMixFunction(torch.autograd.Function):
    """Never stacks the entries, so the backward pass saves no copy of them."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, eps: float, *entries: Tensor) -> Tensor:
        inverse_rms, scores = (query.new_empty(len(entries), len(entries[0])) for _ in range(2))  # [J, T]
        for index, entry in enumerate(entry.float() for entry in entries):
            inverse_rms[index] = torch.rsqrt(torch.linalg.vector_norm(entry, dim=1).square() / len(query) + eps)
            scores[index] = (entry @ query) * inverse_rms[index]
        mixed = torch.zeros_like(entries[0], dtype=torch.float32)
        for entry, weight in zip(entries, scores.softmax(0), strict=True):
            mixed.addcmul_(entry, weight[:, None])
        ctx.save_for_backward(query, inverse_rms, scores, *entries)
        return mixed.to(entries[0].dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        query, inverse_rms, scores, *entries = ctx.saved_tensors
        weights, d_mixed = scores.softmax(0), d_mixed.float()
        d_weights = torch.stack([(d_mixed * entry).sum(1) for entry in entries])
        along_query = weights * (d_weights - (weights * d_weights).sum(0)) * inverse_rms
        along_entry = along_query * scores * inverse_rms / len(query)
        d_query = torch.zeros_like(query) if ctx.needs_input_grad[0] else None
        d_entries: list[Tensor | None] = [None] * len(entries)
        for index, entry in enumerate(entries):
            if d_query is not None:
                d_query += along_query[index] @ entry.float()
            if ctx.needs_input_grad[2 + index]:
                d_entry = (d_mixed * weights[index, :, None]).addr_(along_query[index], query)
                d_entries[index] = d_entry.addcmul_(entry, along_entry[index, :, None], value=-1).to(entry.dtype)
        return d_query, None, *d_entries
