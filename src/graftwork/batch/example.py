"""One training example: a sequence of tokens, the targets to score, and what the loss needs to know about them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graftwork.errors import UserError


@dataclass(frozen=True, eq=False)
class Replay:
    """How a sequence was sampled, so that the trainer can score it under the same distribution.

    The arrays have one entry for each position that predicts a token.
    """

    temperature: float = 1.0
    routes: NDArray[np.int16] | None = None  # [positions, layers, top-k] chosen experts; -1 where none was recorded
    kept_counts: NDArray[np.int64] | None = None  # [positions] tokens left by top-k and top-p; 0 where all were
    kept_ids: NDArray[np.int32] | None = None  # those tokens, position after position


@dataclass(frozen=True, init=False, eq=False)
class Example:
    """A sequence of n tokens, in which position i predicts a target from `tokens[: i + 1]`.

    By default the target is `tokens[i + 1]`, and only targets with a weight are scored. Explicit `targets` are [n], or
    [n, k] for k targets at each position, and all of them are scored. `weights` (by default all ones) and each array
    in `loss_inputs` have one value for each target.
    """

    tokens: NDArray[np.int64]
    weights: NDArray[np.float32]
    replay: Replay
    targets: NDArray[np.int64] | None
    loss_inputs: Mapping[str, NDArray[np.float32]]

    def __init__(
        self,
        tokens: ArrayLike,
        weights: ArrayLike | None = None,
        replay: Replay | None = None,
        *,
        targets: ArrayLike | None = None,
        loss_inputs: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        ids = np.asarray(tokens)
        if ids.ndim != 1 or ids.size == 0 or ids.dtype.kind not in "iu":
            raise UserError("An example's tokens must be a non-empty list of integers.")
        shape: tuple[int, ...] = (ids.size - 1,)
        if targets is not None:
            targets = np.asarray(targets)
            shape = targets.shape
            if targets.dtype.kind not in "iu" or targets.ndim > 2 or shape[:1] != ids.shape or not targets.size:
                raise UserError(f"The targets must be integers, one or one row for each of the {ids.size} tokens.")
            targets = targets.astype(np.int64, copy=False)

        def per_target(name: str, values: ArrayLike) -> NDArray[np.float32]:
            array = np.asarray(values, np.float32)
            if array.shape != shape and targets is not None:
                raise UserError(f"{name} has shape {list(array.shape)}, and the targets have {list(shape)}.")
            if array.shape != shape:
                raise UserError(
                    f"An example of {ids.size} tokens takes {ids.size - 1} {name}, one for each token after the first, "
                    f"but it has {array.size}."
                )
            if not np.isfinite(array).all():
                raise UserError(f"An example's {name} must be finite.")
            return array

        replay = replay or Replay()
        if any(array is not None and len(array) != shape[0] for array in (replay.routes, replay.kept_counts)):
            raise UserError("An example's replay was recorded for a sequence of another length.")
        vars(self).update(  # the dataclass is frozen
            tokens=ids.astype(np.int64, copy=False),
            weights=np.ones(shape, np.float32) if weights is None else per_target("weights", weights),
            replay=replay,
            targets=targets,
            loss_inputs={name: per_target(name, values) for name, values in (loss_inputs or {}).items()},
        )

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.weights))

    def scored_indices(self, score_all: bool = False) -> NDArray[np.int64]:
        """Indices into the flattened targets of those whose log-probabilities are computed."""
        if score_all or self.targets is not None:
            return np.arange(self.weights.size)
        return (self.weights != 0).nonzero()[0]  # which is several times faster on booleans than on floats


# What one call of a loss reads: an example, or a tuple of them such as DPO's pair. A unit is never split between
# micro-batches.
LossUnit = Example | tuple[Example, ...]
Unit = TypeVar("Unit", bound=LossUnit)


class LocalBatch(list[Unit]):
    """One data replica's part of a batch, which may be empty. The engine takes it in place of the whole batch.

    Results by example are then for these alone, and sums such as the loss are still over all replicas.
    """


def as_batch(units: Iterable[Unit]) -> list[Unit]:
    return units if isinstance(units, LocalBatch) else list(units)


def examples_of(unit: LossUnit) -> tuple[Example, ...]:
    return unit if isinstance(unit, tuple) else (unit,)
