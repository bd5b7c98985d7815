"""Writes a LoRA adapter for PEFT, vLLM and SGLang, in any layout.

Tensors keep their true ranks. Patterns in the config describe the ranks and alphas that differ from the most common.
"""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from graftwork.checkpoint import inkling
from graftwork.checkpoint import lora_transforms as transforms
from graftwork.checkpoint.gguf_export import write_gguf
from graftwork.checkpoint.lora_transforms import LoraParts, common_rank_and_scale, pad_and_rescale, zero_lora
from graftwork.checkpoint.peft_copies import peft_copies
from graftwork.checkpoint.peft_files import (
    CONFIG_FILE,
    DROPOUT_METADATA,
    KEY_PREFIX,
    NUMBERED_NAME,
    QUANTIZE_METADATA,
    WEIGHTS_FILE,
)
from graftwork.checkpoint.peft_layouts import checkpoint_module_name, is_interleaved_in_hf
from graftwork.checkpoint.tensor_files import write_tensors
from graftwork.config.sections.lora import LoraSettings
from graftwork.errors import UserError
from graftwork.hub import canonical_model_name, public_name
from graftwork.lora.copies import TrainedCopies
from graftwork.lora.projections import ProjectionInfo
from graftwork.lora.weights import WHOLE, AdapterWeights, LoraTarget, LoraWeights, has_dora
from graftwork.models.schema import ModelSchema
from graftwork.models.tensor_names import AdapterLayout

log = logging.getLogger(__name__)

_PEFT_VERSION = "0.22.0"  # fused experts are written in this version's orientation
_QKV = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True)
class ExportOptions:
    layout: AdapterLayout
    uniform_rank: bool
    base_model: str
    dropout: float
    quantize: str | None = None  # the `quantize` setting, if it changed the base's values in training
    with_gguf: bool = False  # whether adapter.gguf is written beside PEFT's files

    @classmethod
    def from_settings(
        cls, lora: LoraSettings, schema: ModelSchema, model: str, dropout: float, quantize: str | None
    ) -> Self:
        layout = schema.names.default_layout if lora.export == "auto" or lora.export == "gguf" else lora.export
        return cls(layout, lora.uniform_rank, canonical_model_name(model), dropout, quantize, lora.export == "gguf")

    def check(self, schema: ModelSchema, is_plain_lora: bool) -> None:
        if (self.with_gguf or self.layout == "inkling") and not is_plain_lora:
            form = "gguf" if self.with_gguf else "inkling"
            raise UserError(
                f"lora.export={form} holds only plain LoRA, and this adapter has DoRA, token rows or modules that are "
                "trained in full. Remove lora.export, and merge the adapter with `graftwork adapter merge`."
            )
        if self.layout == "inkling" and not schema.names.has_inkling_layout:
            raise UserError(f"lora.export=inkling is Inkling's own format, and this model is {schema.model_type}.")
        if self.layout == "fused" and not schema.names.in_transformers:
            raise UserError(
                f"lora.export=fused is PEFT's, which has no {schema.model_type}. Use per_expert or shared_outer."
            )


class _ExportedModule(NamedTuple):
    weight: ProjectionInfo
    name: str  # as `target_modules` or `target_parameters` lists it
    lora: LoraWeights


class _PatternEntry(NamedTuple):
    """The rank and alpha that the config must give to the modules that match `regex`."""

    regex: str
    rank: int
    alpha: float
    num_parts: int = 1  # PEFT fuses this many per-expert tensors, and expects the sum of their ranks and alphas


