"""Routed experts computed one at a time, from permute to unpermute, with a hand-written backward pass.

An expert's rows stay in cache through both projections, and no [N, H] tensor exists. The backward pass saves only the
input, the output of gate_up_proj and each LoRA term's `x @ A.T`. The reference is the `loop` kernel under autograd.

Shapes: T tokens, K experts per token, N = T * K routed rows, E experts, H hidden size, I intermediate size.
"""

from collections.abc import Iterator
from itertools import accumulate, islice
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.kernels.activation import Activation
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.lora import ProjectionOperands, without_tensors


class ExpertOperands(NamedTuple):
    """What the streamed expert kernels need besides their differentiable inputs."""

    routes: SortedRoutes
    gate_up: ProjectionOperands
    down: ProjectionOperands
    activation: Activation
    # When the experts run a block at a time, the fp32 sums [T, H] of the earlier blocks, which the kernel adds to.
    output_sum: Tensor | None = None
    d_input_sum: Tensor | None = None

    def without_tensors(self) -> Self:
        gate_up, down = without_tensors([self.gate_up, self.down])
        return self._replace(gate_up=gate_up, down=down)


def sum_or_zeros(earlier: Tensor | None, x: Tensor) -> Tensor:
    return torch.zeros_like(x, dtype=torch.float32) if earlier is None else earlier


def _expert_rows(routes: SortedRoutes) -> Iterator[tuple[int, slice]]:
    for expert, (size, end) in enumerate(zip(routes.sizes, accumulate(routes.sizes), strict=True)):
        if size:
            yield expert, slice(end - size, end)


def _expert_forward(
    stack: ProjectionOperands, expert: int, rows: slice, x: Tensor, low_ranks: list[Tensor], out: Tensor | None = None
) -> Tensor:
    y = torch.mm(x, stack.weight[expert].T, out=out)
    for term, low_rank in zip(stack.terms, low_ranks, strict=True):
        low = torch.mm(term.apply_dropout(x, rows), term.a[expert].T, out=low_rank[rows])
        y[:, term.columns].addmm_(low, term.b[expert].T, alpha=term.scale)
    return y


def _expert_backward(
    stack: ProjectionOperands,
    expert: int,
    rows: slice,
    x: Tensor,
    low_ranks: list[Tensor],
    dy: Tensor,
    grads: ProjectionOperands,
) -> Tensor:
    """Return the gradient of x, and write this expert's gradients into those tensors of `grads` that are not None."""
    dx = dy @ stack.weight[expert]
    if isinstance(grads.weight, Tensor):
        torch.mm(dy.T, x, out=grads.weight[expert])
    for term, low_rank, grad in zip(stack.terms, low_ranks, grads.terms, strict=True):
        dy_part = dy[:, term.columns]
        d_low = (dy_part @ term.b[expert]).mul_(term.scale)
        mask = None if term.dropout is None else term.dropout.mask(x, rows)
        if grad.b is not None:
            grad.b[expert].addmm_(dy_part.T, low_rank[rows], alpha=term.scale)
        if grad.a is not None:
            torch.mm(d_low.T, x if mask is None else x * mask, out=grad.a[expert])
        if mask is None:
            dx.addmm_(d_low, term.a[expert])
        else:
            dx.addcmul_(d_low @ term.a[expert], mask)
    return dx


class StreamedExperts(torch.autograd.Function):
    """`gates` [N] is in the order of the sorted rows. `parameters` is the `tensors` of both projections."""

    @staticmethod
    def forward(
        ctx: Any, experts: ExpertOperands, x: Tensor, gates: Tensor, bias: Tensor | None, *parameters: Tensor | None
    ) -> Tensor:
        routes, gate_up, down, activation, output_sum, _ = experts
        preactivation = x.new_empty(len(gates), gate_up.weight.shape[1])  # [N, 2I]
        up_low_ranks = [term.a.new_empty(len(gates), term.a.shape[1]) for term in gate_up.terms]
        down_low_ranks = [term.a.new_empty(len(gates), term.a.shape[1]) for term in down.terms]
        output = sum_or_zeros(output_sum, x)
        for expert, rows in _expert_rows(routes):
            tokens = routes.tokens[rows]
            _expert_forward(gate_up, expert, rows, x.index_select(0, tokens), up_low_ranks, out=preactivation[rows])
            if bias is not None:
                preactivation[rows] += bias[expert]
            # The gates are applied before down_proj, so that the backward pass does not need down_proj's output.
            hidden = activation(*preactivation[rows].chunk(2, dim=1)).mul_(gates[rows, None])
            output.index_add_(0, tokens, _expert_forward(down, expert, rows, hidden, down_low_ranks).float())

        ctx.save_for_backward(x, gates, preactivation, *up_low_ranks, *down_low_ranks, *parameters)
        ctx.operands = experts.without_tensors()
        return output.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        routes, gate_up, down, activation, _, d_input_sum = ctx.operands
        saved = iter(ctx.saved_tensors)
        x, gates, preactivation = islice(saved, 3)
        up_low_ranks, down_low_ranks = list(islice(saved, len(gate_up.terms))), list(islice(saved, len(down.terms)))
        gate_up, down = gate_up.with_tensors(saved), down.with_tensors(saved)
        parameters = zip([*gate_up.tensors, *down.tensors], ctx.needs_input_grad[4:], strict=True)
        zeros = (torch.zeros_like(tensor) if needs_grad else None for tensor, needs_grad in parameters)
        up_grads, down_grads = gate_up.with_tensors(zeros), down.with_tensors(zeros)

        dx, d_gates = sum_or_zeros(d_input_sum, x), torch.empty_like(gates)
        d_bias = dx.new_zeros(gate_up.weight.shape[:2]) if ctx.needs_input_grad[3] else None
        for expert, rows in _expert_rows(routes):
            tokens, row_gates = routes.tokens[rows], gates[rows, None]
            hidden, activation_backward = activation.vjp(preactivation[rows])
            dy = d_output.index_select(0, tokens)
            d_gated = _expert_backward(down, expert, rows, hidden * row_gates, down_low_ranks, dy, down_grads)
            torch.sum(hidden.mul_(d_gated), 1, keepdim=True, out=d_gates[rows, None])
            d_gate_up = activation_backward(d_gated.mul_(row_gates))
            if d_bias is not None:
                d_bias[expert] = d_gate_up.sum(0, dtype=torch.float32)
            inputs = x.index_select(0, tokens)
            d_rows = _expert_backward(gate_up, expert, rows, inputs, up_low_ranks, d_gate_up, up_grads)
            dx.index_add_(0, tokens, d_rows.float())
        return None, dx.to(x.dtype), d_gates, d_bias, *up_grads.tensors, *down_grads.tensors
