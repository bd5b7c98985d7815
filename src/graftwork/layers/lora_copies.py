"""An adapter's matrices in the compute dtype, cast once for each update instead of once for each use.

The copies are allocated once and rewritten in place, because CUDA graphs hold their addresses.
"""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from graftwork.kernels.lora import LoraTerm
from graftwork.layers.joined import JoinedLinears, joined_linears
from graftwork.layers.linear import Projection
from graftwork.lora.weights import LoraLayer


class LoraCopies:
    """A plain projection's copy of B includes the scale. The experts' kernels apply theirs at no cost."""

    def __init__(self, root: nn.Module, adapter: str, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._version: Hashable = None
        self._copies: dict[LoraLayer, LoraTerm] = {}
        self._joined: dict[LoraLayer, LoraTerm] = {}
        self._blocks: list[tuple[Tensor, Tensor]] = []  # a block of a joined B, and the copy that it repeats
        for joined in joined_linears(root):
            if joined.weight is not None:
                self._allocate_joined(joined, adapter)
        for projection in (module for module in root.modules() if isinstance(module, Projection)):
            for layer in projection.lora_layers(adapter).values():
                if layer not in self._copies and not layer.on_device:
                    self._allocate(layer, torch.empty_like(layer.a, dtype=dtype))

    @property
    def tensors(self) -> list[Tensor]:
        return [matrix for term in (*self._copies.values(), *self._joined.values()) for matrix in (term.a, term.b)]

    @torch.no_grad()
    def refresh(self, version: Hashable) -> None:
        if not self._copies or (version is not None and version == self._version):
            return
        layers, terms = list(self._copies), list(self._copies.values())
        b_sources: dict[LoraLayer, Tensor] = {layer: layer.b for layer in layers}
        if scaled := [layer for layer, term in self._copies.items() if term.scale != layer.scale]:
            products = torch._foreach_mul([layer.b for layer in scaled], [layer.scale for layer in scaled])
            b_sources.update(zip(scaled, products, strict=True))  # in fp32, so that B is rounded once
        torch._foreach_copy_([term.a for term in terms], [layer.a for layer in layers])
        torch._foreach_copy_([term.b for term in terms], list(b_sources.values()))
        for block, b in self._blocks:  # one strided tensor would send a whole foreach call down its slow path
            block.copy_(b)
        # Only now do the layers get them, so that running out of memory above leaves the adapter working.
        for layer, term in self._copies.items():
            layer.copies, layer.joined_term = term, self._joined.get(layer)
        self._version = version

    def _allocate(self, layer: LoraLayer, a: Tensor) -> Tensor:
        b = torch.empty_like(layer.b, dtype=self._dtype)
        self._copies[layer] = LoraTerm(a, b, 1.0 if b.ndim == 2 else layer.scale, slice(None), None)
        return b

    def _allocate_joined(self, joined: JoinedLinears, adapter: str) -> None:
        """The layers' A's are stacked, and their B's lie along the diagonal of a matrix that is otherwise zero."""
        by_linear = joined.lora_layers(adapter)
        layers = [layer for layer in by_linear if layer]
        if not layers:
            return
        ranks = [len(layer.a) if layer else 0 for layer in by_linear]
        widths = [linear.shard.region.local_shape[0] for linear in joined.linears]
        a = layers[0].a.new_empty(sum(ranks), layers[0].a.shape[1], dtype=self._dtype)
        b = a.new_zeros(sum(widths), sum(ranks))
        for index, (layer, own_a, rows) in enumerate(zip(by_linear, a.split(ranks), b.split(widths), strict=True)):
            if layer:
                self._blocks.append((rows.split(ranks, dim=1)[index], self._allocate(layer, own_a)))
        self._joined[layers[0]] = LoraTerm(a, b, 1.0, slice(0, len(b)), None)
