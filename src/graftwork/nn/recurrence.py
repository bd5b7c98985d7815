"""Modules through which a sequence carries a state. A segment starts from its parent's, and a root from zeros."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.batch.layout import CacheUse, Segment
from graftwork.batch.tree import by_depth
from graftwork.nn.weighted import Weighted

State = tuple[Tensor, ...]


class Recurrent(Weighted):
    """`tokens` are any tensors with a row a token."""

    @abstractmethod
    def start(self, tokens: Sequence[Tensor]) -> State: ...

    @abstractmethod
    def advance(
        self, tokens: Sequence[Tensor], lengths: list[int], before: Sequence[State]
    ) -> tuple[Tensor, list[State]]:
        """Over sequences that lie end to end."""

    @abstractmethod
    def step(self, tokens: Sequence[Tensor], before: State) -> tuple[Tensor, State]:
        """One token for each of several sequences, whose states are stacked, and may be overwritten."""

    def scan(self, tokens: Sequence[Tensor], context: Sequence[Segment] | CacheUse) -> Tensor:
        return self._cached(tokens, context) if isinstance(context, CacheUse) else self._tree(tokens, context)

    def _tree(self, tokens: Sequence[Tensor], segments: Sequence[Segment]) -> Tensor:
        """Segments of one depth do not depend on one another, and run together."""
        parts = [each.split([segment.length for segment in segments]) for each in tokens]
        carried: dict[int | None, State] = {None: self.start(tokens)}
        outputs: dict[int, Tensor] = {}
        for level in by_depth(segments):
            lengths, before = [segments[i].length for i in level], [carried[segments[i].parent] for i in level]
            mixed, after = self.advance([torch.cat([each[i] for i in level]) for each in parts], lengths, before)
            carried.update(zip(level, after, strict=True))
            outputs.update(zip(level, mixed.split(lengths), strict=True))
        return torch.cat([outputs[index] for index in range(len(segments))])

    def _cached(self, tokens: Sequence[Tensor], cache: CacheUse) -> Tensor:
        """Replaces what each sequence carries, and never writes into it: samples start from their prompt's."""
        lengths, start = [each.length for each in cache.prefills], self.start(tokens)
        before = [each.get(self, start) for each in cache.carried]
        outputs, after = [], list[State]()
        if lengths:
            mixed, ends = self.advance([each[: sum(lengths)] for each in tokens], lengths, before[: len(lengths)])
            outputs.append(mixed)
            after += [tuple(map(Tensor.clone, each)) for each in ends]  # a view would keep the whole pass alive
        if samples := before[len(lengths) :]:
            stacked = tuple(torch.stack(each) for each in zip(*samples, strict=True))
            mixed, stacked = self.step([each[sum(lengths) :] for each in tokens], stacked)
            outputs.append(mixed)
            after += zip(*stacked, strict=True)
        for sequence, state in zip(cache.carried, after, strict=True):
            sequence[self] = state
        return torch.cat(outputs)
