"""Context parallelism's all-to-all, from some tokens of all heads to all tokens of some heads, and back.

Each rank then runs whole rows, so a causal mask leaves the work even, and the kernels are those of one process.
Shapes: t this rank's tokens, T = t x cp, H a tensor's heads, h those that this rank computes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graftwork.distributed.collectives import RankGroup, with_adjoint


def all_gather_tokens(cp: RankGroup, x: Tensor) -> Tensor:
    """[t, ...] -> [T, ...] in the tokens' order, outside autograd."""
    return x if cp.size == 1 else cp.all_gather_rows(x).unflatten(0, (cp.size, -1)).transpose(0, 1).flatten(0, 1)


@dataclass(frozen=True)
class HeadSplit:
    """Shares differ by at most one head, and rank 0 has a largest one.

    If there are more ranks than heads, a rank without one repeats a neighbour's and its output is dropped. So all
    ranks build the same autograd graph, and meet in the same collectives of the backward pass.
    """

    cp: RankGroup
    heads: int

    @property
    def own(self) -> range:
        return self._computed(self.cp.rank, self.heads)

    def select(self, parameter: Tensor) -> Tensor:
        """This rank's part of a parameter whose first axis has the same number of rows for each head."""
        rows = len(parameter) // self.heads
        return parameter[self.own.start * rows : self.own.stop * rows]

    def to_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """[t, H, ...] -> [T, h, ...], for tensors of one dtype.

        H may be a divisor of `heads`, as for keys and values. A rank then gets every head that one of its own uses.
        """
        ranks = range(self.cp.size)
        parts = [_Part(x.shape, [self._computed(rank, x.shape[1]) for rank in ranks]) for x in tensors]
        exchange = _Exchange(self.cp, parts)
        return with_adjoint(exchange.to_heads, exchange.to_tokens, *tensors)

    def to_tokens(self, output: Tensor) -> Tensor:
        """[T, h, ...] -> [t, heads, ...]"""
        shares = [self._share(rank) for rank in range(self.cp.size)]
        exchange = _Exchange(self.cp, [_Part((len(output) // self.cp.size, self.heads, *output.shape[2:]), shares)])
        return with_adjoint(exchange.to_tokens, exchange.to_heads, output if shares[self.cp.rank] else output[:, :0])[0]

    def _share(self, rank: int) -> range:
        return range(-(-self.heads * rank // self.cp.size), -(-self.heads * (rank + 1) // self.cp.size))

    def _computed(self, rank: int, tensor_heads: int) -> range:
        share, group = self._share(rank), self.heads // tensor_heads
        first = min(share.start, share.stop - 1)
        return range(first // group, (share.stop - 1) // group + 1)


class _Part(NamedTuple):
    shape: Sequence[int]  # [t, H, ...]
    heads: list[range]  # for each rank

    def block_shape(self, rank: int) -> tuple[int, ...]:
        return self.shape[0], len(self.heads[rank]), *self.shape[2:]


class _Exchange(NamedTuple):
    """One all-to-all carries all parts. Each direction is the other's adjoint."""

    cp: RankGroup
    parts: list[_Part]

    def to_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        counts, own_counts = self._counts()
        sent = tensors[0].new_empty(sum(counts))
        for block, heads in self._token_blocks(sent, tensors):
            block.copy_(heads)
        received = self.cp.all_to_all(sent, counts, own_counts)
        return tuple(block.flatten(0, 1) for block in self._head_blocks(received))

    def to_tokens(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        counts, own_counts = self._counts()
        sent = tensors[0].new_empty(sum(own_counts))
        for block, tensor in zip(self._head_blocks(sent), tensors, strict=True):
            block.copy_(tensor.unflatten(0, block.shape[:2]))
        received = self.cp.all_to_all(sent, own_counts, counts)
        results = tuple(received.new_zeros(part.shape) for part in self.parts)
        for block, heads in self._token_blocks(received, results):
            heads += block  # several ranks may have used one KV head
        return results

    def _sizes(self, rank: int) -> list[int]:
        return [math.prod(part.block_shape(rank)) for part in self.parts]

    def _counts(self) -> tuple[list[int], list[int]]:
        """The elements that go to each rank, and those that come from each."""
        counts = [sum(self._sizes(rank)) for rank in range(self.cp.size)]
        return counts, [counts[self.cp.rank]] * self.cp.size

    def _token_blocks(self, buffer: Tensor, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """For each rank and part, its [t, h, ...] view of the buffer, and the same heads of the part's tensor."""
        return [
            (block.view(part.block_shape(rank)), torch.narrow(tensor, 1, part.heads[rank].start, len(part.heads[rank])))
            for rank, blocks in enumerate(buffer.split(self._counts()[0]))
            for part, tensor, block in zip(self.parts, tensors, blocks.split(self._sizes(rank)), strict=True)
        ]

    def _head_blocks(self, buffer: Tensor) -> list[Tensor]:
        """For each part, a [t, cp, h, ...] view of the buffer. Its first two axes are in the tokens' order."""
        rank, sizes = self.cp.rank, self._sizes(self.cp.rank)
        blocks = buffer.view(self.cp.size, sum(sizes)).split(sizes, dim=1)
        pairs = zip(self.parts, blocks, strict=True)
        return [block.unflatten(1, part.block_shape(rank)).transpose(0, 1) for part, block in pairs]
