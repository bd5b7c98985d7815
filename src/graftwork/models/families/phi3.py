"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Llama's layer with packed projections, and with LongRoPE or partial RoPE."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.mlp import MlpSpec
from graftwork.models.family import NoNoise, RotaryFamily
from graftwork.models.tensor_names import TensorNames


class Phi3(RotaryFamily):
    tensor_names = TensorNames(has_megatron_names=False)
    default_rotary_factor = 1.0

    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = 32_000
    sliding_window: PositiveInt | None = None
    resid_pdrop: NoNoise = 0.0
    embd_pdrop: NoNoise = 0.0

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = super().normalize_config({"original_max_position_embeddings": 4096} | config)
        rope = config["rope_parameters"]
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's names in the first releases
            rope["rope_type"] = "longrope"
        return config

    def mixer(self, layer: int) -> AttentionSpec:
        return replace(self.attention(), window=self.sliding_window, packs_qkv=True)

    def feed_forward(self, layer: int) -> MlpSpec:
        return MlpSpec(self.intermediate_size, self.activation, packs_gate_up=True)
