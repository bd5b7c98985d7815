"""An MoE's routing and experts on CUDA, and LoRA for batches that mix adapters. Nothing here waits for the device."""

import torch
from torch import Tensor

from graftwork.batch.forward_batch import LoraMapping
from graftwork.kernels.activation import Activation
from graftwork.kernels.cuda import expert_probes as probes
from graftwork.kernels.cuda.expert_activation import TritonExpertActivation
from graftwork.kernels.cuda.expert_products import TritonPermuteAndProject, TritonProjectAndUnpermute
from graftwork.kernels.cuda.lora import MAX_RANK, RowGroups, add_lora
from graftwork.kernels.cuda.matmul import has_slots, suits_triton
from graftwork.kernels.cuda.permute import TritonPermute, TritonUnpermute
from graftwork.kernels.cuda.routing import MAX_SORTED_EXPERTS, TritonRoute, sort_routes
from graftwork.kernels.cuda.self_check import CheckedKernels, Probe
from graftwork.kernels.cuda.triton_matmul import choose_tiling
from graftwork.kernels.grouped_gemm import GroupedKernel, SortedRoutes
from graftwork.kernels.lora import LoraTerm, MultiLoraTerms
from graftwork.kernels.quantization import QuantizedWeight
from graftwork.kernels.reference.experts import PendingUpdate
from graftwork.kernels.routing import Routing, RoutingRule, weigh_experts


