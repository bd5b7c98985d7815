"""MiniMax-M2: Mixtral with sigmoid routing, partial RoPE, and norms over all heads of the queries and the keys."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.moe import MoeSpec, SigmoidRoutingSpec
from graftwork.models.families.mixtral import Mixtral
from graftwork.models.family import ExpertCount
from graftwork.models.tensor_names import MTP_PREFIXES


class MiniMaxM2(Mixtral):
    tensor_names = replace(
        Mixtral.tensor_names,
        renames={".gate.e_score": ".e_score", **Mixtral.tensor_names.renames},
        resaved=(".block_sparse_moe.", ".mlp."),
        skipped=MTP_PREFIXES,
    )
    default_theta = 5_000_000.0
    default_rotary_factor = 1.0

    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 196_608
    rms_norm_eps: PositiveFloat = 1e-6
    sliding_window: None = None
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    num_experts: ExpertCount = 256
    num_experts_per_tok: PositiveInt = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0
    num_mtp_modules: NonNegativeInt = 0

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        rotary_dim, head_dim = config.get("rotary_dim"), config.get("head_dim", 128)
        if isinstance(rotary_dim, int) and isinstance(head_dim, int) and head_dim:
            config = {"partial_rotary_factor": rotary_dim / head_dim} | config
        return super().normalize_config(config)

    @property
    def num_mtp_layers(self) -> int:
        return self.num_mtp_modules

    def mixer(self, layer: int) -> AttentionSpec:
        return replace(self.attention(), qk_norm_eps=self.rms_norm_eps, qk_norm_spans_heads=True)

    def feed_forward(self, layer: int) -> MoeSpec:
        return replace(super().feed_forward(layer), sigmoid=SigmoidRoutingSpec())
