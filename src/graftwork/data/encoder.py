"""Turns a row of any shape into the examples that the model is trained on."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

import numpy as np

from graftwork.batch.example import Example
from graftwork.config.settings import DataSettings
from graftwork.data.chat import ChatFormat
from graftwork.data.messages import Conversation
from graftwork.data.readers import Row
from graftwork.data.shapes import Choice, Completion, Document, Shape, Tokens, known_columns, recognise
from graftwork.data.template_source import template_sources, with_clock
from graftwork.data.tokenizer import Tokenizer, configured_eos_ids, has_tokenizer
from graftwork.errors import UserError


@dataclass(frozen=True)
class EncodedRow:
    branches: list[Example]  # at least one; a branch with nothing to train is kept only if it is the only one
    cut: bool
    shortest_trainable: int | None  # the least max_length that leaves a trained token; None if none does


class RowEncoder:
    """`folder` holds the model's configs and tokenizer. `now` is the time that chat templates are told."""

    def __init__(
        self, folder: Path, settings: DataSettings, *, vocab_size: int, max_length: int, now: datetime | None = None
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.vocab_size = vocab_size
        self.max_length = max_length
        self.now = now or datetime.now()
        self.columns = known_columns(settings)
        # Template settings are checked now, since rows that need no template would never check them.
        if (settings.template_args or settings.template not in ("auto", "none")) and not self._chat_formats:
            raise UserError(f"data.template_args needs a chat template, and {self._no_template}.")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Loaded on first use, which takes seconds."""
        return Tokenizer(self.folder)

    @property
    def stop_ids(self) -> frozenset[int]:
        """Every token that ends a completion: the configs' and the tokenizer's EOS, and the template's turn ends."""
        if not has_tokenizer(self.folder):
            return frozenset(configured_eos_ids(self.folder))
        return frozenset(self.tokenizer.eos_ids).union(*(chat.stop_ids for chat in self._chat_formats))

    def chat_format(self, conversation: Conversation) -> ChatFormat:
        if not self._chat_formats:
            raise UserError(f"messages, history and tools need a chat template, and {self._no_template}.")
        return self._chat_formats[-1 if conversation.tools else 0]

    def encode(self, row: Row) -> EncodedRow:
        try:
            shape = recognise(row.fields, self.settings)
            branches = self._tokenise(shape)
            for branch in branches:
                self._check_ids(branch.ids, given=isinstance(shape, Tokens))
        except UserError as error:
            raise UserError(f"{row.origin}: {error}") from error

        limit = self.max_length
        # Nothing predicts a sequence's first token, so it is never trained.
        needs = [branch.trained.index(True, 1) + 1 if any(branch.trained[1:]) else None for branch in branches]
        kept = [branch for branch, need in zip(branches, needs, strict=True) if need and need <= limit]
        return EncodedRow(
            [Example(np.array(branch.ids[:limit]), branch.trained[1:limit]) for branch in kept or branches[:1]],
            cut=any(len(branch.ids) > limit for branch in branches),
            shortest_trainable=min(filter(None, needs), default=None),
        )

    @cached_property
    def _chat_formats(self) -> list[ChatFormat]:
        """The default format, then the one for tools if the model has a second. Empty for plain text."""
        sources = None if self.settings.template == "none" else template_sources(self.settings, self.tokenizer)
        return [
            ChatFormat(with_clock(source, self.now), self.tokenizer, self.settings.template_args)
            for source in dict.fromkeys(sources or ())
        ]

    @property
    def _no_template(self) -> str:
        if self.settings.template == "none":
            return "data.template=none switches it off. Set data.template to auto or a Jinja file"
        return "the model has none. Give one with data.template=FILE, or use the model's instruct version"

    def _tokenise(self, shape: Shape) -> list[Tokens]:
        match shape:
            case Tokens():
                return [shape]
            case Conversation():
                return self.chat_format(shape).branches(shape)
            case Completion() if self._chat_formats:
                return self._tokenise(shape.as_conversation())
            case Completion(system, prompt, completion):
                context = f"{system}\n\n{prompt}" if system.strip() else prompt
                return [self._plain_text(*self.tokenizer.encode_pair(context, completion))]
            case Document(text):
                plain = self._plain_text([], self.tokenizer.encode(text))
                return [plain if text else _joined(plain.ids, [])]
            case Choice(context, ending):
                return [_joined(self.tokenizer.encode(context), self.tokenizer.encode(ending))]

    def _plain_text(self, context: list[int], trained: list[int]) -> Tokens:
        """Adds the tokenizer's BOS and an EOS, unless the text spells them out."""
        opening, eos = self.tokenizer.opening, self.tokenizer.eos_id
        if (context + trained)[: len(opening)] != opening:
            context = opening + context
        return _joined(context, trained if trained[-1:] == [eos] else [*trained, eos])

    def _check_ids(self, ids: list[int], *, given: bool) -> None:
        if not ids:
            raise UserError("the row has no tokens. Fill it, or remove it.")
        if min(ids) >= 0 and max(ids) < self.vocab_size:
            return
        index, token = next((index, token) for index, token in enumerate(ids) if not 0 <= token < self.vocab_size)
        fault = f"outside the model's vocabulary (vocab_size is {self.vocab_size})"
        if given:
            raise UserError(f"input_ids[{index}] is {token}, {fault}. Make the ids with this model's tokenizer.")
        raise UserError(
            f"the tokenizer gives token id {token} ({self.tokenizer.decode([token])!r}), {fault}. "
            "Use the tokenizer that belongs to the model, or remove that text."
        )


def _joined(context: list[int], trained: list[int]) -> Tokens:
    return Tokens(context + trained, [False] * len(context) + [True] * len(trained))
