"""Gives each unit of a batch to a data replica, such that all compute about as many tokens.

The choice is made from an *outline* of each unit: a few integers, which ranks can compute apart and exchange. Nothing
here reads the tokens of the whole batch.
"""

from bisect import bisect_right
from collections.abc import Sequence
from heapq import heapreplace
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.example import Example, LossUnit, examples_of
from graftwork.batch.packing import MIN_SAVED_TOKENS, Packer, tokens_saved

# The lengths of the prefixes that are hashed. They tell how much two prompts share, to within a third.
_DEPTHS = [round(32 * 1.5**power) for power in range(20)]
# An outline has a unit's `TokenCost`, the length of its prompt, and the hashes of those prefixes and of the prompt.
_ALONE, _FOLLOWING, _PROMPT, _HASHES = 0, 1, 2, 3
_WIDTH = _HASHES + len(_DEPTHS) + 1

Integers = NDArray[np.int64]


def outline(packer: Packer, units: Sequence[LossUnit]) -> NDArray[np.uint32]:
    """A row for each unit, whose `following` cost is for the unit before it here."""
    rows, shares = [], packer.share_prefixes and not packer.pads_rows
    for index, (unit, cost) in enumerate(zip(units, packer.costs(units), strict=True)):
        prompt = _prompt(examples_of(unit)[0]) if shares and cost.alone else memoryview(b"")
        digest = packer.adapter_indices[index] if packer.adapter_indices else 0
        hashes, done = [0] * len(_DEPTHS), 0
        for level, depth in enumerate(_DEPTHS[: bisect_right(_DEPTHS, len(prompt))]):
            digest = hashes[level] = crc32(prompt[done:depth], digest)
            done = depth
        rows.append([*cost, len(prompt), *hashes, crc32(prompt[done:], digest)])
    return np.array(rows, np.uint32).reshape(-1, _WIDTH)


def _prompt(example: Example) -> memoryview:
    """The tokens before the first that is trained, or all of a document that is trained from its start."""
    untrained = int((example.weights != 0).argmax()) // example.weights[0].size
    return np.ascontiguousarray(example.tokens[: untrained + 1] if untrained else example.tokens).data


def assign_replicas(outlines: NDArray[np.uint32], replicas: int) -> Integers:
    """A replica for each unit. Units that share a prefix stay together, unless that would overfill their replica."""
    if not len(outlines):
        return np.zeros(0, np.int64)
    alone = outlines[:, _ALONE].astype(np.int64)
    savings = (alone - outlines[:, _FOLLOWING]).clip(min=0)
    common = int(savings[1:].min(initial=alone[0]))  # such as a system prompt, which every replica computes once
    order, savings = _by_prefix(outlines, savings, common)
    owners = np.empty_like(order)
    owners[order] = _fill(
        (alone[order] - common), alone[order] - savings, savings < common + MIN_SAVED_TOKENS, replicas
    )
    return owners


def _by_prefix(outlines: NDArray[np.uint32], savings: Integers, common: int) -> tuple[Integers, Integers]:
    """An order in which units with a common prefix are neighbours, and what each saves by following the one before.

    A run of units that came as such neighbours, as the samples of a group do, stays whole, and its savings are exact.
    Runs are sorted by the hashes of their first unit, from which the savings between them are estimated.
    """
    starts = np.flatnonzero(np.append(True, savings[1:] < common + MIN_SAVED_TOKENS))
    prompts = outlines[starts, _PROMPT].astype(np.int64)
    levels = bisect_right(_DEPTHS, prompts.max())
    hashes = np.hstack([outlines[:, _HASHES : _HASHES + levels], outlines[:, -1:]]).take(starts, 0)
    ranks = hashes.view(f"S{hashes.itemsize * (levels + 1)}")[:, 0].argsort(kind="stable")
    hashes, prompts, lengths = hashes.take(ranks, 0), prompts[ranks], np.diff(starts, append=len(savings))[ranks]
    is_equal = (hashes[1:] == hashes[:-1]) & (hashes[1:] != 0)  # 0 stands for a depth past the prompt
    shared = np.where(is_equal[:, -1], prompts[1:], np.array([0, *_DEPTHS])[is_equal.argmin(1)])
    firsts = lengths.cumsum() - lengths
    order = np.arange(len(savings)) + (starts[ranks] - firsts).repeat(lengths)
    savings = savings[order]
    savings[firsts] = np.append(0, tokens_saved(shared)).clip(min=common)
    return order, np.minimum(savings, outlines[order, _ALONE])


def _fill(opening: Integers, following: Integers, is_first: NDArray[np.bool_], replicas: int) -> Integers:
    """Gives the groups that `is_first` marks to the least loaded replica, from the largest down.

    A unit costs `opening` tokens as a replica's first of its group, and `following` tokens after the unit before it.
    """
    starts = np.flatnonzero(is_first)
    ends, before = np.append(starts[1:], len(opening)), np.append(0, following.cumsum())
    sizes = opening[starts] + before[ends] - before[starts + 1]
    # The keys have no ties, which different processors would break differently.
    order = np.sort(np.arange(len(sizes)) - sizes * len(sizes)) % len(sizes)
    starts, ends, sizes = starts[order], ends[order], sizes[order]
    even_load, middles = int(sizes.sum()) // replicas, before[:-1] + following // 2
    heap = list(range(replicas))  # each entry is a load times `replicas`, plus its replica's number
    entries = np.full(len(opening), -1)  # the one that was taken, at the first unit of each piece of a group
    splittable = int(np.flatnonzero(ends - starts > 1).max(initial=-1)) + 1
    for start, end, size in zip(*(values[:splittable].tolist() for values in (starts, ends, sizes)), strict=True):
        while end - start > 1 and (room := even_load - heap[0] // replicas) < size:
            stop = max(start + 1, int(middles.searchsorted(before[start + 1] + room - opening[start], "right")))
            if stop >= end:
                break
            piece = int(opening[start] + before[stop] - before[start + 1])
            entries[start] = heapreplace(heap, heap[0] + piece * replicas)
            start, size = stop, int(opening[stop] + before[end] - before[stop + 1])
        entries[start] = heapreplace(heap, heap[0] + size * replicas)
    entries[starts[splittable:]] = _fill_with_single_units(np.array(heap), sizes[splittable:] * replicas)
    pieces = np.flatnonzero(entries >= 0)
    return (entries[pieces] % replicas).repeat(np.diff(pieces, append=len(entries)))


def _fill_with_single_units(entries: Integers, sizes: Integers) -> Integers:
    """Takes the least entry for each size and adds the size to it, as a heap would, but for many sizes at a time."""
    taken, done = np.empty_like(sizes), 0
    while done < len(sizes):
        entries.sort()
        count = min(len(entries), len(sizes) - done)
        grown = entries[:count] + sizes[done : done + count]
        # The entries are taken in turn, until one that has grown is less than the next.
        count = 1 + int(np.count_nonzero(entries[1:count] < np.minimum.accumulate(grown)[:-1]))
        taken[done : done + count], entries[:count] = entries[:count], grown[:count]
        done += count
    return taken
