"""The operations that modules call, in PyTorch alone. A device's own kernels override them, and have these as twins."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.layout import CacheUse, DecodeBlock, Mix, Segment
from graftwork.ops.activation import Activation
from graftwork.ops.attention import tree_attention
from graftwork.ops.cached_attention import decode_attention, prefill_attention, write_cache
from graftwork.ops.compact import Compact, compact_linear, project, project_back
from graftwork.ops.grouped import Routes, grouped_linear
from graftwork.ops.low_rank import Adapted, LowRankTerm
from graftwork.ops.mixed import Updates, add_mixed_updates
from graftwork.ops.norm import rms_norm
from graftwork.ops.paths import Paths, prefill_paths
from graftwork.ops.rotary import rotate
from graftwork.ops.runtime import GroupedKernel
from graftwork.ops.streamed_experts import streamed_experts


class Kernels:
    decodes_in_place = False  # `decode_attention` is known to copy no keys

    def project(self, x: Tensor, projections: Sequence[Adapted]) -> Sequence[Tensor]:
        """Several projections of one input."""
        outputs = []
        for each in projections:
            weight = each.matrices
            outputs.append(y := F.linear(x, weight) if isinstance(weight, Tensor) else compact_linear(x, weight))
            for term in each.terms:
                # The scale goes on the rank-r product, the smallest tensor in both directions.
                y.addmm_(F.linear(term.drop(x), term.a) * term.scale, term.b.T)
        return outputs

    def project_activated(self, activation: Activation, gate: Tensor, up: Tensor, down: Adapted) -> Tensor:
        return self.project(activation(gate, up), [down])[0]

    def multiply(self, x: Tensor, weight: Tensor | Compact) -> Tensor:
        """`x @ weight.T`, outside autograd."""
        return project(x, weight)

    def multiply_back(self, dy: Tensor, weight: Tensor | Compact) -> Tensor:
        """`dy @ weight`, outside autograd."""
        return project_back(dy, weight)

    def score_rows(self, logits: Tensor, targets: Tensor, with_errors: bool) -> tuple[Tensor, Tensor]:
        """Each target's log-probability in fp32. With `with_errors`, also the probabilities minus the one-hot target.

        It may overwrite the logits.
        """
        scores = logits.float()
        picked = torch.log_softmax(scores, 1, out=scores).gather(1, targets[:, None])
        if with_errors:  # expm1 keeps the digits of a confident prediction
            scores.exp_().scatter_(1, targets[:, None], picked.expm1())
        return picked.squeeze(1), scores

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, weight, eps)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotate(x, cos, sin)

    def tree_attention(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], scale: float, window: int | None
    ) -> Tensor:
        return tree_attention(q, k, v, segments, scale, window)

    def cached_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: CacheUse, layer: int, scale: float, window: int | None
    ) -> Tensor:
        cached, outputs = write_cache(k, v, cache, layer), []
        prefilled, *decoded = (q[rows] for rows in cache.rows)
        if cache.prefills:
            paths = prefill_paths(cache)
            outputs.append(self.prefill_attention(prefilled, *cached, paths, scale, window))
        for queries, block in zip(decoded, cache.decodes, strict=True):
            outputs.append(self.decode_attention(queries, *cached, block, scale, window))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def prefill_attention(
        self, q: Tensor, keys: Tensor, values: Tensor, paths: Paths, scale: float, window: int | None
    ) -> Tensor:
        return prefill_attention(q, keys, values, paths, scale, window)

    def decode_attention(
        self, q: Tensor, keys: Tensor, values: Tensor, block: DecodeBlock, scale: float, window: int | None
    ) -> Tensor:
        return decode_attention(q, keys, values, block, scale, window)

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
        return streamed_experts(x, gates, routes, gate_up, down, activation, bias)

    def gather(self, x: Tensor, routes: Routes) -> Tensor:
        return routes.gather(x)

    def combine(self, rows: Tensor, gates: Tensor, routes: Routes) -> Tensor:
        return routes.combine(rows, gates)

    def add_grouped_update(
        self, y: Tensor, x: Tensor, term: LowRankTerm, routes: Routes, kernel: GroupedKernel
    ) -> Tensor:
        """Adds each expert's low-rank update to y, in place."""
        low = grouped_linear(term.drop(x), term.a, routes, kernel) * term.scale
        y[:, term.columns] += grouped_linear(low, term.b, routes, kernel)
        return y

    def grouped_frozen(self, x: Tensor, weight: Tensor | Compact, routes: Routes, kernel: GroupedKernel) -> Tensor:
        """As `grouped_linear`, for weights that get no gradient."""
        return grouped_linear(x, weight, routes, kernel)

    def add_mixed_updates(
        self, y: Tensor, x: Tensor, updates: Updates, mix: Mix, routes: Routes | None, kernel: GroupedKernel
    ) -> Tensor:
        """It may overwrite y."""
        return add_mixed_updates(y, x, updates, mix, routes, kernel)


PLAIN = Kernels()
