"""An adapter's trained copies in PEFT's files, where they are `modules_to_save` and `trainable_token_indices`."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graftwork.checkpoint.hf_checkpoint import HfCheckpoint
from graftwork.checkpoint.peft_files import CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE, AdapterTensors, PeftConfig
from graftwork.checkpoint.tensor_files import read_header
from graftwork.lora.copies import TrainedCopies, TrainedCopy, copied_modules, is_suffix
from graftwork.lora.projections import strip_prefixes
from graftwork.models.schema import ModelSchema

log = logging.getLogger(__name__)

_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it holds the rows themselves
_TABLE_WRAPPERS = ("", ".base_layer", ".token_adapter.base_layer")  # between a saved table's module and its weight
_COPY_WRAPPER = re.compile(r"\.modules_to_save(\.[^.]+)?(?=\.(weight|bias)$)")


def peft_copies(schema: ModelSchema, copies: TrainedCopies) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the entries of the config. PEFT itself ties a tied embedding's token rows to the head."""
    tensors, config = {}, dict[str, Any]()
    for name, copy in copies.items():
        assert copy.values is not None
        module = name.rpartition(".")[0]
        if copy.tokens:
            tensors[f"{module}.{_TOKEN_ROWS}"] = copy.values
            config.setdefault("trainable_token_indices", {})[module] = list(copy.tokens)
            continue
        tensors[name] = copy.values
        config["modules_to_save"] = list(dict.fromkeys([*config.get("modules_to_save", ()), module]))
        if copy.is_tied:
            tensors[f"{schema.head_name}.weight"], config["ensure_weight_tying"] = copy.values.clone(), True
    return {KEY_PREFIX + name: tensor for name, tensor in tensors.items()}, config


def peft_vocab_size(folder: Path, schema: ModelSchema) -> int:
    """The rows that the adapter needs in the embedding and the head, or 0 if the model has enough."""
    tables = {f"{strip_prefixes(table)}{inner}.weight" for table in schema.table_names for inner in _TABLE_WRAPPERS}
    header = read_header(folder / WEIGHTS_FILE)
    saved = (stored.shape[0] for key, stored in header.items() if strip_prefixes(key) in tables and stored.shape)
    tokens = _token_indices(PeftConfig.read(folder), schema).values()
    needed = max([*saved, *(max(ids) + 1 for ids in tokens), 0])
    padded_size = schema.copyable.get(f"{schema.head_name}.weight", (schema.vocab_size,))[0]
    return needed if needed > padded_size else 0


def read_copies(tensors: AdapterTensors, config: PeftConfig, schema: ModelSchema) -> TrainedCopies:
    _unwrap_copies(tensors)
    copies = dict(_whole_copies(tensors, config, schema))
    embedding, head = (f"{table}.weight" for table in schema.table_names)
    if schema.is_tied and config.ensure_weight_tying and embedding in copies:
        copies[embedding] = replace(copies[embedding], is_tied=True)
        copies.pop(head, None)
        tensors.unread.pop(strip_prefixes(head), None)
    indices = _token_indices(config, schema)
    are_tied = schema.is_tied and indices.get(schema.head_name) in (None, indices.get(schema.embedding_name))
    for entry, tokens in indices.items():
        if entry not in schema.table_names or f"{entry}.weight" not in schema.copyable:
            tensors.fail(f"{CONFIG_FILE} has trainable_token_indices for {entry}, which is not the embedding or head")
        if are_tied and entry == schema.head_name:
            continue
        vocab_size, width = schema.copyable[f"{entry}.weight"]
        _require_rows(tensors, max(tokens) + 1, vocab_size)
        if len(set(tokens)) < len(tokens) or f"{entry}.weight" in copies:
            tensors.fail(f"{CONFIG_FILE} trains a row of {entry} twice")
        values = tensors.take_named(f"{entry}.{_TOKEN_ROWS}", (len(tokens), width), option="trainable_token_indices")
        copies[f"{entry}.weight"] = TrainedCopy(tuple(tokens), are_tied, values)
        if are_tied:  # saving the embeddings also saves the head's name for the same rows
            tensors.unread.pop(f"{strip_prefixes(schema.head_name)}.{_TOKEN_ROWS}", None)
    return copies


