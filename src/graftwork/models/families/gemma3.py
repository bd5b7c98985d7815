"""Gemma 3: Gemma 2's layer with normalized queries and keys, and with a RoPE of their own in the sliding layers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Self

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from graftwork.layers.attention import AttentionSpec
from graftwork.models.families.gemma2 import GemmaFields
from graftwork.models.family import Multimodal, SlidingRopeFamily
from graftwork.models.tensor_names import LLAVA_RENAMES, TensorNames


class Gemma3Text(GemmaFields, SlidingRopeFamily):
    default_theta = 1_000_000.0

    vocab_size: PositiveInt = 262_208
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: PositiveInt | None = Field(  # it may be null beside `layer_types`
        6, validation_alias=AliasChoices("sliding_window_pattern", "_sliding_window_pattern")
    )
    attn_logit_softcapping: None = None  # transformers reads it and does not apply it
    use_bidirectional_attention: Literal[False] | None = None

    def is_sliding(self, layer: int) -> bool:
        by_default = (layer + 1) % (self.sliding_window_pattern or 6) > 0
        return self.layer_has_type("layer_types", layer, "sliding_attention", by_default)

    def mixer(self, layer: int) -> AttentionSpec:
        normed = replace(self.layer_attention(layer), qk_norm_eps=self.rms_norm_eps, qk_norm_zero_centered=True)
        bias = self.attention_bias
        return replace(normed, scale=self.query_pre_attn_scalar**-0.5, qkv_bias=bias, output_bias=bias)


def _tower_projections(depth: int) -> Iterator[str]:
    leaves = *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")), "mlp.fc1", "mlp.fc2"
    yield from (f"model.vision_tower.encoder.layers.{index}.{leaf}" for index in range(depth) for leaf in leaves)


class Gemma3(Multimodal, Gemma3Text):
    tensor_names = TensorNames(renames=LLAVA_RENAMES).with_towers(_tower_projections)

    @model_validator(mode="after")
    def _check_cap(self) -> Self:
        if self.final_logit_softcapping:
            raise ValueError("final_logit_softcapping is set, and transformers applies it only to a gemma3_text model")
        return self
