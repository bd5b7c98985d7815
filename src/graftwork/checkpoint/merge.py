"""Merges an adapter into a checkpoint's weights, with one shard file in memory at a time."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from graftwork.checkpoint.hf_checkpoint import HfCheckpoint, write_index
from graftwork.checkpoint.lora_transforms import expand_shared, group_by_weight, split_parts
from graftwork.checkpoint.quantized import StoredQuantized, codec_of, stored_parts
from graftwork.checkpoint.tensor_files import FLOAT_DTYPES, write_tensors
from graftwork.checkpoint.weight_mapping import MatrixLocation, locate_row_blocks
from graftwork.config.parse import describe_error
from graftwork.config.settings import Quantize
from graftwork.errors import UserError
from graftwork.kernels.quantization import QuantCodec
from graftwork.layers.base import WeightFormat
from graftwork.lora.copies import TrainedCopies, TrainedCopy, copied_modules
from graftwork.lora.projections import ProjectionInfo
from graftwork.lora.weights import AdapterWeights, LoraWeights
from graftwork.models.quantization import QuantizationConfig, WeightRole, choose_weight_format
from graftwork.models.schema import ModelSchema

log = logging.getLogger(__name__)

_BLOCK_ELEMENTS = 2**22  # how much of a weight is upcast to fp32 at a time
_MAX_ROUNDING_ERROR = 0.05  # above this share of the update's norm, merging warns


class _WeightUpdate(NamedTuple):
    location: MatrixLocation
    change: LoraWeights | TrainedCopy
    shape: tuple[int, ...]  # that the location must have


def merge_adapter(
    folder: Path,
    base: HfCheckpoint,
    schema: ModelSchema,
    adapter: AdapterWeights,
    copies: TrainedCopies,
    dtype: torch.dtype | None,
    quantize: Quantize,
) -> None:
    """Writes the merged model, with a copy of every untouched tensor. Without `dtype`, each tensor keeps its own.

    If the adapter touches a quantized weight, all are dequantized: an update is smaller than a quantization step.
    If `quantize` was applied in training, the base is rounded in the same way first, to give the trained model.
    """
    touched = [*group_by_weight(adapter), *(copied_modules(schema, copies) & schema.projections.keys())]
    _refuse_unread_format(base, schema, touched)
    if is_dequantized := _touches_quantized(base, schema, touched, quantize):
        log.warning("Quantized weights cannot hold the update, so all are written dequantized.")
        base = base.dequantized()
    copied_parts = set() if is_dequantized else _quantized_parts(base, schema)
    base = base.with_added_rows()
    fake_quantizers = dict(_fake_quantizers(base, schema, quantize))
    is_copy_tied = any(copy.is_tied for copy in copies.values())
    must_untie = schema.is_tied and not is_copy_tied and any(table in touched for table in schema.table_names)
    sources = _untied_sources(base, schema) if must_untie else {name: name for name in base.tensors}
    updates = defaultdict(list)
    for name, update in (*_lora_updates(base, schema, adapter), *_copy_updates(base, schema, copies)):
        _check_update(base, sources.get(name), name, update)
        updates[name].append(update)

    # In a lower-precision checkpoint, a tensor such as a router's bias is in fp32 on purpose, and is not cast.
    keeps_fp32 = max(base.tensors.values(), key=lambda stored: math.prod(stored.shape)).dtype_name != "F32"
    weight_map: dict[str, str] = {}
    total_size = 0
    squared_norms = torch.zeros(2, dtype=torch.float64)  # of the update, and of its rounding error
    for path, names in groupby(sources, lambda name: base.tensors[sources[name]].path):
        tensors, filename = {}, base.safetensors_name(path)
        for name in names:
            stored = base.tensors[sources[name]]
            tensor = stored.read()
            may_cast = stored.dtype_name in FLOAT_DTYPES and not (keeps_fp32 and stored.dtype_name == "F32")
            may_cast &= (path, getattr(stored, "offset", None)) not in copied_parts
            merged_dtype = dtype if dtype and may_cast else FLOAT_DTYPES.get(stored.dtype_name, tensor.dtype)
            if fake_quantize := fake_quantizers.get(sources[name]):
                tensor = fake_quantize(tensor)
            tensors[name] = merged = tensor.to(merged_dtype)
            for location, change, _ in updates.get(name, ()):
                squared_norms += _apply(location.view(tensor), location.view(merged), change)
            weight_map[name] = filename
            total_size += merged.nbytes
        write_tensors(folder / filename, tensors)

    write_index(folder, weight_map, total_size)
    changes: dict[str, Any] = {"tie_word_embeddings": False} if must_untie else {}
    if dtype:
        changes["dtype"] = str(dtype).removeprefix("torch.")
    base.write_config(folder, changes, is_dequantized)
    base.copy_auxiliary_files(folder)
    if squared_norms[0] and (lost := math.sqrt(squared_norms[1] / squared_norms[0])) > _MAX_ROUNDING_ERROR:
        log.warning("Rounding to the weights' dtype changed the update by %.0f%%. dtype=float32 keeps it.", 100 * lost)


def _refuse_unread_format(base: HfCheckpoint, schema: ModelSchema, touched: list[str]) -> None:
    """Such a checkpoint can take only updates of weights that it left unquantized. None is downloaded to find out."""
    if not schema.quantization_config or schema.quantization:
        return

    def is_unquantized(name: str) -> bool:
        found = base.find(name, schema.projections[name].is_stacked) if base.is_downloaded else None
        return found is not None and base.tensors[found.tensors[0].format(expert=0)].dtype_name in FLOAT_DTYPES

    if not all(is_unquantized(name) for name in touched if name.startswith(schema.layer_prefix)):
        try:
            TypeAdapter(QuantizationConfig).validate_python(schema.quantization_config)
        except ValidationError as error:
            raise UserError(f"{schema.path}: {describe_error(error)}") from None


def _touches_quantized(base: HfCheckpoint, schema: ModelSchema, touched: list[str], quantize: Quantize) -> bool:
    if schema.quantization_config and not schema.quantization:  # an unsupported format, which can only be copied
        return False
    view = base.dequantized()
    changed = touched if quantize in ("auto", "none") else schema.projections
    found = filter(None, (view.find(name, schema.projections[name].is_stacked) for name in changed))
    return any(isinstance(view.tensors[stored.tensors[0].format(expert=0)], StoredQuantized) for stored in found)


def _quantized_parts(base: HfCheckpoint, schema: ModelSchema) -> set[tuple[Path, int | None]]:
    """The file and offset of all codes and scales. No cast may touch them: even codes can have a float's dtype."""
    weights = base.dequantized().tensors.values() if schema.quantization else ()
    quantized = (weight for weight in weights if isinstance(weight, StoredQuantized))
    return {(part.path, part.offset) for weight in quantized for part in stored_parts(weight)}


