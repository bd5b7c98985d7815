"""Frozen projections with their LoRA terms, and the gated activation before one, with hand-written backward passes.

The base product accumulates onto the LoRA update inside cuBLAS, so nothing adds two wide tensors.
Shapes: T tokens, R the sum of the ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.kernels.activation import Activation
from graftwork.kernels.base import Kernels
from graftwork.kernels.cuda.fusion import fused, specialize_row_strides
from graftwork.kernels.lora import LoraTerm, ProjectionOperands


def project(
    kernels: Kernels, x: Tensor, parts: Sequence[ProjectionOperands], whole: ProjectionOperands
) -> Sequence[Tensor]:
    """`whole` is all `parts` as one projection. Each has at most one term, and all terms have the same scale."""
    terms = [term for part in parts for term in part.terms]
    low_rank = _Shrink.apply(whole.terms[0], x, *(term.a for term in terms)) if terms else None
    return _Project.apply(kernels, parts, whole, x, low_rank, *(term.b for term in terms))


def activate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    return _Activate.apply(activation, gate, up)


def activate_and_project(
    kernels: Kernels, activation: Activation, gate: Tensor, up: Tensor, down: ProjectionOperands
) -> Tensor:
    return _ActivateAndProject.apply(kernels, activation, down, gate, up, *down.tensors[1:])


def _scaled(low_rank: Tensor | None, projection: ProjectionOperands) -> Tensor | None:
    """The scale is 1 where the adapter has copies, since their B includes it."""
    if low_rank is None or projection.terms[0].scale == 1:
        return low_rank
    return low_rank * projection.terms[0].scale


def _product(kernels: Kernels, x: Tensor, low_rank: Tensor | None, projection: ProjectionOperands) -> Tensor:
    """`low_rank` [T, R] is the scaled `x @ A.T`."""
    weight = projection.weight
    if low_rank is None:
        return kernels.matmul(x, weight)
    if isinstance(weight, Tensor):
        return F.linear(low_rank, projection.terms[0].b).addmm_(x, weight.T)
    return kernels.matmul(x, weight).addmm_(low_rank, projection.terms[0].b.T)


def _backward_through_b(
    dys: Sequence[Tensor], parts: Sequence[ProjectionOperands], whole: ProjectionOperands, low_rank: Tensor | None
) -> tuple[Tensor | None, list[Tensor]]:
    """Return the gradient of the unscaled `x @ A.T` [T, R], and that of each B."""
    if low_rank is None:
        return None, []
    adapted = [(dy, term) for dy, part in zip(dys, parts, strict=True) for term in part.terms]
    ranks, d_low_rank, d_bs = [len(term.a) for _, term in adapted], torch.empty_like(low_rank), []
    for (dy, term), own, d_own in zip(adapted, _split(low_rank, ranks, 1), _split(d_low_rank, ranks, 1), strict=True):
        torch.mm(dy, term.b, out=d_own)
        d_bs.append(dy.T @ own)
    return _scaled(d_low_rank, whole), d_bs


def _input_gradient(
    kernels: Kernels,
    dys: Sequence[Tensor],
    parts: Sequence[ProjectionOperands],
    whole: ProjectionOperands,
    d_low_rank: Tensor | None,
) -> Tensor:
    """Sum each part's `dy @ weight`, and `d_low_rank @ A`. Joining the dys would cost one more pass over them."""
    weights = [part.weight for part in parts]
    lora = [] if d_low_rank is None else [(d_low_rank, whole.terms[0].a)]
    # The first product is only written. So the LoRA product, which cannot hide a read behind its FLOP, goes first.
    products = [*zip(dys, weights, strict=True)]
    (dy, weight), *others = lora + products if isinstance(weights[0], Tensor) else products + lora
    dx = kernels.matmul_backward(dy, weight)
    for dy, weight in others:
        dx = dx.addmm_(dy, weight) if isinstance(weight, Tensor) else dx.add_(kernels.matmul_backward(dy, weight))
    return dx


def _split(tensor: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    return tensor.split_with_sizes(sizes, dim) if len(sizes) > 1 else (tensor,)


class _Shrink(torch.autograd.Function):
    """Computes `x @ A.T` and A's gradient. `_Project` computes the gradient that passes through A to x."""

    @staticmethod
    def forward(ctx: Any, whole: LoraTerm, x: Tensor, *a_matrices: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.ranks = [len(a) for a in a_matrices]
        return F.linear(x, whole.a)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_low_rank: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return None, None, *_split(d_low_rank.T @ x, ctx.ranks, 0)


class _Project(torch.autograd.Function):
    """Keeps its narrow input out of `save_for_backward`.

    A recomputation stops at the last saved tensor, so it then skips this product where that ends a block.
    """

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        parts: Sequence[ProjectionOperands],
        whole: ProjectionOperands,
        x: Tensor,
        low_rank: Tensor | None,
        *b_matrices: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.parts, ctx.whole, ctx.low_rank = kernels, parts, whole, _scaled(low_rank, whole)
        y = _product(kernels, x, ctx.low_rank, whole)
        return tuple(_split(y, [part.weight.shape[0] for part in parts], 1))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        d_low_rank, d_bs = _backward_through_b(dys, ctx.parts, ctx.whole, ctx.low_rank)
        dx = _input_gradient(ctx.kernels, dys, ctx.parts, ctx.whole, d_low_rank) if ctx.needs_input_grad[3] else None
        return None, None, None, dx, d_low_rank, *d_bs


@fused()
def _activation(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    specialize_row_strides(gate, up)
    return activation.evaluate(gate, up)[0]


@fused()
def _activation_backward(
    activation: Activation, gate: Tensor, up: Tensor, d_output: Tensor, with_output: bool
) -> tuple[Tensor, ...]:
    specialize_row_strides(gate, up)
    output, backward = activation.evaluate(gate, up)
    return (*backward(d_output), output) if with_output else backward(d_output)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return _activation(activation, gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return None, *_activation_backward(ctx.activation, gate, up, d_output, False)


class _ActivateAndProject(torch.autograd.Function):
    """Does not save the activation's output. A's gradient needs it, so the backward region writes it again."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, activation: Activation, down: ProjectionOperands, gate: Tensor, up: Tensor, *_: Any
    ) -> Tensor:
        hidden = _activation(activation, gate, up)
        low_rank = _scaled(F.linear(hidden, down.terms[0].a), down) if down.terms else None
        ctx.kernels, ctx.activation, ctx.down = kernels, activation, down
        ctx.save_for_backward(gate, up, low_rank)
        return _product(kernels, hidden, low_rank, down)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, low_rank), down = ctx.saved_tensors, ctx.down
        d_low_rank, d_bs = _backward_through_b([dy], [down], down, low_rank)
        d_hidden = _input_gradient(ctx.kernels, [dy], [down], down, d_low_rank)
        if d_low_rank is None:
            return None, None, None, *_activation_backward(ctx.activation, gate, up, d_hidden, False)
        d_gate, d_up, hidden = _activation_backward(ctx.activation, gate, up, d_hidden, True)
        return None, None, None, d_gate, d_up, d_low_rank.T @ hidden, *d_bs
