"""The routed experts that the device holds. All layers share one set of slots, and an expert may be in any of them.

An expert is read when it gets rows, into the slot of the one that has been needed least often. Among equals the most
recently used one goes: a pass visits the layers in order, so that is the one whose next use is furthest away. An
expert that has been read ahead and still awaits its use goes last of all.

Shapes: L layers, E experts of a layer on this rank, S slots.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.kernels.quantization import ExpertSlots
from graftwork.layers.base import QuantizableModule
from graftwork.offload.reader import PendingReads, WeightRead, WeightReader

_MEMORY = 32  # about so many of a layer's last visits decide how often its experts count as needed

ExpertIds = NDArray[np.int64]


class ExpertCache:
    """`layers` has each layer's projections by name. They must be alike in shape and format."""

    def __init__(
        self,
        layers: Sequence[Mapping[str, QuantizableModule]],
        num_slots: int,
        reader: WeightReader,
        device: torch.device,
    ) -> None:
        self._names, self._reader, self._device = [list(modules) for modules in layers], reader, device
        stored = [module.stored_parameters for module in layers[0].values()]
        self.num_slots, self.num_experts = num_slots, len(stored[0][0])
        self._tensors = [  # for each projection: its weights [S, out, in], or their codes and scales
            [torch.empty(num_slots, *part.shape[1:], dtype=part.dtype, device=device) for part in parts]
            for parts in stored
        ]
        self._slot_of = np.full((len(layers), self.num_experts), -1)
        self._frequency = np.ones(self._slot_of.shape)  # [L, E] the share of recent visits that needed the expert
        self._owner = np.full(num_slots, -1)  # [S] layer * E + expert
        self._last_use, self._clock = np.zeros(num_slots), 0
        self._awaits_use = np.zeros(num_slots, bool)
        self._pending: dict[int, PendingReads] = {}  # by slot
        self._table: tuple[int, ExpertSlots] | None = None  # the slots of the layer that last waited
        for layer, modules in enumerate(layers):
            for tensors, module in zip(self._tensors, modules.values(), strict=True):
                module.expert_cache = partial(self._lookup, layer, tensors)

    @property
    def holds_a_layer(self) -> bool:
        return self.num_slots >= self.num_experts

    def request(self, layer: int, experts: ExpertIds, keep: tuple[int, ExpertIds]) -> None:
        """Starts to read those of `experts` that are not here. The experts in `keep` stay, and must leave room."""
        self._clock += 1
        if len(missing := experts[self._slot_of[layer, experts] < 0]):
            slots = self._evict(len(missing), np.append(self._slot_of[layer, experts], self._slot_of[keep]))
            reads = [
                WeightRead(name, expert, [tensor[slot] for tensor in tensors])
                for expert, slot in zip(missing.tolist(), slots.tolist(), strict=True)
                for name, tensors in zip(self._names[layer], self._tensors, strict=True)
            ]
            self._pending.update(dict.fromkeys(slots.tolist(), self._reader.submit(reads)))
            self._owner[slots] = layer * self.num_experts + missing
            self._slot_of[layer, missing] = slots
            self._awaits_use[slots] = True
        self._last_use[self._slot_of[layer, experts]] = self._clock

    def wait(self, layer: int, experts: ExpertIds) -> None:
        """After this, the layer's projections can compute these experts, which must have been requested."""
        slots = self._slot_of[layer, experts].tolist()
        self._reader.wait({self._pending[slot]: None for slot in slots if slot in self._pending})
        for slot in slots:
            self._pending.pop(slot, None)
        self._awaits_use[slots] = False
        table = np.maximum(self._slot_of[layer], 0)
        self._table = layer, ExpertSlots(table.tolist(), torch.from_numpy(table).to(self._device, non_blocking=True))

    def count_visit(self, layer: int, was_needed: NDArray[np.bool_]) -> None:
        self._frequency[layer] += (was_needed - self._frequency[layer]) / _MEMORY
        self._awaits_use[self._owner // self.num_experts == layer] = False  # those that were guessed wrongly

    def _evict(self, count: int, kept_slots: ExpertIds) -> ExpertIds:
        frequency = np.where(self._owner < 0, -1, self._frequency.ravel()[self._owner] + self._awaits_use)
        frequency[kept_slots[kept_slots >= 0]] = np.inf
        threshold = np.partition(frequency, count - 1)[count - 1]
        assert threshold < np.inf, "the kept experts leave room"
        candidates = np.flatnonzero(frequency <= threshold)
        slots = candidates[np.lexsort((-self._last_use[candidates], frequency[candidates]))[:count]]
        owners = self._owner[slots]
        self._slot_of.ravel()[owners[owners >= 0]] = -1
        self._owner[slots] = -1
        return slots

    def _lookup(self, layer: int, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], ExpertSlots]:
        assert self._table and self._table[0] == layer, "a layer waits for its experts before it computes"
        return tensors, self._table[1]