@torch.no_grad()
def write_adapter(
    folder: Path, schema: ModelSchema, adapter: AdapterWeights, copies: TrainedCopies, options: ExportOptions
) -> None:
    is_dora = has_dora(adapter)
    options.check(schema, is_plain_lora=not (is_dora or copies))
    for target in adapter.keys() & map(LoraTarget, schema.table_names if schema.added_rows else ()):
        weight, size = schema.projections[target.projection], schema.vocab_size - schema.added_rows
        adapter = adapter | {target: transforms.with_vocab_size(weight, adapter[target], size)}
    if options.with_gguf:
        write_gguf(folder, schema, adapter, options.base_model)
    by_weight = transforms.group_by_weight(adapter)
    if options.layout == "inkling":
        tensors, config = _inkling_files(schema, by_weight)
    else:
        filled = by_weight if is_dora else _fill_with_zeros(schema, by_weight)  # no server loads DoRA
        filled = {name: parts for name, parts in filled.items() if f"{name}.weight" not in copies}
        modules = list(_exported_modules(schema, filled, options.layout))
        if options.uniform_rank:
            rank, scale = common_rank_and_scale([module.lora for module in modules])
            modules = [module._replace(lora=pad_and_rescale(module.lora, rank, scale)) for module in modules]
        tensors, config = _peft_tensors(schema, modules, options.layout), _peft_config(schema, modules, options)
    copy_tensors, copy_config = peft_copies(schema, copies)
    tensors, config = tensors | copy_tensors, config | copy_config | ({"use_dora": True} if is_dora else {})
    base = public_name(options.base_model)
    common = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base.name, "bias": "none"}
    common |= {"revision": base.revision} if base.revision else {}
    metadata = {QUANTIZE_METADATA: options.quantize} if options.quantize else {}
    if options.dropout != config["lora_dropout"]:
        metadata[DROPOUT_METADATA] = str(options.dropout)
    write_tensors(folder / WEIGHTS_FILE, tensors, metadata)
    (folder / CONFIG_FILE).write_text(json.dumps(common | config, indent=2) + "\n")


def _fill_with_zeros(schema: ModelSchema, adapter: dict[str, LoraParts]) -> dict[str, LoraParts]:
    """Servers need all of q, k and v, and all of an expert's projections. Adds zeros for the untrained ones."""

    def group(weight: ProjectionInfo) -> tuple[str, str]:
        return weight.block, "experts" if weight.is_stacked else "qkv" if weight.leaf in _QKV else weight.leaf

    trained = {group(schema.projections[name]): next(iter(parts.values())) for name, parts in adapter.items()}
    return {
        name: adapter.get(name) or {WHOLE: zero_lora(weight, WHOLE, trained[group(weight)])}
        for name, weight in schema.projections.items()
        if group(weight) in trained
    }


def _exported_modules(
    schema: ModelSchema, adapter: dict[str, LoraParts], layout: AdapterLayout
) -> Iterator[_ExportedModule]:
    # A layout that PEFT does not load is meant for servers, which go by the module names in the model's checkpoint.
    names, has_experts = schema.names, any(schema.projections[name].is_stacked for name in adapter)
    is_for_servers = has_experts and layout not in ("fused", names.default_layout) and not names.has_inkling_layout
    for name, parts in adapter.items():
        weight = schema.projections[name]
        module = checkpoint_module_name(schema, name) if is_for_servers else name
        if not weight.is_stacked:
            # In transformers a router is a bare weight, except that Gemma 4's has a linear layer, `proj`.
            is_parameter = weight.kind == "router" and weight.leaf != "proj" and names.in_transformers
            yield _ExportedModule(weight, f"{module}.weight" if is_parameter else module, parts[WHOLE])
        elif layout == "fused":
            yield _ExportedModule(weight, module, transforms.fuse_parts(weight, parts))
        else:
            parts = transforms.split_parts(weight, parts)
            rank, scale = common_rank_and_scale(parts.values())  # PEFT fuses gate and up, so they must agree
            for target in weight.part_targets:
                lora = parts.get(target.part) or zero_lora(weight, target.part, next(iter(parts.values())))
                lora = pad_and_rescale(lora, rank, scale)
                if layout == "per_expert":
                    leaf, lora = schema.expert_name(target), transforms.expand_shared(weight, lora)
                else:
                    leaf = NUMBERED_NAME[target.name.rpartition(".")[2]]
                    lora = transforms.require_shared_outer(weight, lora, layout)
                yield _ExportedModule(weight, f"{module.rpartition('.')[0]}.{leaf}", lora)


def _peft_tensors(schema: ModelSchema, modules: list[_ExportedModule], layout: AdapterLayout) -> dict[str, Tensor]:
    pairs: dict[str, tuple[Tensor, Tensor]] = {}
    tensors: dict[str, Tensor] = {}
    depths = Counter(module.weight.block for module in modules if module.weight.is_stacked)
    for weight, name, lora in modules:
        a, b = lora.a, lora.b
        block, _, leaf = name.rpartition(".")
        if lora.magnitude is not None:
            tensors[f"{KEY_PREFIX}{name}.lora_magnitude_vector"] = lora.magnitude
        if weight.kind == "embedding":
            tensors |= {f"{KEY_PREFIX}{name}.lora_embedding_A": a, f"{KEY_PREFIX}{name}.lora_embedding_B": b}
        elif not weight.is_stacked or layout == "shared_outer":
            pairs[name.removesuffix(".weight")] = a, b
        elif layout == "per_expert":
            pairs |= {f"{block}.{expert}.{leaf}": pair for expert, pair in enumerate(zip(a, b, strict=True))}
        else:  # PEFT wraps the block once per parameter, the first innermost. The columns of B are rank-major.
            depths[block] -= 1
            b = transforms.interleave_rows(b) if is_interleaved_in_hf(schema, weight) else b
            pairs[block + ".base_layer" * depths[block]] = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
    for name, (a, b) in pairs.items():
        tensors |= {f"{KEY_PREFIX}{name}.lora_A.weight": a, f"{KEY_PREFIX}{name}.lora_B.weight": b}
    return tensors


