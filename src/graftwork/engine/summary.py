"""The summary that a command prints first: the model, its kernels, the parallel layout and what is trained."""

from graftwork.engine.model_config import ModelConfig, TeacherConfig
from graftwork.kernels.quantization import QuantCodec
from graftwork.lora.copies import describe_copies
from graftwork.lora.spec import describe_lora_specs
from graftwork.models.partition import stage_layers
from graftwork.models.quantization import choose_weight_format, usable_checkpoint_format


def summarize(config: ModelConfig) -> dict[str, str]:
    total, trained = config.parameters, config.trainable_parameters
    summary = {
        "Model": f"{config.source.name} ({config.source.family.model_type}, {total:,} parameters)",
        "Compute": _describe_compute(config),
    }
    if config.parallel_dims.world_size > 1:
        summary["Layout"] = _describe_layout(config)
    if config.settings.adapter:
        dropout = config.adapter.settings.lora.dropout
        summary["Warm start"] = config.settings.adapter + (f", with dropout {dropout:g}" if dropout else "")
    if config.teacher:
        summary["Teacher"] = _describe_teacher(config.teacher)
    summary["Targets"] = "\n".join(
        [describe_lora_specs(config.adapter.specs) or "every weight", *describe_copies(config.adapter.copies)]
    )
    summary["Trainable"] = f"{trained:,} parameters ({trained / total:.2%} of the base)"
    return summary


def _describe_teacher(teacher: TeacherConfig) -> str:
    model = teacher.model
    base = f"{model.source.name} ({model.source.family.model_type}, {model.parameters:,} parameters)"
    adapter = f", with the adapter {model.settings.adapter}" if model.settings.adapter else ""
    return ("the student's own base" if teacher.shares_base else base) + adapter


def _describe_compute(config: ModelConfig) -> str:
    runtime, decoder = config.runtime, config.decoder
    parts = [runtime.device.type, runtime.dtype_name, "compiled kernels" if runtime.compiled else "torch kernels"]
    if decoder.spec.moe:
        parts.append(f"{runtime.experts} experts")
    stored = {usable_checkpoint_format(config.expected_format(name), runtime) for name in decoder.projections()}
    formats = filter(None, {choose_weight_format(config.quantize, "projection", found) for found in stored})
    if names := sorted(kind.name if isinstance(kind, QuantCodec) else kind for kind in formats):
        parts.append(f"weights held in {' and '.join(names)}")
    return ", ".join(parts)


def _describe_layout(config: ModelConfig) -> str:
    dims = config.parallel_dims
    parts = [f"{dims.world_size} ranks: {dims}"]
    if config.settings.parallel.sequence:
        parts.append("sequence parallelism")
    if config.settings.parallel.fsdp:
        parts.append("FSDP")
    if dims.dispatch_size > 1:
        parts.append(f"dispatch by {config.runtime.dispatcher}")
    if dims.pp > 1:
        sizes = (str(len(layers)) for layers in stage_layers(config.decoder.spec, dims.pp))
        parts.append(f"stages of {' + '.join(sizes)} layers")
    return ", ".join(parts)
