"""Calls reward functions, inside a worker process."""

import math
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from graftwork.errors import UserError, suggest
from graftwork.trainers.rewards.builtin import BUILTINS, as_reward
from graftwork.trainers.rewards.values import as_reward_value, mean
from graftwork.trainers.user_code.calls import awaited, load_callable, passing_named_arguments, seed_generators

# What TRL passes to a reward function, besides the row's columns.
CALL_KEYS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class RewardHost:
    def __init__(self, specs: list[str], columns: list[str], pattern: str | None) -> None:
        self._rewards: dict[str, Callable[..., Any]] = {}
        for spec in specs:
            function = as_reward(spec, pattern) if spec in BUILTINS else _load_function(spec)
            offered = {*CALL_KEYS, *(["answers"] if spec in BUILTINS else columns)}
            self._rewards[spec] = passing_named_arguments(f"rl.reward={spec}", function, offered)

    def reward(
        self, spec: str, arguments: dict[str, list[Any]], origins: list[str], state: dict[str, float], seed: int
    ) -> tuple[list[float | None], dict[str, float], dict[str, list[Any]]]:
        """Returns the rewards, and the metrics and columns that the function logged. `origins` name the rows."""
        metrics: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}

        def log_metric(name: str, value: Any) -> None:
            if (number := _finite_or_none(value)) is not None:
                metrics.setdefault(str(name), []).append(number)

        services = {
            "trainer_state": SimpleNamespace(**state),
            "log_metric": log_metric,
            "log_extra": lambda column, values: extras.update({str(column): list(map(_to_json, values))}),
        }
        count, what = len(arguments["completions"]), f"rl.reward={spec}"
        seed_generators(seed)
        values = awaited(self._rewards[spec](**arguments | services))
        is_sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
        if not is_sized or isinstance(values, str | bytes | Mapping | Set):
            raise UserError(f"{what} returned {values!r:.60}. It must return a list, with one reward per completion.")
        if len(values) != count:
            raise UserError(f"{what} returned {len(values)} rewards for {count} completions. Return one for each.")
        means = {name: mean(logged) for name, logged in metrics.items()}
        rewards = [as_reward_value(value, f"{origin}: {what}") for value, origin in zip(values, origins, strict=True)]
        return rewards, means, extras


def _load_function(spec: str) -> Any:
    if ".py" not in spec:
        raise UserError(
            f"rl.reward={spec} should be one of {', '.join(BUILTINS)}, or file.py:name, or a reward model: a folder, "
            f"or OWNER/NAME on the hub.{suggest(spec, BUILTINS)}"
        )
    return load_callable("rl.reward", spec)


def _finite_or_none(value: Any) -> float | None:
    """What a function logs is only shown, so a value that JSON cannot hold is dropped and fails no call."""
    with suppress(OverflowError):
        if value is not None and math.isfinite(number := float(value)):
            return number
    return None


def _to_json(value: Any) -> Any:
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # a scalar of NumPy or torch
    if isinstance(value, int | float) and _finite_or_none(value) is None:
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
