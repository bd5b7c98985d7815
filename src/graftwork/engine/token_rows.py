"""Chooses the tokens whose rows of the embedding and the head an adapter trains."""

import logging
from collections.abc import Sequence

from graftwork.checkpoint.hf_checkpoint import HfCheckpoint
from graftwork.checkpoint.untrained_rows import untrained_tokens
from graftwork.data.markers import doubtful_tokens
from graftwork.data.processor import TextProcessor
from graftwork.distributed import parallel_state
from graftwork.engine.adapter_config import AdapterConfig
from graftwork.errors import UserError
from graftwork.lora.copies import copied_modules
from graftwork.lora.weights import LoraTarget

log = logging.getLogger(__name__)


def with_named_tokens(adapter: AdapterConfig, processor: TextProcessor) -> AdapterConfig:
    """Adds the rows of `data.new_tokens` and `lora.train_tokens`, and any that the vocabulary has grown by."""
    settings, schema = adapter.settings, adapter.schema
    # PEFT makes up its own values for added rows, so an adapter whose tokenizer has one must hold them all, and whole.
    added = range(schema.vocab_size - schema.added_rows, schema.vocab_size)
    if not (added and processor.optional_tokenizer and processor.tokenizer.has_token(added[0])):
        added = range(0)
    texts = (*settings.data.new_tokens, *settings.lora.listed_tokens)
    if not (tokens := [*(_token_id(processor, text, schema.vocab_size) for text in texts), *added]):
        return adapter
    of_base = processor.files.model.tokenizer_files.tokenizer
    new = [token for token in tokens if not of_base.has_token(token)]
    adapter = adapter.with_token_rows({token: token for token in tokens} | _unlearnt(new, processor))
    for table in schema.table_names:
        if not _has_copy(adapter, table) and (added or LoraTarget(table) not in adapter.specs):
            cause = "data.new_tokens" if settings.data.new_tokens or added else "lora.train_tokens"
            raise UserError(f"{cause} needs trained rows in {table}, and {_why_no_rows(adapter, table)}.")
    return adapter


def with_untrained_tokens(adapter: AdapterConfig, processor: TextProcessor) -> AdapterConfig:
    """Adds the rows of the chat template's tokens that the base has never learnt. Every rank must call this."""
    if not (doubtful := _doubtful_without_rows(adapter, processor)):
        return adapter
    world = parallel_state.get_untimed_group()  # it may first download the head
    if not (tokens := world.run_on_rank0(lambda: _never_learnt(adapter, doubtful))):
        return adapter
    fact, head = f"The base has never learnt {_texts(tokens, processor)}", adapter.schema.head_name
    is_auto = adapter.settings.lora.train_tokens == ("auto",)
    try:
        extended = adapter.with_token_rows(_unlearnt(tokens, processor)) if is_auto else adapter
    except UserError as error:
        raise UserError(f"{fact}, so it needs trained rows, unless you set lora.train_tokens=none. {error}") from None
    if extended is not adapter:
        log.info(
            "%s, and LoRA cannot teach it a token, so those rows are trained too. PEFT loads them; for other tools, "
            "merge the adapter. lora.train_tokens=none turns this off.",
            fact,
        )
    if _is_head_frozen(extended):
        cause = _why_no_rows(adapter, head) if is_auto else "lora.train_tokens leaves them out"
        log.warning("%s, and may not learn to write them or to stop: %s.", fact, cause)
    return extended


def warn_of_untrained_tokens(adapter: AdapterConfig, processor: TextProcessor) -> None:
    """For an adapter that was made before its rows were known to be chats."""
    doubtful = _doubtful_without_rows(adapter, processor) if _is_head_frozen(adapter) else []
    if doubtful and (tokens := _never_learnt(adapter, doubtful)):
        log.warning(
            "The base has never learnt %s, and may not learn to write them or to stop. List them in lora.train_tokens.",
            _texts(tokens, processor),
        )


def _doubtful_without_rows(adapter: AdapterConfig, processor: TextProcessor) -> list[int]:
    schema = adapter.schema
    copy = adapter.copies.get(f"{schema.embedding_name if schema.is_tied else schema.head_name}.weight")
    return [token for token in doubtful_tokens(processor) if not (copy and token in copy.tokens)]


def _never_learnt(adapter: AdapterConfig, tokens: Sequence[int]) -> list[int]:
    schema = adapter.schema
    return untrained_tokens(HfCheckpoint(adapter.settings.model, schema).stored_embedding(schema.head_name), tokens)


def _is_head_frozen(adapter: AdapterConfig) -> bool:
    head = adapter.schema.head_name
    return not _has_copy(adapter, head) and LoraTarget(head) not in adapter.specs


def _texts(tokens: Sequence[int], processor: TextProcessor) -> str:
    return ", ".join(processor.tokenizer.decode([token]) for token in tokens)


def _unlearnt(tokens: Sequence[int], processor: TextProcessor) -> dict[int, int]:
    """Each token, and the one whose row it starts as. One that ends a turn starts as the EOS, which ends a document."""
    eos = next((token for token in processor.files.model.eos_ids if token not in tokens), None)
    return {token: token if eos is None or token not in processor.stop_ids else eos for token in tokens}


def _has_copy(adapter: AdapterConfig, table: str) -> bool:
    return table in copied_modules(adapter.schema, adapter.copies)


def _why_no_rows(adapter: AdapterConfig, table: str) -> str:
    schema = adapter.schema
    if f"{table}.weight" not in schema.copyable:
        return f"an adapter cannot change that module of {schema.model_type}. Use tuning=full"
    both = ",".join(name.rpartition(".")[2] for name in schema.table_names)
    changed = table if LoraTarget(table) in adapter.specs else f"the module that {table} is tied to"
    return (
        f"an adapter cannot have those while it also changes {changed}. Leave that out of lora.targets and "
        f"lora.modules_to_save, or set lora.modules_to_save={both}"
    )


def _token_id(processor: TextProcessor, text: str, vocab_size: int) -> int:
    tokenizer = processor.tokenizer
    ids: Sequence[int] = [tokenizer.added_tokens[text]] if text in tokenizer.added_tokens else tokenizer.encode(text)
    if len(ids) != 1 or ids[0] >= vocab_size:
        raise UserError(f"lora.train_tokens: {text!r} is not one of the model's tokens. Add it with data.new_tokens.")
    return ids[0]
