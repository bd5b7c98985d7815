"""Runs each forward sum in one Triton kernel with fixed tiles, whatever the batch, and with or without autograd.

What is left to PyTorch works on single elements. Backward passes need no fixed order, and use the usual backend.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.batch.forward_batch import KVCacheMetadata, LoraMapping, Segment
from graftwork.errors import UserError
from graftwork.kernels.activation import Activation
from graftwork.kernels.attention import ScoreModifiers
from graftwork.kernels.autograd import FrozenMatmul, needs_gradient, with_gradient_of
from graftwork.kernels.cuda import logprobs, triton_matmul
from graftwork.kernels.cuda.attention import AttentionSizes
from graftwork.kernels.cuda.backend import CudaKernels
from graftwork.kernels.cuda.experts import CudaMoe, lora_sizes
from graftwork.kernels.cuda.invariant import attention, draw, probes, rowwise
from graftwork.kernels.cuda.launch import aligned
from graftwork.kernels.cuda.lora import RowGroups, add_lora
from graftwork.kernels.cuda.matmul import has_slots, probe_sizes
from graftwork.kernels.cuda.permute import TritonUnpermute
from graftwork.kernels.cuda.routing import TritonRoute
from graftwork.kernels.draw import ScoredTokens, TokenFilter
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.lora import LoraTerm, MultiLoraTerms, ProjectionOperands
from graftwork.kernels.quantization import QuantizedWeight
from graftwork.kernels.routing import Routing, RoutingRule, weigh_experts


class InvariantCudaKernels(CudaMoe):
    """A kernel that fails its self-check is an error here, since every other path would depend on the batch."""

    fuses_projections = has_paged_decode = True
    fuses_experts = False  # the fused stages round in other places than those that a batch of several adapters takes

    def __init__(self, self_check: bool = True) -> None:
        super().__init__(self_check)
        self._usual = CudaKernels(self_check)  # for gradients and for copies, both of which may fall back

    def _report_failure(self, message: str) -> None:
        raise UserError(f"{message} batch_invariant=true has no other path to take. Remove the setting.")

    def matmul(self, x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        self.passes(probes.probe_invariant_matmul, x, *probe_sizes(weight))
        return triton_matmul.matmul(x, weight, tiling=triton_matmul.ANY_ROWS)

    def matmul_backward(self, dy: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        return self._usual.matmul_backward(dy, weight)

    def dequantize(self, weight: QuantizedWeight) -> Tensor:
        return self._usual.dequantize(weight)

    def project(self, x: Tensor, projections: Sequence[ProjectionOperands]) -> Sequence[Tensor]:
        return [self.add_lora(self._base_product(x, operands), x, operands.terms) for operands in projections]

    def project_joined(
        self, x: Tensor, projections: Sequence[ProjectionOperands], joined: ProjectionOperands
    ) -> Sequence[Tensor]:
        """Only the base weights are joined. A joined B would put a term's ranks at other places of its sum."""
        widths = [operands.weight.shape[0] for operands in projections]
        terms = [
            replace(term, columns=slice(first + term.columns.start, first + term.columns.stop))
            for first, operands in zip(accumulate(widths, initial=0), projections, strict=False)
            for term in operands.terms
        ]
        return self.add_lora(self._base_product(x, joined), x, terms).split(widths, dim=1)

    def _base_product(self, x: Tensor, operands: ProjectionOperands) -> Tensor:
        if operands.trains_weight:
            return _TrainedMatmul.apply(x, operands.weight, self.matmul)
        return FrozenMatmul.apply(x, self.matmul, self.matmul_backward, operands.weight)

    def grouped_linear(self, x: Tensor, weight: Tensor | QuantizedWeight, routes: SortedRoutes) -> Tensor:
        trains = isinstance(weight, Tensor) and weight.requires_grad
        self.passes(probes.probe_invariant_grouped_matmul, x, *probe_sizes(weight), trains, has_slots(weight))
        return triton_matmul.grouped_linear(x, weight, routes.ends, triton_matmul.ANY_ROWS)

    def add_lora(self, y: Tensor, x: Tensor, terms: Sequence[LoraTerm]) -> Tensor:
        """The rows are one group, and go through the kernels of a batch of several adapters."""
        if not terms:
            return y
        one_group = self.sort_routes(x.new_zeros(len(x), 1, dtype=torch.int64), 1, "torch_mm")
        self._check_lora(y, x, terms, has_experts=False)
        for term in terms:
            y = add_lora(y, term.apply_dropout(x), [(term.expand(1), RowGroups(one_group, by_token=True))])
        return y

    def add_grouped_lora(self, y: Tensor, x: Tensor, term: LoraTerm, routes: SortedRoutes) -> Tensor:
        self._check_lora(y, x, [term], has_experts=True)
        return add_lora(y, term.apply_dropout(x), [(term.expand(len(routes.ends)), RowGroups(routes))])

    def add_multi_lora(
        self, y: Tensor, x: Tensor, terms: MultiLoraTerms, mapping: LoraMapping, routes: SortedRoutes | None
    ) -> Tensor:
        self._check_lora(y, x, [term for own in terms.terms for term in own], routes is not None)
        return self._add_by_adapter(y, x, terms, mapping, routes)

    def _check_lora(self, y: Tensor, x: Tensor, terms: Sequence[LoraTerm], has_experts: bool) -> None:
        for term in terms:
            self.passes(probes.probe_invariant_lora, x, *lora_sizes(term, y), has_experts)

    def route(self, logits: Tensor, rule: RoutingRule, replayed: Tensor | None, with_probabilities: bool) -> Routing:
        """The kernel always gets a table to replay, since without one it would be compiled again."""
        assert rule.global_scale is None
        self.passes(probes.probe_invariant_route, logits, rule.experts, rule.top_k, rule.renormalize, rule.sigmoid)
        if replayed is None:
            replayed = logits.new_full((len(logits), rule.top_k), -1, dtype=torch.int64)
        topk_ids, gates = TritonRoute.apply(aligned(logits), rule, aligned(replayed.long()))
        probabilities = weigh_experts(logits, topk_ids, rule, True).probabilities if with_probabilities else None
        return Routing(topk_ids, gates, probabilities)

    def unpermute(self, rows: Tensor, gates: Tensor | None, routes: SortedRoutes) -> Tensor:
        self.passes(probes.probe_invariant_unpermute, rows, routes.top_k, rows.shape[1])
        return TritonUnpermute.apply(rows, gates, routes)

    def mix_biases(self, gates: Tensor, biases: Tensor) -> Tensor:
        return self._base_product(gates, ProjectionOperands(biases.T))

    def add(self, x: Tensor, update: Tensor, scale: float) -> Tensor:
        """Two operations, so that no compiler may choose whether to fuse them."""
        return x + (update if scale == 1 else update * scale)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        self.passes(probes.probe_invariant_rms_norm, x, len(weight))
        return _with_gradient(rowwise.rms_norm, self._usual.rms_norm, x, weight, eps)

    def activate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        self.passes(probes.probe_invariant_activation, gate, activation, gate.shape[1])
        return _with_gradient(rowwise.activate, self._usual.activate, activation, gate, up)

    def tree_attention(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None
    ) -> Tensor:
        self.passes(probes.probe_invariant_attention, q, AttentionSizes.of(q, k.shape[1], v, scale, window, None))
        attend = partial(attention.attend_in_tree, mods=ScoreModifiers())
        return _with_gradient(attend, self._usual.tree_attention, q, k, v, segments, scale, window)

    def modified_tree_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Sequence[Segment],
        scale: float,
        window: int | None,
        mods: ScoreModifiers,
    ) -> Tensor:
        self.passes(probes.probe_invariant_attention, q, AttentionSizes.of(q, k.shape[1], v, scale, window, mods))
        arguments = q, k, v, segments, scale, window, mods
        return _with_gradient(attention.attend_in_tree, self._usual.modified_tree_attention, *arguments)

    def modified_cached_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KVCacheMetadata,
        layer: int,
        scale: float,
        window: int | None,
        mods: ScoreModifiers | None,
    ) -> Tensor:
        self.passes(probes.probe_invariant_attention, q, AttentionSizes.of(q, k.shape[1], v, scale, window, mods))
        keys, values = self._usual.write_kv_cache(k, v, cache, layer)
        return attention.attend_in_cache(q, keys, values, cache, scale, window, mods or ScoreModifiers())

    def target_logprobs(self, logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
        """The trainer's logits are upcast as the sampler's are, since their dtype decides the order of the sum."""
        logits = aligned(logits.float())
        self.passes(probes.probe_invariant_logprobs, logits, logits.shape[1])
        return logprobs.target_logprobs(logits, aligned(targets), with_gradient)

    def draw_tokens(
        self, logits: Tensor, token_filter: TokenFilter, uniform: Tensor | None, num_top: int
    ) -> ScoredTokens:
        return draw.draw_tokens(self, logits, token_filter, uniform, num_top)

    def score_tokens(self, logits: Tensor, tokens: Tensor, num_top: int) -> ScoredTokens:
        return draw.score_tokens(self, logits, tokens, num_top)


def _with_gradient(invariant: Callable[..., Tensor], usual: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Return the value of `invariant`. If it needs a gradient, `usual` runs as well, to record its backward pass."""
    leaves = (leaf for value in arguments for leaf in (value if isinstance(value, ScoreModifiers) else [value]))
    if not needs_gradient(*(leaf for leaf in leaves if isinstance(leaf, Tensor))):
        return invariant(*arguments)
    return with_gradient_of(usual(*arguments), partial(invariant, *arguments))


class _TrainedMatmul(torch.autograd.Function):
    """Differentiates `matmul(x, weight)` with cuBLAS."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matmul: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return dy @ weight if ctx.needs_input_grad[0] else None, dy.T @ x, None
