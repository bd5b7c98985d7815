"""The paged KV cache, under a memory budget.

A slot holds one token's K and V in every layer. A sequence is an array of slots, so sequences share a prefix by sharing
its slots, even where the prefix ends inside a page.

The state of recurrent layers is kept with its sequence and not here, but it counts against the same budget.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from graftwork.kernels.runtime import Runtime
from graftwork.models.protocol import ModelSpec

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
    def of(cls, spec: ModelSpec, runtime: Runtime, gib: float, tp: int) -> Self:
        values = sum(heads * width for shapes in spec.kv_cache_shapes(tp) for heads, width in shapes)
        page_bytes = PAGE_SIZE * max(1, values) * runtime.dtype.itemsize
        state_bytes = spec.recurrent_state_bytes(tp, runtime.dtype)
        return cls(int(gib * 2**30) // page_bytes, -(-state_bytes // page_bytes), page_bytes)

    @property
    def for_one_sample(self) -> int:
        """The pages left for a prompt and one completion, after the recurrent state of each."""
        return max(0, self.pages - 2 * self.state_pages)


class KVCache:
    """Pages are reference-counted. The tensors grow as pages are first used, up to the budget."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, gib: float, tp: int) -> None:
        self.capacity = CacheCapacity.of(spec, runtime, gib, tp)
        self.num_recurrent_states = 0
        self.layers = {
            layer: [torch.zeros(heads, 0, width, dtype=runtime.dtype, device=runtime.device) for heads, width in shapes]
            for layer, shapes in enumerate(() if spec.pads_rows else spec.kv_cache_shapes(tp))
        }
        # [slots, layers, top-k] the experts that each token went to
        self.routes = np.zeros((0, spec.num_layers, spec.top_k), np.int16) if spec.moe_layers else None
        self._ref_counts = np.zeros(0, np.int64)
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

    def reserve(self, pages: int) -> None:
        """Grows the cache tensors until at least `pages` free pages are allocated."""
        if pages > len(self._free):
            wanted = max(self.num_used_pages + pages, self.num_allocated_pages * 3 // 2)
            self._grow(min(wanted, self.num_used_pages + self.num_available_pages))

    def allocate(self, tokens: int) -> Slots:
        """Slots for `tokens` tokens on free pages, which get a reference count of 1."""
        count = pages_for(tokens)
        self.reserve(count)
        pages = np.array([self._free.pop() for _ in range(count)], np.int64)
        self._ref_counts[pages] = 1
        return (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).flatten()[:tokens]

    def retain(self, slots: Slots) -> None:
        self._ref_counts[np.unique(slots // PAGE_SIZE)] += 1

    def release(self, slots: Slots) -> None:
        pages = np.unique(slots // PAGE_SIZE)
        self._ref_counts[pages] -= 1
        self._free += pages[self._ref_counts[pages] == 0].tolist()

    def _grow(self, pages: int) -> None:
        added = pages - len(self._ref_counts)
        for tensors in self.layers.values():
            # Zeros, since padding reads slots that nothing wrote, and weight 0 times NaN is NaN.
            tensors[:] = [F.pad(tensor, (0, 0, 0, added * PAGE_SIZE)) for tensor in tensors]
        if self.routes is not None:
            self.routes = np.pad(self.routes, ((0, added * PAGE_SIZE), (0, 0), (0, 0)))
        self._free[:0] = range(pages - 1, len(self._ref_counts) - 1, -1)
        self._ref_counts = np.pad(self._ref_counts, (0, added))