class CudaMoe(CheckedKernels):
    fuses_experts = True

    def route(self, logits: Tensor, rule: RoutingRule, replayed: Tensor | None, with_probabilities: bool) -> Routing:
        if not self.passes(probes.probe_route, logits, rule.experts, rule.top_k, rule.renormalize, rule.sigmoid):
            return super().route(logits, rule, replayed, with_probabilities)
        if with_probabilities or rule.global_scale is not None:  # the kernel still chooses, so that ties break alike
            topk_ids, _ = TritonRoute.apply(logits.detach(), rule, replayed)
            return weigh_experts(logits, topk_ids, rule, with_probabilities)
        topk_ids, gates = TritonRoute.apply(logits, rule, replayed)
        return Routing(topk_ids, gates, None)

    def sort_routes(self, topk_ids: Tensor, experts: int, kernel: GroupedKernel) -> SortedRoutes:
        if kernel == "loop" or experts > MAX_SORTED_EXPERTS or not self.passes(probes.probe_sort, topk_ids):
            return super().sort_routes(topk_ids, experts, kernel)
        return sort_routes(topk_ids, experts)

    def permute_and_project(
        self, x: Tensor, weight: Tensor | QuantizedWeight, term: LoraTerm | None, routes: SortedRoutes
    ) -> tuple[Tensor, PendingUpdate | None]:
        if not self._fuses_product(probes.probe_permute_and_project, x, weight, term.a.shape[1] if term else 0, routes):
            return super().permute_and_project(x, weight, term, routes)
        projected, low = TritonPermuteAndProject.apply(x.contiguous(), term.a if term else None, weight, routes)
        return projected, PendingUpdate(low, term.b, term.scale) if term else None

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
        ranks = update.low.shape[1] if update else 0, term.a.shape[1] if term else 0
        sizes = activation, projected.shape[1] // 2, *ranks, bias is not None
        if max(ranks) > MAX_RANK or not self.passes(probes.probe_expert_activation, projected, *sizes):
            return super().activate_and_shrink(activation, projected, update, bias, gates, term, routes)
        low, b, scale = update or (None, None, 1.0)
        inputs = projected, gates, bias, low, b, term.a if term else None
        contiguous = (None if tensor is None else tensor.contiguous() for tensor in inputs)
        hidden, down_low = TritonExpertActivation.apply(activation, routes, scale, *contiguous)
        return hidden, PendingUpdate(down_low, term.b, term.scale) if term else None

    def project_and_unpermute(
        self, hidden: Tensor, weight: Tensor | QuantizedWeight, update: PendingUpdate | None, routes: SortedRoutes
    ) -> Tensor:
        rank = update.low.shape[1] if update else 0
        if not self._fuses_product(probes.probe_project_and_unpermute, hidden, weight, rank, routes):
            return super().project_and_unpermute(hidden, weight, update, routes)
        low, b, scale = update or (None, None, 1.0)
        return TritonProjectAndUnpermute.apply(hidden, low, b, scale, weight, routes)

    def _fuses_product(
        self, probe: Probe, like: Tensor, weight: Tensor | QuantizedWeight, rank: int, routes: SortedRoutes
    ) -> bool:
        """A weight that needs a gradient takes `grouped_linear`, since that gradient needs the sorted rows."""
        if isinstance(weight, Tensor):
            is_supported, codec, columns = not weight.requires_grad, None, range(weight.shape[2])
        else:
            is_supported, codec, columns = suits_triton(weight), weight.codec, weight.columns
        sizes = codec, weight.shape[1], columns, choose_tiling(len(routes.order), weight).rows, routes.top_k, rank
        return is_supported and rank <= MAX_RANK and self.passes(probe, like, *sizes, has_slots(weight))

    def permute(self, x: Tensor, routes: SortedRoutes) -> Tensor:
        if not self.passes(probes.probe_permute, x, routes.top_k, x.shape[1]):
            return super().permute(x, routes)
        return TritonPermute.apply(x, routes)

    def unpermute(self, rows: Tensor, gates: Tensor | None, routes: SortedRoutes) -> Tensor:
        if not self.passes(probes.probe_unpermute, rows, routes.top_k, rows.shape[1], gates is not None):
            return super().unpermute(rows, gates, routes)
        return TritonUnpermute.apply(rows, gates, routes)

    def add_grouped_lora(self, y: Tensor, x: Tensor, term: LoraTerm, routes: SortedRoutes) -> Tensor:
        sizes = lora_sizes(term, y)
        if sizes[0] > MAX_RANK or routes.kernel == "loop" or not self.passes(probes.probe_grouped_lora, x, *sizes):
            return super().add_grouped_lora(y, x, term, routes)
        return add_lora(y, term.apply_dropout(x), [(term.expand(len(routes.ends)), RowGroups(routes))])

    def add_multi_lora(
        self, y: Tensor, x: Tensor, terms: MultiLoraTerms, mapping: LoraMapping, routes: SortedRoutes | None
    ) -> Tensor:
        """The rows are grouped by adapter and expert, and each term's kernels touch only its own adapter's groups.

        So no shape depends on how many rows an adapter has, and one adapter's NaN cannot reach another's rows.
        """
        all_sizes = {lora_sizes(term, y) for own in terms.terms for term in own}
        if not all(self.passes(probes.probe_multi_lora, x, *sizes, routes is not None) for sizes in all_sizes):
            return super().add_multi_lora(y, x, terms, mapping, routes)
        return self._add_by_adapter(y, x, terms, mapping, routes)

    def _add_by_adapter(
        self, y: Tensor, x: Tensor, terms: MultiLoraTerms, mapping: LoraMapping, routes: SortedRoutes | None
    ) -> Tensor:
        experts = 1 if routes is None else len(routes.ends)

        def sort_rows() -> SortedRoutes:
            indices = mapping.adapter_indices
            groups = indices if routes is None else routes.experts.add(indices, alpha=experts)
            return self.sort_routes(groups[:, None], len(mapping.adapters) * experts, "torch_mm")

        by_group = mapping.memoize(routes, sort_rows)
        updates = [
            (term.expand(experts), RowGroups(by_group, by_token=True, first=adapter * experts))
            for adapter, own in enumerate(terms.terms)
            for term in own
        ]
        if torch.is_grad_enabled() or y.stride(1) != 1:  # autograd may forbid a write to y, which can be a view
            y = y.clone(memory_format=torch.contiguous_format)
        return add_lora(y, x, updates)


def lora_sizes(term: LoraTerm, y: Tensor) -> tuple[int, ...]:
    return *term.a.shape[-2:], y.shape[1], term.columns.start, term.columns.stop
