"""Reads what `adapter=` names: a PEFT adapter in any layout, or the LoRA weights in a training checkpoint.

Loading is strict: every tensor must be used exactly once, and every target in the config must have its tensors.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graftwork.checkpoint import inkling
from graftwork.checkpoint.adapter_folder import is_checkpoint, resolve_adapter_folder
from graftwork.checkpoint.lora_transforms import LoraParts, group_by_weight, undo_export
from graftwork.checkpoint.peft_copies import peft_vocab_size, read_copies, with_saved_tables
from graftwork.checkpoint.peft_files import (
    CONFIG_FILE,
    DROPOUT_METADATA,
    MERGE_ELSEWHERE,
    QUANTIZE_METADATA,
    WEIGHTS_FILE,
    AdapterTensors,
    AutomodelConfig,
    PeftConfig,
)
from graftwork.checkpoint.peft_layouts import LoraReader, StoredLayout
from graftwork.checkpoint.saved_lora import read_saved_lora
from graftwork.checkpoint.state import SavedState
from graftwork.config.settings import Settings
from graftwork.errors import UserError
from graftwork.files.manifest import verify_folder
from graftwork.hub import canonical_model_name
from graftwork.lora.copies import TrainedCopies, copied_modules
from graftwork.lora.projections import strip_prefixes
from graftwork.lora.weights import AdapterWeights
from graftwork.models.schema import ModelSchema
from graftwork.models.source import ModelSource

log = logging.getLogger(__name__)

_RESIDUAL_SCORERS = re.compile(r"(self_attention|mlp|output_attn)_res_proj$")  # of Kimi K3


@dataclass(frozen=True, kw_only=True)
class LoadedAdapter:
    folder: Path  # that `adapter=` resolves to
    adapter: AdapterWeights  # as it was trained: without zero padding, and with one copy of each shared matrix
    copies: TrainedCopies
    dropout: float  # that it was trained with
    quantize: str | None  # the `quantize` setting that it was trained with, if that changed the base's values
    export_defaults: dict[str, Any]  # `lora.*` settings that `adapter convert` uses unless it is given others
    base_fingerprint: str | None = None  # only a checkpoint records its base's weights
    training_differences: list[str] = field(default_factory=list)  # how it was trained, where a warm start differs

    # How the files hold it, which decides whether other tools can read them.
    stored: dict[str, LoraParts]  # by the name of the weight
    config: PeftConfig
    layouts: set[StoredLayout]  # empty for a PEFT adapter without experts
    keys: list[str] = field(default_factory=list)
    quirks: list[str] = field(default_factory=list)  # as in `LoraReader`

    def warn_if_quantization_differs(self, settings: Settings) -> None:
        if self.quantize and self.quantize != settings.quantize:
            message = "adapter=%s was trained with quantize=%s. Set that too, to get exactly the trained model."
            log.warning(message, settings.adapter, self.quantize)


def open_base(settings: Settings) -> ModelSource:
    """`model=`, with rows for any tokens that `adapter=` adds. For a hub id, every rank must call this."""
    source = ModelSource.open(settings)
    if not settings.adapter:
        return source
    if is_checkpoint(folder := resolve_adapter_folder(settings.adapter)):
        size = SavedState.open(folder).engine.get("vocab_size", 0)
    else:
        size = peft_vocab_size(folder, source.schema)
    return source.with_vocab_size(size, f"adapter={settings.adapter}")


def read_adapter(settings: Settings, schema: ModelSchema) -> LoadedAdapter:
    assert settings.adapter
    folder = resolve_adapter_folder(settings.adapter)
    loaded = (_read_checkpoint if is_checkpoint(folder) else _read_peft)(folder, settings, schema)
    if settings.lora.fused_columns == "by_expert" and "fused" not in loaded.layouts:
        raise UserError(f"lora.fused_columns is for fused experts in a PEFT adapter, and {folder} has none. Remove it.")
    _warn_if_base_differs(loaded.config, settings, schema)
    return loaded


def check_base_fingerprint(folder: Path | None, saved: str | None, actual: str) -> None:
    """Refuses a checkpoint that was trained on other weights, even if all their shapes are the same."""
    if saved not in (None, actual):
        raise UserError(
            f"adapter={folder} was trained on another model: the config or weights of model= differ. Give its base as "
            "model=. To put it on this model anyway, first make it a PEFT adapter with `graftwork adapter convert`."
        )


def _read_checkpoint(folder: Path, settings: Settings, schema: ModelSchema) -> LoadedAdapter:
    adapter, copies, recorded, base_fingerprint = read_saved_lora(folder, settings.model, schema)
    return LoadedAdapter(
        folder=folder,
        adapter=adapter,
        copies=copies,
        dropout=recorded.dropout,
        quantize=recorded.quantize if recorded.quantize in ("nf4", "mxfp4") else None,
        export_defaults={"export": recorded.export, "uniform_rank": recorded.uniform_rank},
        base_fingerprint=base_fingerprint,
        stored=group_by_weight(adapter),
        config=PeftConfig(base_model_name_or_path=recorded.model),
        layouts={"checkpoint"},
    )


def _read_peft(folder: Path, settings: Settings, schema: ModelSchema) -> LoadedAdapter:
    config, automodel = PeftConfig.read(folder), AutomodelConfig.read(folder)
    tensors, by_expert = AdapterTensors(folder / WEIGHTS_FILE), settings.lora.fused_columns == "by_expert"
    reader = LoraReader(tensors, config, automodel, schema, by_expert)
    is_inkling = inkling.is_native(tensors, schema)
    stored = inkling.read_native(tensors, config, schema) if is_inkling else reader.read_all()
    _drop_tensors_without_effect(tensors, schema)
    copies = with_saved_tables(read_copies(tensors, config, schema), {*stored}, tensors, schema, settings.model)
    tensors.require_all_taken(config)
    if both := stored.keys() & copied_modules(schema, copies):
        tensors.fail(f"{min(both)} has both LoRA and trained rows or a copy, which is not supported. {MERGE_ELSEWHERE}")
    if not is_inkling:
        reader.check_targets(stored)
    adapter: AdapterWeights = {}
    for name, parts in stored.items():
        adapter |= undo_export(schema.projections[name], parts)
    if not adapter:
        tensors.fail("it holds no trained or trainable tensor")
    for pattern in (config.alpha_pattern or {}).keys() - config.matched_patterns:
        log.warning("%s: alpha_pattern has %s, which matches none of its modules.", folder / CONFIG_FILE, pattern)
    try:
        verify_folder(folder, only=WEIGHTS_FILE)
    except UserError as error:  # not refused, since other tools may edit an exported adapter in place
        log.warning("%s It is used as it is.", error)
    is_order_known = by_expert or config.unsloth_columns or config.unsloth_fused_expert_lora
    if config.saved_by_unsloth and "fused" in reader.layouts and not is_order_known:
        log.warning(
            "%s is from an Unsloth that does not record the order of a fused B's columns. Those versions mostly "
            "ordered them by expert, and then the adapter is wrong unless you set lora.fused_columns=by_expert.",
            folder,
        )
    return LoadedAdapter(
        folder=folder,
        adapter=adapter,
        copies=copies,
        dropout=config.lora_dropout or automodel.dropout or float(tensors.metadata.get(DROPOUT_METADATA, 0)),
        quantize=tensors.metadata.get(QUANTIZE_METADATA),
        export_defaults={"export": "inkling"} if is_inkling else {},
        training_differences=list(
            _training_differences(config, automodel, schema.embedding_name in stored and schema.is_tied)
        ),
        stored=stored,
        config=config,
        layouts={"inkling"} if is_inkling else reader.layouts,
        keys=tensors.keys,
        quirks=sorted(reader.quirks),
    )


def _training_differences(config: PeftConfig, automodel: AutomodelConfig, adapts_tied_embedding: bool) -> Iterator[str]:
    if config.ensure_weight_tying and adapts_tied_embedding:
        yield "with one LoRA for the embedding and the head, and a warm start trains one for each"
    if config.init_lora_weights == "mica":
        yield "with B frozen (MiCA), and a warm start trains B too"
    if automodel.dropout and automodel.dropout_position == "post":
        yield "with dropout on B's output, and lora.dropout applies to A's input"


def _drop_tensors_without_effect(tensors: AdapterTensors, schema: ModelSchema) -> None:
    """Targeting every linear layer also makes pairs that get no gradient, as on a vision tower under text-only data."""
    for prefix, part in schema.names.skipped.items():
        tensors.drop_untrained(re.compile(f"^{re.escape(strip_prefixes(prefix))}"), part)
    for module in schema.bare_matrices:
        pattern = re.compile(rf"^{re.escape(strip_prefixes(module))}(\.base_layer)*$")
        tensors.drop_untrained(pattern, "a router or another weight that transformers' own code multiplies by")
    tensors.drop_untrained(_RESIDUAL_SCORERS, "the scorer of an attention residual")
    for name in [name for name in tensors.unread if ".lora_velora_embed" in name]:
        del tensors.unread[name]  # VeLoRA uses it only in its backward pass


def _warn_if_base_differs(config: PeftConfig, settings: Settings, schema: ModelSchema) -> None:
    """Models of one shape, such as a base and its instruct version, take each other's adapters without an error."""
    made_for, model = config.base_model_name_or_path, canonical_model_name(settings.model)
    if made_for and Path(made_for).name.lower() not in model.lower().replace("--", "/").split("/"):
        log.warning("adapter=%s was made for %s, and model= is %s.", settings.adapter, made_for, model)
    elif config.revision not in (None, "main", schema.path.parent.name):  # a hub snapshot is named after its commit
        message = "adapter=%s was made for revision %s of its base. Check that model= has those weights."
        log.warning(message, settings.adapter, config.revision)
