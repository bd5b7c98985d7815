"""Gives each unit of a batch to a data replica, such that all compute about as many tokens.

The choice is made from an *outline* of each unit: a few integers, which ranks can compute apart and exchange. Nothing
here reads the tokens of the whole batch. There are three steps.

1. The units are sorted by hashes of their prompts, so that those with a common prefix are neighbours.
2. Neighbours that share a prefix form a *group*, such as the samples of one prompt. Its prefix is computed once.
3. From the largest down, each group goes to the least loaded replica. A group that would overfill it is cut.

Every rank does this for the whole batch at every step, so only groups that may be cut get a Python loop.
"""

from bisect import bisect_right
from collections.abc import Sequence
from heapq import heapreplace
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.example import Example, LossUnit, examples_of
from graftwork.batch.packing import MIN_SAVED_TOKENS, Packer, tokens_saved

# The lengths of the prefixes that are hashed. They tell how much two prompts share, to within a third.
_PREFIX_LENGTHS = [round(32 * 1.5**power) for power in range(20)]
# The columns of an outline. The first two are the unit's `TokenCost`. A prefix longer than the prompt has the hash 0.
_ALONE, _FOLLOWING, _PROMPT_LENGTH, _PREFIX_HASHES = 0, 1, 2, 3
_PROMPT_HASH = _PREFIX_HASHES + len(_PREFIX_LENGTHS)

Integers = NDArray[np.int64]
Outlines = NDArray[np.uint32]  # [units, columns]


def outline(packer: Packer, units: Sequence[LossUnit]) -> Outlines:
    """A row for each unit, whose `following` cost is for the unit before it here."""
    rows, can_share = [], packer.share_prefixes and not packer.pads_rows
    for index, (unit, cost) in enumerate(zip(units, packer.costs(units), strict=True)):
        prompt = _prompt(examples_of(unit)[0]) if can_share and cost.alone else memoryview(b"")
        adapter_index = packer.adapter_indices[index] if packer.adapter_indices else 0
        rows.append([*cost, len(prompt), *_hash_prefixes(prompt, seed=adapter_index)])
    return np.array(rows, np.uint32).reshape(-1, _PROMPT_HASH + 1)


def assign_replicas(outlines: Outlines, replicas: int) -> Integers:
    """A replica for each unit. Units that share a prefix stay together, unless that would overfill their replica."""
    if not len(outlines):
        return np.zeros(0, np.int64)
    alone = outlines[:, _ALONE].astype(np.int64)
    savings = (alone - outlines[:, _FOLLOWING]).clip(min=0)  # the tokens that a unit shares with the one before it
    common = int(savings[1:].min(initial=alone[0]))  # such as a system prompt, which every replica computes once
    order, savings = _sort_by_prefix(outlines, savings, common)
    alone = alone[order]
    savings = np.minimum(savings, alone)
    costs = _GroupCosts(as_first=alone - common, following=alone - savings)
    owners = np.empty_like(order)
    owners[order] = _assign_groups(_group_starts(savings, common), costs, replicas)
    return owners


def _prompt(example: Example) -> memoryview:
    """The tokens before the first that is trained, or all of a document that is trained from its start."""
    weights = example.weights
    untrained = int((weights != 0).argmax()) // weights[0].size if weights.size else 0
    return np.ascontiguousarray(example.tokens[: untrained + 1] if untrained else example.tokens).data


def _hash_prefixes(prompt: memoryview, seed: int) -> list[int]:
    """The hash of each prefix in `_PREFIX_LENGTHS`, and then that of the whole prompt."""
    hashes, digest, done = [0] * len(_PREFIX_LENGTHS), seed, 0
    for level, length in enumerate(_PREFIX_LENGTHS[: bisect_right(_PREFIX_LENGTHS, len(prompt))]):
        digest = hashes[level] = crc32(prompt[done:length], digest)
        done = length
    return [*hashes, crc32(prompt[done:], digest)]


def _group_starts(savings: Integers, common: int) -> Integers:
    """A group starts at each unit that shares little more with the one before it than all units do."""
    return np.flatnonzero(np.append(True, savings[1:] < common + MIN_SAVED_TOKENS))


def _sort_by_prefix(outlines: Outlines, savings: Integers, common: int) -> tuple[Integers, Integers]:
    """An order in which units with a common prefix are neighbours, and the `savings` in that order.

    A group that came in one piece stays whole, and the savings within it are exact. Groups are sorted by the hashes of
    their first unit, from which that unit's saving is estimated.
    """
    starts = _group_starts(savings, common)
    lone, related = _split_off_lone_groups(outlines, starts, common)
    firsts = outlines.take(starts[related], 0)
    prompt_lengths = firsts[:, _PROMPT_LENGTH].astype(np.int64)
    levels = bisect_right(_PREFIX_LENGTHS, prompt_lengths.max(initial=0))  # the hashes of longer prefixes are all 0
    hashes = np.hstack([firsts[:, _PREFIX_HASHES : _PREFIX_HASHES + levels], firsts[:, _PROMPT_HASH:]])
    # Sorting each row as one byte string is faster than `np.lexsort`.
    by_hashes = hashes.view(f"S{hashes.itemsize * hashes.shape[1]}")[:, 0].argsort(kind="stable")
    shared = _estimate_shared_tokens(hashes.take(by_hashes, 0), prompt_lengths[by_hashes])

    group_order = np.append(related[by_hashes], lone)
    old_starts, counts = starts[group_order], np.diff(starts, append=len(savings))[group_order]
    new_starts = counts.cumsum() - counts
    order = np.arange(len(savings)) + (old_starts - new_starts).repeat(counts)  # each unit moves with its group
    savings = savings[order]
    savings[new_starts] = common
    savings[new_starts[1 : len(related)]] = tokens_saved(shared).clip(min=common)
    return order, savings


