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
    """Adds the rows of `data.new_tokens`, and of the tokens that `lora.train_tokens` lists."""
    settings, schema = adapter.settings, adapter.schema
    named = {"data.new_tokens": settings.data.new_tokens, "lora.train_tokens": settings.lora.listed_tokens}
    for key, texts in named.items():
        if not texts:
            continue
        tokens = [_token_id(processor, text, schema.vocab_size) for text in texts]
        # PEFT makes up its own values for added rows, so an adapter must hold all of those whole.
        added = range(schema.vocab_size - schema.added_rows, schema.vocab_size)
        own = (processor.files.model.tokenizer_files.tokenizer.has_token(token) for token in tokens)
        new = [token for token, is_own in zip(tokens, own, strict=True) if not is_own]
        adapter = adapter.with_token_rows({token: token for token in (*tokens, *added)} | _unlearnt(new, processor))
        for table in schema.table_names:
            has_lora = LoraTarget(table) in adapter.specs
            if not _has_copy(adapter, table) and (added or not has_lora):
                raise UserError(f"{key} needs trained rows in {table}, and {_why_no_rows(adapter, table)}.")
    return adapter


def with_untrained_tokens(adapter: AdapterConfig, processor: TextProcessor) -> AdapterConfig:
    """Adds the rows of the chat template's tokens that the base has never learnt. Every rank must call this."""
    schema, head = adapter.schema, adapter.schema.head_name
    copy = adapter.copies.get(f"{schema.embedding_name if schema.is_tied else head}.weight")
    doubtful = [token for token in doubtful_tokens(processor) if not (copy and token in copy.tokens)]
    if not doubtful:
        return adapter
    checkpoint = HfCheckpoint(adapter.settings.model, schema)
    world = parallel_state.get_untimed_group()  # it may first download the head
    if not (tokens := world.run_on_rank0(lambda: untrained_tokens(checkpoint.stored_embedding(head), doubtful))):
        return adapter
    texts = ", ".join(processor.tokenizer.decode([token]) for token in tokens)
    is_auto = adapter.settings.lora.train_tokens == ("auto",)
    extended = adapter.with_token_rows(_unlearnt(tokens, processor)) if is_auto else adapter
    if extended is not adapter:
        log.info(
            "The base has never learnt %s, and LoRA cannot teach it a token, so those rows are trained too. PEFT loads "
            "them; for other tools, merge the adapter. lora.train_tokens=none turns this off.",
            texts,
        )
    if not _has_copy(extended, head) and LoraTarget(head) not in extended.specs:
        cause = _why_no_rows(adapter, head) if is_auto else "lora.train_tokens leaves them out"
        log.warning("The base has never learnt %s, and may not learn to write them or to stop: %s.", texts, cause)
    return extended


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
        f"PEFT cannot have those while the adapter also changes {changed}. Leave that out of lora.targets and "
        f"lora.modules_to_save, or set lora.modules_to_save={both}"
    )


def _token_id(processor: TextProcessor, text: str, vocab_size: int) -> int:
    tokenizer = processor.tokenizer
    ids: Sequence[int] = [tokenizer.added_tokens[text]] if text in tokenizer.added_tokens else tokenizer.encode(text)
    if len(ids) != 1 or ids[0] >= vocab_size:
        raise UserError(f"lora.train_tokens: {text!r} is not one of the model's tokens. Add it with data.new_tokens.")
    return ids[0]
