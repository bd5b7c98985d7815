"""The Mixture-of-Experts block.

Every tensor rank runs the router. It then computes its experts, or its slices of them, and the results are summed over
the tensor ranks. Experts on other data replicas are reached through a dispatcher.

Experts may work in a latent space, which is then also what is dispatched. Its norm follows the complete sum.

Shapes: T tokens, K experts a token, E experts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse
from graftwork.nn.experts import Experts, SharedStack
from graftwork.nn.linear import Linear, Steering
from graftwork.nn.mlp import Mlp, MlpSpec
from graftwork.nn.norm import RMSNorm
from graftwork.nn.recompute import call
from graftwork.nn.router import Router, SigmoidRouting
from graftwork.ops.activation import Activation
from graftwork.ops.grouped import Routes
from graftwork.ops.runtime import Runtime
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.dispatch import AllToAll, Dispatcher
from graftwork.parallel.hybridep import HybridEp
from graftwork.parallel.mesh import Mesh


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    width: int
    activation: Activation
    renormalize: bool  # the chosen experts' gates sum to 1
    name: str = "mlp"
    router_name: str = "gate"
    sigmoid: SigmoidRouting | None = None  # None routes by softmax
    shared: MlpSpec | None = None  # experts that every token goes through
    shared_is_gated: bool = False  # by a projection of its own
    bias: bool = False  # in the router and the experts
    latent: int | None = None  # the width that routed experts work in, if not the hidden state's
    latent_norm_eps: float | None = None  # None: their sum is not normalised

    @property
    def stacked_shared(self) -> int:
        """Shared experts of the routed ones' width, which the router weighs."""
        return self.sigmoid.shared if self.sigmoid else 0

    def build(self, hidden: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return Moe(self, hidden, runtime, mesh)

    def active_parameters(self, hidden: int) -> int:
        routed = 3 * (self.top_k + self.stacked_shared) * self.width * (self.latent or hidden) + hidden * (
            self.experts + 2 * (self.latent or 0)
        )
        return routed + (self.shared.active_parameters(hidden) if self.shared else 0)

    def layout_problems(self, degrees: Degrees) -> Iterator[str]:
        if self.experts % degrees.ep:
            yield f"parallel.ep={degrees.ep} does not divide the model's {self.experts} experts"
        if (degrees.tp if self.stacked_shared else degrees.expert_slices) > self.width:
            yield f"parallel.tp={degrees.tp} is more than an expert's width of {self.width}"
        if self.shared:
            yield from self.shared.layout_problems(degrees)

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        sigmoid = self.sigmoid and replace(self.sigmoid, groups=min(self.sigmoid.groups, 2), top_groups=1)
        return replace(
            self,
            experts=max(4, 2 * to.ep),
            top_k=min(self.top_k, 2),
            width=11,
            sigmoid=sigmoid,
            shared=self.shared and self.shared.shrunk(degrees, to),
            latent=self.latent and 13,
        )


class Routing(NamedTuple):
    """What one layer's router did."""

    choices: Tensor  # [T, K]
    counts: Tensor  # [E] tokens sent to each expert
    probabilities: Tensor  # [E] summed over tokens; carries the router's gradient


class Moe(nn.Module):
    def __init__(self, spec: MoeSpec, hidden: int, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.mesh = spec, mesh
        self.add_module(
            spec.router_name, Router(hidden, spec.experts, spec.top_k, spec.renormalize, spec.sigmoid, spec.bias, mesh)
        )
        shape = spec.experts, spec.width, spec.latent or hidden
        self.experts = Experts(shape, spec.activation, spec.bias, runtime.experts, mesh)
        if spec.latent:
            self.routed_expert_down_proj = Linear(hidden, spec.latent, mesh)
            eps = spec.latent_norm_eps
            self.routed_expert_norm = nn.Identity() if eps is None else RMSNorm(spec.latent, eps, mesh)
            self.routed_expert_up_proj = Linear(spec.latent, hidden, mesh)
        if spec.shared:
            self.add_module(spec.shared.name, Mlp(spec.shared, hidden, mesh))
        if spec.shared_is_gated:
            self.shared_expert_gate = Steering(hidden, 1, mesh)
        if count := spec.stacked_shared:
            self.shared_experts = SharedStack((count, spec.width, hidden), spec.activation, runtime.experts, mesh)
        kind = HybridEp if runtime.dispatcher == "hybridep" else AllToAll
        self.dispatch: Dispatcher = kind(mesh.dispatch, self.experts.count)

    def forward(self, x: Tensor, use: AdapterUse, replayed: Tensor | None, recompute: bool) -> tuple[Tensor, Routing]:
        """`recompute` covers the experts alone: the choices are made once."""
        spec, ranks = self.spec, self.mesh.tensor
        choices, gates, probabilities = cast(Router, self.get_submodule(spec.router_name)).choose(x, use, replayed)
        routes = Routes.sort(choices, spec.experts)
        rows, gates = ranks.enter(self.routed_expert_down_proj(x, use) if spec.latent else x), ranks.enter(gates)
        if spec.stacked_shared:
            gates, shared_gates = (each.contiguous() for each in gates.split([spec.top_k, spec.stacked_shared], dim=1))
        if self.mesh.degrees.ep == 1:
            output = call(self.experts, rows, gates, routes, use, recompute=recompute)
        else:
            output = self._dispatched(rows, gates, choices, use, recompute)
        if spec.stacked_shared:
            output = output + call(self.shared_experts, rows, shared_gates, use, recompute=recompute)
        output = ranks.leave(output)
        if spec.latent:
            output = self.routed_expert_up_proj(self.routed_expert_norm(output), use)
        if spec.shared:
            shared = self.get_submodule(spec.shared.name)(x, use, None, recompute)[0]
            output = output + (shared * self.shared_expert_gate(x, use).sigmoid() if spec.shared_is_gated else shared)
        return output, Routing(choices, routes.counts, probabilities.sum(0))

    def _dispatched(self, x: Tensor, gates: Tensor, choices: Tensor, use: AdapterUse, recompute: bool) -> Tensor:
        """To the experts here, each row that arrives is a token with one choice."""
        first = self.experts.first - self.mesh.dispatch.rank * self.experts.count
        arrived = self.dispatch(x, gates, choices - first, use.tags)
        routes, use = Routes.sort(arrived.experts[:, None], self.experts.count), use.tagged(arrived.tags)
        return arrived.send_back(
            call(self.experts, arrived.rows, arrived.gates[:, None], routes, use, recompute=recompute)
        )
