"""An MoE's routing and experts. Shapes: T tokens, K experts per token, N = T * K routed rows, E experts."""

from typing import NamedTuple

from torch import Tensor

from graftwork.kernels.activation import Activation
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.grouped_gemm import GroupedKernel, SortedRoutes
from graftwork.kernels.lora import LoraTerm, join_terms
from graftwork.kernels.quantization import QuantizedWeight
from graftwork.kernels.reference.matmul import MatmulKernels
from graftwork.kernels.routing import Routing, RoutingRule, choose_experts, weigh_experts
from graftwork.kernels.streamed_experts import ExpertOperands, StreamedExperts


class PendingUpdate(NamedTuple):
    """A LoRA update of sorted rows that is half computed: `scale * low @ b.T` has yet to be added to them."""

    low: Tensor  # [N, rank]
    b: Tensor  # [E, out, rank]
    scale: float


class MoeKernels(MatmulKernels):
    fuses_experts = False  # whether `fused_experts` is faster than calling its steps one by one

    def route(self, logits: Tensor, rule: RoutingRule, replayed: Tensor | None, with_probabilities: bool) -> Routing:
        """Where `replayed` [T, K] is not negative, it overrides the top-k. The gates are always computed anew."""
        return weigh_experts(logits, choose_experts(logits, rule, replayed), rule, with_probabilities)

    def sort_routes(self, topk_ids: Tensor, experts: int, kernel: GroupedKernel) -> SortedRoutes:
        return SortedRoutes.sort(topk_ids, experts, kernel)

    def streamed_experts(self, x: Tensor, gates: Tensor, experts: ExpertOperands, bias: Tensor | None = None) -> Tensor:
        """Sum the outputs of each token's experts in fp32, weighted by `gates` [T, K]. `bias` belongs to `gate_up`."""
        sorted_gates = gates.flatten().index_select(0, experts.routes.order).to(x.dtype)
        return StreamedExperts.apply(experts, x, sorted_gates, bias, *experts.gate_up.tensors, *experts.down.tensors)

    def fused_experts(
        self, x: Tensor, gates: Tensor, experts: ExpertOperands, bias: Tensor | None = None, recompute: bool = False
    ) -> Tensor:
        """Like `streamed_experts` without dropout, in three stages: a product, the activation, and a product.

        A LoRA term starts in one stage and is added in the next. The gates are applied before down_proj, so with
        frozen weights the backward pass needs only x, the output of gate_up_proj and each term's `x @ A.T`. So
        `recompute` drops that output, and repeats only the first two stages.
        """
        routes, gate_up, down, activation, *_ = experts

        def first_stages(x: Tensor, gates: Tensor) -> tuple[Tensor, PendingUpdate | None]:
            up_term, down_term = (join_terms(part.terms, part.weight.shape[1]) for part in (gate_up, down))
            projected, update = self.permute_and_project(x, gate_up.weight, up_term, routes)
            return self.activate_and_shrink(activation, projected, update, bias, gates, down_term, routes)

        hidden, update = maybe_checkpoint(first_stages, x, gates, recompute=recompute)
        return self.project_and_unpermute(hidden, down.weight, update, routes)

    def permute_and_project(
        self, x: Tensor, weight: Tensor | QuantizedWeight, term: LoraTerm | None, routes: SortedRoutes
    ) -> tuple[Tensor, PendingUpdate | None]:
        """Sort the tokens by expert, multiply them by the base weight, and start a LoRA term on them."""
        rows = self.permute(x, routes)
        return self.grouped_linear(rows, weight, routes), self._start_update(rows, term, routes)

    def activate_and_shrink(
        self,
        activation: Activation,
        projected: Tensor,
        update: PendingUpdate | None,
        bias: Tensor | None,
        gates: Tensor,
        term: LoraTerm | None,
        routes: SortedRoutes,
    ) -> tuple[Tensor, PendingUpdate | None]:
        """Add an update and a bias to [gate | up], activate it, weight it by `gates`, and start a LoRA term on that."""
        gate_up = self._add_update(projected, update, routes)
        if bias is not None:
            gate_up = (gate_up + bias.index_select(0, routes.experts)).to(projected.dtype)
        sorted_gates = gates.flatten().index_select(0, routes.order)
        hidden = (activation(*gate_up.chunk(2, dim=1)) * sorted_gates[:, None]).to(projected.dtype)
        return hidden, self._start_update(hidden, term, routes)

    def project_and_unpermute(
        self, hidden: Tensor, weight: Tensor | QuantizedWeight, update: PendingUpdate | None, routes: SortedRoutes
    ) -> Tensor:
        """Multiply sorted rows by the base weight, add an update, and sum each token's rows."""
        rows = self._add_update(self.grouped_linear(hidden, weight, routes), update, routes)
        return self.unpermute(rows, None, routes)

    def mix_biases(self, gates: Tensor, biases: Tensor) -> Tensor:
        """Sum the experts' biases [E, out], weighted by each token's gates [T, E]. All are fp32."""
        return gates @ biases

    def permute(self, x: Tensor, routes: SortedRoutes) -> Tensor:
        """[T, in] -> [N, in]. Repeating before indexing makes the backward pass add in a fixed order."""
        return x.repeat_interleave(routes.top_k, dim=0).index_select(0, routes.order)

    def unpermute(self, rows: Tensor, gates: Tensor | None, routes: SortedRoutes) -> Tensor:
        """Sum each token's rows of [N, out], weighted by the fp32 gates [T, K] if there are any, in fp32."""
        by_token = rows.index_select(0, routes.inverse_order).unflatten(0, (len(rows) // routes.top_k, routes.top_k))
        return (by_token.float() if gates is None else by_token * gates[..., None]).sum(1).to(rows.dtype)

    def add_grouped_lora(self, y: Tensor, x: Tensor, term: LoraTerm, routes: SortedRoutes) -> Tensor:
        """Add each expert's LoRA update to y, in place."""
        low_rank = self.grouped_linear(term.apply_dropout(x), term.a, routes) * term.scale
        y[:, term.columns] += self.grouped_linear(low_rank, term.b, routes)
        return y

    def _start_update(self, rows: Tensor, term: LoraTerm | None, routes: SortedRoutes) -> PendingUpdate | None:
        return None if term is None else PendingUpdate(self.grouped_linear(rows, term.a, routes), term.b, term.scale)

    def _add_update(self, rows: Tensor, update: PendingUpdate | None, routes: SortedRoutes) -> Tensor:
        """The scale comes last, so a self-check's bf16 values are multiplied exactly even where TF32 is turned on."""
        if update is None:
            return rows
        return rows.add(self.grouped_linear(update.low, update.b, routes), alpha=update.scale)
