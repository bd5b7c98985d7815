"""Autograd functions on the C++ matmul: dense projections and routed experts.

Shapes: T tokens, K experts per token, N routed rows, H hidden size, I intermediate size.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.kernels.cpu import matmul, rowwise
from graftwork.kernels.cpu.activation import (
    GatedForm,
    RowScales,
    activate,
    activate_backward,
    scaled_activation,
    scaled_activation_backward,
)
from graftwork.kernels.cpu.matmul import RowView
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.lora import ProjectionOperands, without_tensors
from graftwork.kernels.quantization import QuantizedWeight
from graftwork.kernels.streamed_experts import ExpertOperands


def project(x: Tensor, projections: Sequence[ProjectionOperands]) -> Sequence[Tensor]:
    """Apply several projections to one input. The input's gradient is then a single matmul."""
    if not torch.is_grad_enabled():
        return _project_forward(x.contiguous(), projections)[0]
    parameters = (tensor for projection in projections for tensor in projection.tensors)
    return _CpuProjections.apply(projections, x.contiguous(), *parameters)


def _project_forward(x: Tensor, projections: Sequence[ProjectionOperands]) -> tuple[list[Tensor], Tensor | None]:
    outputs = [x.new_empty(x.shape[0], projection.weight.shape[0]) for projection in projections]
    return outputs, matmul.forward(RowView(x), projections, [RowView(output) for output in outputs])


