"""Carries a batch to graftwork's modules inside a transformers model, whose own code hands on no such argument."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from graftwork.batch.forward_batch import ForwardBatch, LoraContext
from graftwork.kernels.base import Kernels
from graftwork.rng import random_bits


@dataclass
class ModelCall:
    """One call of the transformers model."""

    lora: LoraContext  # of the flattened tokens
    kernels: Kernels
    packed: ForwardBatch | None = None  # if graftwork's attention runs the batch
    recomputes: bool = False
    is_in_backbone: bool = False
    hidden: Tensor | None = None  # if set, the backbone is skipped and gives this
    # The (heads, width) of the keys and of the values in each attention call so far. A call's index is its KV cache's.
    attended: list[tuple[tuple[int, int], ...]] = field(default_factory=list)

    def lora_for(self, rows: int) -> LoraContext:
        """A projection may see other rows than the tokens, such as one expert's. Those get dropout keys by position."""
        keys = self.lora.dropout_keys
        if keys is None or len(keys) == rows:
            return self.lora
        return self.lora.with_row_data(random_bits(keys[-1], torch.arange(rows, device=keys.device)))


_current: ContextVar[ModelCall] = ContextVar("model_call")
current_call = _current.get


@contextmanager
def during(call: ModelCall) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)
