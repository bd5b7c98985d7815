"""The targets that an example has scored, and the rows of the output head that a micro-batch needs for them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.example import Example, Replay

# A position's targets share a row of the head's input. Rows are padded to the widest, so their width is bounded.
_TARGETS_PER_ROW = 32


@dataclass(frozen=True, eq=False)
class ScoredSequence:
    """What only assembling needs is computed when it is asked for, since other replicas' units are only costed."""

    example: Example
    scored: NDArray[np.int64]  # as `Example.scored_indices` gives them
    replay: Replay
    adapter_index: int
    is_filler: bool = False
    is_long: bool = False  # longer than the short context

    @property
    def tokens(self) -> NDArray[np.int64]:
        return self.example.tokens

    @property
    def targets(self) -> NDArray[np.int64]:
        return (self.tokens[1:] if self.example.targets is None else self.example.targets).ravel()[self.scored]

    @property
    def weights(self) -> NDArray[np.float32]:
        return self.example.weights.ravel()[self.scored]

    @property
    def columns(self) -> NDArray[np.int64]:
        """Of each target, in its row."""
        return self.scored % self.example.weights[0].size % _TARGETS_PER_ROW

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """Of each row of scored targets, ascending."""
        weights = self.example.weights
        return self.scored if weights.ndim == 1 else self.scored[self.columns == 0] // weights.shape[1]

    @cached_property
    def inputs(self) -> NDArray[np.int64]:
        """Tokens after the last scored position cannot reach the loss, and are not computed."""
        return self.tokens[: self.positions[-1] + 1]

    @cached_property
    def sort_key(self) -> tuple[int, bool, bytes]:
        """Sorting by this makes sequences with a common prefix neighbours."""
        return self.adapter_index, self.is_long, self.inputs.tobytes()

    def kept_tokens(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        counts, ids = self.replay.kept_counts, self.replay.kept_ids
        if counts is None or ids is None:
            return np.zeros(len(self.positions), np.int64), np.zeros(0, np.int32)
        repeats = np.bincount(self.positions, minlength=len(counts))
        if repeats.max() == 1:
            return counts[self.positions], ids[repeats.astype(bool).repeat(counts)]
        by_position = np.split(ids, counts.cumsum())
        return counts[self.positions], np.concatenate([by_position[position] for position in self.positions])


class HeadRows(NamedTuple):
    outputs: NDArray[np.int64]  # [rows] as in `MicroBatch`
    targets: NDArray[np.int64]  # [rows], or [rows, K]
    temperatures: NDArray[np.float32]  # [rows]
    kept_counts: NDArray[np.int64]  # [rows]
    kept_ids: NDArray[np.int32]  # row after row

    @property
    def kept_starts(self) -> NDArray[np.int64]:
        return np.append(0, self.kept_counts.cumsum())

    def select(self, rows: NDArray[np.int64]) -> "HeadRows":
        """`rows` must be ascending."""
        is_selected = np.bincount(rows, minlength=len(self.outputs)) > 0
        ids = self.kept_ids[is_selected.repeat(self.kept_counts)]
        return HeadRows(self.outputs[rows], self.targets[rows], self.temperatures[rows], self.kept_counts[rows], ids)


def head_rows(
    sequences: list[ScoredSequence], outputs: NDArray[np.int64], has_repeats: bool
) -> tuple[HeadRows, NDArray[np.int64] | None]:
    """What the head scores, and the value for `MicroBatch.copies`.

    A repeated pair of hidden state and targets is scored once, provided that all are under one distribution.
    """
    counts, ids = map(np.concatenate, zip(*(sequence.kept_tokens() for sequence in sequences), strict=True))
    flat = np.concatenate([sequence.targets for sequence in sequences])
    columns = np.concatenate([sequence.columns for sequence in sequences])
    rows, width = np.cumsum(columns == 0) - 1, columns.max() + 1
    tokens = flat[columns == 0, None].repeat(width, 1)
    tokens[rows, columns] = flat
    temperatures = [sequence.replay.temperature for sequence in sequences]
    per_row = np.array(temperatures, np.float32).repeat([len(sequence.positions) for sequence in sequences])
    if deduplicates := has_repeats and not len(ids) and len(set(temperatures)) == 1:
        distinct, inverse = _unique_rows(np.column_stack([outputs, tokens]))
        outputs, tokens, rows = distinct[:, 0], distinct[:, 1:], inverse[rows]
    head = HeadRows(outputs, tokens if width > 1 else tokens[:, 0], per_row[: len(tokens)], counts[: len(tokens)], ids)
    return head, rows * width + columns if deduplicates or width > 1 else None


def _unique_rows(table: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Gives what `np.unique(table, axis=0, return_inverse=True)` does, several times faster."""
    order = np.lexsort(table.T[::-1])
    ordered, inverse = table[order], np.empty_like(order)
    is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(1))
    inverse[order] = is_new.cumsum() - 1
    return ordered[is_new], inverse
