"""Two buffers in which the streamed layers take turns: one layer computes while the next is read.

They hold all of a layer's projections but the routed experts. A layer always uses the same buffer, so its parameters
are plain views of it, and the kernels need no case for them.
"""

from collections.abc import Mapping

import torch
from torch import nn

from graftwork.layers.base import QuantizableModule
from graftwork.layers.joined import join_weights
from graftwork.offload.arena import Arena, arena_bytes
from graftwork.offload.reader import PendingReads, WeightRead, WeightReader

NUM_BUFFERS = 2

LayerModules = Mapping[str, QuantizableModule]  # by their Hugging Face names


class LayerBuffers:
    def __init__(
        self,
        layers: Mapping[int, tuple[nn.Module, LayerModules]],
        reader: WeightReader,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._reader = reader
        self._buffer_of = {index: turn % NUM_BUFFERS for turn, index in enumerate(sorted(layers))}
        self._held: dict[int, int] = {}  # buffer -> the layer that it holds, or that is being read into it
        self._pending: dict[int, PendingReads] = {}  # by buffer
        self._reads: dict[int, list[WeightRead]] = {}
        size = max((arena_bytes(_stored(modules)) for _, modules in layers.values()), default=0)
        buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in set(self._buffer_of.values())]
        for index, (layer, modules) in layers.items():
            arena = Arena(buffers[self._buffer_of[index]])
            placeholders = {parameter: parameter.data_ptr() for parameter in _stored(modules)}
            join_weights(layer, dtype, arena.take)
            for parameter, address in placeholders.items():
                if parameter.data_ptr() == address:  # it has not been joined with others
                    parameter.data = arena.take(parameter.shape, parameter.dtype)
            self._reads[index] = [read for name, module in modules.items() for read in _reads_of(name, module)]

    def enter(self, index: int, is_backward: bool) -> None:
        """Waits for this layer's weights, and starts to read those of the next streamed layer in that direction."""
        if index in self._reads:
            self._request(index)
        later = (other for other in self._reads if (other < index if is_backward else other > index))
        if (following := (max if is_backward else min)(later, default=None)) is not None:
            self._request(following)
        if index in self._reads and (buffer := self._buffer_of[index]) in self._pending:
            self._reader.wait([self._pending[buffer]])
            del self._pending[buffer]  # only now, since the wait may be interrupted

    def _request(self, index: int) -> None:
        buffer = self._buffer_of[index]
        if self._held.get(buffer) != index:
            self._held.pop(buffer, None)  # Ctrl-C may come at any line
            self._pending[buffer] = self._reader.submit(self._reads[index])
            self._held[buffer] = index


def _stored(modules: LayerModules) -> list[nn.Parameter]:
    return [parameter for module in modules.values() for parameter in module.stored_parameters]


def _reads_of(name: str, module: QuantizableModule) -> list[WeightRead]:
    """A stack of shared experts is read one by one, as every stack is."""
    targets = [parameter.data for parameter in module.stored_parameters]
    if targets[0].ndim == 2:
        return [WeightRead(name, None, targets)]
    return [WeightRead(name, expert, parts) for expert, parts in enumerate(zip(*targets, strict=True))]