def _fake_quantizers(
    base: HfCheckpoint, schema: ModelSchema, quantize: Quantize
) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """Yields each tensor that loading with `quantize` rounds, with a function that rounds it in the same way."""
    if quantize in ("auto", "none"):
        return
    embedding = {schema.embedding_name: ProjectionInfo(schema.embedding_name, ())}  # even if it takes no adapter
    for weight in (embedding | schema.projections).values():
        if not (found := base.find(weight.name, weight.is_stacked)):
            continue
        role: WeightRole = "projection" if weight.kind == "projection" else "router"
        if weight.name in schema.table_names:
            role = "embedding" if schema.rounds_embeddings else "router"
        for template, expert in product(found.tensors, range(weight.shape[0] if weight.is_stacked else 1)):
            name = template.format(expert=expert)
            codec = codec_of(base.tensors.get(name), found.is_transposed)
            if (weight_format := choose_weight_format(quantize, role, codec)) and weight_format != codec:
                yield name, partial(_fake_quantize, weight_format, found.is_transposed)


def _fake_quantize(target: WeightFormat, is_transposed: bool, tensor: Tensor) -> Tensor:
    if not isinstance(target, QuantCodec):
        return tensor.bfloat16().to(tensor)
    return target.fake_quantize(tensor.mT).mT.contiguous() if is_transposed else target.fake_quantize(tensor)


def _untied_sources(base: HfCheckpoint, schema: ModelSchema) -> dict[str, str]:
    """Maps each tensor to write to the one to read it from. A tied model stores the head, the embedding or both."""
    found = {module: base.find(module, is_stacked=False) for module in (schema.embedding_name, schema.head_name)}
    present = next((stored.tensors[0] for stored in found.values() if stored), None)
    missing = [schema.checkpoint_tensors(module, False)[0].tensors[0] for module in found if not found[module]]
    return {copy: name for name in base.tensors for copy in ([name, *missing] if name == present else [name])}


