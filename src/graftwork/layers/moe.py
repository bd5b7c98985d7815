"""The Mixture-of-Experts block: router, routed experts and shared experts.

Every TP rank runs the router and then computes its own experts, or its slices of them. An all-reduce sums the results.
Under sequence parallelism it routes only its shard of the tokens, and the ranks gather the choices. Tokens reach the
experts on other data-parallel and context-parallel ranks through a token dispatcher.

Shapes: T tokens, E routed experts, K experts per token, S shared experts that the router weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext
from graftwork.distributed.mesh import Mesh, ParallelDims
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.distributed.token_dispatch import AllToAllDispatcher, HybridEpDispatcher, TokenDispatcher
from graftwork.kernels.activation import Activation
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.base import TORCH_KERNELS
from graftwork.kernels.grouped_gemm import GroupedKernel, SortedRoutes
from graftwork.kernels.routing import Routing, RoutingRule, SigmoidRoutingSpec
from graftwork.kernels.runtime import ExpertKernel, Runtime
from graftwork.kernels.streamed_experts import ExpertOperands
from graftwork.layers.base import ShardedModule
from graftwork.layers.linear import GateLinear, GroupedLinear, Linear
from graftwork.layers.mlp import Mlp, MlpSpec
from graftwork.layers.norm import RMSNorm
from graftwork.rng import random_bits

GATE_PROJ, UP_PROJ = "gate_proj", "up_proj"


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    width: int
    activation: Activation
    renormalize: bool  # the gates of the chosen experts sum to 1
    name: str = "mlp"
    router_name: str = "gate"
    sigmoid: SigmoidRoutingSpec | None = None  # None routes by softmax
    shared: MlpSpec | None = None  # the shared experts, as one MLP that every token goes through
    shared_is_gated: bool = False  # that MLP's output is weighted by a gate projection of its own
    bias: bool = False  # in the router and the experts
    latent: int | None = None  # the width of the routed experts' input and output, if not the hidden size
    latent_norm_eps: float | None = None  # None leaves the sum of the latent experts unnormalized
    is_inline: bool = False  # its modules are named as the layer's own, without `name` before them

    @property
    def num_stacked_shared(self) -> int:
        """The shared experts that the router weights. They are stacked, and as wide as the routed ones."""
        return self.sigmoid.shared if self.sigmoid else 0

    def build(self, hidden_size: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return Moe(self, hidden_size, runtime, mesh)

    def active_parameters(self, hidden_size: int) -> int:
        experts = 3 * (self.top_k + self.num_stacked_shared) * self.width * (self.latent or hidden_size)
        router_and_latent = hidden_size * (self.experts + 2 * (self.latent or 0))
        return experts + router_and_latent + (self.shared.active_parameters(hidden_size) if self.shared else 0)

    def parallelism_errors(self, dims: ParallelDims) -> Iterator[str]:
        if self.experts % dims.ep:
            yield f"parallel.ep={dims.ep} does not divide the model's {self.experts} experts"
        if (dims.tp if self.num_stacked_shared else dims.expert_tp) > self.width:
            yield f"parallel.tp={dims.tp} is more than an expert's width of {self.width}"
        if self.shared:
            yield from self.shared.parallelism_errors(dims)

    def scaled_down(self, dims: ParallelDims, toy_dims: ParallelDims) -> Self:
        return replace(
            self,
            experts=max(4, 2 * toy_dims.ep),
            top_k=min(self.top_k, 2),
            width=11,
            sigmoid=self.sigmoid and replace(self.sigmoid, groups=min(self.sigmoid.groups, 2), top_groups=1),
            shared=self.shared and self.shared.scaled_down(dims, toy_dims),
            latent=self.latent and 13,
        )


class RoutingInfo(NamedTuple):
    """What one layer's router did, for routing replay and the load-balancing loss."""

    topk_ids: Tensor  # [T, K]
    tokens_per_expert: Tensor  # [E]
    probabilities: Tensor | None  # [T, E] with the router's gradient, and only in a pass that trains the router

    @property
    def probability_sums(self) -> Tensor:
        assert self.probabilities is not None, "the load-balancing loss needs a router that is being trained"
        return self.probabilities.sum(0)

    def counting_only(self, tokens: Tensor | slice) -> Self:
        chosen = self.topk_ids[tokens].flatten().long()
        counts = torch.zeros_like(self.tokens_per_expert)
        return self._replace(tokens_per_expert=counts.scatter_add_(0, chosen, counts.new_ones(len(chosen))))


