"""Gated activations: `function(gate) * up`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten


@dataclass(frozen=True)
class GatedActivation:
    function: Callable[[Tensor], Tensor]
    derivative: Callable[..., Tensor]  # (d output, gate, grad_input=out)

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.function(gate) * up

    def replay(self, pre: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """For hand-written backward passes: the output for pre = [gate | up], and a function from the output's
        gradient, which it overwrites, to that of `pre`."""
        gate, up = pre.chunk(2, dim=1)
        activated = self.function(gate)

        def pull_back(d_output: Tensor) -> Tensor:
            d_pre = torch.empty_like(pre)
            d_gate, d_up = d_pre.chunk(2, dim=1)
            torch.mul(d_output, activated, out=d_up)
            self.derivative(d_output.mul_(up), gate, grad_input=d_gate)
            return d_pre

        return activated * up, pull_back


_SWIGLU = GatedActivation(F.silu, _aten.silu_backward.grad_input)
_TANH_GEGLU = GatedActivation(
    partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward.grad_input, approximate="tanh")
)
# By the names that `hidden_act` takes.
ACTIVATIONS = {
    "silu": _SWIGLU,
    "swish": _SWIGLU,
    "gelu": GatedActivation(F.gelu, _aten.gelu_backward.grad_input),
    "gelu_new": _TANH_GEGLU,
    "gelu_pytorch_tanh": _TANH_GEGLU,
    "relu": GatedActivation(F.relu, partial(_aten.threshold_backward.grad_input, threshold=0)),
}
