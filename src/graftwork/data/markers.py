"""The special tokens that a chat template writes, and whether they suit a model that it was not made for."""

import json
import logging
import re

from graftwork.data.processor import TextProcessor

log = logging.getLogger(__name__)

# What templates use as one token: <|im_end|>, DeepSeek's with full-width bars, Gemma's <end_of_turn>, and </s>.
_MARKER = re.compile(r"<[|\uff5c][^<>\s{}'\"]+[|\uff5c]>|<\w+_of_\w+>|</?s>")


def doubtful_tokens(processor: TextProcessor) -> list[int]:
    """The template's special tokens, except those that the model is known to have been trained on.

    A model whose own template ends a turn with one of its EOS tokens is a chat model, and knows that template's. A base
    model may ship a template too, as Qwen's do, but then stops at another token.
    """
    if not processor.is_for_chats or not processor.chat.templates:
        return []
    tokenizer, model = processor.tokenizer, processor.files.model
    own, known = "".join(model.chat.templates.values()), set(tokenizer.bos_ids)
    if "eos_token" in own or any(tokenizer.decode([token]) in own for token in model.eos_ids):
        if processor.chat.templates == model.chat.templates:
            return []
        known |= {*model.eos_ids, *(token for text, token in tokenizer.added_tokens.items() if text in own)}
    written = _written_text(processor)
    return sorted({token for text, token in tokenizer.added_tokens.items() if text in written} - known)


def warn_of_split_markers(processor: TextProcessor) -> None:
    """The model's own template is left alone, since it was trained with whatever that gives."""
    if not processor.is_for_chats or processor.chat.templates in ({}, processor.files.model.chat.templates):
        return
    markers = dict.fromkeys(_MARKER.findall(_written_text(processor)))
    if split := [marker for marker in markers if marker not in processor.tokenizer.added_tokens]:
        log.warning(
            "The tokenizer splits the chat template's %s into pieces, which any text can imitate and which cannot end "
            "an answer. To make each one token, set data.new_tokens='%s'.",
            ", ".join(split),
            json.dumps(split, ensure_ascii=False),
        )


def _written_text(processor: TextProcessor) -> str:
    """The template's source, and a short chat for the tokens that it puts together or takes from variables."""
    sample = processor.sample_chat()
    return "\n".join([processor.tokenizer.decode(sample.ids) if sample else "", *processor.chat.templates.values()])