class Router(GateLinear):
    """No group of LoRA targets includes a router, but it can take an adapter, since PEFT may have trained one."""

    e_score_correction_bias: nn.Parameter
    global_scale: nn.Parameter

    def __init__(self, spec: MoeSpec, hidden_size: int, kernel: ExpertKernel, mesh: Mesh) -> None:
        super().__init__(hidden_size, spec.experts + spec.num_stacked_shared, mesh, bias=spec.bias)
        self.spec, self.is_fused = spec, kernel == "torch_mm"
        if spec.sigmoid:
            self.add_parameter("e_score_correction_bias", mesh.replicated([spec.experts]), "fp32_frozen")
        if spec.num_stacked_shared:
            self.add_parameter("global_scale", mesh.replicated([1]), "fp32")

    def route(self, x: Tensor, lora: LoraContext, replayed: Tensor | None) -> Routing:
        """Where `replayed` [T, K] is not negative, it overrides the top-k. The gates are always computed anew."""
        spec = self.spec
        score_bias = self.e_score_correction_bias if spec.sigmoid else None
        global_scale = self.global_scale if spec.num_stacked_shared else None
        rule = RoutingRule(spec.experts, spec.top_k, spec.renormalize, spec.sigmoid, score_bias, global_scale)
        # The other expert kernels read the choices on the host, and in a plan only PyTorch's top-k gives them values.
        # The CPU's kernels see to that themselves.
        kernels = self.kernels if self.is_fused or x.is_cpu else TORCH_KERNELS
        is_trained = self.weight.requires_grad and torch.is_grad_enabled()
        return kernels.route(self(x.float() if spec.sigmoid else x, lora), rule, replayed, is_trained)


class ExpertInputs(NamedTuple):
    x: Tensor  # [T, in]
    gates: Tensor  # [T, K]
    routes: SortedRoutes
    lora: LoraContext  # of the sorted rows


