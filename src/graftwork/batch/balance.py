"""Deals a batch among data replicas, so that each computes about as many tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from graftwork.batch.tree import MIN_SAVED_TOKENS


class Cost(NamedTuple):
    alone: int
    following: int  # after the unit before it, whose prefix it may share


def deal(costs: Sequence[Cost], replicas: int) -> list[int]:
    """A replica for each unit. Neighbours with a prefix of their own stay together, unless they overfill one."""
    savings = [cost.alone - cost.following for cost in costs]
    common = min(savings[1:], default=0)  # such as a system prompt, which every replica computes once
    runs: list[list[int]] = []
    for index, saving in enumerate(savings):
        if not runs or saving < common + MIN_SAVED_TOKENS:
            runs.append([])
        runs[-1].append(index)

    def tokens(index: int, starts: bool) -> int:
        return costs[index].alone - common if starts else costs[index].following

    sizes = [sum(tokens(index, index == run[0]) for index in run) for run in runs]
    loads, owners, even = [0] * replicas, [0] * len(costs), sum(sizes) / replicas
    for _, run in sorted(zip(sizes, runs, strict=True), key=lambda pair: -pair[0]):
        replica: int | None = None
        for index in run:
            previous = replica
            if replica is None or loads[replica] + costs[index].following / 2 > even:
                replica = loads.index(min(loads))
            owners[index], loads[replica] = replica, loads[replica] + tokens(index, replica != previous)
    return owners
