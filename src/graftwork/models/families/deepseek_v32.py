"""DeepSeek-V3.2: DeepSeek-V3 with sparse attention, in which an indexer selects the keys that each query sees."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from graftwork.layers.latent_attention import IndexerSpec, LatentAttentionSpec
from graftwork.models.families.deepseek_v3 import DeepseekV3


class DeepseekV32(DeepseekV3):
    max_position_embeddings: PositiveInt = 163_840
    q_lora_rank: PositiveInt = 1536
    rope_interleave: Literal[True] = True
    mlp_bias: Literal[False] = False
    index_topk: PositiveInt = 2048
    index_head_dim: PositiveInt = 128
    index_n_heads: PositiveInt = 64
    indexer_rope_interleave: bool = False

    def mixer(self, layer: int) -> LatentAttentionSpec:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim should be at least qk_rope_head_dim")
        rope = replace(self.rope, interleaved=self.indexer_rope_interleave)
        indexer = IndexerSpec(self.index_n_heads, self.index_head_dim, self.index_topk, rope)
        return replace(super().mixer(layer), indexer=indexer)