def _lora_updates(
    base: HfCheckpoint, schema: ModelSchema, adapter: AdapterWeights
) -> Iterator[tuple[str, _WeightUpdate]]:
    """Splits the adapter into updates of single matrices, each with the checkpoint tensor that it goes into."""
    for name, parts in group_by_weight(adapter).items():
        weight = schema.projections[name]
        stored = base.find(name, weight.is_stacked) or schema.checkpoint_tensors(name, weight.is_stacked)[0]
        blocks = locate_row_blocks(stored, name)
        for part, lora in split_parts(weight, parts).items():
            template, rows = blocks[weight.parts.index(part) if len(blocks) > 1 else 0]
            # One tensor may have all parts, in the decoder's order.
            if weight.parts and len(blocks) == 1 and not stored.is_interleaved:
                rows = weight.rows(part)
            lora = expand_shared(weight, lora)
            for expert in range(weight.shape[0]) if weight.is_stacked else [None]:
                is_transposed = stored.is_transposed != (weight.kind == "embedding")
                location = MatrixLocation(None if "{expert}" in template else expert, is_transposed, rows)
                own = lora if expert is None else LoraWeights(lora.a[expert], lora.b[expert], lora.alpha)
                yield template.format(expert=expert), _WeightUpdate(location, own, (len(own.b), own.a.shape[1]))


def _copy_updates(
    base: HfCheckpoint, schema: ModelSchema, copies: TrainedCopies
) -> Iterator[tuple[str, _WeightUpdate]]:
    for name, copy in copies.items():
        # A tied checkpoint may store the embedding, the head or both.
        owners = schema.table_names if copy.is_tied else (name.removesuffix(".weight"),)
        is_bare = not name.endswith(".weight")
        found = list(filter(None, (base.find(owner, is_bare) for owner in owners)))
        for stored in found or schema.checkpoint_tensors(owners[0], is_bare)[:1]:
            blocks, (height, *columns) = locate_row_blocks(stored, name), schema.copyable[name]
            assert copy.values is not None
            for (tensor, rows), values in zip(blocks, copy.values.chunk(len(blocks)), strict=True):
                location = MatrixLocation(None, stored.is_transposed, rows)
                yield tensor, _WeightUpdate(location, replace(copy, values=values), (height // len(blocks), *columns))


def _check_update(base: HfCheckpoint, source: str | None, name: str, update: _WeightUpdate) -> None:
    if source is None and not any(tensor.startswith(f"{name}_") for tensor in base.tensors):
        raise UserError(f"{name} is not in the model's weights.")
    if source is None or base.tensors[source].dtype_name not in FLOAT_DTYPES:
        raise UserError(f"{name} is quantized, and cannot be merged into. Use unquantized weights.")
    shape, expert = base.tensors[source].shape, update.location.expert
    if (
        len(shape) != len(update.shape) + (expert is not None)
        or (expert or 0) >= shape[0]
        or update.location.view(torch.empty(shape, device="meta")).shape != update.shape
    ):
        raise UserError(f"{name} has shape {shape}, which is not what config.json gives.")


def _apply(base: Tensor, merged: Tensor, change: LoraWeights | TrainedCopy) -> Tensor:
    """Computes in fp32 and casts once into `merged`. Returns the squared norms of the update and of its rounding."""
    squared_norms = torch.zeros(2, dtype=torch.float64)
    if isinstance(change, TrainedCopy):
        assert change.values is not None
        token_ids, count = torch.tensor(change.tokens or range(len(change.values))), len(change.values)
    else:
        token_ids, count = None, len(base)
    height = max(1, _BLOCK_ELEMENTS // math.prod(base.shape[1:]))
    for block in (slice(start, start + height) for start in range(0, count, height)):
        rows = block if token_ids is None else token_ids[block]
        before = base[rows].float()
        exact = _changed_rows(before, change, block)
        update_norm = (exact - before).norm()  # first, since `merged` may be the same tensor as `base`
        merged[rows] = rounded = exact.to(merged.dtype)
        squared_norms += torch.stack([update_norm, (exact - rounded).norm()]).square()
    return squared_norms


def _changed_rows(before: Tensor, change: LoraWeights | TrainedCopy, block: slice) -> Tensor:
    if isinstance(change, TrainedCopy):
        assert change.values is not None
        return change.values[block]
    rows = (change.b[block] @ change.a).mul_(change.scale).add_(before)
    if change.magnitude is None:
        return rows
    return F.normalize(rows, dim=1, eps=torch.finfo(rows.dtype).tiny).mul_(change.magnitude[block, None])
