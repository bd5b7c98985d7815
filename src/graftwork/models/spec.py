"""The architecture of a decoder, as a family derives it from config.json."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch

from graftwork.kernels.activation import Activation
from graftwork.layers.attention import AttentionSpec
from graftwork.layers.hyper_connection import HyperConnectionSpec
from graftwork.layers.latent_attention import LatentAttentionSpec
from graftwork.layers.linear_attention import DeltaAttentionSpec, GatedDeltaNetSpec
from graftwork.layers.mlp import MlpSpec
from graftwork.layers.moe import MoeSpec

DeltaSpec = DeltaAttentionSpec | GatedDeltaNetSpec
MixerSpec = AttentionSpec | LatentAttentionSpec | DeltaSpec  # the block that mixes tokens: attention of any kind


class LayerNorms(NamedTuple):
    """The names of a layer's norms, and None where it has none. A norm after a block applies before the addition."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_feed_forward: str | None = "post_attention_layernorm"
    after_feed_forward: str | None = None


@dataclass(frozen=True)
class LayerInputSpec:
    """A second embedding, which gives each layer a short vector for each token. The layer gates it and adds it."""

    vocab_size: int
    num_layers: int
    width: int  # of one layer's vector
    activation: Activation


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: MlpSpec | MoeSpec
    output_conv_size: int = 0  # the kernel size of a short convolution on each block's output, if there is one
    norms: LayerNorms = LayerNorms()  # noqa: RUF009
    scaled: bool = False  # the layer ends by multiplying the residual stream by one stored number

    @property
    def kv_sharing(self) -> str | None:
        return self.mixer.kv_sharing if isinstance(self.mixer, AttentionSpec) else None


@dataclass(frozen=True)
class DecoderSpec:
    """Implements `ModelSpec`, which documents most of the members."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tie_word_embeddings: bool
    pad_token_id: int | None  # this token's input embedding gets no gradient
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    layer_inputs: LayerInputSpec | None = None
    hyper_connections: HyperConnectionSpec | None = None  # these take the place of the layers' norms and the final one
    zero_centered_norms: bool = False  # a norm's scale is 1 + weight
    normalizes_embedding: bool = False
    head_padding: int = 0  # rows at the end of the head that are no tokens, whose logits are dropped
    residual_block_size: int | None = None  # attention residuals save the residual stream once in this many layers
    backbone_name: str = "model"
    head_name: str = "lm_head"
    pads_rows: ClassVar[bool] = False

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def stream_width(self) -> int:
        return self.hidden_size * (self.hyper_connections.streams if self.hyper_connections else 1)

    @property
    def moe(self) -> MoeSpec | None:
        return next((layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoeSpec)), None)

    @cached_property
    def moe_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.feed_forward, MoeSpec)]

    @property
    def top_k(self) -> int:
        return self.moe.top_k if self.moe else 0

    @property
    def has_delta_rule(self) -> bool:
        return any(isinstance(layer.mixer, DeltaSpec) for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        return self.has_delta_rule or any(layer.output_conv_size for layer in self.layers)

    @property
    def selects_keys(self) -> bool:
        return any(getattr(layer.mixer, "indexer", None) for layer in self.layers)

    @property
    def prunes_last_block(self) -> bool:
        return not self.layers[-1].output_conv_size  # a convolution after the block needs every token

    @cached_property
    def short_context(self) -> int | None:
        ropes = (getattr(layer.mixer, "rope", None) for layer in self.layers)
        return next((rope.short_context for rope in ropes if rope and rope.short_context), None)

    def kv_cache_shapes(self, tp: int) -> list[tuple[tuple[int, int], ...]]:
        return [layer.mixer.kv_cache_shapes(tp) for layer in self.layers]

    def recurrent_state_bytes(self, tp: int, dtype: torch.dtype) -> int:
        conv_rows = sum(2 * max(0, layer.output_conv_size - 1) for layer in self.layers)  # two convolutions' histories
        mixer_bytes = sum(layer.mixer.recurrent_state_bytes(tp, dtype) for layer in self.layers)
        return mixer_bytes + conv_rows * self.hidden_size * dtype.itemsize

    def num_block_residuals(self, layer: int) -> int:
        """How many values of the residual stream attention residuals have saved when this layer starts."""
        return -(-layer // self.residual_block_size) if self.residual_block_size else 0

    def with_toy_layers(self, layers: tuple[LayerSpec, ...]) -> Self:
        """For `verify`: these layers, and toy sizes for what lies between them."""
        # A norm follows the per-layer inputs' gate. With only a few of them, it magnifies rounding a thousandfold.
        inputs = self.layer_inputs and LayerInputSpec(self.vocab_size, len(layers), 29, self.layer_inputs.activation)
        connections = self.hyper_connections and HyperConnectionSpec(streams=3, rank=5)
        return replace(self, layers=layers, layer_inputs=inputs, hyper_connections=connections)

    def num_layer_inputs(self, layer: int) -> int:
        """How many per-layer inputs are still to be used when this layer starts."""
        return self.layer_inputs.num_layers - layer if self.layer_inputs else 0

    def stage_input_widths(self, layer: int) -> list[int]:
        """Of the residual stream, its saved values and the per-layer inputs, if a pipeline stage starts here."""
        inputs = [self.layer_inputs.width] * self.num_layer_inputs(layer) if self.layer_inputs else []
        return [self.stream_width] * (1 + self.num_block_residuals(layer)) + inputs

    def stage_input_width(self, layer: int) -> int:
        return sum(self.stage_input_widths(layer))

    @cached_property
    def kv_sources(self) -> dict[int, int]:
        """For each layer that reuses keys and values, the layer that computes them."""
        sources, latest = {}, {}
        for index, layer in enumerate(self.layers):
            if isinstance(layer.mixer, AttentionSpec) and layer.kv_sharing == "store":
                latest[layer.mixer.window] = index
            elif isinstance(layer.mixer, AttentionSpec) and layer.kv_sharing == "reuse":
                sources[index] = latest[layer.mixer.window]
        return sources

    def can_start_stage(self, layer: int) -> bool:
        """Keys and values, and a selection of keys, do not cross from one pipeline stage to the next."""
        mixer = self.layers[layer].mixer
        if layer and isinstance(mixer, LatentAttentionSpec) and mixer.reuses_selection:
            return False
        return not any(source < layer <= user for user, source in self.kv_sources.items())