class Experts(ShardedModule):
    """This rank's routed experts."""

    gate_up_proj_bias: nn.Parameter
    down_proj_bias: nn.Parameter

    def __init__(self, spec: MoeSpec, in_features: int, kernel: ExpertKernel, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.is_streamed = spec, kernel == "streamed"
        self.grouped_kernel: GroupedKernel = "loop" if kernel == "loop" else "torch_mm"
        self.num_local = spec.experts // mesh.dims.ep
        self.first_id = mesh.ep_rank * self.num_local
        gate_up_shape = spec.experts, 2 * spec.width, in_features
        self.gate_up_proj = GroupedLinear(gate_up_shape, "column", mesh, (GATE_PROJ, UP_PROJ))
        self.down_proj = GroupedLinear((spec.experts, in_features, spec.width), "row", mesh)
        if spec.bias:
            self.add_parameter("gate_up_proj_bias", _bias_shard(self.gate_up_proj), "fp32")
            down_shard = replace(_bias_shard(self.down_proj), tp_group=self.down_proj.split.group)
            self.add_parameter("down_proj_bias", down_shard, "fp32")
        # For offloaded weights, this takes the place of `transform`: it reads the experts that have rows, and calls it.
        self.offloaded: Callable[[ExpertInputs], Tensor] | None = None

    def sort(self, topk_ids: Tensor, experts: int) -> SortedRoutes:
        kernels = TORCH_KERNELS if self.is_streamed and not topk_ids.is_cpu else self.kernels  # as in `Router.route`
        return kernels.sort_routes(topk_ids, experts, self.grouped_kernel)

    def forward(self, x: Tensor, gates: Tensor, routes: SortedRoutes, lora: LoraContext, recompute: bool) -> Tensor:
        trains_base = any(weight.requires_grad for weight in self.down_proj.parameters(recurse=False))
        if recompute and (trains_base or not self._is_fused(lora)):  # otherwise the kernels recompute, and repeat less
            return maybe_checkpoint(self.forward, x, gates, routes, lora, False)
        inputs = ExpertInputs(x, gates, routes, lora_for_sorted_rows(lora, routes, self.first_id))
        output = self.offloaded(inputs) if self.offloaded else self.transform(inputs, recompute)
        if not self.spec.bias:
            return output
        # One matmul adds the down biases of all of a token's experts. Each TP rank adds an equal fraction.
        topk_ids = routes.experts.index_select(0, routes.inverse_order).view_as(gates)
        fractions = gates / self.down_proj.split.group.size
        dense_gates = gates.new_zeros(len(gates), self.num_local).scatter(1, topk_ids, fractions)
        return (output + self.kernels.mix_biases(dense_gates.float(), self.down_proj_bias)).to(x.dtype)

    def _is_fused(self, lora: LoraContext) -> bool:
        is_grouped = self.grouped_kernel == "torch_mm" and not self.is_streamed
        return self.kernels.fuses_experts and is_grouped and lora.row_data is None  # no dropout, and one adapter

    def runs_one_at_a_time(self, lora: LoraContext) -> bool:
        return self.is_streamed and (not lora.mapping or self.kernels.mixes_adapters)

    def transform(self, inputs: ExpertInputs, recompute: bool = False, **sums: Tensor) -> Tensor:
        """The output without down_proj's bias. `sums` are those of `ExpertOperands`, if `runs_one_at_a_time`."""
        (x, gates, routes, lora), kernels, activation = inputs, self.kernels, self.spec.activation
        bias = self.gate_up_proj_bias if self.spec.bias else None
        if self._is_fused(lora) or self.runs_one_at_a_time(lora):
            gate_up, down = self.gate_up_proj.with_lora(lora, x.dtype), self.down_proj.with_lora(lora, x.dtype)
            operands = ExpertOperands(routes, gate_up, down, activation, **sums)
            if self.is_streamed:
                return kernels.streamed_experts(x, gates, operands, bias)
            return kernels.fused_experts(x, gates, operands, bias, recompute)
        hidden = self.gate_up_proj(kernels.permute(x, routes), routes, lora)
        if bias is not None:
            hidden = (hidden + bias.index_select(0, routes.experts)).to(x.dtype)
        rows = self.down_proj(kernels.activate(activation, *hidden.chunk(2, dim=1)), routes, lora)
        return kernels.unpermute(rows, gates, routes)


def _bias_shard(projection: GroupedLinear) -> ShardSpec:
    region = projection.shard.region
    return replace(projection.shard, region=Region(region.shape[:2], region.spans[:2]))


class SharedExperts(nn.Module):
    """A stack of experts that every token goes through, each with its own gate. TP splits their width."""

    def __init__(self, spec: MoeSpec, hidden_size: int, kernel: ExpertKernel, mesh: Mesh) -> None:
        super().__init__()
        self.activation = spec.activation
        self.kernel: GroupedKernel = "torch_mm" if kernel == "torch_mm" else "loop"
        count = spec.num_stacked_shared
        self.gate_proj = GroupedLinear((count, spec.width, hidden_size), "column", mesh, is_routed=False)
        self.up_proj = GroupedLinear((count, spec.width, hidden_size), "column", mesh, is_routed=False)
        self.down_proj = GroupedLinear((count, hidden_size, spec.width), "row", mesh, is_routed=False)

    def forward(self, x: Tensor, gates: Tensor, lora: LoraContext) -> Tensor:
        """Return this rank's partial sum. `gates` is [T, S]."""
        kernels, count = self.down_proj.kernels, gates.shape[1]
        routes = kernels.sort_routes(torch.arange(count, device=x.device).expand_as(gates), count, self.kernel)
        rows = kernels.permute(x, routes)
        lora = lora_for_sorted_rows(lora, routes, 0)
        hidden = kernels.activate(self.activation, self.gate_proj(rows, routes, lora), self.up_proj(rows, routes, lora))
        return kernels.unpermute(self.down_proj(hidden, routes, lora), gates, routes)


def lora_for_sorted_rows(lora: LoraContext, routes: SortedRoutes, first_expert_id: int) -> LoraContext:
    """Permute the per-token LoRA data to follow the rows. Each of a token's experts gets its own dropout key."""
    if lora.dropout_keys is not None:
        keys = random_bits(lora.dropout_keys[routes.tokens], first_expert_id + routes.experts)
        return replace(lora, dropout_keys=keys)
    return lora.select(routes.tokens) if lora.mapping else lora


class Moe(nn.Module):
    """With `spec.latent`, tokens are projected down before dispatch, and the all-reduced sum is projected back up."""

    def __init__(self, spec: MoeSpec, hidden_size: int, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.mesh = spec, mesh
        self.add_module(spec.router_name, Router(spec, hidden_size, runtime.experts, mesh))
        self.experts = Experts(spec, spec.latent or hidden_size, runtime.experts, mesh)
        if spec.latent:
            self.routed_expert_down_proj = Linear(hidden_size, spec.latent, mesh)
            eps = spec.latent_norm_eps
            self.routed_expert_norm = nn.Identity() if eps is None else RMSNorm(spec.latent, eps, mesh)
            self.routed_expert_up_proj = Linear(spec.latent, hidden_size, mesh)
        if spec.shared:
            self.add_module(spec.shared.name, Mlp(spec.shared, hidden_size, mesh))
        if spec.shared_is_gated:
            self.shared_expert_gate = GateLinear(hidden_size, 1, mesh)
        if spec.num_stacked_shared:
            self.shared_experts = SharedExperts(spec, hidden_size, runtime.experts, mesh)
        dispatcher_class = HybridEpDispatcher if runtime.dispatcher == "hybridep" else AllToAllDispatcher
        self.dispatch: TokenDispatcher = dispatcher_class(mesh.dispatch, self.experts.num_local)

    def forward(
        self, x: Tensor, lora: LoraContext, replayed: Tensor | None, recompute: bool
    ) -> tuple[Tensor, RoutingInfo]:
        """`recompute` applies only to the experts, so the router runs once."""
        spec = self.spec
        output, routing = self._routed(x, getattr(self, spec.router_name).route(x, lora, replayed), lora, recompute)
        if spec.shared:
            shared, _ = getattr(self, spec.shared.name)(x, lora, None, recompute)
            if spec.shared_is_gated:
                shared = shared * self.experts.kernels.sigmoid(self.shared_expert_gate(x, lora))
            output = output + shared
        return output, routing

    def _routed(self, x: Tensor, routing: Routing, lora: LoraContext, recompute: bool) -> tuple[Tensor, RoutingInfo]:
        """The weighted sum of the experts that the router weights."""
        spec, tp, (topk_ids, gates, probabilities) = self.spec, self.mesh.tp, routing
        topk_ids = tp.all_gather_rows(topk_ids) if lora.is_sharded else topk_ids
        routes = self.experts.sort(topk_ids, spec.experts)
        rows = tp.copy_to_tp(self.routed_expert_down_proj(x, lora) if spec.latent else x, lora.is_sharded)
        gates = tp.copy_to_tp(gates, lora.is_sharded)
        if spec.num_stacked_shared:
            gates, shared_gates = map(Tensor.contiguous, gates.split([spec.top_k, spec.num_stacked_shared], dim=1))
        if self.mesh.dims.ep == 1:
            output = self.experts(rows, gates, routes, lora, recompute)
        else:
            output = self._expert_parallel(rows, gates, topk_ids, lora, recompute)
        if spec.num_stacked_shared:
            output = output + maybe_checkpoint(self.shared_experts, rows, shared_gates, lora, recompute=recompute)
        output = tp.reduce_from_tp(output, lora.is_sharded)
        if spec.latent:
            output = self.routed_expert_up_proj(self.routed_expert_norm(output), lora)
        return output, RoutingInfo(topk_ids, routes.counts, probabilities)

    def _expert_parallel(
        self, x: Tensor, gates: Tensor, topk_ids: Tensor, lora: LoraContext, recompute: bool
    ) -> Tensor:
        """Dispatch, compute and combine. The local experts treat each received row as a token with a top-k of 1."""
        experts = self.experts
        first_id_in_group = experts.first_id - self.mesh.dispatch.rank * experts.num_local
        received = self.dispatch(x, gates, topk_ids - first_id_in_group, lora.row_data)
        routes = experts.sort(received.expert_ids[:, None], experts.num_local)
        lora = lora.with_row_data(received.tags)
        output = experts(received.rows, received.gates[:, None], routes, lora, recompute)
        return received.combine(output)
