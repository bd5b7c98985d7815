"""Calls the C++ kernels where they support the inputs, and falls back to PyTorch where they do not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.batch.forward_batch import KVCacheMetadata, LoraMapping, Segment
from graftwork.kernels.activation import SWIGLU, Activation
from graftwork.kernels.attention import cached_paths, tree_paths, write_kv_cache
from graftwork.kernels.autograd import FrozenMatmul
from graftwork.kernels.base import Kernels
from graftwork.kernels.cpu import linear, rowwise
from graftwork.kernels.cpu.attention import attend
from graftwork.kernels.cpu.library import call
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.lora import MultiLoraTerms, ProjectionOperands
from graftwork.kernels.quantization import QuantizedWeight
from graftwork.kernels.rowwise import RotaryFunction
from graftwork.kernels.streamed_experts import ExpertOperands


class CpuKernels(Kernels):
    """All activations must be fp32."""

    def project(self, x: Tensor, projections: Sequence[ProjectionOperands]) -> Sequence[Tensor]:
        if x.ndim != 2 or any(projection.has_dropout for projection in projections):
            return super().project(x, projections)
        return linear.project(x, projections)

    def activate_and_project(
        self, activation: Activation, gate: Tensor, up: Tensor, down: ProjectionOperands
    ) -> Tensor:
        if activation != SWIGLU or down.has_dropout:
            return super().activate_and_project(activation, gate, up, down)
        return linear.swiglu_and_project(gate, up, down)

    def streamed_experts(self, x: Tensor, gates: Tensor, experts: ExpertOperands, bias: Tensor | None = None) -> Tensor:
        routes, gate_up, down, *_ = experts
        if any(projection.has_dropout or projection.trains_weight for projection in (gate_up, down)):
            return super().streamed_experts(x, gates, experts, bias)
        sorted_gates = gates.flatten().index_select(0, routes.order)
        return linear.CpuExperts.apply(experts, x.contiguous(), sorted_gates, bias, *gate_up.tensors, *down.tensors)

    def frozen_grouped_linear(self, x: Tensor, weight: Tensor | QuantizedWeight, routes: SortedRoutes) -> Tensor:
        return FrozenMatmul.apply(x, linear.base_matmul, linear.base_matmul_backward, weight, routes.ends)

    def add_multi_lora(
        self, y: Tensor, x: Tensor, terms: MultiLoraTerms, mapping: LoraMapping, routes: SortedRoutes | None
    ) -> Tensor:
        return linear.add_multi_lora(y, x, terms, mapping, routes)

    def matmul(self, x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        return linear.base_matmul(x, weight)

    def matmul_backward(self, dy: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        return linear.base_matmul_backward(dy, weight)

    def target_logprobs(self, logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
        logits, logprobs = logits.contiguous(), logits.new_empty(len(logits))
        call("target_logprobs", logits, targets.contiguous(), logprobs, *logits.shape, with_gradient)
        return logprobs, logits

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if weight.requires_grad and torch.is_grad_enabled():
            return super().rms_norm(x, weight, eps)
        return rowwise.frozen_rms_norm(x.contiguous(), weight.contiguous(), eps)

    def apply_rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return RotaryFunction.apply(rowwise.rotate, x, cos.contiguous(), sin.contiguous())
        return rowwise.rotate(x, cos.contiguous(), sin.contiguous(), 1)

    def tree_attention(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None
    ) -> Tensor:
        tasks = sum(segment.parent is None for segment in segments) * k.shape[1]  # one per tree and KV head
        if k.shape != v.shape or tasks < torch.get_num_threads():
            return super().tree_attention(q, k, v, segments, scale, window)
        return attend(q, k, v, tree_paths(tuple(segments), q.device), scale, window)

    def cached_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: KVCacheMetadata, layer: int, scale: float, window: int | None
    ) -> Tensor:
        keys, values = write_kv_cache(k, v, cache, layer)
        paths = cache.memoize("paths", lambda: cached_paths(cache.prefills, cache.decodes))
        return attend(q, keys.transpose(0, 1), values.transpose(0, 1), paths, scale, window)
