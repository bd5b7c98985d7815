"""Autograd functions on the C++ matmul: dense projections, routed experts, and batches with several adapters.

Shapes: T tokens, N routed rows, H hidden size, I intermediate size.
"""

import struct
from collections.abc import Sequence
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.batch.forward_batch import LoraMapping
from graftwork.kernels.cpu import matmul, rowwise
from graftwork.kernels.cpu.library import call
from graftwork.kernels.cpu.matmul import RowView
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.lora import MultiLoraTerms, ProjectionOperands, without_tensors
from graftwork.kernels.quantization import QuantizedWeight
from graftwork.kernels.streamed_experts import ExpertOperands, sum_or_zeros

_LORA_UPDATE = struct.Struct("8qd")  # LoraUpdate in lora.cpp


def project(x: Tensor, projections: Sequence[ProjectionOperands]) -> Sequence[Tensor]:
    """Apply several projections to one input. The input's gradient is then a single matmul."""
    if not torch.is_grad_enabled():
        return _project_forward(x.contiguous(), projections)[0]
    parameters = (tensor for projection in projections for tensor in projection.tensors)
    return _CpuProjections.apply(projections, x.contiguous(), *parameters)


def _project_forward(x: Tensor, projections: Sequence[ProjectionOperands]) -> tuple[list[Tensor], list[Tensor]]:
    outputs = [x.new_empty(x.shape[0], projection.base_weight.shape[0]) for projection in projections]
    return outputs, matmul.forward(RowView(x), projections, [RowView(output) for output in outputs])


def _project_backward(
    x: Tensor | None,
    projections: Sequence[ProjectionOperands],
    low_ranks: Sequence[Tensor],
    d_outputs: Sequence[Tensor],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of x and of each projection's `tensors`. `needs_grad` is in the same order."""
    d_rows = [RowView(dy.contiguous()) for dy in d_outputs]
    dx = d_outputs[0].new_empty(len(d_rows[0]), projections[0].base_weight.shape[1]) if needs_grad[0] else None
    inputs, d_inputs = (None if tensor is None else RowView(tensor) for tensor in (x, dx))
    lora_gradients, gradients = iter(matmul.backward(inputs, projections, low_ranks, d_rows, d_inputs)), [dx]
    for projection, dy in zip(projections, d_outputs, strict=True):
        gradients.append(dy.T @ x if x is not None and needs_grad[len(gradients)] else None)
        gradients += islice(lora_gradients, 2 * len(projection.terms))
    return gradients


class _CpuProjections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projections: Sequence[ProjectionOperands], x: Tensor, *parameters: Tensor | None
    ) -> tuple[Tensor, ...]:
        outputs, low_ranks = _project_forward(x, projections)
        ctx.save_for_backward(x if low_ranks or any(ctx.needs_input_grad[2:]) else None, *parameters, *low_ranks)
        ctx.projections = without_tensors(projections)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        x, projections = next(saved), [projection.with_tensors(saved) for projection in ctx.projections]
        return None, *_project_backward(x, projections, list(saved), d_outputs, ctx.needs_input_grad[1:])


def swiglu_and_project(gate: Tensor, up: Tensor, down: ProjectionOperands) -> Tensor:
    """The backward pass recomputes SwiGLU from gate and up, so its output is not saved."""
    gate, up = gate.contiguous(), up.contiguous()
    if not torch.is_grad_enabled():
        return _project_forward(rowwise.swiglu(gate, up), [down])[0][0]
    return _CpuSwigluProjection.apply(down, gate, up, *down.tensors)


class _CpuSwigluProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, down: ProjectionOperands, gate: Tensor, up: Tensor, *parameters: Tensor | None) -> Tensor:
        (output,), low_ranks = _project_forward(rowwise.swiglu(gate, up), [down])
        ctx.save_for_backward(gate, up, *parameters, *low_ranks)
        (ctx.down,) = without_tensors([down])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        gate, up = islice(saved, 2)
        down, needs_grad = ctx.down.with_tensors(saved), (True, *ctx.needs_input_grad[3:])
        d_hidden, *gradients = _project_backward(rowwise.swiglu(gate, up), [down], list(saved), [dy], needs_grad)
        return None, *rowwise.swiglu_backward(gate, up, cast(Tensor, d_hidden)), *gradients


