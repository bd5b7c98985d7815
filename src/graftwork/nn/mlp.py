"""The gated feed-forward block."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse
from graftwork.nn.linear import Linear
from graftwork.nn.recompute import call
from graftwork.ops.runtime import Runtime
from graftwork.ops.streamed_experts import GatedActivation


def _gated(function: Callable[[Tensor], Tensor]) -> GatedActivation:
    return lambda gate, up: function(gate) * up


_SWIGLU, _TANH_GEGLU = _gated(F.silu), _gated(partial(F.gelu, approximate="tanh"))
# By the names that `hidden_act` takes.
ACTIVATIONS = {
    "silu": _SWIGLU,
    "swish": _SWIGLU,
    "gelu": _gated(F.gelu),
    "gelu_new": _TANH_GEGLU,
    "gelu_pytorch_tanh": _TANH_GEGLU,
    "relu": _gated(F.relu),
}


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: GatedActivation
    bias: bool = False
    name: str = "mlp"

    def build(self, hidden: int, runtime: Runtime) -> nn.Module:
        return Mlp(self, hidden)


class Mlp(nn.Module):
    def __init__(self, spec: MlpSpec, hidden: int) -> None:
        super().__init__()
        self.activation = spec.activation
        self.gate_proj = Linear(hidden, spec.width, spec.bias)
        self.up_proj = Linear(hidden, spec.width, spec.bias)
        self.down_proj = Linear(spec.width, hidden, spec.bias)

    def forward(self, x: Tensor, use: AdapterUse, recompute: bool) -> tuple[Tensor, None]:
        """Returns what `Moe` does, with no routing to report."""
        return call(self._transform, x, use, recompute=recompute), None

    def _transform(self, x: Tensor, use: AdapterUse) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x, use), self.up_proj(x, use)), use)