def _project_backward(
    x: Tensor | None,
    projections: Sequence[ProjectionOperands],
    low_ranks: Tensor | None,
    d_outputs: Sequence[Tensor],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of x and of each projection's `tensors`. `needs_grad` is in the same order."""
    d_rows = [RowView(dy.contiguous()) for dy in d_outputs]
    dx = d_outputs[0].new_empty(len(d_rows[0]), projections[0].weight.shape[1]) if needs_grad[0] else None
    inputs, d_inputs = (None if tensor is None else RowView(tensor) for tensor in (x, dx))
    lora_gradients, gradients = iter(matmul.backward(inputs, projections, low_ranks, d_rows, d_inputs)), [dx]
    for projection, dy in zip(projections, d_outputs, strict=True):
        gradients.append(_weight_gradient(dy, x) if x is not None and needs_grad[len(gradients)] else None)
        gradients += islice(lora_gradients, 2 * len(projection.terms))
    return gradients


def _weight_gradient(dy: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `dy.T @ x` in fp32."""
    out = x.new_empty(dy.shape[1], x.shape[1], dtype=torch.float32) if out is None else out
    if x.dtype == torch.float32 or not len(x):
        return torch.mm(dy.T.float(), x.float(), out=out)
    matmul.backward(None, [ProjectionOperands(x)], None, [RowView(dy.T.contiguous())], RowView(out))
    return out


class _CpuProjections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projections: Sequence[ProjectionOperands], x: Tensor, *parameters: Tensor | None
    ) -> tuple[Tensor, ...]:
        outputs, low_ranks = _project_forward(x, projections)
        needs_input = low_ranks is not None or any(ctx.needs_input_grad[2:])
        ctx.save_for_backward(x if needs_input else None, low_ranks, *parameters)
        ctx.projections = without_tensors(projections)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        x, low_ranks = islice(saved, 2)
        projections = [projection.with_tensors(saved) for projection in ctx.projections]
        return None, *_project_backward(x, projections, low_ranks, d_outputs, ctx.needs_input_grad[1:])


def activate_and_project(form: GatedForm, gate: Tensor, up: Tensor, down: ProjectionOperands) -> Tensor:
    """The backward pass recomputes the activation from gate and up, so its output is not saved."""
    gate, up = gate.contiguous(), up.contiguous()
    if not torch.is_grad_enabled():
        return _project_forward(activate(form, gate, up), [down])[0][0]
    return _CpuGatedProjection.apply(form, down, gate, up, *down.tensors)


class _CpuGatedProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, form: GatedForm, down: ProjectionOperands, gate: Tensor, up: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        (output,), low_ranks = _project_forward(activate(form, gate, up), [down])
        ctx.save_for_backward(gate, up, low_ranks, *parameters)
        ctx.form, (ctx.down,) = form, without_tensors([down])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        gate, up, low_ranks = islice(saved, 3)
        down, needs_grad = ctx.down.with_tensors(saved), (True, *ctx.needs_input_grad[4:])
        d_hidden, *gradients = _project_backward(activate(ctx.form, gate, up), [down], low_ranks, [dy], needs_grad)
        return None, None, *activate_backward(ctx.form, gate, up, cast(Tensor, d_hidden)), *gradients


class CpuExperts(torch.autograd.Function):
    """Like `StreamedExperts`, but `gates` is fp32 [T, K]. The permute and the unpermute are fused into the matmuls."""

    @staticmethod
    def forward(
        ctx: Any, experts: ExpertOperands, x: Tensor, gates: Tensor, bias: Tensor | None, *parameters: Tensor | None
    ) -> Tensor:
        routes, gate_up, down, activation, output_sum, _ = experts
        preactivation = x.new_empty(routes.order.shape[0], gate_up.weight.shape[1])  # [N, 2I]
        output = rowwise.zeros_like(x) if output_sum is None else output_sum
        up_low_ranks = matmul.forward(RowView(x, routes.tokens), [gate_up], [RowView(preactivation)], routes.ends)
        if bias is not None:
            preactivation += bias.index_select(0, routes.experts)
        hidden = scaled_activation(activation, preactivation, RowScales(gates, routes.order))
        down_low_ranks = matmul.forward(RowView(hidden), [down], [RowView(output, routes.tokens)], routes.ends)
        ctx.save_for_backward(x, gates, preactivation, up_low_ranks, down_low_ranks, *parameters)
        ctx.operands = experts.without_tensors()
        return rowwise.cast(output, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        routes, gate_up, down, activation, _, d_input_sum = ctx.operands
        saved = iter(ctx.saved_tensors)
        x, gates, preactivation, up_low_ranks, down_low_ranks = islice(saved, 5)
        gate_up, down = gate_up.with_tensors(saved), down.with_tensors(saved)
        trains_up, trains_down = ctx.needs_input_grad[4], ctx.needs_input_grad[4 + len(gate_up.tensors)]
        scales, ends = RowScales(gates, routes.order), routes.ends

        hidden = RowView(scaled_activation(activation, preactivation, scales)) if down.terms or trains_down else None
        d_rows = RowView(d_output.contiguous(), routes.tokens)
        d_hidden = x.new_empty(len(preactivation), down.weight.shape[2])
        d_down = matmul.backward(hidden, [down], down_low_ranks, [d_rows], RowView(d_hidden), ends)
        d_down_weight = _expert_weight_gradients(d_rows, hidden, routes) if hidden is not None and trains_down else None
        del hidden
        d_pre, d_gates = scaled_activation_backward(activation, preactivation, scales, d_hidden)
        rows, dx = RowView(x, routes.tokens), rowwise.zeros_like(x) if d_input_sum is None else d_input_sum
        d_up = matmul.backward(rows, [gate_up], up_low_ranks, [RowView(d_pre)], RowView(dx, routes.tokens), ends)
        d_up_weight = _expert_weight_gradients(RowView(d_pre), rows, routes) if trains_up else None
        d_bias = None
        if ctx.needs_input_grad[3]:
            d_bias = dx.new_zeros(len(ends), d_pre.shape[1]).index_add_(0, routes.experts, d_pre.float())
        return None, rowwise.cast(dx, x.dtype), d_gates, d_bias, d_up_weight, *d_up, d_down_weight, *d_down


def _expert_weight_gradients(dy: RowView, x: RowView, routes: SortedRoutes) -> Tensor:
    gradients = x.tensor.new_empty(len(routes.ends), dy.tensor.shape[1], x.tensor.shape[1], dtype=torch.float32)
    start = 0
    for gradient, size in zip(gradients, routes.sizes, strict=True):
        rows, start = slice(start, start + size), start + size
        d_own, own = (tensor[rows if indices is None else indices[rows]] for tensor, indices in (dy, x))
        _weight_gradient(d_own, own, gradient)
    return gradients


def base_matmul(x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    """Compute `x @ weight.T` outside autograd."""
    return _project_forward(x.contiguous(), [ProjectionOperands(weight)])[0][0]


def base_matmul_backward(dy: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    """Compute `dy @ weight` outside autograd."""
    dx = dy.new_empty(len(dy), weight.shape[-1])
    matmul.backward(None, [ProjectionOperands(weight)], None, [RowView(dy.contiguous())], RowView(dx))
    return dx
