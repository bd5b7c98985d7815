"""The architecture of a decoder, as a family derives it from config.json."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.latent_attention import LatentAttentionSpec
from graftwork.layers.linear_attention import DeltaAttentionSpec, GatedDeltaNetSpec
from graftwork.layers.mlp import MlpSpec
from graftwork.layers.moe import MoeSpec

DeltaSpec = DeltaAttentionSpec | GatedDeltaNetSpec
MixerSpec = AttentionSpec | LatentAttentionSpec | DeltaSpec  # the block that mixes tokens: attention of any kind


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: MlpSpec | MoeSpec
    output_conv_size: int = 0  # the kernel size of a short convolution on each block's output, if there is one

    @property
    def needs_previous_layer(self) -> bool:
        """Whether it needs more from the previous layer than its output, so that no pipeline stage can start here."""
        return isinstance(self.mixer, LatentAttentionSpec) and self.mixer.reuses_selection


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
    def moe(self) -> MoeSpec | None:
        return next((layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoeSpec)), None)

    @property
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
    def prunes_last_block(self) -> bool:
        return not self.layers[-1].output_conv_size  # a convolution after the block needs every token

    def kv_cache_shapes(self, tp: int) -> list[tuple[tuple[int, int], ...]]:
        return [layer.mixer.kv_cache_shapes(tp) for layer in self.layers]

    def recurrent_state_bytes(self, tp: int, dtype: torch.dtype) -> int:
        conv_rows = sum(2 * max(0, layer.output_conv_size - 1) for layer in self.layers)  # two convolutions' histories
        mixer_bytes = sum(layer.mixer.recurrent_state_bytes(tp, dtype) for layer in self.layers)
        return mixer_bytes + conv_rows * self.hidden_size * dtype.itemsize

    def num_block_residuals(self, layer: int) -> int:
        """How many values of the residual stream attention residuals have saved when this layer starts."""
        return -(-layer // self.residual_block_size) if self.residual_block_size else 0

    def stage_input_width(self, layer: int) -> int:
        return (1 + self.num_block_residuals(layer)) * self.hidden_size
