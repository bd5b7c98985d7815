"""Gemma 4's feed-forward block: a dense MLP and routed experts side by side, each between two norms of its own."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext
from graftwork.distributed.mesh import Mesh
from graftwork.kernels.routing import Routing
from graftwork.kernels.runtime import Runtime
from graftwork.layers.base import ShardedModule
from graftwork.layers.mlp import Mlp
from graftwork.layers.moe import Moe, MoeSpec, Router, RoutingInfo
from graftwork.layers.norm import RMSNorm, UnweightedRMSNorm


@dataclass(frozen=True, kw_only=True)
class ParallelMoeSpec(MoeSpec):
    """`shared` is the dense MLP. The block reads the residual stream itself, with no norm of the layer's before it."""

    norm_eps: float
    name: str = "moe"
    router_name: str = "router"
    is_inline: bool = True

    def build(self, hidden_size: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return ParallelMoe(self, hidden_size, runtime, mesh)


class ScaledRouter(ShardedModule):
    """A router with a learned scale on each column of its normalized input, and one on each expert's gate."""

    scale: nn.Parameter
    per_expert_scale: nn.Parameter

    def __init__(self, proj: Router, hidden_size: int, eps: float, mesh: Mesh) -> None:
        super().__init__()
        self.norm, self.proj = UnweightedRMSNorm(eps), proj
        for name, size in (("scale", hidden_size), ("per_expert_scale", proj.spec.experts)):
            self.add_parameter(name, mesh.replicated([size]), "fp32")

    def route(self, x: Tensor, lora: LoraContext, replayed: Tensor | None) -> Routing:
        routing = self.proj.route(self.norm(x) * (self.scale * x.shape[1] ** -0.5).to(x.dtype), lora, replayed)
        scales = self.per_expert_scale.expand(len(x), -1).gather(1, routing.topk_ids.long())
        return routing._replace(gates=routing.gates * scales)


class ParallelMoe(Moe):
    mlp: Mlp
    router: Router | ScaledRouter

    def __init__(self, spec: ParallelMoeSpec, hidden_size: int, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__(spec, hidden_size, runtime, mesh)
        assert isinstance(self.router, Router)
        self.router = ScaledRouter(self.router, hidden_size, spec.norm_eps, mesh)
        norm = partial(RMSNorm, hidden_size, spec.norm_eps, mesh)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm_1 = norm(), norm()  # around the dense MLP
        self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = norm(), norm()  # around the experts

    def forward(
        self, x: Tensor, lora: LoraContext, replayed: Tensor | None, recompute: bool
    ) -> tuple[Tensor, RoutingInfo]:
        chosen = self.router.route(x, lora, replayed)
        routed, routing = self._routed(self.pre_feedforward_layernorm_2(x), chosen, lora, recompute)
        dense, _ = self.mlp(self.pre_feedforward_layernorm(x), lora, None, recompute)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed), routing
