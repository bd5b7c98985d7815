"""How several sources share out the rows of training, and those that are held out. All of it is exact arithmetic."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count, islice

from graftwork.errors import UserError

_HALF = Fraction(1, 2)


def shares_of(weights: Sequence[float | None]) -> list[Fraction] | None:
    """Each weight over their sum, where a missing one counts as 1. None if there is nothing to weigh."""
    if len(weights) < 2 or not any(weights):
        return None
    exact = [Fraction(str(weight or 1)) for weight in weights]  # as typed, so that 0.3 to 0.1 is the same as 3 to 1
    return [weight / sum(exact) for weight in exact]


def interleave(shares: Sequence[Fraction], position: int) -> Iterator[tuple[int, int]]:
    """For each row from `position` on, yields its source and how many rows that source has given before.

    Row k of a source is due at the time (k + 1/2) / share, and rows are taken in order of time. So every stretch of
    rows, and with it every batch, has close to the exact shares, and a resume needs nothing but the position.
    """

    def due_rows(source: int, first: int) -> Iterator[tuple[Fraction, int, int]]:
        return (((taken + _HALF) / shares[source], source, taken) for taken in count(first))

    time = max(0, position - len(shares))  # no more than `position` rows are due before it
    firsts = [math.ceil(time * share - _HALF) for share in shares]
    merged = heapq.merge(*(due_rows(source, first) for source, first in enumerate(firsts)))
    return ((source, taken) for _, source, taken in islice(merged, position - sum(firsts), None))


def holdout_counts(holdout: float, sizes: Sequence[int]) -> list[int]:
    """How many rows `data.holdout` takes from each source: in proportion to their sizes, but one at least.

    Every source keeps a row to train on. A count is met exactly, even if it is too low to reach every source.
    """
    rows, spare = sum(sizes), sum(sizes) - len(sizes)
    if (holdout if holdout >= 1 else max(1, round(holdout * rows))) > spare:
        where = " in one of the sources" if len(sizes) > 1 else ""
        raise UserError(f"data.holdout={holdout:g} leaves nothing to train{where} among {rows} rows. Lower it.")
    if holdout < 1:
        return [min(max(1, round(holdout * size)), size - 1) for size in sizes]
    counts = [0] * len(sizes)
    for _ in range(int(holdout)):
        with_room = (source for source, size in enumerate(sizes) if counts[source] < size - 1)
        counts[min(with_room, key=lambda source: (counts[source] / sizes[source], -sizes[source]))] += 1
    return counts
