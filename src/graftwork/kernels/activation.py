"""Gated activations: `function(gate) * up`, and two that also bound `up`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

_aten = torch.ops.aten


@dataclass(frozen=True)
class GatedActivation:
    function: Callable[[Tensor], Tensor]
    derivative: Callable[..., Tensor]  # ATen's backward op, called as (d_output, gate, grad_input=out)

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.function(gate) * up

    def evaluate(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        """Return the output, and a function that maps its gradient to the gradients of gate and up."""
        activated = self.function(gate)

        def backward(d_output: Tensor) -> tuple[Tensor, Tensor]:
            d_activated = d_output * up
            return self.derivative(d_activated, gate, grad_input=torch.empty_like(d_activated)), d_output * activated

        return activated * up, backward

    def vjp(self, gate_up: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the output for [gate | up] and its backward function, which overwrites the gradient it is given."""
        gate, up = gate_up.chunk(2, dim=1)
        activated = self.function(gate)

        def backward(d_output: Tensor) -> Tensor:
            d_gate_up = torch.empty_like(gate_up)
            d_gate, d_up = d_gate_up.chunk(2, dim=1)
            torch.mul(d_output, activated, out=d_up)
            self.derivative(d_output.mul_(up), gate, grad_input=d_gate)
            return d_gate_up

        return activated * up, backward


class BoundedActivation(ABC):
    """An activation that bounds both of its inputs. It is computed in fp32, with a hand-written derivative."""

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return _RecomputedActivation.apply(self, gate, up)

    def vjp(self, gate_up: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        output, backward = self.evaluate(*gate_up.chunk(2, dim=1))
        return output, lambda d_output: torch.cat(backward(d_output), dim=1)

    @abstractmethod
    def evaluate(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        """Return the output, and a function that maps its gradient to the gradients of gate and up."""


@dataclass(frozen=True)
class ClampedSwiglu(BoundedActivation):
    """`gate * sigmoid(sharpness * gate) * (up + 1)`, with gate clamped from above, and up from both sides."""

    sharpness: float
    limit: float

    def evaluate(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        clamped_gate = gate.float().clamp(max=self.limit)
        shifted_up = up.float().clamp(-self.limit, self.limit).add_(1)
        sigmoid = (clamped_gate * self.sharpness).sigmoid_()

        def backward(d_output: Tensor) -> tuple[Tensor, Tensor]:
            common = sigmoid * d_output
            d_gate = (1 - sigmoid).mul_(clamped_gate).mul_(self.sharpness).add_(1).mul_(shifted_up).mul_(common)
            d_up = common.mul_(clamped_gate)
            return d_gate.mul_(gate <= self.limit).to(gate.dtype), d_up.mul_(up.abs() <= self.limit).to(gate.dtype)

        return (clamped_gate * sigmoid).mul_(shifted_up).to(gate.dtype), backward


@dataclass(frozen=True)
class Situ(BoundedActivation):
    """`soft_cap(gate) * sigmoid(gate) * soft_cap(up)`, where `soft_cap(x) = limit * tanh(x / limit)`."""

    gate_limit: float
    up_limit: float

    def evaluate(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        tanh_gate, tanh_up = (gate.float() / self.gate_limit).tanh_(), (up.float() / self.up_limit).tanh_()
        # On a CPU, PyTorch's sigmoid rounds an element differently at the end of a tensor, and these steps do not.
        sigmoid, dtype = gate.float().neg().exp_().add_(1).reciprocal_(), gate.dtype

        def backward(d_output: Tensor) -> tuple[Tensor, Tensor]:
            common = sigmoid * d_output
            d_gate = (1 - tanh_gate.square()).addcmul_(tanh_gate, 1 - sigmoid, value=self.gate_limit)
            d_gate.mul_(tanh_up).mul_(common).mul_(self.up_limit)
            d_up = (1 - tanh_up.square()).mul_(tanh_gate).mul_(common).mul_(self.gate_limit)
            return d_gate.to(dtype), d_up.to(dtype)

        return (tanh_gate * sigmoid).mul_(tanh_up).mul_(self.gate_limit * self.up_limit).to(dtype), backward


class _RecomputedActivation(torch.autograd.Function):
    """Saves only the two inputs for the backward pass, where autograd would save five fp32 tensors."""

    @staticmethod
    def forward(ctx: Any, activation: BoundedActivation, gate: Tensor, up: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return activation.evaluate(gate, up)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        _, backward = ctx.activation.evaluate(*ctx.saved_tensors)
        return None, *backward(d_output)


Activation = GatedActivation | BoundedActivation

SWIGLU = GatedActivation(F.silu, _aten.silu_backward.grad_input)
_TANH_GEGLU = GatedActivation(
    partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward.grad_input, approximate="tanh")
)
ACTIVATIONS = {  # keyed by `hidden_act` in config.json
    "silu": SWIGLU,
    "swish": SWIGLU,
    "gelu": GatedActivation(F.gelu, _aten.gelu_backward.grad_input),
    "gelu_new": _TANH_GEGLU,
    "gelu_pytorch_tanh": _TANH_GEGLU,
    "relu": GatedActivation(F.relu, partial(_aten.threshold_backward.grad_input, threshold=0)),
}
