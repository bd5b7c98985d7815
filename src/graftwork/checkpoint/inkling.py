"""Inkling's native adapter format: its own names, one rank, shared-outer experts, and one A for gate and up."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F

from graftwork.checkpoint import lora_transforms as transforms
from graftwork.checkpoint.lora_transforms import LoraParts, is_all_zero
from graftwork.checkpoint.peft_files import NUMBERED_NAME, AdapterTensors, PeftConfig
from graftwork.errors import UserError
from graftwork.lora.projections import ProjectionInfo, split_layer_index
from graftwork.lora.weights import LoraTarget, LoraWeights
from graftwork.models.families.inkling import INKLING_ATTENTION
from graftwork.models.schema import ModelSchema


def is_native(tensors: AdapterTensors, schema: ModelSchema) -> bool:
    return schema.names.has_inkling_layout and any(".attn.w" in key for key in tensors.keys)


def read_native(tensors: AdapterTensors, config: PeftConfig, schema: ModelSchema) -> dict[str, LoraParts]:
    adapter: dict[str, LoraParts] = {}
    for module, targets in _native_modules(schema).items():
        weight = schema.projections[targets[0].projection]
        rank, alpha = config.rank_and_alpha(tensors.aliases(module))
        a_shape, b_shape = weight.lora_shapes(targets[0].part, rank, shared=weight.is_stacked)
        if weight.is_routed:
            loras = [LoraWeights(tensors.take(module, "A", a_shape), tensors.take(module, "B", b_shape), alpha)]
        elif weight.is_stacked:  # shared experts are concatenated: A is [rank, experts * in], B [experts * out, rank]
            a = tensors.take(module, "A", (rank, a_shape[0] * a_shape[2]))
            b = tensors.take(module, "B", (b_shape[0] * b_shape[1], rank))
            loras = [LoraWeights(a.unflatten(1, (a_shape[0], -1)).transpose(0, 1), b.view(b_shape), alpha)]
        else:
            height = len(targets) * b_shape[0]
            a = tensors.take(module, "A", a_shape)
            b = tensors.take(module, "B", (_stored_rows(schema, weight, height), rank), (height, rank))
            loras = [LoraWeights(a, block, alpha) for block in F.pad(b, (0, 0, 0, height - len(b))).chunk(len(targets))]
            loras = transforms.split_block_diagonal(loras) or loras
        for target, lora in zip(targets, loras, strict=True):
            adapter.setdefault(target.projection, {})[target.part] = lora
    return adapter


def to_native(schema: ModelSchema, adapter: dict[str, LoraParts]) -> Iterator[tuple[str, LoraWeights]]:
    """Yields each native module with its matrices. The set of modules is fixed, so untrained ones are zero."""
    check_inkling_targets(schema, adapter)
    any_lora = next(lora for parts in adapter.values() for lora in parts.values())
    for module, targets in _native_modules(schema).items():
        loras = []
        for target in targets:
            weight = schema.projections[target.projection]
            parts = transforms.split_parts(weight, adapter.get(weight.name, {}))
            loras.append(parts.get(target.part) or transforms.zero_lora(weight, target.part, any_lora))
        # If only one of gate and up was trained, the other takes its A, so that fusing them does not double the rank.
        trained = next((lora for lora in loras if not is_all_zero(lora)), loras[0])
        loras = [replace(trained, b=0 * trained.b) if is_all_zero(lora) else lora for lora in loras]
        fused = transforms.concat_outputs(loras)
        weight = schema.projections[targets[0].projection]
        if weight.is_stacked:
            fused = transforms.require_shared_outer(weight, fused, "inkling")
            if not weight.is_routed:
                fused = LoraWeights(torch.cat(list(fused.a), dim=1), fused.b.flatten(0, 1), fused.alpha)
        yield module, replace(fused, b=fused.b[: _stored_rows(schema, weight, len(fused.b))])


def check_inkling_targets(schema: ModelSchema, projections: Iterable[str]) -> None:
    for name in projections:
        if not schema.projections[name].group:
            raise UserError(f"lora.export=inkling has no place for {name}. Use lora.export=fused.")


def _native_modules(schema: ModelSchema) -> dict[str, list[LoraTarget]]:
    """Maps the name of each module in the format to the targets that it covers: one, or a dense MLP's gate and up."""
    modules: dict[str, list[LoraTarget]] = {}
    for weight in schema.projections.values():
        for target in weight.part_targets if weight.group else ():
            layer, name = split_layer_index(target.name)
            block, _, leaf = name.rpartition(".")
            if leaf in INKLING_ATTENTION:
                name = f"attn.{INKLING_ATTENTION[leaf]}"
            elif weight.is_stacked:
                name = f"{block}.{NUMBERED_NAME[leaf]}"
            elif leaf in ("gate_proj", "up_proj"):
                name = f"{block}.gate_up_proj"
            prefix = "language_model." if layer is None else f"language_model.layers.{layer}."
            modules.setdefault(prefix + name, []).append(target)
    return modules


def _stored_rows(schema: ModelSchema, weight: ProjectionInfo, rows: int) -> int:
    """The format leaves out the LM head's rows past the true vocabulary, whose logits the model discards."""
    return schema.vocab_size if weight.group == "unembed" else rows
