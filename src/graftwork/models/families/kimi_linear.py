"""Kimi Linear: delta attention with a latent attention layer among every few, and experts beside shared ones."""

from typing import Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    NegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from graftwork.models.family import Family
from graftwork.nn.delta_attention import DeltaAttentionSpec
from graftwork.nn.latent_attention import LatentAttentionSpec
from graftwork.nn.mlp import MlpSpec
from graftwork.nn.moe import MoeSpec
from graftwork.nn.router import SigmoidRouting
from graftwork.ops.activation import ACTIVATIONS, Activation


class LinearAttentionConfig(BaseModel):
    num_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    short_conv_kernel_size: PositiveInt | None = None
    kda_layers: list[PositiveInt] | None = None  # both count from 1
    full_attn_layers: list[PositiveInt] | None = None
    gate_lower_bound: NegativeFloat | None = None
    use_full_rank_gate: bool = False


class KimiLinear(Family):
    """Where a field has two spellings, transformers writes the first, and Moonshot the second."""

    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = Field(
        1_048_576, validation_alias=AliasChoices("max_position_embeddings", "model_max_length")
    )
    pad_token_id: int | None = 163_839

    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    linear_attn_config: LinearAttentionConfig | None = None
    linear_num_heads: PositiveInt = 32
    linear_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: NonNegativeInt = 64
    v_head_dim: PositiveInt = 128
    attention_bias: bool = False
    mla_use_nope: Literal[True] = True

    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    first_k_dense_replace: NonNegativeInt = 1
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: PositiveInt = 1024
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    num_experts: PositiveInt = Field(256, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_token: PositiveInt = Field(
        8, validation_alias=AliasChoices("num_experts_per_tok", "num_experts_per_token")
    )
    num_shared_experts: NonNegativeInt = Field(
        1, validation_alias=AliasChoices("n_shared_experts", "num_shared_experts")
    )
    moe_renormalize: bool = Field(True, validation_alias=AliasChoices("norm_topk_prob", "moe_renormalize"))
    num_expert_group: PositiveInt = Field(1, validation_alias=AliasChoices("n_group", "num_expert_group"))
    topk_group: PositiveInt = 1
    routed_scaling_factor: float = 2.446

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.num_key_value_heads not in (None, self.num_attention_heads):
            raise ValueError("num_key_value_heads should equal num_attention_heads in latent attention")
        size, left = divmod(self.num_experts, self.num_expert_group)
        if self.num_expert_group > 1 and (left or size < 2 or size * self.topk_group < self.num_experts_per_token):
            raise ValueError(
                "num_expert_group should give equal groups of 2 or more, and topk_group enough to choose from"
            )
        return self

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_act]

    def mixer(self, layer: int) -> DeltaAttentionSpec | LatentAttentionSpec:
        return self.delta_attention() if self._is_delta(layer) else self.latent_attention()

    def delta_attention(self) -> DeltaAttentionSpec:
        own = self.linear_attn_config or LinearAttentionConfig()
        return DeltaAttentionSpec(
            own.num_heads or self.linear_num_heads,
            own.head_dim or self.linear_head_dim,
            own.short_conv_kernel_size or self.linear_conv_kernel_dim,
            self.rms_norm_eps,
            own.gate_lower_bound,
            own.use_full_rank_gate,
            forget_gate_name="forget_gate",
        )

    def latent_attention(self) -> LatentAttentionSpec:
        sizes = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        return LatentAttentionSpec(self.num_attention_heads, self.q_lora_rank, *sizes, bias=self.attention_bias)

    def feed_forward(self, layer: int) -> MlpSpec | MoeSpec:
        is_dense = self.is_type("mlp_layer_types", layer, "dense", otherwise=layer < self.first_k_dense_replace)
        return MlpSpec(self.intermediate_size, self.activation) if is_dense else self.experts()

    def experts(self) -> MoeSpec:
        shared = self.num_shared_experts * self.moe_intermediate_size
        return MoeSpec(
            self.num_experts,
            self.num_experts_per_token,
            self.moe_intermediate_size,
            self.activation,
            self.moe_renormalize,
            sigmoid=SigmoidRouting(self.routed_scaling_factor, self.num_expert_group, self.topk_group),
            shared=MlpSpec(shared, self.activation) if shared else None,
        )

    def _is_delta(self, layer: int) -> bool:
        own, is_delta = self.linear_attn_config, not layer or layer % 4 > 0
        if self.layer_types is None and own and own.kda_layers is not None:
            is_delta = layer + 1 in own.kda_layers
            if own.full_attn_layers is not None and is_delta == (layer + 1 in own.full_attn_layers):
                raise ValueError(f"layer {layer + 1} should be in one of kda_layers and full_attn_layers")
        return self.is_type("layer_types", layer, "linear_attention", otherwise=is_delta)
