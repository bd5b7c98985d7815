"""Calls the C++ kernels where they support the inputs, and falls back to PyTorch where they do not."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graftwork.batch.forward_batch import DecodeBlock, KVCacheMetadata, Segment
from graftwork.kernels.activation import Activation
from graftwork.kernels.attention import AttentionPaths, ScoreModifiers, tree_paths
from graftwork.kernels.autograd import needs_gradient, with_gradient_of
from graftwork.kernels.cpu import attention, linear, routing, rowwise
from graftwork.kernels.cpu.activation import CpuActivation, CpuSigmoid, gated_form
from graftwork.kernels.cpu.attention import AttentionOptions
from graftwork.kernels.cpu.delta_rule import CpuDeltaRule
from graftwork.kernels.cpu.logits import draw_or_score, target_logprobs
from graftwork.kernels.cpu.residual_mix import CpuResidualMix
from graftwork.kernels.draw import ScoredTokens, TokenFilter
from graftwork.kernels.grouped_gemm import GroupedKernel, SortedRoutes
from graftwork.kernels.lora import ProjectionOperands
from graftwork.kernels.quantization import QuantizedWeight
from graftwork.kernels.routing import Routing, RoutingRule, choose_experts, weigh_experts
from graftwork.kernels.rowwise import NormOperands, RotaryFunction
from graftwork.kernels.streamed_experts import ExpertOperands


class CpuKernels(CpuDeltaRule):
    """Activations are fp32 or bf16. In the forward pass, no kernel's result for a token depends on the other tokens."""

    has_paged_decode = mixes_adapters = casts_weights = True

    def project(self, x: Tensor, projections: Sequence[ProjectionOperands]) -> Sequence[Tensor]:
        if x.ndim != 2:
            return [y.view(*x.shape[:-1], -1) for y in self.project(x.reshape(-1, x.shape[-1]), projections)]
        if not any(projection.has_dropout for projection in projections):
            return linear.project(x, projections)
        bases, inputs = linear.project(x, [ProjectionOperands(part.weight) for part in projections]), x.float()
        pairs = zip(bases, projections, strict=True)
        return [self.add_lora(y.to(torch.float32, copy=True), inputs, part.terms).to(x.dtype) for y, part in pairs]

    def activate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        if not (form := gated_form(activation)) or gate.ndim != 2:
            return super().activate(activation, gate, up)
        return CpuActivation.apply(form, gate.contiguous(), up.contiguous())

    def sigmoid(self, x: Tensor) -> Tensor:
        return CpuSigmoid.apply(x)

    def activate_and_project(
        self, activation: Activation, gate: Tensor, up: Tensor, down: ProjectionOperands
    ) -> Tensor:
        if not (form := gated_form(activation)) or down.has_dropout:
            return super().activate_and_project(activation, gate, up, down)
        return linear.activate_and_project(form, gate, up, down)

    def route(self, logits: Tensor, rule: RoutingRule, replayed: Tensor | None, with_probabilities: bool) -> Routing:
        if rule.global_scale is not None:
            return super().route(logits, rule, replayed, with_probabilities)
        topk_ids, gates = routing.route(logits, rule, replayed)
        if logits.is_meta:  # in a plan, only PyTorch's top-k gives the choices the values that some callers read
            topk_ids = choose_experts(logits, rule, replayed)
        if not with_probabilities and not needs_gradient(logits):
            return Routing(topk_ids, gates, None)
        reference = weigh_experts(logits, topk_ids, rule, with_probabilities)
        return reference._replace(gates=with_gradient_of(reference.gates, lambda: gates))

    def sort_routes(self, topk_ids: Tensor, experts: int, kernel: GroupedKernel) -> SortedRoutes:
        if topk_ids.is_meta:
            return super().sort_routes(topk_ids, experts, kernel)
        return routing.sort_routes(topk_ids, experts, kernel)

    def streamed_experts(self, x: Tensor, gates: Tensor, experts: ExpertOperands, bias: Tensor | None = None) -> Tensor:
        _, gate_up, down, *_ = experts
        if gate_up.has_dropout or down.has_dropout:  # in fp32, since PyTorch's bf16 is very slow on most processors
            experts = experts._replace(gate_up=_read_in_fp32(gate_up), down=_read_in_fp32(down))
            return super().streamed_experts(x.float(), gates, experts, bias).to(x.dtype)
        inputs = x.contiguous(), gates.float().contiguous(), bias
        return linear.CpuExperts.apply(experts, *inputs, *gate_up.tensors, *down.tensors)

    def mix_biases(self, gates: Tensor, biases: Tensor) -> Tensor:
        mixed = linear.base_matmul_backward(gates, biases)
        return with_gradient_of(gates @ biases, lambda: mixed) if needs_gradient(gates, biases) else mixed

    def matmul(self, x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        return linear.base_matmul(x, weight)

    def matmul_backward(self, dy: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        return linear.base_matmul_backward(dy, weight)

    def target_logprobs(self, logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
        return target_logprobs(logits, targets, with_gradient)

    def draw_tokens(
        self, logits: Tensor, token_filter: TokenFilter, uniform: Tensor | None, num_top: int
    ) -> ScoredTokens:
        return draw_or_score(logits, token_filter, uniform, None, num_top)

    def score_tokens(self, logits: Tensor, tokens: Tensor, num_top: int) -> ScoredTokens:
        return draw_or_score(logits, TokenFilter(), None, tokens, num_top)

    def add(self, x: Tensor, update: Tensor, scale: float) -> Tensor:
        return rowwise.add(x, update, scale)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.normalize(x, NormOperands(weight, eps))

    def normalize(self, x: Tensor, norm: NormOperands) -> Tensor:
        return rowwise.normalize(x, norm)

    def residual_mix(self, entries: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
        return CpuResidualMix.apply(query, eps, *entries)

    def cos_and_sin(self, angles: Tensor, magnitude: float, dtype: torch.dtype) -> list[Tensor]:
        return rowwise.cos_and_sin(angles, magnitude, dtype)

    def apply_rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if needs_gradient(x):
            return RotaryFunction.apply(rowwise.rotate, x, cos.contiguous(), sin.contiguous())
        return rowwise.rotate(x, cos.contiguous(), sin.contiguous(), 1)

    def tree_attention(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None
    ) -> Tensor:
        return attention.attend(q, k, v, tree_paths(tuple(segments), q.device), AttentionOptions(scale, window))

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
        if not (options := AttentionOptions.of(scale, window, mods)):
            return super().modified_tree_attention(q, k, v, segments, scale, window, mods)
        return attention.attend(q, k, v, tree_paths(tuple(segments), q.device), options)

    def write_kv_cache(self, k: Tensor, v: Tensor, cache: KVCacheMetadata, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = cache.layers[layer][:2]
        attention.write_kv_cache(k, v, keys, values, cache.slot_mapping)
        return keys, values

    def prefill_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        paths: AttentionPaths,
        scale: float,
        window: int | None,
        mods: ScoreModifiers | None = None,
    ) -> Tensor:
        if not (options := AttentionOptions.of(scale, window, mods)):
            return super().prefill_attention(q, keys, values, paths, scale, window, mods)
        return attention.attend(q, keys.transpose(0, 1), values.transpose(0, 1), paths, options)

    def decode_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        block: DecodeBlock,
        scale: float,
        window: int | None,
        mods: ScoreModifiers | None = None,
    ) -> Tensor:
        if not (options := AttentionOptions.of(scale, window, mods)):
            return super().decode_attention(q, keys, values, block, scale, window, mods)
        return attention.decode(q, keys.transpose(0, 1), values.transpose(0, 1), block, options)


def _read_in_fp32(projection: ProjectionOperands) -> ProjectionOperands:
    weight = projection.weight
    if isinstance(weight, QuantizedWeight):
        return replace(projection, weight=replace(weight, dtype=torch.float32))
    if weight.dtype == torch.float32:
        return projection
    return replace(projection, weight=QuantizedWeight(weight, torch.float32, range(weight.shape[-1])))
