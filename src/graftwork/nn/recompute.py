"""Trading time for activation memory."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

Result = TypeVar("Result")


def call(function: Callable[..., Result], *arguments: Any, recompute: bool) -> Result:
    """With `recompute`, keeps only the arguments and runs `function` again in the backward pass."""
    if recompute and torch.is_grad_enabled():
        # Dropout is keyed by the layout, so there is no generator state to replay.
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
    return function(*arguments)
