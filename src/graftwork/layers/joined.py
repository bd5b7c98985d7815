"""Projections of one input, such as Q, K and V, whose weights lie side by side so that one matmul computes them all.

Each projection keeps its own parameters and their names. They are row ranges of one tensor, so nothing is stored twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext
from graftwork.kernels.lora import ProjectionOperands
from graftwork.kernels.quantization import QuantizedWeight
from graftwork.layers.linear import Linear, project
from graftwork.lora.weights import WHOLE, LoraLayer

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]  # gives an empty tensor of a shape and a dtype


class JoinedLinears:
    """A module keeps this under the name `joined`, and remains the owner of the projections."""

    def __init__(self, *linears: Linear) -> None:
        self.linears = linears
        self.weight: Tensor | QuantizedWeight | None = None  # until `join_weights`

    def __call__(self, x: Tensor, lora: LoraContext) -> list[Tensor]:
        return project(x, lora, *self.linears, joined=self._operands(lora, x.dtype))

    def lora_layers(self, adapter: str | None) -> list[LoraLayer | None]:
        return [linear.lora_layers(adapter).get(WHOLE) for linear in self.linears]

    def join_weights(self, dtype: torch.dtype, allocate: Allocate | None) -> None:
        """Trained weights, which are cast as they are used, and weights of different formats stay apart."""
        first = self.linears[0]
        if any((linear.codec, linear.storage_kinds) != (first.codec, first.storage_kinds) for linear in self.linears):
            return
        stored = list(zip(*(linear.stored_parameters for linear in self.linears), strict=True))
        if any(part.requires_grad or (not first.codec and part.dtype != dtype) for part in stored[0]):
            return
        values, *scales = (_share_memory(parts, allocate) for parts in stored)
        weight = first.read_weight(dtype)
        self.weight = values if isinstance(weight, Tensor) else replace(weight, values=values, scales=scales[0])

    def _operands(self, lora: LoraContext, dtype: torch.dtype) -> ProjectionOperands | None:
        if self.weight is None or self.weight.dtype != dtype:
            return None
        if any(linear.copy_layers(lora.adapter) for linear in self.linears):
            return None
        layer = next(filter(None, self.lora_layers(lora.adapter)), None)
        if layer is None:
            return ProjectionOperands(self.weight)
        return ProjectionOperands(self.weight, [layer.joined_term]) if layer.joined_term else None


def _share_memory(parts: Sequence[nn.Parameter], allocate: Allocate | None) -> Tensor:
    heights = [len(part) for part in parts]
    joined = allocate((sum(heights), parts[0].shape[1]), parts[0].dtype) if allocate else torch.cat(list(parts))
    for part, rows in zip(parts, joined.split(heights), strict=True):
        part.data = rows
    return joined


def joined_linears(root: nn.Module) -> list[JoinedLinears]:
    return [joined for module in root.modules() if isinstance(joined := vars(module).get("joined"), JoinedLinears)]


def join_weights(root: nn.Module, dtype: torch.dtype, allocate: Allocate | None = None) -> None:
    """Join the allocated weights under `root`, if its kernels gain by that. FSDP's weights cannot be joined.

    With `allocate`, they move into its memory, and lose their values.
    """
    for joined in joined_linears(root):
        if joined.weight is None and joined.linears[0].kernels.fuses_projections:
            joined.join_weights(dtype, allocate)
