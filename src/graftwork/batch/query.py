"""A sequence whose targets are given outright, for an adapter of its own."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Query:
    """Asks for the log-probability of `targets[i, k]` after `tokens[: i + 1]`."""

    tokens: NDArray[np.int64]  # [n]
    targets: NDArray[np.int64]  # [n, k], or [n] for one each
    slot: str
