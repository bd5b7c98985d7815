"""Mistral: a sliding window, on every layer unless `layer_types` says otherwise."""

from dataclasses import replace

from pydantic import PositiveInt

from graftwork.models.family import Family, LayerType
from graftwork.nn.attention import AttentionSpec


class Mistral(Family):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    def attention(self, layer: int) -> AttentionSpec:
        slides = self.slides(self.layer_types, layer, otherwise=True)
        return replace(super().attention(layer), window=self.sliding_window if slides else None)
