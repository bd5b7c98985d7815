"""Config fields that several families share, each set with the part that it describes.

Where a field has several spellings, transformers writes the first.
"""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, model_validator

from graftwork.models.family import Family
from graftwork.nn.latent_attention import LatentAttentionSpec
from graftwork.nn.mlp import MlpSpec
from graftwork.nn.moe import MoeSpec
from graftwork.nn.router import SigmoidRouting

ExpertCount = Annotated[
    PositiveInt, Field(validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts"))
]
GroupCount = Annotated[PositiveInt, Field(validation_alias=AliasChoices("n_group", "num_expert_group"))]
Context = Annotated[PositiveInt, Field(validation_alias=AliasChoices("max_position_embeddings", "model_max_length"))]


class LatentHeads(Family):
    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: NonNegativeInt = 64
    v_head_dim: PositiveInt = 128
    attention_bias: bool = False

    def latent_attention(self) -> LatentAttentionSpec:
        if self.num_key_value_heads not in (None, self.num_attention_heads):
            raise ValueError("num_key_value_heads should equal num_attention_heads in latent attention")
        sizes = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        return LatentAttentionSpec(self.num_attention_heads, self.q_lora_rank, *sizes, bias=self.attention_bias)


class SigmoidExperts(Family):
    """DeepSeek-V3's: a few dense layers, and then routed experts in groups, beside shared ones."""

    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    first_k_dense_replace: NonNegativeInt = 1
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: PositiveInt = 2048
    num_experts: ExpertCount = 256
    num_experts_per_tok: PositiveInt = Field(
        8, validation_alias=AliasChoices("num_experts_per_tok", "num_experts_per_token")
    )
    n_shared_experts: NonNegativeInt = Field(1, validation_alias=AliasChoices("n_shared_experts", "num_shared_experts"))
    norm_topk_prob: bool = Field(True, validation_alias=AliasChoices("norm_topk_prob", "moe_renormalize"))
    scoring_func: Literal["sigmoid"] = Field(
        "sigmoid", validation_alias=AliasChoices("scoring_func", "moe_router_activation_func")
    )
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    n_group: GroupCount = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: float = 2.5
    num_nextn_predict_layers: NonNegativeInt = 1

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        size, left = divmod(self.num_experts, self.n_group)
        if self.n_group > 1 and (left or size < 2 or size * self.topk_group < self.num_experts_per_tok):
            raise ValueError(
                "n_group (num_expert_group) should give equal groups of 2 or more, and topk_group enough to choose from"
            )
        return self

    @property
    def trailing_layers(self) -> int:
        return self.num_nextn_predict_layers

    def feed_forward(self, layer: int) -> MlpSpec | MoeSpec:
        is_dense = self.is_type("mlp_layer_types", layer, "dense", otherwise=layer < self.first_k_dense_replace)
        return MlpSpec(self.intermediate_size, self.activation) if is_dense else self.experts()

    def experts(self) -> MoeSpec:
        shared = self.n_shared_experts * self.moe_intermediate_size
        return MoeSpec(
            self.num_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            self.activation,
            self.norm_topk_prob,
            sigmoid=SigmoidRouting(self.routed_scaling_factor, self.n_group, self.topk_group),
            shared=MlpSpec(shared, self.activation, name="shared_experts") if shared else None,
        )
