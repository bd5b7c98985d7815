"""One sequence of tokens, and which of them are trained."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graftwork.errors import UserError


@dataclass(frozen=True, init=False, eq=False)
class Example:
    """`weights[i]` is the weight of predicting `tokens[i + 1]`. Without weights, every token is trained."""

    tokens: NDArray[np.int64]  # [n]
    weights: NDArray[np.float32]  # [n - 1]

    def __init__(self, tokens: ArrayLike, weights: ArrayLike | None = None) -> None:
        ids = np.asarray(tokens)
        if ids.ndim != 1 or ids.size == 0 or ids.dtype.kind not in "iu":
            raise UserError("An example's tokens must be a non-empty list of integers.")
        values = np.ones(ids.size - 1, np.float32) if weights is None else np.asarray(weights, np.float32)
        if values.shape != (ids.size - 1,):
            raise UserError(
                f"An example of {ids.size} tokens takes {ids.size - 1} weights, one for each token after the first, "
                f"but it has {values.size}."
            )
        if not np.isfinite(values).all():
            raise UserError("An example's weights must be finite.")
        object.__setattr__(self, "tokens", ids.astype(np.int64, copy=False))
        object.__setattr__(self, "weights", values)

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.weights))
