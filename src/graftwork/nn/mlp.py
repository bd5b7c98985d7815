"""The gated feed-forward block."""

from dataclasses import dataclass

from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse
from graftwork.nn.linear import Linear
from graftwork.nn.recompute import call
from graftwork.ops.activation import GatedActivation
from graftwork.ops.runtime import Runtime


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

    def forward(self, x: Tensor, use: AdapterUse, replayed: Tensor | None, recompute: bool) -> tuple[Tensor, None]:
        """As `Moe`, with no routing to replay or to report."""
        return call(self._transform, x, use, recompute=recompute), None

    def _transform(self, x: Tensor, use: AdapterUse) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x, use), self.up_proj(x, use)), use)
