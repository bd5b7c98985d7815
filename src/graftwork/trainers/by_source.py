"""Measures and prints the rows of several sources apart. Each row is still computed only once."""

import math
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import Any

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
    counts = [_trained_tokens(part) if per_token else len(part) for part in rows.parts]

    def total(key: str) -> float:
        values, weights = [], []
        for metrics, count, repeats in zip(results, counts, rows.repeats, strict=True):
            if key in metrics:
                unrewarded = metrics["left_out"] / samples_per_row if key == "reward" else 0
                values.append(metrics[key])
                weights.append(repeats * (count - unrewarded))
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


def _trained_tokens(rows: Subset[Any]) -> int:
    return sum(example.trained_tokens for index in range(len(rows)) for example in rows[index])
