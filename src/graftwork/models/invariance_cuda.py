"""What the CUDA kernels of `batch_invariant=true` leave out: the layers and settings that take sums elsewhere."""

from collections.abc import Iterator

from graftwork.config.settings import Settings
from graftwork.layers.attention import AttentionSpec, RelativeAttentionSpec
from graftwork.layers.latent_attention import LatentAttentionSpec
from graftwork.models.spec import DecoderSpec


def cuda_gaps(spec: DecoderSpec, settings: Settings) -> Iterator[str]:
    """Each item completes the sentence "batch_invariant=true on CUDA does not cover ..."."""
    mixers = [layer.mixer for layer in spec.layers]
    gaps = {
        "latent attention (MLA)": any(isinstance(mixer, LatentAttentionSpec) for mixer in mixers),
        "the delta rule": spec.has_delta_rule,
        "relative position scores": any(isinstance(mixer, RelativeAttentionSpec) for mixer in mixers),
        "this model's kind of attention": any(type(mixer) is not AttentionSpec for mixer in mixers),
        "short convolutions": any(layer.output_conv_size for layer in spec.layers),
        "hyper-connections": spec.hyper_connections,
        "attention residuals": spec.residual_block_size,
        "an LM head with rows that are no tokens": spec.head_padding,
        "shared experts that the router weights": spec.moe and spec.moe.num_stacked_shared,
        f"moe.experts={settings.moe.experts}": spec.moe and settings.moe.experts not in ("auto", "torch_mm"),
        f"offload={settings.offload} for a model with experts": spec.moe and settings.offload in ("host", "disk"),
    }
    return (gap for gap, applies in gaps.items() if applies)
