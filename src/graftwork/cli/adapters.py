"""The commands `targets`, `inspect`, `convert` and `merge`, which work on names and files and load no model."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from graftwork.checkpoint.compatibility import Compatibility, check_compatibility
from graftwork.checkpoint.gguf_export import GGUF_FILE
from graftwork.checkpoint.hf_checkpoint import HfCheckpoint
from graftwork.checkpoint.lora_transforms import update_norm
from graftwork.checkpoint.merge import merge_adapter
from graftwork.checkpoint.model_card import Contents, ModelCard
from graftwork.checkpoint.peft_export import ExportOptions, write_adapter
from graftwork.checkpoint.peft_import import LoadedAdapter, check_base_fingerprint, open_base, read_adapter
from graftwork.checkpoint.tensor_files import atomic_folder
from graftwork.cli import next_steps
from graftwork.cli.terminal import status_line
from graftwork.config.settings import Settings
from graftwork.data.modelfile import write_modelfile
from graftwork.data.processor import TextProcessor
from graftwork.engine import ModelConfig
from graftwork.errors import UserError
from graftwork.files import user_path
from graftwork.hub import pinned_revisions
from graftwork.lora.copies import describe_copies
from graftwork.lora.projections import split_layer_index
from graftwork.lora.selection import selection_names
from graftwork.lora.spec import describe_lora_specs, lora_specs_of
from graftwork.models.schema import ModelSchema
from graftwork.models.source import ModelSource


def targets(settings: Settings, names: str) -> None:
    print("\n".join(selection_names(ModelSource.open(settings).schema, settings.lora, names)))


def convert(settings: Settings) -> None:
    output = _output(settings)
    source, loaded = _open(settings)
    schema = source.schema
    lora = settings.lora.model_copy(update=loaded.export_defaults | settings.lora.model_dump(exclude_unset=True))
    export = ExportOptions.from_settings(lora, schema, settings.model, loaded.dropout, loaded.quantize)
    processor = _processor(settings, source, loaded)
    with atomic_folder(output) as scratch:
        write_adapter(scratch, schema, loaded.adapter, loaded.copies, export)
        processor.save(scratch)
        if export.with_gguf:
            write_modelfile(scratch, processor, GGUF_FILE)
        has_tokenizer = processor.files.tokenizer_files.exists
        contents = Contents(settings, schema, export, has_tokenizer, processor.chat.names_in_use)
        ModelCard.of_adapter(loaded.folder).write(scratch, contents)
    next_steps.after_conversion(settings, output)
    print(output)


@pinned_revisions()  # it opens the model several times
def merge(settings: Settings) -> None:
    output = _output(settings)
    source, loaded = _open(settings)
    schema = source.schema
    loaded.warn_if_quantization_differs(settings)
    if loaded.base_fingerprint:
        with status_line("Checking the base model"):
            of_model = settings.model_dump(include={"model", "backend", "trust_remote_code"})
            base = ModelConfig(Settings(**of_model, kernels="torch"), trainable=False, source=source).base
            check_base_fingerprint(loaded.folder, loaded.base_fingerprint, base.fingerprint())
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    processor = _processor(settings, source, loaded)
    with atomic_folder(output) as scratch, status_line("Merging"):
        merge_adapter(
            scratch,
            HfCheckpoint(settings.model, schema),
            schema,
            loaded.adapter,
            loaded.copies,
            dtype,
            settings.quantize,
        )
        processor.save(scratch)
        if has_tokenizer := processor.files.tokenizer_files.exists:
            write_modelfile(scratch, processor)
        contents = Contents(settings, schema, None, has_tokenizer, processor.chat.names_in_use, is_merged=True)
        ModelCard.of_adapter(loaded.folder).write(scratch, contents)
    next_steps.after_model(settings, output, processor)
    print(output)


def inspect(settings: Settings, as_json: bool) -> None:
    source, loaded = _open(settings)
    schema = source.schema
    specs, squared_norms = lora_specs_of(loaded.adapter), defaultdict[str, float](float)
    for target, weights in loaded.adapter.items():
        layer = split_layer_index(target.name)[0]
        outside = "embed" if target.projection == schema.embedding_name else "head"
        squared_norms[outside if layer is None else str(layer)] += update_norm(weights) ** 2
    tensors = [tensor for lora in loaded.adapter.values() for tensor in (lora.a, lora.b, lora.magnitude)]
    tensors += [copy.values for copy in loaded.copies.values()]
    report: dict[str, Any] = {
        "layout": ", ".join(sorted(loaded.layouts)) or "no experts",
        "parameters": sum(tensor.numel() for tensor in tensors if tensor is not None),
        "targets": {
            target.name: {"rank": spec.rank, "scale": spec.scale, "shared_outer": spec.is_shared}
            for target, spec in specs.items()
        },
        "dora": any(spec.is_dora for spec in specs.values()),
        "modules_to_save": [name for name, copy in loaded.copies.items() if not copy.tokens],
        "token_rows": {name: copy.tokens for name, copy in loaded.copies.items() if copy.tokens},
        "update_norms": {layer: total**0.5 for layer, total in squared_norms.items()},
        "readers": {
            verdict.reader: {
                "loads": not verdict.problems,
                "problems": verdict.problems,
                "notes": verdict.notes,
                "mend": _fix_command(settings, schema, verdict),
                "inferred": verdict.evidence.is_inferred,
                "evidence": verdict.evidence.text,
            }
            for verdict in check_compatibility(loaded, schema)
        },
    }
    if as_json:
        print(json.dumps(report))
        return
    print(f"Layout: {report['layout']}\nParameters: {report['parameters']:,}\n{describe_lora_specs(specs)}")
    print(*describe_copies(loaded.copies), "", "Layer  Update (Frobenius norm)", sep="\n")
    print(*(f"{layer:>5}  {norm:.4g}" for layer, norm in report["update_norms"].items()), "", sep="\n")
    for reader, verdict in report["readers"].items():
        print(f"{reader}: {'loads it' if verdict['loads'] else 'will NOT load it correctly'} ({verdict['evidence']})")
        fix = verdict["mend"] or "No command fixes this."
        for line in verdict["notes"] if verdict["loads"] else [*verdict["problems"], fix]:
            print(f"  {line}")


def _fix_command(settings: Settings, schema: ModelSchema, verdict: Compatibility) -> str | None:
    can_merge = schema.quantization or not schema.quantization_config
    if not verdict.problems or (verdict.conversion is None and not can_merge):
        return None
    command = "convert" if verdict.conversion else "merge"
    suffix = f"for-{verdict.reader.lower()}" if verdict.conversion else "merged"
    columns = {"lora.fused_columns": "by_expert"} if settings.lora.fused_columns == "by_expert" else {}
    keys = {"adapter": settings.adapter, **columns, **(verdict.conversion or {})}
    keys["output"] = f"{user_path(settings.adapter or '').resolve().name}-{suffix}"
    return next_steps.graftwork_command(f"adapter {command}", settings, keys)


def _open(settings: Settings) -> tuple[ModelSource, LoadedAdapter]:
    if settings.adapter is None:
        raise UserError("adapter is not set. Give an adapter's folder or hub id.")
    source = open_base(settings)
    return source, read_adapter(settings, source.schema)


def _processor(settings: Settings, source: ModelSource, loaded: LoadedAdapter) -> TextProcessor:
    of_model = TextProcessor(source.folder, settings.data, check=False)
    processor = of_model.for_adapter(loaded.folder, source.family.effective_vocab_size)
    processor.log_differences()
    processor.check_adapter()
    processor.check_saving()
    return processor


def _output(settings: Settings) -> Path:
    if settings.output is None:
        raise UserError("output is not set. Give a new folder to write to.")
    if (path := user_path(settings.output)).exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"output={path} is not an empty folder, and nothing is written over. Choose another.")
    return path