def _split_off_lone_groups(outlines: Outlines, starts: Integers, common: int) -> tuple[Integers, Integers]:
    """The groups that can join no other, and so need no sorting, and then the rest. Most rows of SFT are such.

    One hash tells them apart: that of the shortest prefix that saves enough to make a group.
    """
    level = tokens_saved(np.array(_PREFIX_LENGTHS)).searchsorted(common + MIN_SAVED_TOKENS)
    hashes = outlines[starts, _PREFIX_HASHES + level].astype(np.int64)
    order = _stable_argsort(hashes)
    is_repeat = np.diff(hashes[order], prepend=-1, append=-1) == 0
    is_related = is_repeat[1:] | is_repeat[:-1]
    return order[~is_related], order[is_related]


def _stable_argsort(values: Integers) -> Integers:
    """Several times as fast as NumPy's. The keys have no ties, which processors would break differently."""
    bits = len(values).bit_length()
    return np.sort(values << bits | np.arange(len(values))) & (1 << bits) - 1


def _estimate_shared_tokens(hashes: NDArray[np.uint32], prompt_lengths: Integers) -> Integers:
    """For each prompt but the first, the longest hashed prefix that it has in common with the one before."""
    is_equal = (hashes[1:] == hashes[:-1]) & (hashes[1:] != 0)
    is_same_prompt, equal_prefixes = is_equal[:, -1], is_equal.argmin(1)
    return np.where(is_same_prompt, prompt_lengths[1:], np.array([0, *_PREFIX_LENGTHS])[equal_prefixes])


class _GroupCosts:
    """The tokens that neighbours in a group cost a replica. The first of them also pays for the prefix they share."""

    def __init__(self, as_first: Integers, following: Integers) -> None:
        self.units = len(following)
        totals = np.append(0, following.cumsum())
        # The units from `start` to `end` cost `_totals[end] - _origins[start]`.
        self._totals, self._origins, self._middles = totals, totals[1:] - as_first, totals[:-1] + following // 2

    def between(self, start: Any, end: Any) -> Any:
        """The cost of the units from `start` to before `end`, which are two numbers or two arrays."""
        return self._totals[end] - self._origins[start]

    def cut(self, start: int, room: int) -> int:
        """The `end` whose cost is nearest to `room`, with at least one unit. It may lie past the end of the group."""
        return max(start + 1, int(self._middles.searchsorted(self._origins[start] + room, "right")))


def _assign_groups(starts: Integers, costs: _GroupCosts, replicas: int) -> Integers:
    """A replica for each unit. Groups go to the least loaded replica, from the largest down."""
    ends = np.append(starts[1:], costs.units)
    sizes = costs.between(starts, ends)
    by_size = _stable_argsort(-sizes)
    starts, ends, sizes = starts[by_size], ends[by_size], sizes[by_size]
    even_load = int(sizes.sum()) // replicas

    # A replica's key is `load * replicas + its number`, so the least key is that of the least loaded replica.
    heap = list(range(replicas))
    chosen_keys = np.full(costs.units, -1)  # at the first unit of each group, or of each piece of one that is cut
    # After the last group of several units nothing can be cut, which allows a faster way.
    num_looped = int(np.flatnonzero(ends - starts > 1).max(initial=-1)) + 1
    for start, end, size in zip(*(values[:num_looped].tolist() for values in (starts, ends, sizes)), strict=True):
        while end - start > 1 and (room := even_load - heap[0] // replicas) < size:
            if (cut := costs.cut(start, room)) >= end:
                break
            chosen_keys[start] = heapreplace(heap, heap[0] + int(costs.between(start, cut)) * replicas)
            start, size = cut, int(costs.between(cut, end))
        chosen_keys[start] = heapreplace(heap, heap[0] + size * replicas)
    chosen_keys[starts[num_looped:]] = _add_to_least_keys(np.array(heap), sizes[num_looped:] * replicas)

    piece_starts = np.flatnonzero(chosen_keys >= 0)
    return (chosen_keys[piece_starts] % replicas).repeat(np.diff(piece_starts, append=costs.units))


def _add_to_least_keys(keys: Integers, amounts: Integers) -> Integers:
    """Gives `[heapreplace(keys, keys[0] + amount) for amount in amounts]`, for up to `len(keys)` amounts at a time."""
    chosen, done = np.empty_like(amounts), 0
    while done < len(amounts):
        keys.sort()
        count = min(len(keys), len(amounts) - done)
        grown = keys[:count] + amounts[done : done + count]
        # A heap would give the sorted keys in turn, until one that has grown is less than the next.
        count = 1 + int(np.count_nonzero(keys[1:count] < np.minimum.accumulate(grown)[:-1]))
        chosen[done : done + count], keys[:count] = keys[:count], grown[:count]
        done += count
    return chosen
