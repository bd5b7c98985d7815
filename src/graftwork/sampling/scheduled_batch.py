"""What the scheduler has decided for one forward pass. A pipeline stage may run it several steps later."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graftwork.batch.forward_batch import RecurrentState
from graftwork.sampling.kv_cache import Slots
from graftwork.sampling.sequence import Sequence, SequenceGroup


class PrefillChunk(NamedTuple):
    """The tokens of a group's prompt from `start` to `end`."""

    group: SequenceGroup
    start: int
    end: int
    kept_state: RecurrentState | None  # if the prefix cache wants the state at `end`, the pass puts it in here

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def scored(self) -> range:
        """The positions whose next token the request wants scored."""
        return range(max(self.start, self.group.first_output), min(self.end, len(self.group.prompt) - 1))


@dataclass(frozen=True)
class ScheduledBatch:
    """The pass takes the chunks' tokens, and then one token of each sequence in `decoding`.

    It draws a token for each sequence in `ready`, which are those and the ones that have yet to draw their first.
    In both lists, a group's sequences are neighbours.
    """

    chunks: list[PrefillChunk] = field(default_factory=list)
    decoding: list[Sequence] = field(default_factory=list)
    ready: list[Sequence] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.chunks or self.ready)

    @property
    def num_tokens(self) -> int:
        return sum(chunk.length for chunk in self.chunks) + len(self.decoding)

    def slots(self) -> Slots:
        """Where the KV cache holds the pass's tokens. Like `outputs`, it is valid until `count_draws`."""
        decoded = np.array([sequence.slot for sequence in self.decoding], np.int64)
        return np.concatenate([*(group.slots[start:end] for group, start, end, _ in self.chunks), decoded])

    def outputs(self) -> list[int]:
        """The tokens whose final hidden states are needed: each chunk's scored ones and its last, and the decoded."""
        outputs, first = list[int](), 0
        for chunk in self.chunks:
            outputs += [first + position - chunk.start for position in (*chunk.scored, chunk.end - 1)]
            first += chunk.length
        return [*outputs, *range(first, first + len(self.decoding))]

    def count_draws(self) -> None:
        for row, sequence in enumerate(self.ready):
            sequence.count_draw(row)
