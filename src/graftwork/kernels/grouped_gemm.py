"""The permutation that sorts an MoE layer's rows by expert, and the grouped GEMM over the sorted rows.

Shapes: T tokens, K experts per token, N = T * K routed rows, E experts.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.kernels.autograd import FrozenMatmul
from graftwork.kernels.quantization import QuantizedWeight

GroupedKernel = Literal["torch_mm", "loop"]

TILE_ROWS = 64
_ALIGNMENT_BYTES = 16  # torch's grouped GEMM needs rows of a multiple of this size


@dataclass(frozen=True)
class SortedRoutes:
    order: Tensor  # [N] for each sorted row, its index among the flattened (token, choice) pairs
    experts: Tensor  # [N] each sorted row's expert, ascending
    ends: Tensor  # [E] int32: where each expert's rows end
    top_k: int
    kernel: GroupedKernel  # how `grouped_linear` multiplies these rows

    @classmethod
    def sort(cls, topk_ids: Tensor, experts: int, kernel: GroupedKernel = "loop") -> Self:
        """`topk_ids` is [T, K]."""
        by_expert, order = topk_ids.flatten().sort(stable=True)
        ids = torch.arange(experts, device=topk_ids.device)
        ends = torch.searchsorted(by_expert, ids, right=True, out_int32=True)
        return cls(order, by_expert, ends, topk_ids.shape[1], kernel)

    @cached_property
    def tokens(self) -> Tensor:
        return self.order // self.top_k

    @cached_property
    def inverse_order(self) -> Tensor:
        rows = torch.arange(len(self.order), device=self.ends.device)
        return torch.empty_like(self.order).scatter_(0, self.order, rows)

    @cached_property
    def tiles(self) -> Tensor:
        """Split each expert's rows into tiles of TILE_ROWS: [tiles, 3] of (expert, first row, the expert's end).

        There are enough tiles for any routing, so the host never has to read the counts. Extra tiles are empty,
        with a first row that is not before the end, and may stand anywhere.
        """
        rows, counts = len(self.order), self.counts
        tile_counts = (counts + TILE_ROWS - 1) // TILE_ROWS
        tile_ends = tile_counts.cumsum(0)
        tile_ids = torch.arange(min(rows, rows // TILE_ROWS + len(counts)), device=counts.device)
        experts = torch.searchsorted(tile_ends, tile_ids, right=True).clamp(max=len(counts) - 1)
        first_rows = (self.ends - counts - (tile_ends - tile_counts) * TILE_ROWS)[experts] + tile_ids * TILE_ROWS
        return torch.stack([experts, first_rows, self.ends[experts]], dim=1)

    @cached_property
    def counts(self) -> Tensor:
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    @cached_property
    def sizes(self) -> list[int]:
        """The rows per expert as a list. On a GPU this synchronizes with the device."""
        return self.counts.tolist()

    def rows_of(self, experts: range) -> slice:
        start = sum(self.sizes[: experts.start])
        return slice(start, start + sum(self.sizes[experts.start : experts.stop]))

    def only(self, rows: slice) -> "SortedRoutes":
        """These sorted rows alone. Tokens then have fewer than `top_k` rows, which only the streamed kernels allow."""
        ends = self.ends.clamp(rows.start, rows.stop) - rows.start
        return SortedRoutes(self.order[rows], self.experts[rows], ends, self.top_k, self.kernel)


def grouped_linear(x: Tensor, weight: Tensor | QuantizedWeight, routes: SortedRoutes) -> Tensor:
    """Multiply each row of x [N, in] by its expert's weight in [E, out, in]. A weight [1, out, in] serves all rows."""
    if isinstance(weight, QuantizedWeight):  # the backward pass dequantizes it again, so no copy outlives its matmul
        return FrozenMatmul.apply(x, _quantized_grouped_mm, _quantized_grouped_mm_backward, weight, routes)
    if len(weight) == 1:
        return F.linear(x, weight[0])
    if routes.kernel == "loop":
        return torch.cat([F.linear(*pair) for pair in zip(x.split(routes.sizes), weight.unbind(), strict=True)])

    _, out_features, in_features = weight.shape
    pad_out, pad_in = (-size % (_ALIGNMENT_BYTES // x.element_size()) for size in (out_features, in_features))
    if pad_out or pad_in:
        x, weight = F.pad(x, (0, pad_in)), F.pad(weight, (0, pad_in, 0, pad_out))
    y = F.grouped_mm(x.contiguous(), weight.mT, offs=routes.ends)
    if y.requires_grad:
        y.register_hook(Tensor.contiguous)  # the backward kernel rejects broadcast and sliced gradients
    return y[:, :out_features] if pad_out else y


def _quantized_grouped_mm(x: Tensor, weight: QuantizedWeight, routes: SortedRoutes, transpose: bool = False) -> Tensor:
    if routes.kernel == "torch_mm" and not weight.slots:
        y = grouped_linear(x, weight.dequantize().mT if transpose else weight.dequantize(), routes)
        return y.clone() if y._is_view() else y  # autograd forbids in-place updates of a custom function's view
    y = x.new_empty(len(x), weight.shape[2 if transpose else 1])
    for expert, (rows, out) in enumerate(zip(x.split(routes.sizes), y.split(routes.sizes), strict=True)):
        if len(rows):
            torch.mm(rows, weight[expert] if transpose else weight[expert].T, out=out)
    return y


_quantized_grouped_mm_backward = partial(_quantized_grouped_mm, transpose=True)
