"""What the engine's passes and the sampler need from a model. `Decoder` and `WrappedModel` implement this.

Shapes: T tokens, N output rows, H hidden size, V vocabulary.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, LoraContext, Targets
from graftwork.config.sections.training import Recompute
from graftwork.distributed.mesh import Mesh
from graftwork.kernels.base import Kernels
from graftwork.kernels.runtime import Runtime
from graftwork.layers.linear import Projection
from graftwork.layers.moe import RoutingInfo

# What one layer hands to the next: the residual stream [T, H], followed by any earlier values of it that layers read.
LayerState = tuple[Tensor, ...]


class ModelSpec(Protocol):
    """The sizes and cache needs of the whole model, which are known before any weight is loaded."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def num_layers(self) -> int: ...

    @property
    def moe_layers(self) -> Sequence[int]: ...

    @property
    def short_context(self) -> int | None:
        """With LongRoPE, the length beyond which all tokens of a sequence take other frequencies."""

    @property
    def top_k(self) -> int:
        """The number of routed experts per token, or 0 in a dense model."""

    @property
    def prunes_last_block(self) -> bool:
        """Whether the last feed-forward block, and so its router, runs only on the tokens in `outputs`."""

    @property
    def is_recurrent(self) -> bool:
        """Whether a sequence has a recurrent state, so that its KV cache alone is not enough to continue it."""

    @property
    def selects_keys(self) -> bool:
        """Whether an indexer chooses the keys that each query sees."""

    @property
    def pads_rows(self) -> bool:
        """Whether the model can take neither packed rows nor the KV cache.

        A micro-batch then has one adapter and shares no prefix. A prompt is prefilled whole, and a sequence's recurrent
        state holds its keys and values too, which `kv_cache_shapes` only counts.
        """

    def kv_cache_shapes(self, tp: int) -> Sequence[Sequence[tuple[int, int]]]:
        """For each layer, the (heads, width) of each tensor that one token adds to a rank's KV cache."""

    def recurrent_state_bytes(self, tp: int, dtype: torch.dtype) -> int:
        """The size of one sequence's recurrent state on one rank, over all layers."""

    def stage_input_width(self, layer: int) -> int:
        """The width of the activations that a pipeline stage receives, if it starts at this layer."""


class CausalLM(Protocol):
    """One rank's shard of a causal language model."""

    runtime: Runtime
    kernels: Kernels
    mesh: Mesh
    stage: range  # the layers of this rank's pipeline stage

    @property
    def spec(self) -> ModelSpec: ...

    def __call__(
        self,
        inputs: Tensor,
        batch: ForwardBatch,
        outputs: Tensor | None = None,
        targets: Targets | None = None,
        recompute: Recompute = "none",
        route_all: bool = False,
    ) -> tuple[Tensor, dict[int, RoutingInfo]]:
        """Run this pipeline stage, and return its output and the routing of each of its MoE layers.

        `inputs` holds token ids [T] on the first stage, and the previous stage's output on the others. The last stage
        returns the final hidden states [N, H] of the tokens that `outputs` indexes, or, given `targets` too, the
        targets' logprobs. With `route_all`, every token goes through the last layer's router.
        """

    def compute_logits(self, hidden: Tensor, temperatures: Tensor | None, lora: LoraContext) -> Tensor:
        """Apply the head for sampling: hidden [N, H] and temperatures [N], or None for 1 -> fp32 logits [N, V]."""

    def projections(self) -> Mapping[str, Projection]:
        """This rank's modules that can take an adapter, by their Hugging Face names."""


class LayerwiseLM(CausalLM, Protocol):
    """A model that also offers the steps of a call, for a pass that takes a whole batch through each layer."""

    def embed(self, inputs: Tensor, lora: LoraContext) -> LayerState: ...

    def run_layer(
        self, index: int, state: LayerState, batch: ForwardBatch, outputs: Tensor | None
    ) -> tuple[LayerState, RoutingInfo | None]:
        """A tensor that the layer only hands on is the same object in the result."""

    def finish(self, state: LayerState, batch: ForwardBatch, outputs: Tensor | None, targets: Targets | None) -> Tensor:
        """Apply the final norm, and with `targets` the head."""

    def layer_parameters(self, index: int) -> Iterator[nn.Parameter]:
        """With those of its adapters."""
