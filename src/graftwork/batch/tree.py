"""Lays sorted sequences out as a tree of segments, so that what they have in common is held once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.layout import Segment

# A segment of its own costs an attention call in every layer, so it must save at least this many tokens.
MIN_SAVED_TOKENS = 16


def by_depth(segments: Sequence[Segment]) -> list[list[int]]:
    """The indices of the roots, then of their children, and so on."""
    depths: list[int] = []
    levels: dict[int, list[int]] = {}
    for index, (_, parent) in enumerate(segments):
        depths.append(0 if parent is None else depths[parent] + 1)
        levels.setdefault(depths[-1], []).append(index)
    return list(levels.values())


def prefix_tree(lengths: Sequence[int], shared: Sequence[int]) -> tuple[tuple[Segment, ...], list[NDArray[np.int64]]]:
    """The segments, and where each sequence's tokens lie among the flat ones.

    `shared[i]` is the length of the prefix that sequence i has in common with sequence i - 1.
    """
    segments: list[Segment] = []
    places = [np.empty(length, np.int64) for length in lengths]
    size = 0
    pending: list[tuple[int, int, int, int | None]] = [(0, len(lengths), 0, None)]
    while pending:
        first, last, depth, parent = pending.pop()  # sequences [first, last) are laid out up to `depth`
        end, count = min(shared[first + 1 : last], default=lengths[first]), last - first
        if end > depth and (count == 1 or (count - 1) * (end - depth) >= MIN_SAVED_TOKENS):
            for place in places[first:last]:
                place[depth:end] = np.arange(size, size + end - depth)
            segments.append(Segment(end - depth, parent))
            size, depth, parent = size + end - depth, end, len(segments) - 1
        if count > 1:
            cuts = [index for index in range(first + 1, last) if shared[index] == end]
            pending += [(low, high, depth, parent) for low, high in pairwise([first, *cuts, last])]
    return tuple(segments), places
