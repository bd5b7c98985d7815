"""The bindings of activation.cpp. An activation that it does not have runs in PyTorch."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.kernels.activation import ACTIVATIONS, SWIGLU, Activation, ClampedSwiglu
from graftwork.kernels.cpu.program import Field, call, values


class GatedForm(NamedTuple):
    """The constants of GatedJob in activation.cpp."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


class RowScales(NamedTuple):
    """Sorted row i is multiplied by element `order[i]` of the flattened `gates`."""

    gates: Tensor  # fp32, contiguous
    order: Tensor

    def column(self) -> Tensor:
        return self.gates.flatten().index_select(0, self.order)[:, None]


@cache
def gated_form(activation: Activation) -> GatedForm | None:
    if isinstance(activation, ClampedSwiglu):
        return GatedForm(float(activation.sharpness), limit=float(activation.limit), up_offset=1.0)
    if activation == ACTIVATIONS["gelu_pytorch_tanh"]:  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        linear = 2 * math.sqrt(2 / math.pi)
        return GatedForm(linear, 0.044715 * linear)
    return GatedForm() if activation == SWIGLU else None


class CpuSigmoid(torch.autograd.Function):
    """PyTorch's sigmoid rounds the last elements of each thread's share differently from the others."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        call("apply_sigmoid", *values(x.contiguous()), *values(y), y.numel())
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return torch.ops.aten.sigmoid_backward(dy, *ctx.saved_tensors)


def _job(form: GatedForm, gate: Tensor, up: Tensor, scales: RowScales | None, out: Tensor) -> tuple[Field, ...]:
    assert gate.shape == up.shape == out.shape and out.is_contiguous()
    assert gate.stride() == up.stride() or (gate.is_contiguous() and up.is_contiguous())  # one row has any stride
    return *values(gate), *values(up), gate.stride(0), *form, *(scales or (None, None)), *values(out), *out.shape


def activate(form: GatedForm, gate: Tensor, up: Tensor, scales: RowScales | None = None) -> Tensor:
    """Compute the activation outside autograd. `gate` and `up` are contiguous, or the two halves of one tensor."""
    out = gate.new_empty(gate.shape)
    call("gated_activation", *_job(form, gate, up, scales, out), *[None] * 5)
    return out


def activate_backward(form: GatedForm, gate: Tensor, up: Tensor, d_output: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of contiguous gate and up. The first overwrites `d_output`."""
    d_up = torch.empty_like(up)
    call("gated_activation_backward", *_job(form, gate, up, None, d_output), *values(d_output), *values(d_up), None)
    return d_output, d_up


class CpuActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: GatedForm, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.form = form
        return activate(form, gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return None, *activate_backward(ctx.form, gate, up, d_output.clone(memory_format=torch.contiguous_format))


def scaled_activation(activation: Activation, gate_up: Tensor, scales: RowScales) -> Tensor:
    """Apply the activation to [gate | up] and multiply each row by its scale, outside autograd."""
    gate, up = gate_up.chunk(2, dim=1)
    form = gated_form(activation)
    return activate(form, gate, up, scales) if form else activation(gate, up).mul_(scales.column())


def scaled_activation_backward(
    activation: Activation, gate_up: Tensor, scales: RowScales, d_output: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gate_up` and of the gates. `d_output` may be overwritten."""
    d_gates = torch.zeros_like(scales.gates)
    if not (form := gated_form(activation)):
        output, backward = activation.vjp(gate_up)
        d_gates.view(-1).index_copy_(0, scales.order, output.mul_(d_output).sum(1, dtype=torch.float32))
        return backward(d_output.mul_(scales.column())), d_gates
    d_gate_up = torch.empty_like(gate_up)
    (gate, up), (d_gate, d_up) = gate_up.chunk(2, dim=1), d_gate_up.chunk(2, dim=1)
    call("gated_activation_backward", *_job(form, gate, up, scales, d_output), *values(d_gate), *values(d_up), d_gates)
    return d_gate_up, d_gates
