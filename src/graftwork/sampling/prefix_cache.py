"""Prefix caching: finds the KV cache slots of a prompt's prefix that an earlier sequence has computed.

Every key includes the version of the weights, so that nothing computed before an update is found after it.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftwork.batch.forward_batch import RecurrentState
from graftwork.sampling.kv_cache import PAGE_SIZE, KVCache, Slots, no_slots

_REPLY_START_TOKENS = 16  # covers the tokens with which a chat template opens a reply and its reasoning
_MIN_STOP_DISTANCE = 32  # a state is large, and is not kept to save fewer tokens than these


class CachedPrefix(NamedTuple):
    slots: Slots
    recurrent_state: RecurrentState  # after the prefix's last token


def no_prefix() -> CachedPrefix:
    return CachedPrefix(no_slots(), {})


class BlockPrefixCache:
    """For attention-only models, which can resume at any token. Prefixes are matched in blocks of PAGE_SIZE."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._blocks: OrderedDict[bytes, Slots] = OrderedDict()  # least recently used first
        self._versions: dict[bytes, Hashable] = {}

    def versions(self) -> Iterable[tuple[bytes, Hashable]]:
        return self._versions.items()

    def find(self, version: Hashable, tokens: Sequence[int]) -> CachedPrefix:
        keys = list(takewhile(self._blocks.__contains__, _block_keys(version, tokens)))
        self._touch(keys)
        return CachedPrefix(np.concatenate([no_slots(), *(self._blocks[key] for key in keys)]), {})

    def add(self, version: Hashable, tokens: Sequence[int], slots: Slots, state: RecurrentState | None) -> list[bytes]:
        """Retains the blocks that were not yet cached, and returns their keys."""
        keys, added = list(_block_keys(version, tokens)), []
        for block, key in enumerate(keys):
            if key not in self._blocks:
                self._blocks[key] = slots[block * PAGE_SIZE : (block + 1) * PAGE_SIZE].copy()
                self._cache.retain(self._blocks[key], pin=False)
                self._versions[key] = version
                added.append(key)
        self._touch(keys)
        return added

    def state_stops(self, version: Hashable, tokens: Sequence[int], start: int) -> list[int]:
        return []

    def drop(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if key in self._blocks:
                self._cache.release(self._blocks.pop(key), pin=False)
                del self._versions[key]

    def evict(self) -> bool:
        """Drops the least recently used block. False if there is none."""
        oldest = list(islice(self._blocks, 1))
        self.drop(oldest)
        return bool(oldest)

    def _touch(self, keys: list[bytes]) -> None:
        """A block is of no use without those before it, so a prefix is evicted from its end."""
        for key in reversed(keys):
            self._blocks.move_to_end(key)


class _Checkpoint(NamedTuple):
    version: Hashable
    tokens: NDArray[np.int64]
    prefix: CachedPrefix


class RecurrentPrefixCache:
    """For recurrent models, which can resume only where a state was kept: at a sample's end, or at a `state_stop`."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._checkpoints: OrderedDict[bytes, _Checkpoint] = OrderedDict()  # least recently used first

    def versions(self) -> Iterable[tuple[bytes, Hashable]]:
        return ((key, kept.version) for key, kept in self._checkpoints.items())

    def find(self, version: Hashable, tokens: Sequence[int]) -> CachedPrefix:
        ids = np.asarray(tokens, np.int64)
        lengths = {len(kept.tokens) for kept in self._checkpoints.values() if len(kept.tokens) <= len(ids)}
        for length in sorted(lengths, reverse=True):
            if (key := _key(version, ids[:length])) in self._checkpoints:
                self._checkpoints.move_to_end(key)
                return self._checkpoints[key].prefix
        return no_prefix()

    def add(self, version: Hashable, tokens: Sequence[int], slots: Slots, state: RecurrentState | None) -> list[bytes]:
        """`state` is None for a prompt that is not yet prefilled, which cannot be cached."""
        if state is None or (key := _key(version, ids := np.asarray(tokens, np.int64))) in self._checkpoints:
            return []
        while not self._cache.has_room_for_state and self.evict():
            pass
        # The state is copied, since its tensors are views that would keep the whole batch's states alive.
        copied = {layer: tuple(map(Tensor.clone, tensors)) for layer, tensors in state.items()}
        self._checkpoints[key] = _Checkpoint(version, ids, CachedPrefix(slots, copied))
        self._cache.retain(slots, pin=False)
        self._cache.num_recurrent_states += 1
        self._cache.num_cached_states += 1
        return [key]

    def state_stops(self, version: Hashable, tokens: Sequence[int], start: int) -> list[int]:
        """The lengths past `start` at which a prompt's state is worth keeping.

        One is where it parts from an earlier prompt, as after a system prompt. The other is shortly before its end,
        since the next turn may render the start of the reply otherwise.
        """
        ids, end = np.asarray(tokens, np.int64), len(tokens) - _REPLY_START_TOKENS
        earlier = (kept.tokens for kept in self._checkpoints.values() if kept.version == version)
        shared = max((_common_length(ids, other) for other in earlier), default=0)
        stops = [start]
        for length in (min(shared, end), end):
            if length >= stops[-1] + _MIN_STOP_DISTANCE:
                stops.append(length)
        return stops[1:]

    def drop(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._cache.release(self._checkpoints.pop(key).prefix.slots, pin=False)
            self._cache.num_recurrent_states -= 1
            self._cache.num_cached_states -= 1

    def evict(self) -> bool:
        oldest = list(islice(self._checkpoints, 1))
        self.drop(oldest)
        return bool(oldest)


def _common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] == second[:length], False).argmin())


def _key(version: Hashable, tokens: NDArray[np.int64]) -> bytes:
    return hashlib.sha256(repr(version).encode() + tokens.tobytes()).digest()


def _block_keys(version: Hashable, tokens: Sequence[int]) -> Iterator[bytes]:
    chain, ids = hashlib.sha256(repr(version).encode()), np.asarray(tokens, np.int64)
    for end in range(PAGE_SIZE, len(ids) + 1, PAGE_SIZE):
        chain.update(ids[end - PAGE_SIZE : end].tobytes())
        yield chain.digest()
