"""OLMo 2, OLMo 3 and OLMoE, which normalize queries and keys over all heads at once."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.moe import MoeSpec
from graftwork.models.family import ExpertCount, RotaryFamily, SlidingRopeFamily
from graftwork.models.spec import LayerNorms
from graftwork.models.tensor_names import TensorNames, per_expert_tensors


class OlmoFields(RotaryFamily):
    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = 1
    attention_bias: bool = False

    def attention(self) -> AttentionSpec:
        normed = replace(super().attention(), qk_norm_eps=self.rms_norm_eps, qk_norm_spans_heads=True)
        return replace(normed, qkv_bias=self.attention_bias, output_bias=self.attention_bias)


class Olmo2(OlmoFields):
    """The norms come after the blocks, which read the residual stream as it is."""

    layer_norms = LayerNorms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")


class Olmo3(Olmo2, SlidingRopeFamily):
    """Three layers in four have a window, and only the others scale their RoPE."""

    default_theta = default_sliding_theta = 500_000.0

    def is_sliding(self, layer: int) -> bool:
        return self.layer_has_type("layer_types", layer, "sliding_attention", otherwise=(layer + 1) % 4 > 0)

    def mixer(self, layer: int) -> AttentionSpec:
        return self.layer_attention(layer)


class Olmoe(OlmoFields):
    tensor_names = TensorNames(stored=per_expert_tensors(), default_layout="per_expert")

    max_position_embeddings: PositiveInt = 4096
    clip_qkv: PositiveFloat | None = None
    num_experts: ExpertCount = 64
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False

    def mixer(self, layer: int) -> AttentionSpec:
        return replace(self.attention(), qkv_limit=self.clip_qkv)

    def feed_forward(self, layer: int) -> MoeSpec:
        sizes = self.num_experts, self.num_experts_per_tok, self.intermediate_size
        return MoeSpec(*sizes, self.activation, renormalize=self.norm_topk_prob)
