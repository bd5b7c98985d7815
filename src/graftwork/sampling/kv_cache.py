"""The paged KV cache, under a memory budget.

A slot holds one token's K and V in every layer of this pipeline stage. A sequence is an array of slots, so sequences
share a prefix by sharing its slots, even where the prefix ends inside a page.

The state of recurrent layers is kept with its sequence and not here, but it counts against the same budget.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from graftwork.kernels.runtime import Runtime
from graftwork.models.partition import stage_specs
from graftwork.models.protocol import CausalLM, ModelSpec

PAGE_SIZE = 16  # slots

Slots = NDArray[np.int64]


def no_slots() -> Slots:
    return np.zeros(0, np.int64)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class CacheCapacity(NamedTuple):
    pages: int
    state_pages: int  # one sequence's recurrent state counts as this many pages
    page_bytes: int

    @classmethod
    def of(cls, spec: ModelSpec, runtime: Runtime, gib: float, tp: int, pp: int = 1) -> Self:
        """All pipeline stages count alike, so a page and a state count as much as on the stage where they take most."""
        stages = stage_specs(spec, pp)
        values = max(sum(heads * width for layer in s.kv_cache_shapes(tp) for heads, width in layer) for s in stages)
        page_bytes = PAGE_SIZE * max(1, values) * runtime.dtype.itemsize
        state_bytes = max(stage.recurrent_state_bytes(tp, runtime.dtype) for stage in stages)
        return cls(int(gib * 2**30) // page_bytes, -(-state_bytes // page_bytes), page_bytes)

    @property
    def for_one_sample(self) -> int:
        """The pages left for a prompt and one completion, after the recurrent state of each."""
        return max(0, self.pages - 2 * self.state_pages)


class KVCache:
    """Pages are reference-counted. The tensors grow as pages are first used, up to the budget.

    A page is pinned while a sequence refers to it. One that only the prefix cache refers to can be had by eviction.
    """

    def __init__(self, model: CausalLM, gib: float) -> None:
        spec, runtime, mesh = model.spec, model.runtime, model.mesh
        self.capacity = CacheCapacity.of(spec, runtime, gib, mesh.tp.size, mesh.pp.size)
        self.num_pinned_pages = 0
        self.num_recurrent_states = 0
        self.num_cached_states = 0  # those of the recurrent states that the prefix cache holds
        self.layers = {
            layer: [torch.zeros(heads, 0, width, dtype=runtime.dtype, device=runtime.device) for heads, width in shapes]
            for layer, shapes in enumerate(() if spec.pads_rows else spec.kv_cache_shapes(mesh.tp.size))
            if mesh.pp.size == 1 or layer in model.stage
        }
        # [slots, layers, top-k] the experts that each token went to. The last stage keeps those of all stages.
        has_routes = spec.moe_layers and mesh.is_last_stage
        self.routes = np.zeros((0, spec.num_layers, spec.top_k), np.int16) if has_routes else None
        self._ref_counts = np.zeros(0, np.int64)
        self._pin_counts = np.zeros(0, np.int64)
        self._free: list[int] = []

    @property
    def num_allocated_pages(self) -> int:
        return len(self._ref_counts)

    @property
    def num_used_pages(self) -> int:
        return len(self._ref_counts) - len(self._free)

    @property
    def num_available_pages(self) -> int:
        return self.capacity.pages - self.num_used_pages - self.num_recurrent_states * self.capacity.state_pages

    @property
    def num_obtainable_pages(self) -> int:
        """Those that would be available with the prefix cache empty."""
        pinned_states = self.num_recurrent_states - self.num_cached_states
        return self.capacity.pages - self.num_pinned_pages - pinned_states * self.capacity.state_pages

    @property
    def has_room_for_state(self) -> bool:
        """The tensors never shrink, so a state cannot take the place of a page that is allocated and free."""
        state_pages = (self.num_recurrent_states + 1) * self.capacity.state_pages
        return self.num_allocated_pages + state_pages <= self.capacity.pages

    def reserve(self, pages: int) -> None:
        """Grows the cache tensors until at least `pages` free pages are allocated, or the budget is reached."""
        if pages > len(self._free):
            wanted = max(self.num_used_pages + pages, self.num_allocated_pages * 3 // 2)
            if (allowed := min(wanted, self.num_used_pages + self.num_available_pages)) > self.num_allocated_pages:
                self._grow(allowed)

    def allocate(self, tokens: int) -> Slots:
        """Slots for `tokens` tokens on free pages, which are then pinned."""
        count = pages_for(tokens)
        self.reserve(count)
        pages = np.array([self._free.pop() for _ in range(count)], np.int64)
        self._ref_counts[pages] = self._pin_counts[pages] = 1
        self.num_pinned_pages += count
        return (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).flatten()[:tokens]

    def retain(self, slots: Slots, *, pin: bool = True) -> None:
        pages = np.unique(slots // PAGE_SIZE)
        self._ref_counts[pages] += 1
        if pin:
            self._pin_counts[pages] += 1
            self.num_pinned_pages += int((self._pin_counts[pages] == 1).sum())

    def release(self, slots: Slots, *, pin: bool = True) -> None:
        """`pin` is as it was for `retain`."""
        pages = np.unique(slots // PAGE_SIZE)
        self._ref_counts[pages] -= 1
        self._free += pages[self._ref_counts[pages] == 0].tolist()
        if pin:
            self._pin_counts[pages] -= 1
            self.num_pinned_pages -= int((self._pin_counts[pages] == 0).sum())

    def _grow(self, pages: int) -> None:
        added = pages - len(self._ref_counts)
        for tensors in self.layers.values():
            # Zeros, since padding reads slots that nothing wrote, and weight 0 times NaN is NaN.
            tensors[:] = [F.pad(tensor, (0, 0, 0, added * PAGE_SIZE)) for tensor in tensors]
        if self.routes is not None:
            self.routes = np.pad(self.routes, ((0, added * PAGE_SIZE), (0, 0), (0, 0)))
        self._free[:0] = range(pages - 1, len(self._ref_counts) - 1, -1)
        self._ref_counts, self._pin_counts = np.pad(self._ref_counts, (0, added)), np.pad(self._pin_counts, (0, added))