class CpuExperts(torch.autograd.Function):
    """Like `StreamedExperts`, for frozen base weights. The permute and the unpermute are fused into the matmuls."""

    @staticmethod
    def forward(
        ctx: Any, experts: ExpertOperands, x: Tensor, gates: Tensor, bias: Tensor | None, *parameters: Tensor | None
    ) -> Tensor:
        routes, gate_up, down, activation, output_sum, _ = experts
        preactivation = x.new_empty(len(gates), gate_up.base_weight.shape[1])  # [N, 2I]
        output = sum_or_zeros(output_sum, x)
        low_ranks = matmul.forward(RowView(x, routes.tokens), [gate_up], [RowView(preactivation)], routes.ends)
        if bias is not None:
            preactivation += bias.index_select(0, routes.experts)
        hidden = rowwise.scaled_activation(activation, preactivation, gates)
        low_ranks += matmul.forward(RowView(hidden), [down], [RowView(output, routes.tokens)], routes.ends)
        ctx.save_for_backward(x, gates, preactivation, *parameters, *low_ranks)
        ctx.operands = experts.without_tensors()
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        routes, gate_up, down, activation, _, d_input_sum = ctx.operands
        saved = iter(ctx.saved_tensors)
        x, gates, preactivation = islice(saved, 3)
        gate_up, down = gate_up.with_tensors(saved), down.with_tensors(saved)
        up_low_ranks, down_low_ranks = list(islice(saved, len(gate_up.terms))), list(saved)
        tokens, ends = routes.tokens, routes.ends

        hidden = RowView(rowwise.scaled_activation(activation, preactivation, gates)) if down.terms else None
        d_hidden, dx = x.new_empty(len(gates), down.base_weight.shape[2]), sum_or_zeros(d_input_sum, x)
        d_rows = RowView(d_output.contiguous(), tokens)
        d_down = matmul.backward(hidden, [down], down_low_ranks, [d_rows], RowView(d_hidden), ends)
        del hidden
        d_pre, d_gates = rowwise.scaled_activation_backward(activation, preactivation, gates, d_hidden)
        d_up = matmul.backward(RowView(x, tokens), [gate_up], up_low_ranks, [RowView(d_pre)], RowView(dx, tokens), ends)
        d_bias = None
        if ctx.needs_input_grad[3]:
            d_bias = d_pre.new_zeros(len(ends), d_pre.shape[1]).index_add_(0, routes.experts, d_pre)
        return None, dx, d_gates, d_bias, None, *d_up, None, *d_down


def base_matmul(x: Tensor, weight: Tensor | QuantizedWeight, ends: Tensor | None = None) -> Tensor:
    """Compute `x @ weight.T` outside autograd. With `ends`, each expert's rows use that expert's weight."""
    y = x.new_empty(len(x), weight.shape[-2])
    matmul.forward(RowView(x.contiguous()), [ProjectionOperands(weight)], [RowView(y)], ends)
    return y


def base_matmul_backward(dy: Tensor, weight: Tensor | QuantizedWeight, ends: Tensor | None = None) -> Tensor:
    dx = dy.new_empty(len(dy), weight.shape[-1])
    matmul.backward(None, [ProjectionOperands(weight)], [], [RowView(dy.contiguous())], RowView(dx), ends)
    return dx


def add_multi_lora(
    y: Tensor, x: Tensor, lora: MultiLoraTerms, mapping: LoraMapping, routes: SortedRoutes | None
) -> Tensor:
    """Add each row's own adapter's update to y. Outside autograd, one call updates y in place for all adapters."""
    x, y = x.contiguous(), y.contiguous()
    if not torch.is_grad_enabled():
        table, indices = lora.memoize("table", lambda: _pack_updates(lora)), mapping.adapter_indices.contiguous()
        experts = None if routes is None else routes.experts
        call("multi_lora", table, len(table) // _LORA_UPDATE.size, indices, experts, x, y, *x.shape, y.shape[1])
        return y
    adapters, row_sets = [], []
    for terms, rows in zip(lora.terms, mapping.order.split(mapping.sizes), strict=True):
        if terms:
            stacked = terms if routes is None else [term.expand(len(routes.ends)) for term in terms]
            adapters.append(ProjectionOperands(None, stacked))
            row_sets.append((rows, None if routes is None else torch.searchsorted(rows, routes.ends, out_int32=True)))
    parameters = (tensor for adapter in adapters for tensor in adapter.tensors)
    return _CpuMultiLora.apply(y, x, adapters, row_sets, *parameters)


def _pack_updates(lora: MultiLoraTerms) -> bytes:
    def stack(matrix: Tensor) -> tuple[int, int]:
        """Return the address, and the stride to the next expert's matrix, which is 0 if all experts share one."""
        assert (matrix[0] if matrix.ndim == 3 else matrix).is_contiguous() and matrix.dtype == torch.float32
        return matrix.data_ptr(), matrix.stride(0) if matrix.ndim == 3 and len(matrix) > 1 else 0

    return b"".join(
        _LORA_UPDATE.pack(adapter, *stack(term.a), *stack(term.b), term.columns.start, *term.b.shape[-2:], term.scale)
        for adapter, terms in enumerate(lora.terms)
        for term in terms
    )


class _CpuMultiLora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        x: Tensor,
        adapters: Sequence[ProjectionOperands],
        row_sets: Sequence[tuple[Tensor, Tensor | None]],  # each adapter's rows, and each expert's end among them
        *parameters: Tensor | None,
    ) -> Tensor:
        y, low_ranks = y.clone(), []
        for adapter, (rows, ends) in zip(adapters, row_sets, strict=True):
            low_ranks += matmul.forward(RowView(x, rows), [adapter], [RowView(y, rows)], ends)
        ctx.save_for_backward(x, *parameters, *low_ranks)
        ctx.adapters, ctx.row_sets = without_tensors(adapters), row_sets
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, dy = iter(ctx.saved_tensors), dy.contiguous()
        x, adapters = next(saved), [adapter.with_tensors(saved) for adapter in ctx.adapters]
        dx, gradients = torch.zeros_like(x), list[Tensor | None]()
        for adapter, (rows, ends) in zip(adapters, ctx.row_sets, strict=True):
            low_ranks = list(islice(saved, len(adapter.terms)))
            x_rows, dy_rows, dx_rows = (RowView(tensor, rows) for tensor in (x, dy, dx))
            gradients += [None, *matmul.backward(x_rows, [adapter], low_ranks, [dy_rows], dx_rows, ends)]
        return dy, dx, None, None, *gradients
