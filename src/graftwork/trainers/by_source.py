"""Measures and prints the rows of several sources apart. Each row is still computed only once."""

import math
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import Any

from graftwork.distributed.parallel_state import get_world_group
from graftwork.distributed.shared_work import sum_over
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.splits import Mixture, Subset


def measure_by_source(
    measure: Callable[[Subset[Any]], Metrics], rows: Mixture[Any], *, per_token: bool, samples_per_row: int = 1
) -> Metrics:
    """The metrics of all rows, and then those of each named source as `METRIC/NAME`.

    `measure` gives means over the trained tokens if `per_token`, and otherwise over the rows or their samples. With
    weights, the total is what it would be if rows were repeated until each source had its share of them.
    """
    results = [measure(part) for part in rows.parts]
    apart = {
        f"{key}/{name}": value
        for part, metrics in zip(rows.parts, results, strict=True)
        if (name := part.dataset.entry.name)
        for key, value in metrics.items()
    }
    if len(results) == 1:
        return results[0] | apart
    token_keys = {key for metrics in results for key in metrics if per_token or key == "chosen_loss"}
    tokens = [_trained_tokens(part, first_only=not per_token) if token_keys else 0 for part in rows.parts]

    def total(key: str) -> float:
        values, weights = [], []
        for metrics, part, part_tokens, repeats in zip(results, rows.parts, tokens, rows.repeats, strict=True):
            if key in metrics:
                unrewarded = metrics["left_out"] / samples_per_row if key == "reward" else 0
                sampled = metrics.get("length", 1) if key == "teacher_kl" else 1  # it is a mean over tokens
                values.append(metrics[key])
                weights.append(repeats * sampled * (part_tokens if key in token_keys else len(part) - unrewarded))
        if key == "left_out":
            return sum(values)
        return math.exp(fmean(map(math.log, values), weights)) if key == "perplexity" else fmean(values, weights)

    return {key: total(key) for metrics in results for key in metrics} | apart


def lines_by_source(
    lines: Callable[[Subset[Any]], Iterable[dict[str, Any]]], rows: Mixture[Any]
) -> Iterator[dict[str, Any]]:
    """The lines of each source in turn, with its name. `row` counts the rows of that source as they were read."""
    for part in rows.parts:
        name = part.dataset.entry.name
        for line in lines(part):
            yield ({"source": name} if name else {}) | line | {"row": part.dataset.source_row(line["row"])}


def _trained_tokens(rows: Subset[Any], *, first_only: bool) -> int:
    """The first of a pair is its chosen answer, and the weights of an undesirable one are negative."""
    world, counted = get_world_group(), slice(1 if first_only else None)
    examples = (example for index in world.shard_range(len(rows)) for example in rows[index][counted])
    return int(sum_over(world, sum(int((example.weights > 0).sum()) for example in examples))[0])
