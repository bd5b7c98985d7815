"""GLM-4.5, GLM-4.7-Flash and GLM-5."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.latent_attention import LatentAttentionSpec
from graftwork.models.families.deepseek_v3 import DeepseekV3
from graftwork.models.families.deepseek_v32 import DeepseekV32
from graftwork.models.family import ExpertCount, GroupCount, RotaryFamily, SigmoidMoeFields
from graftwork.models.tensor_names import TensorNames, per_expert_tensors


class Glm4Moe(SigmoidMoeFields, RotaryFamily):
    """GLM-4.5: grouped-query attention with RoPE on half of each head, and DeepSeek-V3's experts."""

    tensor_names = TensorNames(stored=per_expert_tensors(), default_layout="per_expert")
    default_rotary_factor = 0.5

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    moe_intermediate_size: PositiveInt = 1408
    num_experts: ExpertCount = 128
    routed_scaling_factor: float = 1.0

    def mixer(self, layer: int) -> AttentionSpec:
        eps = self.rms_norm_eps if self.use_qk_norm else None
        return replace(self.attention(), qkv_bias=self.attention_bias, qk_norm_eps=eps)


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

    max_position_embeddings: PositiveInt = 202_752
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1536
    num_experts: ExpertCount = 64
    num_experts_per_tok: PositiveInt = 4
    n_group: GroupCount = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: float = 1.8


class GlmMoeDsa(DeepseekV32):
    """GLM-5: DeepSeek-V3.2, in which a layer may reuse the previous layer's selection instead of having an indexer."""

    max_position_embeddings: PositiveInt = 202_752
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt = 2048
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    n_group: GroupCount = 1
    topk_group: PositiveInt = 1
    index_n_heads: PositiveInt = 32
    indexer_rope_interleave: Literal[True] = True
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        pattern = config.get("index_topk_pattern")
        if isinstance(pattern, str):
            pattern = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
        return super().normalize_config(config) | {"indexer_types": config.get("indexer_types") or pattern}

    def mixer(self, layer: int) -> LatentAttentionSpec:
        sparse = super().mixer(layer)
        since_first = max(0, layer + 1 - self.index_skip_topk_offset)
        if self.layer_has_type("indexer_types", layer, "shared", since_first % max(1, self.index_topk_freq) > 0):
            if layer == 0:
                raise ValueError("indexer_types should give the first layer an indexer")
            return replace(sparse, indexer=None, reuses_selection=True)
        return sparse
