"""How several sources share out the rows of training, and those that are held out. All of it is exact arithmetic."""

import math
from collections.abc import Sequence
from fractions import Fraction

from graftwork.errors import UserError


def shares_of(weights: Sequence[float | None]) -> list[Fraction] | None:
    """Each weight over their sum, where a missing one counts as 1. None if there is nothing to weigh."""
    if len(weights) < 2 or not any(weights):
        return None
    exact = [Fraction(str(weight or 1)) for weight in weights]  # as typed, so that 0.3 to 0.1 is the same as 3 to 1
    return [weight / sum(exact) for weight in exact]


class Interleaving:
    """Row k of a source is due at the time (k + 1/2) / share, and rows are taken in order of time.

    So every stretch of rows, and with it every batch, has close to the exact shares, and a row is found from nothing
    but its position.
    """

    def __init__(self, shares: Sequence[Fraction]) -> None:
        # Time is counted in ticks that make every row due at a whole number.
        half_row = math.lcm(*(share.numerator for share in shares))
        self._row_ticks = 2 * half_row
        self._half_periods = [half_row // share.numerator * share.denominator for share in shares]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The source of the row at `position`, and how many rows that source has given before."""
        halves = self._half_periods
        time = max(0, position - (len(halves) + 1) // 2) * self._row_ticks  # at most `position` rows are due before it
        taken = [-((half - time) // (2 * half)) for half in halves]
        due = [(2 * count + 1) * half for count, half in zip(taken, halves, strict=True)]
        for _ in range(position - sum(taken)):
            source = due.index(min(due))
            taken[source] += 1
            due[source] += 2 * halves[source]
        source = due.index(min(due))
        return source, taken[source]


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
