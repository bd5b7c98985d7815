"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import replace

from pydantic import PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.models.families.llama import Llama
from graftwork.models.family import LayerType


class SmolLM3(Llama):
    default_theta = 2_000_000.0

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32_768
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 128_004
    no_rope_layers: list[bool] | None = None  # despite its name, true for a layer that has RoPE
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: list[LayerType] | None = None

    def mixer(self, layer: int) -> AttentionSpec:
        has_rope = self.layer_has_type("no_rope_layers", layer, True, (layer + 1) % self.no_rope_layer_interval > 0)
        by_default = self.use_sliding_window and not has_rope
        is_sliding = self.layer_has_type("layer_types", layer, "sliding_attention", by_default)
        window = self.sliding_window if is_sliding else None
        return replace(super().mixer(layer), rope=self.rope if has_rope else None, window=window)
