"""What `batch_invariant=true` covers. Anything else is refused before the weights load."""

from collections.abc import Iterator

from graftwork.config.settings import Settings
from graftwork.errors import UserError
from graftwork.kernels.runtime import Runtime
from graftwork.layers.attention import AttentionSpec
from graftwork.models.backends import AnySpec
from graftwork.models.invariance_cuda import cuda_gaps
from graftwork.models.spec import DecoderSpec


def check_batch_invariant(spec: AnySpec, settings: Settings, runtime: Runtime) -> None:
    """`settings` are those of the default adapter, since a warm start may bring its own dropout."""
    if not isinstance(spec, DecoderSpec):
        raise UserError("batch_invariant=true needs a native family, and this model runs through transformers.")
    if conflict := next(_conflicting_settings(spec, settings, runtime), None):
        raise UserError(f"batch_invariant=true cannot be combined with {conflict}. Remove one of the two.")
    if runtime.device.type != "cpu" and (gap := next(cuda_gaps(spec, settings), None)):
        raise UserError(f"batch_invariant=true on CUDA does not cover {gap}. Remove the setting.")
    if part := next(_uncovered_parts(spec), None):
        raise UserError(f"batch_invariant=true does not cover this model's {part}. Remove the setting.")


def _conflicting_settings(spec: DecoderSpec, settings: Settings, runtime: Runtime) -> Iterator[str]:
    if not runtime.compiled:
        yield "PyTorch's kernels, whose sums depend on the batch: it needs what kernels=compiled needs"
    if settings.parallel.tp > 1:
        yield "parallel.tp, whose all-reduce adds in an order that depends on the batch"
    if settings.parallel.ep > 1:
        yield "parallel.ep, which sums each token's experts outside the kernels"
    if settings.lora.dropout:
        yield "lora.dropout, which the trainer applies and the sampler does not"


def _uncovered_parts(spec: DecoderSpec) -> Iterator[str]:
    if any(type(layer.mixer) is not AttentionSpec for layer in spec.layers):
        yield "kind of attention"
