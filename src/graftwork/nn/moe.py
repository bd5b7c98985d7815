"""The Mixture-of-Experts block.

Shapes: T tokens, K experts a token, E experts, H hidden, I an expert's width.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse
from graftwork.batch.noise import draw
from graftwork.nn.linear import GroupedLinear, Linear
from graftwork.nn.recompute import call
from graftwork.ops.activation import GatedActivation
from graftwork.ops.grouped import Routes
from graftwork.ops.runtime import ExpertKernel, Runtime
from graftwork.ops.streamed_experts import streamed_experts

GATE, UP = "gate_proj", "up_proj"


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    width: int
    activation: GatedActivation
    renormalize: bool  # the chosen experts' gates sum to 1
    name: str = "mlp"
    router_name: str = "gate"

    def build(self, hidden: int, runtime: Runtime) -> nn.Module:
        return Moe(self, hidden, runtime.experts)


class Routing(NamedTuple):
    """What one layer's router did."""

    choices: Tensor  # [T, K]
    counts: Tensor  # [E] tokens sent to each expert
    probabilities: Tensor  # [E] summed over tokens; carries the router's gradient


class Router(Linear):
    """In no target group. It is a projection all the same, since adapters from PEFT may train it."""


class Experts(nn.Module):
    def __init__(self, spec: MoeSpec, hidden: int, kernel: ExpertKernel) -> None:
        super().__init__()
        self.activation, self.kernel = spec.activation, kernel
        self.gate_up_proj = GroupedLinear((spec.experts, 2 * spec.width, hidden), parts=(GATE, UP))
        self.down_proj = GroupedLinear((spec.experts, hidden, spec.width))

    def forward(self, x: Tensor, gates: Tensor, routes: Routes, use: AdapterUse) -> Tensor:
        if use.noise is not None:
            use = replace(use, noise=draw(use.noise[routes.tokens], routes.experts))
        if self.kernel == "streamed":
            gate_up, down = self.gate_up_proj.stacked(use, x.dtype), self.down_proj.stacked(use, x.dtype)
            return streamed_experts(x, gates, routes, gate_up, down, self.activation)
        pre = self.gate_up_proj(routes.gather(x), routes, use, self.kernel)
        return routes.combine(self.down_proj(self.activation(*pre.chunk(2, dim=1)), routes, use, self.kernel), gates)


class Moe(nn.Module):
    def __init__(self, spec: MoeSpec, hidden: int, kernel: ExpertKernel) -> None:
        super().__init__()
        self.spec = spec
        self.add_module(spec.router_name, Router(hidden, spec.experts))
        self.experts = Experts(spec, hidden, kernel)

    def forward(self, x: Tensor, use: AdapterUse, replayed: Tensor | None, recompute: bool) -> tuple[Tensor, Routing]:
        """`replayed` [T, K] overrides the router's choices where it is not negative. Gates are always live.

        `recompute` covers the experts alone: the choices are made once.
        """
        logits = self.get_submodule(self.spec.router_name)(x, use).float()  # [T, E]
        probabilities = logits.softmax(1)
        choices = logits.detach().topk(self.spec.top_k, dim=1).indices
        if replayed is not None:
            choices = replayed.where(replayed >= 0, choices)
        gates = logits.gather(1, choices).softmax(1) if self.spec.renormalize else probabilities.gather(1, choices)
        routes = Routes.sort(choices, self.spec.experts)
        output = call(self.experts, x, gates, routes, use, recompute=recompute)
        return output, Routing(choices, routes.counts, probabilities.sum(0))
