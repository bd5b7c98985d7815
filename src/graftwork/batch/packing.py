"""Packs examples into micro-batches of flat tokens, with no padding, and with each common prefix computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.batch.example import Example, LossUnit, examples_of
from graftwork.batch.forward_batch import ForwardBatch, KeptTokens, LoraContext, Segment, Targets, UnpaddedCounts
from graftwork.batch.targets import ScoredSequence, head_rows
from graftwork.batch.token_split import TokenSplit
from graftwork.rng import prefix_keys

# A shared prefix becomes a segment, which costs an attention call in every layer. So it must save this many tokens.
MIN_SAVED_TOKENS = 16
# A shared token still costs each sequence a copy of its K and V, and a row of the head's input if it is scored.
# This many such copies count as one token.
_COPIES_PER_TOKEN = 16


class TokenCost(NamedTuple):
    """The tokens that a unit adds to a micro-batch."""

    alone: int
    following: int  # when it follows the previous unit, whose prefix it may share


class OutputPlaces(NamedTuple):
    """Where a context-parallel rank's rows of the head lie among those of all ranks."""

    indices: Tensor  # [rows]. A rank with no row of its own runs the head on a spare one, whose index is `total`
    total: int


@dataclass(frozen=True)
class MicroBatch:
    """Under context parallelism, `tokens`, `outputs`, `targets` and `size` are this rank's, and the rest is whole."""

    tokens: Tensor  # [tokens]
    forward_batch: ForwardBatch
    outputs: Tensor  # [rows] the token whose hidden state predicts each row of targets
    targets: Targets | None  # None for a pass that stops before the head
    weights: Tensor  # [scored]
    units: tuple[int, ...]  # indices into the batch, in the order of `outputs`
    counts: tuple[int, ...]  # the number of scored targets of each unit
    size: int  # the tokens that the model computes, with any padding
    # [scored] if rows were deduplicated or padded: each scored target's index in the flattened `targets.tokens`
    copies: Tensor | None = None
    places: OutputPlaces | None = None

    @property
    def stream_rows(self) -> int:
        """The rows of the residual stream on this rank."""
        return len(range(len(self.tokens))[self.forward_batch.lora.token_shard or slice(None)])


