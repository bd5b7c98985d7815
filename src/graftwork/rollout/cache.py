"""The key/value cache: pages of slots under a memory budget, and an index of the prefixes that they hold.

A slot holds all that one token leaves behind, in every layer. A sequence is an array of slots, so sequences share
a prefix by sharing its slots, also where it ends inside a page.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from graftwork.models.spec import DecoderSpec
from graftwork.ops.runtime import Runtime

PAGE = 16  # slots

Slots = NDArray[np.int64]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def page_budget(spec: DecoderSpec, runtime: Runtime, gib: float, tp: int) -> int:
    numbers = sum(heads * width for layer in spec.layers for heads, width in layer.mixer.cached(tp))
    return int(gib * 2**30) // (PAGE * numbers * runtime.dtype.itemsize)


class PagedCache:
    """Pages are counted by their holders. The tensors grow as pages are first used, up to the budget."""

    def __init__(self, spec: DecoderSpec, runtime: Runtime, gib: float, tp: int) -> None:
        self.budget = page_budget(spec, runtime, gib, tp)
        self.layers = {
            index: [torch.zeros(h, 0, w, dtype=runtime.dtype, device=runtime.device) for h, w in layer.mixer.cached(tp)]
            for index, layer in enumerate(spec.layers)
        }
        # [slots, layers, top-k] the experts that each token went to
        self.routes = np.zeros((0, len(spec.layers), spec.moe.top_k), np.int16) if spec.moe else None
        self._holders = np.zeros(0, np.int64)
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free)

    def take(self, tokens: int) -> Slots:
        """Slots on new pages, held once."""
        count = pages_for(tokens)
        if count > len(self._free):
            self._grow(min(self.budget, max(self.used + count, len(self._holders) * 3 // 2)))
        pages = np.array([self._free.pop() for _ in range(count)], np.int64)
        self._holders[pages] = 1
        return (pages[:, None] * PAGE + np.arange(PAGE)).flatten()[:tokens]

    def hold(self, slots: Slots) -> None:
        self._holders[np.unique(slots // PAGE)] += 1

    def release(self, slots: Slots) -> None:
        pages = np.unique(slots // PAGE)
        self._holders[pages] -= 1
        self._free += pages[self._holders[pages] == 0].tolist()

    def _grow(self, pages: int) -> None:
        added = pages - len(self._holders)
        for tensors in self.layers.values():
            # Zeros, since padding reads slots that nothing wrote, and weight 0 times NaN is NaN.
            tensors[:] = [F.pad(tensor, (0, 0, 0, added * PAGE)) for tensor in tensors]
        if self.routes is not None:
            self.routes = np.pad(self.routes, ((0, added * PAGE), (0, 0), (0, 0)))
        self._free[:0] = range(pages - 1, len(self._holders) - 1, -1)
        self._holders = np.pad(self._holders, (0, added))


class PrefixIndex:
    """Finds the slots of a prefix, a block of tokens at a time. A key covers the weights' version, so that keys and
    values computed before an update are never found after it."""

    def __init__(self, cache: PagedCache) -> None:
        self._cache = cache
        self._blocks: OrderedDict[bytes, Slots] = OrderedDict()  # least recently used first

    def find(self, version: Hashable, tokens: Sequence[int]) -> Slots:
        found = [np.zeros(0, np.int64)]
        for key in _block_keys(version, tokens):
            if key not in self._blocks:
                break
            self._blocks.move_to_end(key)
            found.append(self._blocks[key])
        return np.concatenate(found)

    def add(self, version: Hashable, tokens: Sequence[int], slots: Slots) -> list[bytes]:
        """Holds the blocks that were not yet known, and returns their keys."""
        added = []
        for block, key in enumerate(_block_keys(version, tokens)):
            if key not in self._blocks:
                self._blocks[key] = slots[block * PAGE : (block + 1) * PAGE]
                self._cache.hold(self._blocks[key])
                added.append(key)
        return added

    def drop(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if key in self._blocks:
                self._cache.release(self._blocks.pop(key))

    def evict(self) -> bool:
        """Drops the block unused for longest. False if there is none."""
        oldest = next(iter(self._blocks), None)
        self.drop([] if oldest is None else [oldest])
        return oldest is not None


def _block_keys(version: Hashable, tokens: Sequence[int]) -> Iterator[bytes]:
    chain, ids = hashlib.sha256(repr(version).encode()), np.asarray(tokens, np.int64)
    for end in range(PAGE, len(ids) + 1, PAGE):
        chain.update(ids[end - PAGE : end].tobytes())
        yield chain.digest()
