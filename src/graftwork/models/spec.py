"""A decoder's parts and sizes, as a family gives them."""

from dataclasses import dataclass

from graftwork.nn.attention import AttentionSpec
from graftwork.nn.mlp import MlpSpec
from graftwork.nn.moe import MoeSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec
    feed_forward: MlpSpec | MoeSpec


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied: bool
    padding_token: int | None  # its embedding gets no gradient as an input
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def moe(self) -> MoeSpec | None:
        return next((layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoeSpec)), None)

    @property
    def moe_layers(self) -> int:
        return sum(isinstance(layer.feed_forward, MoeSpec) for layer in self.layers)
