"""Qwen4 and Qwen4-MoE: Qwen3.5's blocks between hyper-connections, with sparse attention in place of full attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.hyper_connection import HyperConnectionSpec
from graftwork.layers.indexed_attention import GroupIndexerSpec, IndexedAttentionSpec
from graftwork.layers.linear_attention import GatedDeltaNetSpec
from graftwork.layers.moe import MoeSpec
from graftwork.models.families.qwen3_5 import Qwen35, Qwen35Moe, Qwen35MoeText, Qwen35Text
from graftwork.models.family import ExpertCount, Family, Multimodal
from graftwork.models.spec import DecoderSpec, MixerSpec
from graftwork.models.tensor_names import TensorNames


def _names(of: type[Family]) -> TensorNames:
    ungrouped = "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"
    return replace(of.tensor_names, ungrouped=ungrouped, has_megatron_names=False)


class Qwen4Text(Qwen35Text):
    tensor_names = _names(Qwen35Text)
    default_rotary_factor = 1.0

    intermediate_size: PositiveInt = 12_288
    num_key_value_heads: PositiveInt | None = 2
    output_gate_type: Literal["silu", "sigmoid"] | None = None
    hc_count: int = Field(4, gt=1)
    hc_lowrank: PositiveInt = 320
    indexer_n_heads: PositiveInt = 16
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: PositiveInt = 256
    indexer_budget: PositiveInt = 2048
    indexer_compress_ratio: PositiveInt = 4

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        if isinstance(types := config.get("layer_types"), list):  # transformers renames full attention as it reads
            config = config | {"layer_types": ["full_attention" if t == "indexed_attention" else t for t in types]}
        return super().normalize_config(config)

    def mixer(self, layer: int) -> MixerSpec:
        spec = super().mixer(layer)
        if isinstance(spec, GatedDeltaNetSpec):
            return replace(spec, gate_uses_silu=self.output_gate_type != "sigmoid")
        assert isinstance(spec, AttentionSpec)
        top_groups, remainder = divmod(self.indexer_budget, self.indexer_compress_ratio)
        if remainder:
            raise ValueError("indexer_compress_ratio does not divide indexer_budget")
        # The adapter tools read a config without its RoPE fields, so only a share that is given is checked here.
        if self.rope_parameters.partial_rotary_factor and self.indexer_head_dim < self.rotary_dim:
            raise ValueError("indexer_head_dim should be at least the share of head_dim that RoPE rotates")
        indexer = GroupIndexerSpec(self.indexer_n_heads, self.indexer_head_dim, self.indexer_compress_ratio, top_groups)
        return IndexedAttentionSpec(**vars(spec), indexer=indexer)

    def decoder_spec(self) -> DecoderSpec:
        return replace(super().decoder_spec(), hyper_connections=HyperConnectionSpec(self.hc_count, self.hc_lowrank))


class Qwen4(Multimodal, Qwen4Text):
    tensor_names = _names(Qwen35)


class Qwen4MoeText(Qwen4Text, Qwen35MoeText):
    tensor_names = _names(Qwen35MoeText)

    indexer_n_heads: PositiveInt = 4
    num_experts: ExpertCount = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True

    @classmethod
    def for_config(cls, config: Mapping[str, Any]) -> type[Family]:
        text = config.get(cls.text_section) if cls.text_section else config
        if isinstance(text, Mapping) and text.get("ple_layer_ids"):
            raise ValueError("ple_layer_ids is set, and the native decoder has no n-gram embeddings")
        return cls

    def feed_forward(self, layer: int) -> MoeSpec:
        return self.experts(self.norm_topk_prob)


class Qwen4Moe(Multimodal, Qwen4MoeText):
    tensor_names = _names(Qwen35Moe)
