"""Granite, dense and MoE, which has fixed multipliers on embeddings, scores, residuals and logits."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.mlp import MlpSpec
from graftwork.layers.moe import MoeSpec
from graftwork.models.family import RotaryFamily
from graftwork.models.spec import DecoderSpec
from graftwork.models.tensor_names import CheckpointTensors, TensorNames

_STORED = {
    "experts.gate_up_proj": CheckpointTensors(("input_linear.weight",)),
    "experts.down_proj": CheckpointTensors(("output_linear.weight",)),
    "router": CheckpointTensors(("router.layer.weight",)),
}


class GraniteFields(RotaryFamily):
    attention_bias: bool = False
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    def mixer(self, layer: int) -> AttentionSpec:
        bias = self.attention_bias
        return replace(self.attention(), scale=self.attention_multiplier, qkv_bias=bias, output_bias=bias)

    def decoder_spec(self) -> DecoderSpec:
        return replace(
            super().decoder_spec(),
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )


class Granite(GraniteFields):
    mlp_bias: bool = False

    def feed_forward(self, layer: int) -> MlpSpec:
        return MlpSpec(self.intermediate_size, self.activation, bias=self.mlp_bias)


class GraniteMoe(GraniteFields):
    tensor_names = TensorNames(stored=_STORED, has_megatron_names=False)

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def feed_forward(self, layer: int) -> MoeSpec:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return MoeSpec(*sizes, self.activation, renormalize=True, name="block_sparse_moe", router_name="router")
