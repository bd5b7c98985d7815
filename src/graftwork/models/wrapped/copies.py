"""Lets adapters change the modules that transformers' own code runs: the embedding, and the norms of the hidden states.

The adapters' parameters are in a child named `graft`. The module's own forward pass then runs on them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.distributed.collectives import SINGLE_RANK
from graftwork.distributed.sharding import ShardSpec
from graftwork.layers.adaptable import AdaptableModule
from graftwork.layers.embedding import AdaptedEmbedding
from graftwork.models.wrapped.context import current_call

Forward = Callable[..., Tensor]


class EmbeddingGraft(AdaptedEmbedding):
    def __init__(self, embedding: nn.Embedding, shard: ShardSpec) -> None:
        super().__init__()
        self.shard, self.tp, self.padding_row = shard, SINGLE_RANK, embedding.padding_idx
        embedding.forward = partial(self._look_up, embedding, embedding.forward)  # type: ignore[method-assign]

    def _look_up(self, embedding: nn.Embedding, forward: Forward, *given: Tensor, **named: Tensor) -> Tensor:
        """The module gets a table of this batch's rows, so that it still applies its own scale."""
        (tokens,), lora = (*given, *named.values()), current_call().lora
        if not any(map(self.needs_own_code, lora.adapters)):
            return forward(tokens)
        flat = tokens.flatten()
        rows = self.adapt_rows(F.embedding(flat, embedding.weight), flat, lora)
        with _shadowed(embedding, {"weight": rows, "padding_idx": None}):
            return forward(torch.arange(len(flat), device=flat.device).view_as(tokens))


class NormGraft(AdaptableModule):
    def __init__(self, norm: nn.Module, shards: Mapping[str, ShardSpec]) -> None:
        super().__init__()
        self._base_shards = shards
        norm.forward = partial(self._normalize, norm, norm.forward)

    def base_shard(self, parameter: str) -> ShardSpec:
        return self._base_shards[parameter]

    @property
    def base_parameter_names(self) -> list[str]:
        return list(self._base_shards)

    def _normalize(self, norm: nn.Module, forward: Forward, *given: Tensor, **named: Tensor) -> Tensor:
        def with_copies(adapter: str | None, _: Tensor, rows: Tensor) -> Tensor:
            copies = {name: copy.values.to(getattr(norm, name)) for name, copy in self.copy_layers(adapter).items()}
            with _shadowed(norm, copies):
                return forward(rows)

        (x,) = *given, *named.values()
        y, lora = forward(x), current_call().lora
        if not any(map(self.needs_own_code, lora.adapters)):
            return y
        return self.for_each_adapter(lora, y.flatten(0, -2), x.flatten(0, -2), with_copies).view_as(y)


@contextmanager
def _shadowed(module: nn.Module, values: Mapping[str, object]) -> Iterator[None]:
    attributes = vars(module)
    earlier = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(earlier)
