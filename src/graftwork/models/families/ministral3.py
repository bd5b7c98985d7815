"""Ministral 3, whose queries grow with their position, and the multimodal checkpoints that hold it or Mistral."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from graftwork.layers.attention import AttentionSpec, QueryGrowth
from graftwork.models.families.llama import Mistral
from graftwork.models.family import Family, Multimodal, RotaryFamily
from graftwork.models.tensor_names import LLAVA_RENAMES, TensorNames


class Ministral3(RotaryFamily):
    default_scaling: ClassVar[dict[str, Any]] = {
        "rope_type": "yarn",
        "rope_theta": 1_000_000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262_144
    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = 11
    sliding_window: PositiveInt | None = None
    layer_types: list[Literal["full_attention"]] | None = None

    def mixer(self, layer: int) -> AttentionSpec:
        rate, period = self.rope_parameters.llama_4_scaling_beta, self.rope_parameters.original_max_position_embeddings
        growth = QueryGrowth(rate, period) if rate else None
        return replace(self.attention(), window=self.sliding_window, query_growth=growth)


def _tower_projections(depth: int) -> Iterator[str]:
    leaves = [f"attention.{name}_proj" for name in "qkvo"] + [
        f"feed_forward.{name}_proj" for name in ("gate", "up", "down")
    ]
    yield from (f"model.vision_tower.transformer.layers.{index}.{leaf}" for index in range(depth) for leaf in leaves)
    yield from (
        f"model.multi_modal_projector.{leaf}" for leaf in ("patch_merger.merging_layer", "linear_1", "linear_2")
    )


class Mistral3(Multimodal, Ministral3):
    tensor_names = TensorNames(renames=LLAVA_RENAMES).with_towers(_tower_projections)

    @classmethod
    def for_config(cls, config: Mapping[str, Any]) -> type[Family]:
        text = config.get("text_config")
        kind = text.get("model_type", "mistral") if isinstance(text, dict) else "ministral3"
        if kind not in ("ministral3", "mistral"):
            raise ValueError(f"text_config has model_type {kind!r}, and the native family takes ministral3 or mistral")
        return cls if kind == "ministral3" else MistralSmall3


class MistralSmall3(Multimodal, Mistral):
    tensor_names = Mistral3.tensor_names
