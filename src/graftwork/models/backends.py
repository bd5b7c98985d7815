"""The two implementations of the model protocol, and the settings that only the native one takes."""

from graftwork.config.settings import Settings
from graftwork.distributed.mesh import Mesh
from graftwork.errors import UserError
from graftwork.kernels.runtime import Runtime
from graftwork.models.decoder import Decoder
from graftwork.models.registry import find_family
from graftwork.models.spec import DecoderSpec
from graftwork.models.wrapped.model import WrappedModel
from graftwork.models.wrapped.spec import WrappedSpec

AnyModel = Decoder | WrappedModel
AnySpec = DecoderSpec | WrappedSpec

_OWN_CACHE_COSTS = {
    "batched": "it samples on transformers' cache, where a running batch takes no new prompts",
    "by_prompt": "it samples on transformers' cache, where only prompts of one length share a batch",
    "uncached": "it samples without a cache, which is slow",
}


def build_model(spec: AnySpec, runtime: Runtime, mesh: Mesh | None = None) -> AnyModel:
    return Decoder(spec, runtime, mesh) if isinstance(spec, DecoderSpec) else WrappedModel(spec, runtime, mesh)


def check_wrapped_settings(settings: Settings, model_type: str) -> None:
    parallel, given = settings.parallel, settings.rl.model_fields_set
    refused = {
        **{f"parallel.{axis}": getattr(parallel, axis) > 1 for axis in ("cp", "tp", "pp", "ep")},
        f"offload={settings.offload}": settings.offload in ("host", "disk"),
        f"train.recompute={settings.train.recompute}": settings.train.recompute in ("attention", "selective"),
        "moe.aux_loss_coef": settings.moe.aux_loss_coef > 0,
        f"moe.dispatcher={settings.moe.dispatcher}": settings.moe.dispatcher != "auto",
        "rl.routing_replay=true": settings.rl.routing_replay and "routing_replay" in given,
    }
    if key := next((key for key, is_set in refused.items() if is_set), None):
        native = ", or set backend=native" if find_family(model_type) else ""
        is_for_size = key.startswith(("parallel", "offload"))
        split = " To split the model over ranks, use parallel.dp with parallel.fsdp=true." if is_for_size else ""
        raise UserError(
            f"{key} needs a native family, and {model_type} runs through transformers. Remove it{native}.{split}"
        )


def describe_wrapping(spec: WrappedSpec, model_type: str) -> str:
    """One line on what is slower than in a native family."""
    costs = ["its norms and activations are not fused, and decoding replays no recorded graph"]
    if spec.why_padded:
        costs = [
            f"its rows are padded and share no prompt, since {spec.why_padded}",
            _OWN_CACHE_COSTS[spec.own_cache_use],
        ]
    costs += ["RL does not replay its routing"] * bool(spec.moe)
    return f"{model_type} runs through transformers, which is slower than a native family: {'; '.join(costs)}."
