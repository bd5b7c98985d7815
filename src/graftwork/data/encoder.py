"""Turns a row of any format into the examples that the model is trained on, or the prompt that it samples from."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from graftwork.batch.example import Example
from graftwork.config.sections.data import DataSettings
from graftwork.config.sources import DataSource
from graftwork.data import row_formats
from graftwork.data.chat.jinja_renderer import JinjaRenderer
from graftwork.data.documents import encode_in_parts, split_document
from graftwork.data.messages import THINK_CLOSE, Conversation, Message, Tools, parse_messages
from graftwork.data.processor import Renderer, TextProcessor
from graftwork.data.readers import Row
from graftwork.data.rendered_text import TurnMarkers, is_for_plain_joining
from graftwork.data.row_checks import PROMPT_CONTENT_COLUMNS, UNSUPPORTED_COLUMNS, RowChecker, check_for_gaps
from graftwork.data.row_formats.chats import read_system, read_template_args, read_tools
from graftwork.data.row_formats.columns import Columns
from graftwork.data.row_formats.parsed import (
    MaskedTokens,
    ParsedRow,
    PlainText,
    PrefilledChat,
    PromptCompletion,
    Segments,
    WholeText,
)
from graftwork.data.sequences import common_prefix_length
from graftwork.data.tokenizer import Tokenizer
from graftwork.errors import UserError


@dataclass(frozen=True)
class EncodedRow:
    examples: list[Example]  # at least one; an example with nothing to train is kept only if it is the only one
    truncated: bool
    min_trainable_length: int | None  # the least max_length that leaves a trained token; None if none does
    full_lengths: tuple[int, ...]  # of each branch or answer, before any cut
    full_trained_tokens: int  # before any cut
    is_document: bool = False  # all of it is trained, so no part needs another as its prompt

    def untrained(self, min_trainable_length: int | None = None) -> Self:
        """Return the row with nothing to train. If the cut is the cause, give the least length that avoids it."""
        first = self.examples[0]
        return replace(
            self,
            examples=[Example(first.tokens, np.zeros_like(first.weights))],
            min_trainable_length=min_trainable_length,
            full_trained_tokens=self.full_trained_tokens if min_trainable_length else 0,
            is_document=False,
        )


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    content: str | list[dict[str, Any]]  # the prompt as reward functions get it: text, or messages
    columns: dict[str, Any]  # all fields of the row
    uses_chat_template: bool
    answer: str | None = None  # what the row's format holds as the answer, and the prompt leaves out
    origin: str = ""  # the row's file and line
    source: DataSource | None = None  # that its data set was read from


class RowEncoder:
    """Tokenizes rows with a model's `processor`. `settings` says which columns to read."""

    def __init__(self, processor: TextProcessor, settings: DataSettings, *, vocab_size: int, max_length: int) -> None:
        self.processor = processor
        self.settings = settings
        self.vocab_size = vocab_size
        self.max_length = max_length
        self.columns = row_formats.known_columns(settings)
        self._content_columns = self.columns | PROMPT_CONTENT_COLUMNS | UNSUPPORTED_COLUMNS
        self._checker = RowChecker()
        self._processor_with = lru_cache(maxsize=16)(self._make_processor)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.processor.tokenizer

    def for_source(self, source: DataSource) -> Self:
        """Return an encoder in which the source's own columns take the place of data.prompt and data.completion."""
        if not (columns := {key: name for key in ("prompt", "completion") if (name := getattr(source, key))}):
            return self
        settings = self.settings.model_copy(update=columns)
        return type(self)(self.processor, settings, vocab_size=self.vocab_size, max_length=self.max_length)

    def rows_of(self, encoded: EncodedRow) -> list[list[Example]]:
        """Return the rows that are left under data.overflow: none if it is dropped, and several if it is split."""
        if encoded.truncated and self.settings.overflow == "drop":
            return []
        return [[piece] for piece in encoded.examples] if encoded.is_document else [encoded.examples]

    def encode(self, row: Row) -> EncodedRow:
        """Encode a row for SFT. It gives one example, or one for each branch of a chat or piece of a document."""
        with self._reading(row, self._content_columns) as columns:
            parsed = row_formats.parse_row(columns, self.settings)
            encoded = self._encode_parsed(parsed, columns, may_split=True)
            return encoded.untrained() if row_formats.is_undesirable(columns, parsed) else encoded

    def encode_preference(self, row: Row) -> EncodedRow:
        """Encode a preference pair as two examples: the chosen answer, then the rejected one."""
        with self._reading(row, self._content_columns) as columns:
            pair = self._encode_alternatives(row_formats.parse_preference_row(columns, self.settings.prompt), columns)
        chosen, rejected = pair.examples[0], pair.examples[-1]
        if np.array_equal(chosen.tokens, rejected.tokens):  # equal, or truncated before they differ: no gradient
            return pair.untrained(self.max_length + 1 if pair.truncated else None)
        return pair

    def encode_feedback(self, row: Row) -> EncodedRow:
        """Encode a row for KTO: a labelled answer, or both sides of a pair. An undesirable one has negative weights."""
        if row_formats.is_paired(Columns(row.fields, is_all_text=row.is_all_text), self.settings):
            pair = self.encode_preference(row)
            return replace(pair, examples=[pair.examples[0], *map(_undesirable, pair.examples[1:])])
        with self._reading(row, self._content_columns) as columns:
            parsed, is_desirable = row_formats.parse_feedback_row(columns, self.settings)
            encoded = self._encode_answer(parsed, columns)
        return encoded if is_desirable else replace(encoded, examples=[_undesirable(encoded.examples[0])])

    def encode_choices(self, row: Row) -> EncodedRow:
        """Encode a multiple-choice row as one example for each choice. The correct one comes first."""
        with self._reading(row, PROMPT_CONTENT_COLUMNS) as columns:
            choices = row_formats.parse_multiple_choice_row(columns, self.settings.prompt)
            return self._encode_alternatives(choices, columns)

    def encode_prompt(self, row: Row, *, use_prompt_setting: bool = True) -> EncodedPrompt:
        """Encode a row to sample from, never truncating it. `use_prompt_setting` says whether data.prompt applies."""
        setting = self.settings.prompt if use_prompt_setting else None
        content: str | list[dict[str, Any]]
        with self._reading(row, PROMPT_CONTENT_COLUMNS) as columns:
            parsed = row_formats.parse_prompt_row(columns, setting)
            is_chat = not isinstance(parsed, MaskedTokens | PlainText) and self.processor.has_template
            match parsed:
                case MaskedTokens(ids):
                    self._check_ids(ids, from_user=True)
                    decoded = self.tokenizer.decode(ids) if self.processor.optional_tokenizer else ""
                    content = row.fields.get("prompt") or decoded
                case Conversation(messages):
                    ids = self._renderer(parsed, columns).render_prompt(parsed)
                    content = [message.as_dict() for message in messages]
                case PrefilledChat(conversation):
                    ids = self._renderer(conversation, columns).render_prefill(conversation)
                    content = [message.as_dict() for message in conversation.messages]
                case PromptCompletion(_, content) if self._needs_template(parsed):
                    conversation = self._as_chat(parsed, columns).without_final_reply()
                    ids = self._renderer(conversation, columns).render_prompt(conversation)
                case PromptCompletion(system, content):
                    ids = self.processor.encode_document(_prepend_system(system, content))
                case PlainText(content):
                    ids = self.processor.encode_document(content)
            self._check_ids(ids, from_user=False)
        answer = None if isinstance(parsed, MaskedTokens) else row_formats.find_answer(columns, setting)
        return EncodedPrompt(ids, content, row.fields, is_chat, answer, row.origin)

    def with_opening(self, prompt: EncodedPrompt, text: str, tools: Tools) -> EncodedPrompt:
        """Return the prompt with an environment's `text` appended to its last user message, and its `tools` shown."""
        if not (text or tools):
            return prompt
        if (chat := self._chat_of(prompt)) is None:
            if tools or prompt.uses_chat_template:
                self.processor.renderer(with_tools=True)  # which says why there is no template
                raise UserError(
                    f"{prompt.origin}: the prompt is token ids or text that no chat template renders, so it cannot "
                    "take the environment's tools or opening text. Give it as messages."
                )
            text_ids = self.tokenizer.encode_pair(self.tokenizer.decode(prompt.ids), text)[1]
            return replace(prompt, ids=prompt.ids + text_ids, content=f"{prompt.content}{text}")
        chat = chat.with_user_text(text).with_tools(tools)
        renderer = self._row_processor(Columns(prompt.columns)).renderer(with_tools=bool(chat.tools))
        if tools and not renderer.shows_tools:
            raise UserError(
                "the environment has tools, and the chat template has no place for them. Give one that has with "
                "data.template=chatml or data.template=FILE. A model that never saw tools needs SFT on calls first."
            )
        is_prefilled = chat.messages[-1].role == "assistant"
        ids = renderer.render_prefill(chat) if is_prefilled else renderer.render_prompt(chat)
        self._check_ids(ids, from_user=False)
        is_text = isinstance(prompt.content, str)
        content = f"{prompt.content}{text}" if is_text else [message.as_dict() for message in chat.messages]
        return replace(prompt, ids=ids, content=content)

    def encode_continuation(
        self,
        prompt: EncodedPrompt,
        turn: Sequence[int],
        reply: Message,
        following: Sequence[Message],
        tools: Tools,
        *,
        earlier: Sequence[Message] = (),
    ) -> list[int]:
        """Return the tokens between a sampled turn, which was parsed as `reply`, and the next. They hold `following`.

        `earlier` has the episode's messages between the prompt and the turn.
        """
        if not (prompt.uses_chat_template or tools):
            return self.tokenizer.encode("".join(message.content for message in following))
        chat = (self._chat_of(prompt) or Conversation(())).without_final_reply().with_tools(tools)
        renderer = self._row_processor(Columns(prompt.columns)).renderer(with_tools=bool(chat.tools))
        history = (*chat.messages, *earlier) if chat.messages else ()
        return renderer.render_continuation(turn, reply, following, chat.tools, history=history)

    def _chat_of(self, prompt: EncodedPrompt) -> Conversation | None:
        """Return the chat that was rendered for a prompt, or None if it is token ids or text that is used as it is."""
        columns = Columns(prompt.columns)
        if not isinstance(prompt.content, str):
            return Conversation(tuple(parse_messages(prompt.content, "the prompt")), read_tools(columns))
        pair = PromptCompletion(read_system(columns), prompt.content, "")
        is_chat = prompt.uses_chat_template and self._needs_template(pair)
        return pair.as_conversation().without_final_reply() if is_chat else None

    @contextmanager
    def _reading(self, row: Row, content_columns: Collection[str]) -> Iterator[Columns]:
        """Yield the row's columns, and then warn of unread `content_columns`. Errors get the row's file and line."""
        columns = Columns(row.fields, is_all_text=row.is_all_text)
        try:
            yield columns
            self._checker.report(columns, row.origin, content_columns)
        except UserError as error:
            has_list = isinstance(self.settings.train, tuple) or isinstance(self.settings.eval, tuple)
            names_column = "data.prompt" in str(error) or "data.completion" in str(error)
            advice = " An entry of a list takes its own prompt and completion." if has_list and names_column else ""
            raise UserError(f"{row.origin}: {error}{advice}") from error

    @cached_property
    def _turn_markers(self) -> TurnMarkers:
        return TurnMarkers(self.processor)

    def _needs_template(self, pair: PromptCompletion) -> bool:
        if not self.processor.has_template:
            return False
        return bool(pair.system.strip()) or not self._turn_markers.is_rendered_prompt(pair.prompt)

    def _as_chat(self, pair: PromptCompletion, row: Columns) -> Conversation:
        # The template's own markers get their warning in `_renderer`.
        if is_for_plain_joining(pair.prompt, pair.completion) and not self._turn_markers.find(pair.prompt):
            row.warnings.append(
                "the prompt ends in a separator or has another model's turn markers, or the answer starts with a "
                "space, and the chat template is applied as well. To use the texts as they are, set data.template=none."
            )
        return pair.as_conversation()

    def _renderer(self, conversation: Conversation, row: Columns) -> Renderer:
        """Return the renderer for a row's chat, and warn of what that would drop or render a second time."""
        renderer = self.processor.renderer_for(conversation)  # which notes, for what it saves, that it is used on chats
        if (processor := self._row_processor(row)) is not self.processor:
            renderer = processor.renderer_for(conversation)
        self._checker.check_fields(row, conversation, renderer)
        if marker := self._turn_markers.find("\n".join(message.content for message in conversation.messages)):
            row.warnings.append(
                f"the text holds {marker}, a turn marker of the chat template, and the template adds its own as well. "
                "Remove the markers or, if a text prompt and completion are rendered already, set data.template=none."
            )
        if isinstance(renderer, JinjaRenderer) and renderer.ignores_think_tags and _trains_think_tags(conversation):
            row.warnings.append(
                "the chat template marks reasoning in another way, so <think> tags are trained as part of the answer. "
                "To train their text as reasoning, move it to the reasoning_content field of an assistant message."
            )
        return renderer

    def _row_processor(self, row: Columns) -> TextProcessor:
        """A row's own template variables win over data.template_args."""
        processor = self.processor
        for name, value in read_template_args(row).items():
            processor, problem = self._processor_with(processor, name, json.dumps(value, default=str))
            if problem:
                row.warnings.append(f"the row's {name} is ignored: {problem}")
        return processor

    def _make_processor(self, base: TextProcessor, name: str, value_json: str) -> tuple[TextProcessor, str]:
        """Set one variable, or say why not. That is no error, since data is often made for several models."""
        try:
            processor = base.with_template_args({name: json.loads(value_json)}, base.now)
            processor.renderer(with_tools=False)
        except UserError as error:
            return base, str(error).replace("data.template_args", "the row")
        return processor, ""

    def _encode_parsed(self, parsed: ParsedRow, row: Columns, *, may_split: bool = False) -> EncodedRow:
        """Tokenize a row, cut its branches to `max_length`, and drop those that have nothing left to train."""
        limit = self.max_length
        check_for_gaps(row, parsed)
        branches = self._tokenize(parsed, row)
        kept, min_lengths = [], []
        for branch in branches:
            self._check_ids(branch.ids, from_user=isinstance(parsed, MaskedTokens))
            if any(branch.loss_mask[1:]):  # nothing predicts a sequence's first token, so it is never trained
                min_lengths.append(branch.loss_mask.index(True, 1) + 1)
                if min_lengths[-1] <= limit:
                    kept.append(branch)
        bos_ids = [] if isinstance(parsed, MaskedTokens | Segments) else self.tokenizer.bos_ids
        encoded = EncodedRow(
            [Example(np.array(branch.ids[:limit]), branch.loss_mask[1:limit]) for branch in kept or branches[:1]],
            truncated=any(len(branch.ids) > limit for branch in branches),
            min_trainable_length=min(min_lengths, default=None),
            full_lengths=tuple(len(branch.ids) for branch in branches),
            full_trained_tokens=sum(sum(branch.loss_mask[1:]) for branch in branches),
            is_document=may_split and len(branches) == 1 and all(branches[0].loss_mask[len(bos_ids) or 1 :]),
        )
        if encoded.truncated and encoded.is_document and self.settings.overflow == "split":
            return replace(encoded, examples=split_document(branches[0], bos_ids, limit), truncated=False)
        return encoded

    def _encode_answer(self, answer: ParsedRow, columns: Columns) -> EncodedRow:
        """Encode an answer that is judged as a whole, and so must be one example."""
        if len((encoded := self._encode_parsed(answer, columns)).examples) > 1:
            raise UserError(
                "an answer has several turns that the chat template splits. Move all but the last to the prompt."
            )
        return encoded

    def _encode_alternatives(self, answers: list[ParsedRow], columns: Columns) -> EncodedRow:
        """Encode answers that are compared with one another. If one has nothing to train, the whole row has none."""
        if len(answers) < 2:
            raise UserError("there is only one answer, and nothing to compare it with.")
        rows = [self._encode_answer(answer, columns) for answer in answers]
        min_lengths = [row.min_trainable_length or 0 for row in rows]
        joined = EncodedRow(
            [row.examples[0] for row in rows],
            truncated=any(row.truncated for row in rows),
            min_trainable_length=max(min_lengths) if all(min_lengths) else None,
            full_lengths=tuple(length for row in rows for length in row.full_lengths),
            full_trained_tokens=sum(row.full_trained_tokens for row in rows),
        )
        is_trainable = all(example.trained_tokens for example in joined.examples)
        return joined if is_trainable else joined.untrained(joined.min_trainable_length)

    def _tokenize(self, parsed: ParsedRow, row: Columns) -> list[MaskedTokens]:
        match parsed:
            case MaskedTokens():
                return [parsed]
            case Conversation((Message("assistant", text, "", (), trained=True),), ()):  # ms-swift's pretraining row
                if not self.processor.has_template:
                    return self._tokenize(PlainText(text), row)
                row.warnings.append(
                    "the chat is one assistant message, which is trained inside the chat template. "
                    "To train it as a plain document, set data.template=none."
                )
                return self._renderer(parsed, row).render_branches(parsed)
            case Conversation():
                return self._renderer(parsed, row).render_branches(parsed)
            case PromptCompletion() if self._needs_template(parsed):
                return self._tokenize(self._as_chat(parsed, row), row)
            case PromptCompletion(system, prompt, completion):
                return [self._add_bos_and_eos(*self.tokenizer.encode_pair(_prepend_system(system, prompt), completion))]
            case PlainText(text):
                tokens = self._add_bos_and_eos([], encode_in_parts(self.tokenizer.encode, text))
                return [tokens if text else MaskedTokens.from_parts(tokens.ids, [])]
            case Segments(parts):
                pieces = [(self.tokenizer.encode(text), trained) for text, trained in parts]
                loss_mask = [trained for ids, trained in pieces for _ in ids]
                return [MaskedTokens([token for ids, _ in pieces for token in ids], loss_mask)]
            case WholeText(text, other_side, prompt):
                # A token may span the prompt's end on one side only, and both sides must have the same context.
                ids, *others = map(self.tokenizer.encode, (text, other_side, prompt))
                shared = common_prefix_length(ids, *others)
                return [self._add_bos_and_eos(ids[:shared], ids[shared:])]

    def _add_bos_and_eos(self, context: list[int], trained: list[int]) -> MaskedTokens:
        """Join the two parts between the tokenizer's BOS and an EOS, unless the text already has those."""
        context = self.processor.missing_bos(context + trained) + context
        eos = self.tokenizer.eos_id
        return MaskedTokens.from_parts(context, trained if trained[-1:] == [eos] else [*trained, eos])

    def _check_ids(self, ids: list[int], *, from_user: bool) -> None:
        if not ids:
            raise UserError("the row has no tokens. Fill it, or remove it.")
        if min(ids) >= 0 and max(ids) < self.vocab_size:
            return
        index, token = next((index, token) for index, token in enumerate(ids) if not 0 <= token < self.vocab_size)
        problem = f"outside the model's vocabulary (vocab_size is {self.vocab_size})"
        if from_user:
            raise UserError(f"input_ids[{index}] is {token}, {problem}. Make the ids with this model's tokenizer.")
        raise UserError(
            f"the tokenizer gives token id {token} ({self.tokenizer.decode([token])!r}), {problem}. "
            "Use the tokenizer that belongs to the model, or remove that text."
        )


def _trains_think_tags(conversation: Conversation) -> bool:
    return any(message.trained and THINK_CLOSE in message.content for message in conversation.messages)


def _prepend_system(system: str, prompt: str) -> str:
    return f"{system}\n\n{prompt}" if system.strip() else prompt


def _undesirable(example: Example) -> Example:
    return Example(example.tokens, 0 - example.weights)  # a plain minus would turn 0 into -0
