"""What a package outside graftwork imports to add a model family. docs/adding-a-family.md is the guide.

The names in `__all__` are part of the public Python surface. `import graftwork` does not load this module.
"""

from graftwork.layers.attention import AttentionSpec
from graftwork.layers.latent_attention import LatentAttentionSpec
from graftwork.layers.mlp import MlpSpec
from graftwork.layers.moe import MoeSpec
from graftwork.models.family import (
    Family,
    LatentAttentionFields,
    Multimodal,
    RotaryFamily,
    SigmoidMoeFields,
    SlidingRopeFamily,
)
from graftwork.models.spec import DecoderSpec, LayerNorms
from graftwork.models.tensor_names import CheckpointTensors, TensorNames, per_expert_tensors

__all__ = [
    "AttentionSpec",
    "CheckpointTensors",
    "DecoderSpec",
    "Family",
    "LatentAttentionFields",
    "LatentAttentionSpec",
    "LayerNorms",
    "MlpSpec",
    "MoeSpec",
    "Multimodal",
    "RotaryFamily",
    "SigmoidMoeFields",
    "SlidingRopeFamily",
    "TensorNames",
    "per_expert_tensors",
]
