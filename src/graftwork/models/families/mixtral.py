"""Mixtral: Mistral's attention, with routed experts in every layer."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.moe import MoeSpec
from graftwork.models.family import ExpertCount, NoNoise, RotaryFamily
from graftwork.models.tensor_names import NUMBERED_EXPERT_NAMES, TensorNames, per_expert_tensors


class Mixtral(RotaryFamily):
    tensor_names = TensorNames(
        stored=per_expert_tensors(NUMBERED_EXPERT_NAMES),
        renames={".mlp.": ".block_sparse_moe."},
        expert_names=NUMBERED_EXPERT_NAMES,
    )
    default_theta = 1_000_000.0

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    num_experts: ExpertCount = 8
    num_experts_per_tok: PositiveInt = 2
    router_jitter_noise: NoNoise = 0.0

    def mixer(self, layer: int) -> AttentionSpec:
        return replace(self.attention(), window=self.sliding_window)

    def feed_forward(self, layer: int) -> MoeSpec:
        sizes = self.num_experts, self.num_experts_per_tok, self.intermediate_size
        return MoeSpec(*sizes, self.activation, renormalize=True)
