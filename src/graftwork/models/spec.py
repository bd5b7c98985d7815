"""A decoder's parts and sizes, as a family gives them."""

from dataclasses import dataclass

from graftwork.nn.attention import AttentionSpec
from graftwork.nn.delta_attention import DeltaAttentionSpec
from graftwork.nn.latent_attention import LatentAttentionSpec
from graftwork.nn.mlp import MlpSpec
from graftwork.nn.moe import MoeSpec

MixerSpec = AttentionSpec | LatentAttentionSpec | DeltaAttentionSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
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
    residual_block: int | None = None  # with attention residuals, the layers between two entries of the bank
    trunk_name: str = "model"
    head_name: str = "lm_head"

    @property
    def moe(self) -> MoeSpec | None:
        return next((layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoeSpec)), None)

    @property
    def routed_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.feed_forward, MoeSpec)]

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.mixer, DeltaAttentionSpec) for layer in self.layers)

    def banked(self, layer: int) -> int:
        """Entries in the residual bank as a layer begins."""
        return -(-layer // self.residual_block) if self.residual_block else 0

    def width_before(self, layer: int) -> int:
        """Of what a pipeline stage that begins there receives: the running sum, and the bank beside it."""
        return (1 + self.banked(layer)) * self.hidden
