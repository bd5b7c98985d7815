"""The Mixture-of-Experts block.

Every tensor rank runs the router. It then computes its experts, or its slices of them, and the results are summed over
the tensor ranks. Experts on other data replicas are reached through a dispatcher.

Shapes: T tokens, K experts a token, E experts, H hidden, I an expert's width.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse
from graftwork.batch.noise import draw
from graftwork.nn.linear import GroupedLinear, Linear
from graftwork.nn.recompute import call
from graftwork.ops.activation import GatedActivation
from graftwork.ops.grouped import Routes
from graftwork.ops.runtime import ExpertKernel, Runtime
from graftwork.ops.streamed_experts import streamed_experts
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.dispatch import AllToAll, Dispatcher
from graftwork.parallel.hybridep import HybridEp
from graftwork.parallel.mesh import Mesh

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

    def build(self, hidden: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return Moe(self, hidden, runtime, mesh)

    def active_parameters(self, hidden: int) -> int:
        return hidden * (3 * self.top_k * self.width + self.experts)

    def layout_problems(self, degrees: Degrees) -> Iterator[str]:
        if self.experts % degrees.ep:
            yield f"parallel.ep={degrees.ep} does not divide the model's {self.experts} experts"
        if degrees.expert_slices > self.width:
            yield f"parallel.tp={degrees.tp} is more than an expert's width of {self.width}"

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        return replace(self, experts=max(4, 2 * to.ep), top_k=min(self.top_k, 2), width=11)


class Routing(NamedTuple):
    """What one layer's router did."""

    choices: Tensor  # [T, K]
    counts: Tensor  # [E] tokens sent to each expert
    probabilities: Tensor  # [E] summed over tokens; carries the router's gradient


class Router(Linear):
    """In no target group. It is a projection all the same, since adapters from PEFT may train it."""


class Experts(nn.Module):
    def __init__(self, spec: MoeSpec, hidden: int, kernel: ExpertKernel, mesh: Mesh) -> None:
        super().__init__()
        self.activation, self.kernel = spec.activation, kernel
        self.count = spec.experts // mesh.degrees.ep
        self.first = mesh.expert_rank * self.count
        self.gate_up_proj = GroupedLinear((spec.experts, 2 * spec.width, hidden), "outputs", mesh, (GATE, UP))
        self.down_proj = GroupedLinear((spec.experts, hidden, spec.width), "inputs", mesh)

    def forward(self, x: Tensor, gates: Tensor, routes: Routes, use: AdapterUse) -> Tensor:
        if use.noise is not None:
            use = replace(use, noise=draw(use.noise[routes.tokens], self.first + routes.experts))
        if self.kernel == "streamed":
            gate_up, down = self.gate_up_proj.stacked(use, x.dtype), self.down_proj.stacked(use, x.dtype)
            return streamed_experts(x, gates, routes, gate_up, down, self.activation)
        pre = self.gate_up_proj(routes.gather(x), routes, use, self.kernel)
        return routes.combine(self.down_proj(self.activation(*pre.chunk(2, dim=1)), routes, use, self.kernel), gates)


class Moe(nn.Module):
    def __init__(self, spec: MoeSpec, hidden: int, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.mesh = spec, mesh
        self.add_module(spec.router_name, Router(hidden, spec.experts, mesh))
        self.experts = Experts(spec, hidden, runtime.experts, mesh)
        kind = HybridEp if runtime.dispatcher == "hybridep" else AllToAll
        self.dispatch: Dispatcher = kind(mesh.dispatch, self.experts.count)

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
        x, gates = self.mesh.tensor.enter(x), self.mesh.tensor.enter(gates)
        if self.mesh.degrees.ep == 1:
            output = call(self.experts, x, gates, routes, use, recompute=recompute)
        else:
            output = self._dispatched(x, gates, choices, use, recompute)
        return self.mesh.tensor.leave(output), Routing(choices, routes.counts, probabilities.sum(0))

    def _dispatched(self, x: Tensor, gates: Tensor, choices: Tensor, use: AdapterUse, recompute: bool) -> Tensor:
        """To the experts here, each row that arrives is a token with one choice."""
        first = self.experts.first - self.mesh.dispatch.rank * self.experts.count
        arrived = self.dispatch(x, gates, choices - first, use.noise)
        routes, use = Routes.sort(arrived.experts[:, None], self.experts.count), replace(use, noise=arrived.noise)
        return arrived.send_back(
            call(self.experts, arrived.rows, arrived.gates[:, None], routes, use, recompute=recompute)
        )
