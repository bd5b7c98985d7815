"""What `batch_invariant=true` covers. Anything else is refused before the weights load."""

from collections.abc import Iterator
from dataclasses import replace

from graftwork.config.settings import Settings
from graftwork.errors import UserError
from graftwork.kernels.activation import ACTIVATIONS, Activation
from graftwork.kernels.runtime import Runtime
from graftwork.layers.attention import RelativeAttentionSpec
from graftwork.layers.latent_attention import LatentAttentionSpec
from graftwork.models.backends import AnySpec
from graftwork.models.invariance_cuda import cuda_gaps
from graftwork.models.spec import DecoderSpec, LayerSpec


def batch_invariant_spec(spec: AnySpec, settings: Settings, runtime: Runtime) -> DecoderSpec:
    """Return the architecture to run under `batch_invariant=true`, or refuse the model or the settings.

    `settings` are those of the default adapter, since a warm start may bring its own dropout.
    """
    if not isinstance(spec, DecoderSpec):
        raise UserError(
            "batch_invariant=true needs a native family, and this model runs through transformers. Remove the "
            "setting, or backend=transformers if you gave that."
        )
    if runtime.device.type != "cpu" and (gap := next(cuda_gaps(spec, settings), None)):
        raise UserError(f"batch_invariant=true on CUDA does not cover {gap}. Remove the setting.")
    if part := next(_uncovered_parts(spec, runtime), None):
        raise UserError(f"batch_invariant=true does not cover this model's {part}. Remove the setting.")
    if conflict := next(_conflicts(spec, settings, runtime), None):
        raise UserError(f"batch_invariant=true cannot be combined with {conflict}.")
    check_no_dropout(settings, "Set lora.dropout=0")
    return replace(spec, layers=tuple(map(_caching_expanded_latents, spec.layers)))


def check_no_dropout(settings: Settings, remedy: str) -> None:
    if dropout := settings.lora.dropout:
        raise UserError(
            f"batch_invariant=true cannot be combined with an adapter's dropout of {dropout:g}, which the trainer "
            f"applies and the sampler does not. {remedy}."
        )


def _conflicts(spec: DecoderSpec, settings: Settings, runtime: Runtime) -> Iterator[str]:
    """Each item is a cause and its remedy."""
    if not runtime.compiled:
        yield "PyTorch's kernels, whose sums depend on the batch. Set kernels=compiled"
    if settings.parallel.tp > 1:
        yield "parallel.tp, whose all-reduce adds in an order that depends on the batch. Use parallel.fsdp"
    if settings.parallel.ep > 1:
        yield "parallel.ep, which sums each token's experts outside the kernels. Use parallel.fsdp"
    if spec.moe and runtime.compiled_on_cpu and runtime.experts != "streamed":
        yield f"moe.experts={runtime.experts}, which on a CPU runs PyTorch's matmuls. Set moe.experts=auto"
    if spec.short_context:
        yield (
            f"LongRoPE, under which a token changes once its sequence grows past {spec.short_context:,} tokens. Set "
            "short_factor to the values of long_factor in a copy of the model's config.json"
        )


def _uncovered_parts(spec: DecoderSpec, runtime: Runtime) -> Iterator[str]:
    """The parts that run in PyTorch operations whose rounding depends on the shape of the batch."""
    if spec.selects_keys:
        yield "sparse attention, whose indexer selects the keys"
    if any(isinstance(layer.mixer, RelativeAttentionSpec) for layer in spec.layers):
        yield "attention with relative position scores"
    if spec.hyper_connections:
        yield "hyper-connections"
    if spec.moe and spec.moe.num_stacked_shared:
        yield "shared experts that the router weights"
    if runtime.device.type == "cpu" and ACTIVATIONS["gelu"] in _activations(spec):
        yield "activation, which is GELU in its exact form"


def _activations(spec: DecoderSpec) -> Iterator[Activation]:
    blocks = [layer.feed_forward for layer in spec.layers]
    return (part.activation for part in (*blocks, spec.moe and spec.moe.shared, spec.layer_inputs) if part)


def _caching_expanded_latents(layer: LayerSpec) -> LayerSpec:
    if not isinstance(layer.mixer, LatentAttentionSpec):
        return layer
    return replace(layer, mixer=replace(layer.mixer, caches_expanded=True))
