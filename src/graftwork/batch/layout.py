"""What a forward pass must know about its flat tokens. It is always an argument, never global state."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

from torch import Tensor

Result = TypeVar("Result")


class _OnePass:
    def shared(self, key: Hashable, make: Callable[[], Result]) -> Result:
        """What every layer would derive alike from this, made once."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}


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


# What one sequence's recurrent layers carry, by layer. A shallow copy forks it, since the tensors are never written to.
Recurrence = dict[int, tuple[Tensor, ...]]


@dataclass(frozen=True)
class CacheUse(_OnePass):
    """Where the tokens' keys and values go, and what each attends to. Prefills come first among the tokens."""

    layers: Mapping[int, Sequence[Tensor]]  # layer -> what its mixer caches, each [heads, slots, width]
    slots: Tensor  # [tokens]
    prefills: tuple[Prefill, ...]
    decodes: tuple[DecodeBlock, ...]
    carried: Sequence[Recurrence]  # of each prefill, then of each decoded sample; the pass advances them


@dataclass(frozen=True)
class Layout(_OnePass):
    positions: Tensor  # [tokens]
    context: tuple[Segment, ...] | CacheUse  # a tree in the tokens' order for training, a cache for sampling
    adapter: AdapterUse
    routes: Tensor | None = None  # [tokens, layers, top-k] experts to use; -1 leaves the choice to the router
