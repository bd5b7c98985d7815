"""Gemma 4. Its sizes differ in having per-layer embeddings, layers that share keys and values, or routed experts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.mlp import MlpSpec
from graftwork.layers.moe import MoeSpec
from graftwork.layers.parallel_moe import ParallelMoeSpec
from graftwork.models.families.gemma2 import GemmaFields
from graftwork.models.family import Multimodal, SlidingRopeFamily
from graftwork.models.spec import DecoderSpec, LayerInputSpec
from graftwork.models.tensor_names import TensorNames


class HeadSizes(BaseModel):
    """An entry of `per_layer_config`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Text(GemmaFields, SlidingRopeFamily):
    tensor_names = TensorNames(has_megatron_names=False)
    default_theta = 1_000_000.0
    default_scaling: ClassVar[dict[str, Any]] = {"rope_type": "proportional", "partial_rotary_factor": 0.25}

    vocab_size: PositiveInt = 262_144
    num_hidden_layers: int = Field(30, gt=0, le=1024)
    sliding_window: PositiveInt = 512
    per_layer_config: dict[int, HeadSizes] | None = None  # older configs have the next two fields instead
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: NonNegativeInt = 262_144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    @property
    def _first_reusing(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def unused_tensors(self) -> dict[str, str]:
        return {
            f"{self.backbone_name}.layers.{layer}.self_attn.{name}.": "keys and values of layers that reuse others"
            for layer in range(self._first_reusing, self.num_hidden_layers)
            for name in ("k_proj", "v_proj", "k_norm")
        }

    def is_sliding(self, layer: int) -> bool:
        is_listed = self.layer_has_type("layer_types", layer, "sliding_attention", otherwise=(layer + 1) % 6 > 0)
        return is_listed and layer < self.num_hidden_layers - 1  # the last layer is full whatever the list says

    def mixer(self, layer: int) -> AttentionSpec:
        sizes, eps, bias = self._head_sizes(layer), self.rms_norm_eps, self.attention_bias
        spec = self.layer_attention(layer, sizes.head_dim)
        if spec.heads % (kv_heads := sizes.num_key_value_heads or spec.kv_heads):
            raise ValueError(f"the key/value heads of layer {layer} do not divide num_attention_heads")
        spec = replace(spec, kv_heads=kv_heads, scale=1.0, qk_norm_eps=eps, v_norm_eps=eps)
        spec = replace(spec, qkv_bias=bias, output_bias=bias, kv_sharing=self._kv_sharing(layer))
        return replace(spec, values_from_keys=self.attention_k_eq_v and not self.is_sliding(layer))

    def feed_forward(self, layer: int) -> MlpSpec | MoeSpec:
        is_wide = self.use_double_wide_mlp and layer >= self._first_reusing
        dense = MlpSpec(self.intermediate_size * (2 if is_wide else 1), self.activation)
        if not self.enable_moe_block:
            return dense
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        return ParallelMoeSpec(*sizes, self.activation, renormalize=True, shared=dense, norm_eps=self.rms_norm_eps)

    def decoder_spec(self) -> DecoderSpec:
        spec, inputs = super().decoder_spec(), None
        norms = self.layer_norms._replace(before_feed_forward=None) if self.enable_moe_block else self.layer_norms
        if width := self.hidden_size_per_layer_input:
            if self.vocab_size_per_layer_input < self.vocab_size:
                raise ValueError("vocab_size_per_layer_input should be at least vocab_size")
            inputs = LayerInputSpec(self.vocab_size_per_layer_input, self.num_hidden_layers, width, self.activation)
        layers = tuple(replace(layer, norms=norms, scaled=True) for layer in spec.layers)
        return replace(spec, layers=layers, layer_inputs=inputs, zero_centered_norms=False)

    def _head_sizes(self, layer: int) -> HeadSizes:
        if "per_layer_config" in self.model_fields_set or self.is_sliding(layer):
            return (self.per_layer_config or {}).get(layer, HeadSizes())
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return HeadSizes(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)

    def _kv_sharing(self, layer: int) -> Literal["store", "reuse"] | None:
        """The last layers reuse the keys and values of the last layer of their type that has its own."""
        if not self.num_kv_shared_layers:
            return None
        alike = [other for other in range(self._first_reusing) if self.is_sliding(other) == self.is_sliding(layer)]
        if not alike or (layer >= self._first_reusing and self._head_sizes(layer) != self._head_sizes(alike[-1])):
            raise ValueError(f"num_kv_shared_layers leaves no layer whose keys and values layer {layer} could reuse")
        return "reuse" if layer >= self._first_reusing else "store" if layer == alike[-1] else None


def _tower_projections(depth: int) -> Iterator[str]:
    leaves = *(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))
    yield from (f"model.vision_tower.encoder.layers.{index}.{leaf}.linear" for index in range(depth) for leaf in leaves)
    if depth:
        yield from ("model.vision_tower.patch_embedder.input_proj", "model.embed_vision.embedding_projection")


class Gemma4(Multimodal, Gemma4Text):
    tensor_names = replace(
        Gemma4Text.tensor_names,
        skipped={"model.embed_vision.": "the vision tower", "model.embed_audio.": "the audio tower"},
    ).with_towers(_tower_projections)
