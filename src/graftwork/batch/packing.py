"""Packs examples into micro-batches of flat tokens, with no padding and each common prefix held once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.batch.example import Example
from graftwork.batch.layout import AdapterUse, Layout, Segment
from graftwork.batch.noise import prefix_keys

# A shorter common prefix saves less than its extra attention call costs.
MIN_SHARED_TOKENS = 16

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor  # [tokens]
    layout: Layout
    outputs: Tensor  # [scored] the token whose hidden state predicts each target
    targets: Tensor  # [scored]
    weights: Tensor  # [scored]
    examples: tuple[int, ...]  # indices into the batch, in the order of `outputs`
    counts: tuple[int, ...]  # scored tokens of each


@dataclass(frozen=True)
class _Sequence:
    index: int
    example: Example
    scored: Indices  # positions whose next token is scored

    @property
    def inputs(self) -> Indices:
        return self.example.tokens[: self.scored[-1] + 1]


@dataclass(frozen=True)
class Packer:
    budget: int  # tokens in one micro-batch; a longer example goes alone
    device: torch.device
    slot: str | None = None
    dropout_key: int | None = None
    score_all: bool = False  # score tokens of weight 0 too
    share_prefixes: bool = True

    def pack(self, examples: Sequence[Example]) -> Iterator[MicroBatch]:
        """Examples with nothing to score are in no micro-batch."""
        sequences = []
        for index, example in enumerate(examples):
            scored = np.arange(len(example.weights)) if self.score_all else np.flatnonzero(example.weights)
            if scored.size:
                sequences.append(_Sequence(index, example, scored))
        # Sorted, the sequences with a common prefix are neighbours.
        sequences.sort(key=lambda sequence: sequence.inputs.tobytes())
        shared = [0, *(self._common_prefix(*pair) for pair in pairwise(sequences))]

        start, used = 0, 0
        for index, sequence in enumerate(sequences):
            # The tree may leave up to MIN_SHARED_TOKENS - 1 common tokens unshared.
            cost = len(sequence.inputs) - max(0, shared[index] - MIN_SHARED_TOKENS + 1)
            if index > start and used + cost > self.budget:
                yield self._assemble(sequences[start:index], shared[start:index])
                start, used, cost = index, 0, len(sequence.inputs)
            used += cost
        if sequences:
            yield self._assemble(sequences[start:], shared[start:])

    def _common_prefix(self, first: _Sequence, second: _Sequence) -> int:
        if not self.share_prefixes:
            return 0
        length = min(len(first.inputs), len(second.inputs))
        differences = np.flatnonzero(first.inputs[:length] != second.inputs[:length])
        return int(differences[0]) if differences.size else length

    def _assemble(self, sequences: list[_Sequence], shared: list[int]) -> MicroBatch:
        segments, places = _prefix_tree([len(sequence.inputs) for sequence in sequences], shared)
        size = sum(segment.length for segment in segments)
        tokens, positions, noise = (np.zeros(size, np.int64) for _ in range(3))
        for sequence, place in zip(sequences, places, strict=True):
            tokens[place], positions[place] = sequence.inputs, np.arange(len(place))
            if self.dropout_key is not None:
                noise[place] = prefix_keys(torch.tensor(sequence.inputs), self.dropout_key).numpy()

        def join(*arrays: NDArray) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(self.device)

        adapter = AdapterUse(self.slot, None if self.dropout_key is None else join(noise))
        return MicroBatch(
            tokens=join(tokens),
            layout=Layout(join(positions), segments, adapter),
            outputs=join(*(place[sequence.scored] for sequence, place in zip(sequences, places, strict=True))),
            targets=join(*(sequence.example.tokens[sequence.scored + 1] for sequence in sequences)),
            weights=join(*(sequence.example.weights[sequence.scored] for sequence in sequences)),
            examples=tuple(sequence.index for sequence in sequences),
            counts=tuple(len(sequence.scored) for sequence in sequences),
        )


def _prefix_tree(lengths: list[int], shared: list[int]) -> tuple[tuple[Segment, ...], list[Indices]]:
    """Segments for sorted sequences, and where each sequence's tokens lie among the flat ones.

    `shared[i]` is the length of the prefix that sequence i has in common with sequence i - 1.
    """
    segments: list[Segment] = []
    places = [np.empty(length, np.int64) for length in lengths]
    size = 0
    pending: list[tuple[int, int, int, int | None]] = [(0, len(lengths), 0, None)]
    while pending:
        first, last, depth, parent = pending.pop()  # sequences [first, last) agree up to `depth`
        cuts = [index for index in range(first + 1, last) if shared[index] < depth + MIN_SHARED_TOKENS]
        for low, high in pairwise([first, *cuts, last]):
            end = min(shared[low + 1 : high], default=lengths[low])
            if end == depth:
                continue
            for place in places[low:high]:
                place[depth:end] = np.arange(size, size + end - depth)
            size += end - depth
            segments.append(Segment(end - depth, parent))
            if high - low > 1:
                pending.append((low, high, end, len(segments) - 1))
    return tuple(segments), places
