"""What the start-up check has found out about a wrapped model."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from graftwork.layers.moe import MoeSpec
from graftwork.models.wrapped.skeleton import Skeletons

# How a model that cannot be packed is sampled from:
# "batched": on its own cache, with the prompts that arrive together padded on the left, as in transformers' `generate`.
# "by_prompt": on its own cache, with only prompts of one length in a batch.
# "uncached": by computing the whole sequence again for each token.
OwnCacheUse = Literal["batched", "by_prompt", "uncached"]


@dataclass(frozen=True, kw_only=True)
class WrappedSpec:
    """Implements `ModelSpec`, which documents most of the members. The defaults hold until the check has run."""

    skeletons: Skeletons
    layers_path: str  # of the list of layers
    num_layers: int
    towers: tuple[str, ...] = ()  # the paths of the modules that text never reaches in a multimodal model
    vocab_size: int = 0
    hidden_size: int = 0
    moe: MoeSpec | None = None  # only its sizes hold
    logit_scale: float | None = None  # None if the logits are not just a multiple of the head's output
    why_padded: str | None = "it has not been checked"  # None if its rows are packed
    own_cache_use: OwnCacheUse = "uncached"
    cache_shapes: tuple[tuple[tuple[int, int], ...], ...] = ()  # for each attention call, or one for its own cache
    state_values: int = 0  # in its own cache, for a sequence of any length

    # The model's own routers choose the experts, so the engine neither records nor replays their choices.
    moe_layers: ClassVar[tuple[int, ...]] = ()
    prunes_last_block: ClassVar[bool] = False
    selects_keys: ClassVar[bool] = False
    short_context: ClassVar[None] = None

    @property
    def top_k(self) -> int:
        return self.moe.top_k if self.moe else 0

    @property
    def pads_rows(self) -> bool:
        return self.why_padded is not None

    @property
    def is_recurrent(self) -> bool:
        return self.pads_rows

    def kv_cache_shapes(self, tp: int) -> tuple[tuple[tuple[int, int], ...], ...]:
        return self.cache_shapes

    def recurrent_state_bytes(self, tp: int, dtype: torch.dtype) -> int:
        return self.state_values * torch.float32.itemsize  # models keep such states in fp32

    def stage_input_width(self, layer: int) -> int:
        return self.hidden_size
