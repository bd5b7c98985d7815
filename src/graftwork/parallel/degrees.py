"""A layout's sizes, and the factors that follow from them.

`ep` reuses a stage's dp x tp ranks. As much of it as divides `dp` lies across data replicas, which exchange tokens.
The rest lies across tensor ranks, which already hold the same tokens. What it leaves of `tp` slices each expert.
"""

import math
from typing import NamedTuple, Self

from graftwork.config.settings import ParallelSettings


class Degrees(NamedTuple):
    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, parallel: ParallelSettings) -> Self:
        return cls(parallel.dp, parallel.tp, parallel.pp, parallel.ep)

    @property
    def world(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def dispatch(self) -> int:
        """Data replicas that exchange tokens."""
        return math.gcd(self.ep, self.dp)

    @property
    def expert_copies(self) -> int:
        return self.dp // self.dispatch

    @property
    def expert_slices(self) -> int:
        return self.tp * self.dispatch // self.ep

    def __str__(self) -> str:
        return " ".join(f"parallel.{name}={size}" for name, size in self._asdict().items() if size > 1) or "one rank"
