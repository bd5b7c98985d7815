"""Gemma 2: a norm before and after each block, a window on every other layer, and soft caps on scores and logits."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.models.family import LayerType, RotaryFamily
from graftwork.models.spec import DecoderSpec, LayerNorms


class GemmaFields(RotaryFamily):
    """What all Gemmas share. A multimodal config leaves out even the sizes that have their default values."""

    layer_norms = LayerNorms(
        "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
    )

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: int = Field(26, gt=0, le=1024)
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    max_position_embeddings: PositiveInt = 131_072
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    attention_bias: bool = False
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal[False, "vision"] | None = None  # among an image's tokens, which text has not

    def decoder_spec(self) -> DecoderSpec:
        scale, cap = self.hidden_size**0.5, self.final_logit_softcapping
        return replace(super().decoder_spec(), embedding_scale=scale, logit_soft_cap=cap, zero_centered_norms=True)


class Gemma2(GemmaFields):
    max_position_embeddings: PositiveInt = 8192
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0
    use_bidirectional_attention: Literal[False] | None = None

    def mixer(self, layer: int) -> AttentionSpec:
        is_sliding = self.layer_has_type("layer_types", layer, "sliding_attention", otherwise=layer % 2 == 0)
        return replace(
            self.attention(),
            scale=self.query_pre_attn_scalar**-0.5,
            window=self.sliding_window if is_sliding else None,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            soft_cap=self.attn_logit_softcapping,
        )
