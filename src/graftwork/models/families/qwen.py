"""Qwen2, Qwen2.5 and Qwen3, dense and MoE."""

from dataclasses import replace
from typing import Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, model_validator

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.mlp import MlpSpec
from graftwork.layers.moe import MoeSpec
from graftwork.models.family import LayerType, RotaryFamily
from graftwork.models.tensor_names import TensorNames, per_expert_tensors


class Qwen2(RotaryFamily):
    """Queries, keys and values have biases, and the upper layers may have a sliding window."""

    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096  # some configs hold 0 when it is off
    max_window_layers: int = 28
    layer_types: list[LayerType] | None = None

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.use_sliding_window and self.sliding_window == 0:
            raise ValueError("use_sliding_window needs a sliding_window above 0")
        return self

    def window(self, layer: int) -> int | None:
        is_sliding = self.layer_has_type("layer_types", layer, "sliding_attention", layer >= self.max_window_layers)
        return self.sliding_window if self.use_sliding_window and is_sliding else None

    def mixer(self, layer: int) -> AttentionSpec:
        return replace(self.attention(), qkv_bias=True, window=self.window(layer))


class Qwen3(Qwen2):
    """Qwen2 with normalized queries and keys, and with biases only if the config asks for them."""

    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def mixer(self, layer: int) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().mixer(layer), qkv_bias=bias, output_bias=bias, qk_norm_eps=self.rms_norm_eps)


class QwenMoeFields(Qwen2):
    """Routed experts, with dense layers where the config asks for them."""

    tensor_names = TensorNames(stored=per_expert_tensors(), default_layout="per_expert")

    num_experts: NonNegativeInt = Field(128, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def feed_forward(self, layer: int) -> MlpSpec | MoeSpec:
        if not self.num_experts or layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super().feed_forward(layer)
        return self.experts()

    def experts(self) -> MoeSpec:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return MoeSpec(*sizes, self.activation, renormalize=self.norm_topk_prob)


class Qwen2Moe(QwenMoeFields):
    """Qwen1.5-MoE and Qwen2-MoE, which also have a shared expert with a gate of its own."""

    num_key_value_heads: PositiveInt | None = 16
    qkv_bias: bool = True
    num_experts: NonNegativeInt = 60
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    shared_expert_intermediate_size: PositiveInt = 5632

    def window(self, layer: int) -> int | None:
        """Unlike in Qwen2, it is every other layer below `max_window_layers` that slides."""
        by_default = layer % 2 == 0 and layer < self.max_window_layers
        is_sliding = self.layer_has_type("layer_types", layer, "sliding_attention", by_default)
        return self.sliding_window if self.use_sliding_window and is_sliding else None

    def mixer(self, layer: int) -> AttentionSpec:
        return replace(super().mixer(layer), qkv_bias=self.qkv_bias)

    def experts(self) -> MoeSpec:
        shared = MlpSpec(self.shared_expert_intermediate_size, self.activation, name="shared_expert")
        return replace(super().experts(), shared=shared, shared_is_gated=True)


class Qwen3Moe(QwenMoeFields, Qwen3):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None

    def window(self, layer: int) -> int | None:
        """The window applies to every layer, because this family does not read `max_window_layers`."""
        return self.sliding_window if self.use_sliding_window else None
