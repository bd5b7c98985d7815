"""The compiled kernels in the place of PyTorch's, wherever they cover the case."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.batch.layout import CacheUse, Mix, Segment
from graftwork.ops.activation import SWIGLU, Activation
from graftwork.ops.cached_attention import write_cache
from graftwork.ops.compact import Compact
from graftwork.ops.cpu import mixed, products, projection, rowwise
from graftwork.ops.cpu.attention import attend
from graftwork.ops.cpu.library import call
from graftwork.ops.grouped import Routes
from graftwork.ops.kernels import Kernels
from graftwork.ops.low_rank import Adapted
from graftwork.ops.mixed import Updates
from graftwork.ops.paths import cached_paths, tree_paths
from graftwork.ops.runtime import GroupedKernel


class CpuKernels(Kernels):
    """For fp32 alone."""

    def project(self, x: Tensor, projections: Sequence[Adapted]) -> Sequence[Tensor]:
        if x.ndim != 2 or any(each.drops for each in projections):
            return super().project(x, projections)
        return projection.project(x, projections)

    def project_activated(self, activation: Activation, gate: Tensor, up: Tensor, down: Adapted) -> Tensor:
        if activation != SWIGLU or down.drops:
            return super().project_activated(activation, gate, up, down)
        return projection.project_swiglu(gate, up, down)

    def streamed_experts(
        self,
        x: Tensor,
        gates: Tensor,
        routes: Routes,
        gate_up: Adapted,
        down: Adapted,
        activation: Activation,
        bias: Tensor | None = None,
    ) -> Tensor:
        is_covered = not any(each.drops or each.trains_weight for each in (gate_up, down))
        run = projection.experts if is_covered else super().streamed_experts
        return run(x, gates, routes, gate_up, down, activation, bias)

    def grouped_frozen(self, x: Tensor, weight: Tensor | Compact, routes: Routes, kernel: GroupedKernel) -> Tensor:
        return mixed.GroupedFrozen.apply(x, weight, routes)

    def add_mixed_updates(
        self, y: Tensor, x: Tensor, updates: Updates, mix: Mix, routes: Routes | None, kernel: GroupedKernel
    ) -> Tensor:
        return mixed.add_updates(y, x, updates, mix, routes)

    def multiply(self, x: Tensor, weight: Tensor | Compact) -> Tensor:
        return projection.project(x, [Adapted.of(weight)])[0]

    def multiply_back(self, dy: Tensor, weight: Tensor | Compact) -> Tensor:
        dx = dy.new_empty(len(dy), weight.shape[1])
        products.backward(None, [Adapted.of(weight)], [], [products.Rows(dy)], products.Rows(dx))
        return dx

    def score_rows(self, logits: Tensor, targets: Tensor, with_errors: bool) -> tuple[Tensor, Tensor]:
        logits, logprobs = logits.contiguous(), logits.new_empty(len(logits))
        call("score_rows", logits, targets.contiguous(), logprobs, *logits.shape, with_errors)
        return logprobs, logits

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if weight.requires_grad and torch.is_grad_enabled():
            return super().rms_norm(x, weight, eps)
        return rowwise.rms_norm(x.contiguous(), weight.contiguous(), eps)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rowwise.rotate(x.contiguous(), cos.contiguous(), sin.contiguous(), 1.0)

    def tree_attention(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None
    ) -> Tensor:
        trees = sum(each.parent is None for each in segments)
        if k.shape != v.shape or trees * k.shape[1] < torch.get_num_threads():  # or else threads would idle
            return super().tree_attention(q, k, v, segments, scale, window)
        return attend(q, k, v, tree_paths(tuple(segments), q.device), scale, window)

    def cached_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: CacheUse, layer: int, scale: float, window: int | None
    ) -> Tensor:
        keys, values = write_cache(k, v, cache, layer)
        paths = cache.shared("paths", lambda: cached_paths(cache.prefills, cache.decodes))
        return attend(q, keys.transpose(0, 1), values.transpose(0, 1), paths, scale, window)
