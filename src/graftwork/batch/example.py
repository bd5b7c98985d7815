"""One sequence of tokens, and which of them are trained."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graftwork.errors import UserError


@dataclass(frozen=True, eq=False)
class Replay:
    """How a sequence of n tokens was sampled, so that the trainer can score the same distribution."""

    temperature: float = 1.0
    routes: NDArray[np.int16] | None = None  # [n - 1, layers, top-k] chosen experts; -1 where none was recorded
    kept_counts: NDArray[np.int64] | None = None  # [n - 1] tokens left by top-k and top-p; 0 where all were
    kept_ids: NDArray[np.int32] | None = None  # those tokens, position after position


@dataclass(frozen=True, init=False, eq=False)
class Example:
    """`weights[i]` is the weight of predicting `tokens[i + 1]`. Without weights, every token is trained."""

    tokens: NDArray[np.int64]  # [n]
    weights: NDArray[np.float32]  # [n - 1]
    replay: Replay

    def __init__(self, tokens: ArrayLike, weights: ArrayLike | None = None, replay: Replay | None = None) -> None:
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
        object.__setattr__(self, "replay", replay or Replay())
        if any(each is not None and len(each) != len(values) for each in (self.replay.routes, self.replay.kept_counts)):
            raise UserError("An example's replay was recorded for a sequence of another length.")

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.weights))
