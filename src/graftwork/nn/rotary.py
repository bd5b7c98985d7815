"""Rotary positions, on the first columns of each head."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from graftwork.batch.layout import Layout
from graftwork.nn.weighted import Weighted


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair that turns
    magnitude: float = 1.0
    pairs_neighbours: bool = False  # a pair is two columns side by side, and not one from each half

    def shrunk(self, pairs: int) -> Self:
        return replace(self, frequencies=(self.frequencies * pairs)[:pairs])


class Rotary(Weighted):
    def __init__(self, rope: Rope) -> None:
        super().__init__()
        self.rope, self.width = rope, 2 * len(rope.frequencies)
        # A buffer, so that it is on the device once; it is no part of a checkpoint.
        self.frequencies = nn.Buffer(torch.tensor(rope.frequencies, device="cpu"), persistent=False)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """x is [tokens, heads, width]. Neighbours come out in halves, in queries and keys alike."""
        cos, sin = layout.shared((self.rope, x.dtype), lambda: self._waves(layout.positions, x.dtype))
        turned, rest = x.split([self.width, x.shape[2] - self.width], dim=2) if x.shape[2] > self.width else (x, None)
        if self.rope.pairs_neighbours:
            turned = turned.unflatten(2, (-1, 2)).mT.flatten(2)
        turned = self.kernels.rotate(turned, cos, sin)
        return turned if rest is None else torch.cat([turned, rest], dim=2)

    def _waves(self, positions: Tensor, dtype: torch.dtype) -> list[Tensor]:
        angles = positions[:, None, None] * self.frequencies
        return [(wave * self.rope.magnitude).to(dtype) for wave in (angles.cos(), angles.sin())]