def with_saved_tables(
    copies: TrainedCopies, adapted: set[str], tensors: AdapterTensors, schema: ModelSchema, model: str
) -> TrainedCopies:
    """PEFT also saves the head and the embedding if one is `adapted` by LoRA, or was resized.

    The base's rows must be unchanged there. Rows that were added become token rows, unless they are already.
    """
    copies = dict(copies)
    for table in schema.table_names:
        name = f"{table}.weight"
        found = [tensors.unread.pop(f"{strip_prefixes(table)}{inner}.weight", None) for inner in _TABLE_WRAPPERS]
        for key, saved in filter(None, found):
            base = HfCheckpoint(model, schema).stored_embedding(table).read()
            _check_unchanged(tensors, key, saved, base)
            copy = copies.get(name)
            added = [token for token in range(len(base), len(saved)) if not (copy and token in copy.tokens)]
            if not added or (not copy and table in copied_modules(schema, copies)):
                continue
            _require_rows(tensors, len(saved), schema.vocab_size)
            is_tied = schema.is_tied and table == schema.embedding_name
            is_head_changed = schema.head_name in adapted or f"{schema.head_name}.weight" in copies
            if table in adapted or (is_tied and is_head_changed):
                tensors.fail(
                    f"{key} has rows for added tokens, which an adapter cannot hold beside LoRA on that table or a "
                    "copy of its tied head. Merge the adapter in PEFT, and give the result as model="
                )
            rows = [copy.values] if copy and copy.values is not None else []
            values = torch.cat([*rows, saved[added].float()])
            extended = (copy or TrainedCopy(is_tied=is_tied)).with_tokens({token: token for token in added})
            copies[name] = replace(extended, values=values)
    return copies


def _check_unchanged(tensors: AdapterTensors, key: str, saved: Tensor, base: Tensor) -> None:
    count = min(len(base), saved.shape[0] if saved.ndim else 0)
    # The trainer may have loaded the base in a narrower dtype, and widened the embedding afterwards.
    forms = (base[:count].to(dtype).to(saved.dtype) for dtype in (saved.dtype, torch.bfloat16, torch.float16))
    if not count or not any(torch.equal(saved[:count], rows) for rows in forms):
        tensors.fail(
            f"{key} differs from the base's weight, and {CONFIG_FILE} does not have it in modules_to_save. If it was "
            "trained, add it there, or merge the adapter in PEFT and give the result as model="
        )
    _warn_if_short(key, count, len(base))


def _whole_copies(
    tensors: AdapterTensors, config: PeftConfig, schema: ModelSchema
) -> Iterator[tuple[str, TrainedCopy]]:
    for name, shape in schema.copyable.items():
        if not config.saves(module := name.rpartition(".")[0]):
            continue
        key, saved = tensors.unread.get(strip_prefixes(name), (name, None))
        if module in schema.table_names and saved is not None and saved.ndim and len(saved):
            _require_rows(tensors, len(saved), shape[0])
            _warn_if_short(key, len(saved), shape[0])
            shape = len(saved), *shape[1:]
        yield name, TrainedCopy(values=tensors.take_named(name, shape, option="modules_to_save"))


def _unwrap_copies(tensors: AdapterTensors) -> None:
    """A state dict has a saved module twice: as `original_module`, and as `modules_to_save`."""
    for name in list(tensors.unread):
        if ".original_module." in name:
            del tensors.unread[name]
        elif _COPY_WRAPPER.search(name):
            tensors.unread.setdefault(_COPY_WRAPPER.sub("", name), tensors.unread.pop(name))


def _token_indices(config: PeftConfig, schema: ModelSchema) -> dict[str, list[int]]:
    """By the table's full name. A plain list is the embedding's."""
    given = config.trainable_token_indices or {}
    entries = given if isinstance(given, dict) else {schema.embedding_name: given}
    return {
        next((table for table in schema.table_names if is_suffix(strip_prefixes(entry), table)), entry): tokens
        for entry, tokens in entries.items()
        if tokens
    }


def _require_rows(tensors: AdapterTensors, needed: int, present: int) -> None:
    if needed > present:
        tensors.fail(
            f"it adds tokens, and so needs {needed:,} rows in an embedding that was loaded with {present:,}. Give it "
            "as adapter= when the model is loaded"
        )


def _warn_if_short(key: str, rows: int, base_rows: int) -> None:
    if rows < base_rows:  # resizing to the tokenizer's length drops a vocabulary's padding
        log.warning("%s has only the first %d of the base's %d rows. All are used.", key, rows, base_rows)
