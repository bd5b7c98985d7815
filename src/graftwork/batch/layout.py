"""What a forward pass must know about its flat tokens. It is always an argument, never global state."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class Deriving:
    def shared(self, key: Hashable, make: Callable[[], Result]) -> Result:
        """What every user would derive alike from this, made once."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def derived(self, key: Hashable) -> Any:
        """What `shared` has made already."""
        return self._derived[key]

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}


class Segment(NamedTuple):
    """A run of tokens that continues its parent, an earlier segment. It sees its ancestors and nothing else."""

    length: int
    parent: int | None


@dataclass(frozen=True)
class Mix:
    """Rows of several adapters. Ranks that meet inside a pass list the same slots, whether or not they have rows."""

    slots: tuple[str | None, ...]
    owners: Tensor  # [rows] indices into the slots

    @cached_property
    def order(self) -> Tensor:
        """The rows, slot after slot."""
        return self.owners.argsort(stable=True)

    @cached_property
    def sizes(self) -> list[int]:
        return self.owners.bincount(minlength=len(self.slots)).tolist()


@dataclass(frozen=True)
class AdapterUse:
    """The part of a layout that projections read. It follows the rows when they are picked or sorted."""

    slot: str | None = None  # None runs the base alone
    noise: Tensor | None = None  # [rows] dropout keys; None turns dropout off
    mix: Mix | None = None  # in place of both

    @classmethod
    def of(cls, slots: Sequence[str | None], owners: Callable[[], Tensor]) -> Self:
        return cls(slots[0]) if len(slots) == 1 else cls(mix=Mix(tuple(slots), owners()))

    @property
    def slots(self) -> tuple[str | None, ...]:
        return self.mix.slots if self.mix else (self.slot,)

    @property
    def tags(self) -> Tensor | None:
        """[rows] what must travel with the rows."""
        return self.mix.owners if self.mix else self.noise

    def tagged(self, tags: Tensor | None) -> Self:
        if tags is None:
            return self
        return replace(self, mix=Mix(self.mix.slots, tags)) if self.mix else replace(self, noise=tags)

    def at(self, rows: Tensor | slice) -> Self:
        return self if self.tags is None else self.tagged(self.tags[rows])

    def of_row(self, row: int) -> "AdapterUse":
        return AdapterUse(self.mix.slots[int(self.mix.owners[row])]) if self.mix else self


class Prefill(NamedTuple):
    """A run of tokens that ends a path through the cache."""

    length: int
    path: Tensor  # [path] cache slots, the run's own last


class DecodeBlock(NamedTuple):
    """One new token for each of B samples. They lie in a grid of G prompts by N samples, padded with repeats."""

    prompt_slots: Tensor  # [G, P] each prompt's one copy, padded
    own_slots: Tensor  # [B, C] each sample's completion so far, padded
    distances: Tensor  # [B, P + C] from the new token back to each of those slots; negative at padding
    grid: Tensor  # [G * N] the sample in each cell
    cells: Tensor  # [B] the cell of each sample

    @property
    def prompts(self) -> Tensor:
        """[B] each sample's row of the grid."""
        return self.cells // (len(self.grid) // len(self.prompt_slots))

    @property
    def slots(self) -> Tensor:
        """[B, P + C] each sample's path, in the order of `distances`."""
        return torch.cat([self.prompt_slots[self.prompts], self.own_slots], dim=1)


# What one sequence carries, by recurrent module. A shallow copy forks it, since the tensors are never written to.
Recurrence = dict[Hashable, tuple[Tensor, ...]]


@dataclass(frozen=True)
class CacheUse(Deriving):
    """Where the tokens' keys and values go, and what each attends to. Prefills come first among the tokens."""

    layers: Mapping[int, Sequence[Tensor]]  # layer -> what its mixer caches, each [heads, slots, width]
    slots: Tensor  # [tokens]
    prefills: tuple[Prefill, ...]
    decodes: tuple[DecodeBlock, ...]
    carried: Sequence[Recurrence]  # of each prefill, then of each decoded sample; the pass advances them

    @cached_property
    def rows(self) -> list[slice]:
        """The tokens of all prefills, and then those of each decode block."""
        ends = accumulate(
            (len(each.cells) for each in self.decodes), initial=sum(each.length for each in self.prefills)
        )
        return [slice(*pair) for pair in pairwise([0, *ends])]


@dataclass(frozen=True)
class Layout(Deriving):
    positions: Tensor  # [tokens]
    context: tuple[Segment, ...] | CacheUse  # a tree in the tokens' order for training, a cache for sampling
    adapter: AdapterUse
    routes: Tensor | None = None  # [tokens, layers, top-k] experts to use; -1 leaves the choice to the router