@dataclass(frozen=True)
class Packer:
    budget: int  # tokens in one micro-batch, over all ranks that split it; a longer unit gets a micro-batch of its own
    device: torch.device
    adapters: tuple[str | None, ...] = (None,)
    dropout_key: int | None = None
    score_all: bool = False  # also score targets of weight 0
    share_prefixes: bool = True
    replay_routes: bool = True
    short_context: int | None = None  # as in `ModelSpec`; sequences on its two sides share no prefix
    adapter_indices: Sequence[int] | None = None  # into `adapters`, for each unit; by default all use the first
    # Filler tokens keep two adapters out of one block of this many tokens. FlexAttention multiplies whole blocks, so a
    # diverged adapter's NaN would reach the other's rows even at a weight of 0.
    adapter_block: int = 1
    pads_rows: bool = False  # as in `ModelSpec`. The tokens are flat all the same, but the budget counts the padding
    split: TokenSplit = TokenSplit()  # noqa: RUF009

    def pack(
        self, units: Sequence[LossUnit], own: Iterable[int] | None = None, at_least: int = 1
    ) -> Iterator[MicroBatch]:
        """Packs the units at the indices `own`, or all: in `at_least` micro-batches if possible.

        Units with nothing to score are skipped.
        """
        own = range(len(units)) if own is None else own
        scored = {index: sequences for index in own if (sequences := self._sequences(units[index], index))}
        order = sorted(scored, key=lambda index: scored[index][0].sort_key)
        budget = self.budget
        if at_least > 1:  # pipeline stages would otherwise wait for one another
            total = sum(cost.following for cost in self._costs([scored[index] for index in order]))
            budget = min(budget, -(-total // at_least))
        # Explicit targets are also scored along the prompt, which the samples of a group have in common.
        has_repeats = all(example.targets is not None for index in order for example in examples_of(units[index]))
        if self.pads_rows:
            groups = _by_length({index: scored[index] for index in order}, budget)
            yield from (self._assemble(group, has_repeats) for group in groups)
            return
        taken: dict[int, list[ScoredSequence]] = {}
        used, previous = 0, None
        for index in order:
            cost = self._cost(previous, scored[index])
            if taken and used + cost > budget:
                yield self._assemble(taken, has_repeats)
                taken, used, cost = {}, 0, self._cost(None, scored[index])
            taken[index] = scored[index]
            used, previous = used + cost, scored[index][-1]
        if taken:
            yield self._assemble(taken, has_repeats)

    def costs(self, units: Sequence[LossUnit]) -> list[TokenCost]:
        """The cost of each unit, if they were packed in this order."""
        return self._costs([self._sequences(unit, index) for index, unit in enumerate(units)])

    def dummy_batch(self) -> MicroBatch:
        """A one-token micro-batch that belongs to no unit, so that an idle rank still joins the collectives."""
        return replace(self._assemble({0: self._sequences(Example([0, 0]), 0)}), units=(), counts=())

    def _sequences(self, unit: LossUnit, index: int) -> list[ScoredSequence]:
        adapter_index = self.adapter_indices[index] if self.adapter_indices else 0
        sequences = []
        for example in examples_of(unit):
            scored = example.scored_indices(self.score_all)
            if scored.size:
                replay = example.replay if self.replay_routes else replace(example.replay, routes=None)
                is_long = len(example.tokens) > (self.short_context or np.inf)
                sequences.append(ScoredSequence(example, scored, replay, adapter_index, is_long=is_long))
        return sequences

    def _costs(self, units: list[list[ScoredSequence]]) -> list[TokenCost]:
        predecessors = [None, *(unit[-1] if unit else None for unit in units)]
        return [
            TokenCost(self._cost(None, unit), self._cost(previous, unit))
            for previous, unit in zip(predecessors, units, strict=False)
        ]

    def _cost(self, previous: ScoredSequence | None, sequences: list[ScoredSequence]) -> int:
        """In tokens. The prefix tree may leave up to MIN_SAVED_TOKENS common tokens unshared, so those count too."""
        cost = 0
        for before, sequence in zip([previous, *sequences], sequences, strict=False):
            shared = max(0, self._common_prefix(before, sequence) - MIN_SAVED_TOKENS + 1)
            copies = shared + int(sequence.positions.searchsorted(shared)) if shared else 0
            extra_rows = max(0, len(sequence.positions) - len(sequence.inputs))
            cost += len(sequence.inputs) - shared + (copies + extra_rows) // _COPIES_PER_TOKEN
            if before and before.adapter_index != sequence.adapter_index:
                cost += self.adapter_block - 1
        return cost

    def _common_prefix(self, first: ScoredSequence | None, second: ScoredSequence) -> int:
        """Equal tokens can be shared only if they also use the same adapter and the same experts."""
        if first is None or not self.share_prefixes or self.pads_rows:
            return 0
        if first.adapter_index != second.adapter_index or second.is_filler:
            return 0
        first_routes, second_routes = first.replay.routes, second.replay.routes
        if (first_routes is None) != (second_routes is None) or first.is_long != second.is_long:
            return 0
        length = min(len(first.inputs), len(second.inputs))
        differs = first.inputs[:length] != second.inputs[:length]
        if first_routes is not None and second_routes is not None:
            differs |= (first_routes[:length] != second_routes[:length]).any((1, 2))
        return first_difference if differs[first_difference := int(differs.argmax())] else length

    def _assemble(self, units: dict[int, list[ScoredSequence]], has_repeats: bool = False) -> MicroBatch:
        sequences = [sequence for unit in units.values() for sequence in unit]
        ordered = sorted(sequences, key=lambda sequence: sequence.sort_key)
        if self.adapter_block > 1:
            ordered = list(self._with_fillers(ordered))
        segments, found = self._tree(ordered)
        flat_indices = dict(zip(ordered, found, strict=True))

        split, unpadded_size = self.split, sum(segment.length for segment in segments)
        size = unpadded_size + -unpadded_size % split.ranks
        if size > unpadded_size:  # the padding is a sequence of its own, so nothing attends to it
            segments = (*segments, Segment(size - unpadded_size, None))
        tokens, positions, lengths, dropout_keys, adapter_indices = (np.zeros(size, np.int64) for _ in range(5))
        routes = None
        for sequence, indices in flat_indices.items():
            tokens[indices] = sequence.inputs
            positions[indices] = np.arange(len(indices))
            lengths[indices] = len(sequence.tokens)
            adapter_indices[indices] = sequence.adapter_index
            if self.dropout_key is not None:
                dropout_keys[indices] = prefix_keys(torch.tensor(sequence.inputs), self.dropout_key).numpy()
            if (recorded := sequence.replay.routes) is not None:
                if routes is None:
                    routes = np.full((size, *recorded.shape[1:]), -1, np.int16)
                routes[indices] = recorded[: len(indices)]

        adapter_indices[unpadded_size:] = ordered[0].adapter_index

        def own(per_token: NDArray) -> Tensor:
            return self._concat([per_token[split.own_tokens]])

        adapters = [self.adapters[ordered[0].adapter_index]] if self.pads_rows else self.adapters
        lora = LoraContext.of(adapters, lambda: own(adapter_indices))
        if self.dropout_key is not None:
            assert not lora.mapping, "a batch that mixes adapters has no dropout"
            lora = lora.with_row_data(own(dropout_keys))
        lora = replace(lora, token_shard=split.token_shard(size // split.cp_size))
        replayed = None if routes is None else own(routes)
        outputs = np.concatenate([flat_indices[sequence][sequence.positions] for sequence in sequences])
        head, copies = head_rows(sequences, outputs, has_repeats)
        places, num_outputs = None, len(head.outputs)
        if split.cp_size > 1:
            rows = split.own_outputs(head.outputs)
            places = OutputPlaces(self._concat([rows if len(rows) else np.array([num_outputs])]), num_outputs)
            head, num_outputs = head.select(rows if len(rows) else np.array([0])), len(rows)
        unpadded = UnpaddedCounts(len(range(unpadded_size)[split.own_tokens]), num_outputs) if split.ranks > 1 else None
        sequence_lengths = own(lengths) if self.short_context else None
        kept = KeptTokens(self._concat([head.kept_ids]), head.kept_starts) if len(head.kept_ids) else None
        return MicroBatch(
            tokens=own(tokens),
            forward_batch=ForwardBatch(own(positions), segments, lora, replayed, sequence_lengths, unpadded),
            outputs=self._concat([head.outputs // split.cp_size]),
            targets=Targets(self._concat([head.targets]), self._concat([head.temperatures]), kept),
            weights=self._concat(sequence.weights for sequence in sequences),
            units=tuple(units),
            counts=tuple(sum(len(sequence.scored) for sequence in unit) for unit in units.values()),
            size=len(segments) * max(segment.length for segment in segments)
            if self.pads_rows
            else size // split.cp_size,
            copies=None if copies is None else self._concat([copies]),
            places=places,
        )

    def _tree(self, ordered: list[ScoredSequence]) -> tuple[tuple[Segment, ...], list[NDArray[np.int64]]]:
        shared = [0, *(self._common_prefix(*pair) for pair in pairwise(ordered))]
        return prefix_tree([len(sequence.inputs) for sequence in ordered], shared)

    def _with_fillers(self, ordered: list[ScoredSequence]) -> Iterator[ScoredSequence]:
        """Fills each adapter's tokens up to whole blocks. The first adapter is laid out last, and needs none."""
        for index, members in groupby(ordered, lambda sequence: sequence.adapter_index):
            own = list(members)
            yield from own
            if index != ordered[0].adapter_index:
                tokens = sum(segment.length for segment in self._tree(own)[0])
                if missing := -tokens % self.adapter_block:
                    (filler,) = self._sequences(Example([0] * (missing + 1)), 0)
                    yield replace(filler, adapter_index=index, is_filler=True)

    def _concat(self, arrays: Iterable[NDArray]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(arrays))).to(self.device, non_blocking=True)


def _by_length(units: dict[int, list[ScoredSequence]], budget: int) -> Iterator[dict[int, list[ScoredSequence]]]:
    """Groups units of one adapter and of similar length, each group within the budget once its rows are padded."""

    def adapter_and_length(index: int) -> tuple[int, int]:
        return units[index][0].adapter_index, max(len(sequence.inputs) for sequence in units[index])

    for _, indices in groupby(sorted(units, key=adapter_and_length), lambda index: units[index][0].adapter_index):
        group: dict[int, list[ScoredSequence]] = {}
        rows = 0
        for index in indices:
            if group and (rows + len(units[index])) * adapter_and_length(index)[1] > budget:
                yield group
                group, rows = {}, 0
            group[index] = units[index]
            rows += len(units[index])
        yield group


def prefix_tree(lengths: Sequence[int], shared: Sequence[int]) -> tuple[tuple[Segment, ...], list[NDArray[np.int64]]]:
    """Lays sorted sequences out as a tree. Returns its segments, and each sequence's indices into the flat tokens.

    `shared[i]` is the length of the prefix that sequence i has in common with sequence i - 1.
    """
    segments: list[Segment] = []
    flat_indices = [np.empty(length, np.int64) for length in lengths]
    size = 0
    pending: list[tuple[int, int, int, int | None]] = [(0, len(lengths), 0, None)]
    while pending:
        first, last, depth, parent = pending.pop()  # sequences [first, last) are laid out up to `depth`
        end, count = min(shared[first + 1 : last], default=lengths[first]), last - first
        if end > depth and (count == 1 or (count - 1) * (end - depth) >= MIN_SAVED_TOKENS):
            for indices in flat_indices[first:last]:
                indices[depth:end] = np.arange(size, size + end - depth)
            segments.append(Segment(end - depth, parent))
            size += end - depth
            depth, parent = end, len(segments) - 1
        if count > 1:
            cuts = [index for index in range(first + 1, last) if shared[index] == end]
            pending += [(low, high, depth, parent) for low, high in pairwise([first, *cuts, last])]
    return tuple(segments), flat_indices


def tokens_saved(shared: NDArray[np.int64]) -> NDArray[np.int64]:
    """What a sequence saves by having so many tokens of its prompt in common with the one before."""
    shared = (shared - MIN_SAVED_TOKENS + 1).clip(min=0)
    return shared - shared // _COPIES_PER_TOKEN