def _peft_config(schema: ModelSchema, modules: list[_ExportedModule], options: ExportOptions) -> dict[str, Any]:
    target_modules, target_parameters, entries = [], [], []
    for weight, name, lora in modules:
        if name.endswith(".weight") or (weight.is_stacked and options.layout == "fused"):
            target_parameters.append(name)
        else:
            target_modules.append(name)  # without an expert's index, which would make PEFT drop the experts
        regex = re.escape(name)
        if name.endswith(".weight"):  # PEFT matches a router's parameter, and vLLM its module
            regex = re.escape(name.removesuffix(".weight")) + r"(\.weight)?"
        if weight.is_stacked and options.layout == "per_expert":
            block, _, leaf = name.rpartition(".")
            regex = rf"{re.escape(block)}\.\d+\.{leaf}"  # vLLM matches each expert's module
            if schema.names.in_transformers:  # PEFT matches the fused weight
                entries.append(_PatternEntry(re.escape(weight.name), lora.rank, lora.alpha, len(weight.part_targets)))
        entries.append(_PatternEntry(regex, lora.rank, lora.alpha))
    dense = [module for module in modules if not module.weight.is_stacked]
    sizes = Counter((module.lora.rank, _int_if_whole(module.lora.alpha)) for module in dense or modules)
    rank, alpha = sizes.most_common(1)[0][0]
    return {
        "peft_version": _PEFT_VERSION,
        "r": rank,
        "lora_alpha": alpha,
        # PEFT refuses dropout together with experts or target parameters.
        "lora_dropout": options.dropout if len(dense) == len(modules) and not target_parameters else 0.0,
        "use_rslora": False,
        **({"fan_in_fan_out": True} if schema.has_conv1d else {}),
        "inference_mode": True,
        "target_modules": target_modules,
        "target_parameters": target_parameters or None,
        "rank_pattern": _pattern_dict({entry: entry.rank for entry in entries}, rank),
        "alpha_pattern": _pattern_dict({entry: entry.alpha for entry in entries}, alpha),
    }


def _inkling_files(schema: ModelSchema, adapter: dict[str, LoraParts]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    loras = dict(inkling.to_native(schema, adapter))
    rank, scale = common_rank_and_scale(loras.values())
    exact: dict[str, Tensor] = {}
    for module, lora in loras.items():
        lora = pad_and_rescale(lora, rank, scale)
        exact |= {f"{module}.lora_A.weight": lora.a, f"{module}.lora_B.weight": lora.b}
    tensors = {name: tensor.bfloat16() for name, tensor in exact.items()}
    if not all(torch.equal(tensor.float(), exact[name]) for name, tensor in tensors.items()):
        log.warning("Inkling's format is bf16, so the adapter's weights were rounded.")
    alpha = _int_if_whole(rank * scale)
    return tensors, {"r": rank, "lora_alpha": alpha, "lora_dropout": 0.0, "target_modules": sorted(loras)}


def _pattern_dict(values: dict[_PatternEntry, float], default: float) -> dict[str, float]:
    """Lists the values that differ from `default`: under one key if all layers agree, or else under a key per layer."""
    by_suffix: dict[str, dict[_PatternEntry, float]] = defaultdict(dict)
    for entry, value in values.items():
        by_suffix[re.sub(r"^.*layers\\\.\d+\\\.", "", entry.regex)][entry] = _int_if_whole(value)
    patterns = {}
    for suffix, layers in by_suffix.items():
        for entry, value in layers.items():
            if value != _int_if_whole(default):
                patterns[suffix if len(set(layers.values())) == 1 else entry.regex] = value * entry.num_parts
    return patterns


def _int_if_whole(value: float) -> float:
    """Some tools refuse an alpha such as 16.0 in place of 16."""
    return round(value) if abs(value - round(value)) <= 1e-12 * abs(value) else value
