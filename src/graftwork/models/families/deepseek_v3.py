"""DeepSeek-V3, which has latent attention with RoPE and grouped experts, and Kimi K2.5, whose text model is one."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from graftwork.layers.latent_attention import LatentAttentionSpec
from graftwork.models.family import GroupCount, LatentAttentionFields, Multimodal, RotaryFamily, SigmoidMoeFields
from graftwork.models.tensor_names import LLAVA_RENAMES, TensorNames, per_expert_tensors


class DeepseekV3(LatentAttentionFields, SigmoidMoeFields, RotaryFamily):
    tensor_names = TensorNames(stored=per_expert_tensors(), default_layout="per_expert")

    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: PositiveInt | None = 1536
    rope_interleave: bool | None = True
    first_k_dense_replace: NonNegativeInt = 3
    n_group: GroupCount = 8
    topk_group: PositiveInt = 4

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    def mixer(self, layer: int) -> LatentAttentionSpec:
        rope = replace(self.rope, interleaved=bool(self.rope_interleave))
        return replace(self.latent_attention(), rope=rope, scale_multiplier=self.rope_parameters.scale_multiplier)


def _tower_projections(depth: int) -> Iterator[str]:
    leaves = "attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.proj", "mlp.fc1", "mlp.fc2"
    yield from (f"model.vision_tower.layers.{index}.{leaf}" for index in range(depth) for leaf in leaves)
    yield from ("model.mm_projector.in_proj", "model.mm_projector.out_proj")


class KimiK25(Multimodal, DeepseekV3):
    tensor_names = TensorNames(
        stored=per_expert_tensors(),
        renames=LLAVA_RENAMES,
        resaved=(".layers.", ".blocks."),
    ).with_towers(_tower_projections)
