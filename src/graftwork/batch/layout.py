"""What a forward pass must know about its flat tokens. It is always an argument, never global state."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor


class Segment(NamedTuple):
    """A run of tokens that continues its parent, an earlier segment. It sees its ancestors and nothing else."""

    length: int
    parent: int | None


@dataclass(frozen=True)
class AdapterUse:
    """The part of a layout that projections read. It follows the rows when they are picked or sorted."""

    slot: str | None = None  # None runs the base alone
    noise: Tensor | None = None  # [rows] dropout keys; None turns dropout off

    def at(self, rows: Tensor | slice) -> Self:
        return self if self.noise is None else replace(self, noise=self.noise[rows])


@dataclass(frozen=True)
class Layout:
    positions: Tensor  # [tokens]
    segments: tuple[Segment, ...]  # in the tokens' order
    adapter: AdapterUse
