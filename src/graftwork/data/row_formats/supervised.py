"""The row formats of SFT, in the order in which they are tried."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from graftwork.config.sections.data import DataSettings
from graftwork.data.messages import Conversation, as_list, as_text, describe, parse_messages
from graftwork.data.row_formats import columns
from graftwork.data.row_formats.chats import (
    as_flag,
    build_chat,
    build_pair,
    is_whole_chat,
    read_prompt,
    read_text_or_messages,
)
from graftwork.data.row_formats.choices import parse_hellaswag
from graftwork.data.row_formats.columns import Columns
from graftwork.data.row_formats.parsed import ParsedRow, PlainText, PromptCompletion, Segments
from graftwork.data.row_formats.preferences import split_whole_texts
from graftwork.data.row_formats.token_ids import MASK_COLUMNS, parse_token_ids
from graftwork.errors import UserError


@dataclass(frozen=True)
class RowFormat:
    columns: tuple[str, ...]  # a row fits if it has all of these
    parse: Callable[..., ParsedRow]  # takes the row, and then the names in `columns`
    allows_empty: bool = True  # whether a column counts if it is empty text, as a blank CSV cell is

    def fits(self, row: Columns) -> bool:
        return all(name in row if self.allows_empty else row.has_value(name) for name in self.columns)


def _parse_chat(row: Columns, column: str) -> Conversation:
    messages = parse_messages(row[column], column, training=True)
    if row.has_value("label") and not any(message.role == "assistant" for message in messages):
        raise UserError(
            f"{column} has no assistant turn, so this is a row for training a classifier, which is not supported. "
            "To train the model to write the label as its answer, set data.completion=label."
        )
    return build_chat(row, messages)


def _parse_pair(row: Columns, prompt_column: str, completion_column: str) -> ParsedRow:
    prompt = read_prompt(row, prompt_column, append_input=prompt_column != "prompt")
    completion = read_text_or_messages(row, completion_column, training=True)
    if (prompt_column, completion_column) == ("question", "answer") and row.has_value("category"):
        row.warnings.append(  # Axolotl's jeopardy format has it in the prompt, but most data sets mean it as metadata
            "the model does not see the category column. To add it to the question, name it input."
        )
    return build_pair(row, prompt, completion, train_history=True)  # as LLaMA-Factory and ms-swift do


def _parse_segments(row: Columns, column: str) -> Segments:
    parts = []
    for index, segment in enumerate(as_list(row[column], column, "objects with text and label")):
        if not isinstance(segment, dict) or segment.get("label") not in (False, True):
            raise UserError(
                f"{column}[{index}] should be an object with text and a label of true or false, "
                f"but is {describe(segment)}."
            )
        parts.append((as_text(segment.get("text"), f"the text of {column}[{index}]"), bool(segment["label"])))
    return Segments(tuple(parts))


def _refuse_preference(_: Columns, chosen: str, rejected: str) -> ParsedRow:
    raise UserError(
        f"this is a preference row ({chosen}, {rejected}), which algorithm=sft does not train on. "
        f"Set algorithm=dpo, or train on the preferred answers alone with data.completion={chosen}."
    )


def _refuse_stepwise(*_: object) -> ParsedRow:
    raise UserError(
        "this row labels the steps of an answer (completions, labels), to train a process reward model, which is not "
        "supported. To imitate the answers whose steps are all correct, join their steps in a completion column."
    )


# To add a row format, write its function and list it here. A new pair of names goes in PROMPT_COMPLETION_COLUMNS.
FORMATS = (
    RowFormat(("input_ids",), lambda row, _: parse_token_ids(row), allows_empty=False),
    *(RowFormat(pair, _refuse_preference, allows_empty=False) for pair in columns.PREFERENCE_COLUMNS),
    *(RowFormat((name,), _parse_chat, allows_empty=False) for name in columns.CHAT_COLUMNS),
    RowFormat(("ctx", "endings"), lambda row, *_: parse_hellaswag(row)[0]),
    *(RowFormat(pair, _parse_pair) for pair in columns.PROMPT_COMPLETION_COLUMNS),
    RowFormat(("text",), lambda row, name: PlainText(as_text(row[name], name))),
    RowFormat(("query", "response"), _parse_pair),
    RowFormat(("segments",), _parse_segments),
    RowFormat(("completions", "labels"), _refuse_stepwise),
)
_OPTIONAL_COLUMNS = (
    *columns.SYSTEM_COLUMNS,
    *columns.INPUT_COLUMNS,
    *columns.TOOLS_COLUMNS,
    *MASK_COLUMNS,
    *("article", "history", "label", "kto_tag", "choices", "chat_template_kwargs", "enable_thinking"),
)


def known_columns(settings: DataSettings) -> frozenset[str]:
    """Return every column that some row format reads, in lower case."""
    configured = (name.lower() for name in (settings.prompt, settings.completion, settings.label) if name)
    return frozenset(chain(configured, _OPTIONAL_COLUMNS, *(row_format.columns for row_format in FORMATS)))


def parse_row(row: Columns, settings: DataSettings) -> ParsedRow:
    """Parse a row for SFT: from the columns that the settings name, or else in the first format that fits."""
    if settings.prompt or settings.completion:
        return _parse_named_columns(row, settings)
    # In a CSV file that mixes formats, a row has blank cells under the columns of the others.
    filled = (entry for entry in FORMATS if entry.fits(row) and row.first_with_value(entry.columns))
    for row_format in chain(filled, FORMATS):
        if row_format.fits(row):
            return row_format.parse(row, *row_format.columns)
    raise UserError(
        f"no known row format has the columns {row.names()}. A row needs messages, conversations, prompt "
        "and completion, instruction and output, text, or input_ids. Name other columns with data.prompt and "
        "data.completion." + (" A prompt with no answer is for RL, such as algorithm=grpo." if "prompt" in row else "")
    )


def is_undesirable(row: Columns, parsed: ParsedRow) -> bool:
    """Tell whether KTO's feedback marks a row's answer as one to avoid. Call this after `parse_row`."""
    if not isinstance(parsed, Conversation | PromptCompletion):
        return False  # beside a plain text, a label is its class
    unread = {name: value for name, value in row.items() if name.lower() not in row.read}
    column = next((name for name in columns.LABEL_COLUMNS if as_flag(unread.get(name)) is not None), None)
    if column is None or (column == "label" and _is_class(row, parsed, unread)) or as_flag(row[column]):
        return False
    row.warnings.append(
        f"{column} is false or 0, which marks an answer as undesirable. Such rows are not trained. To train "
        f"against them, set algorithm=kto. To imitate them too, remove the {column} column."
    )
    return True


def _is_class(row: Columns, parsed: Conversation | PromptCompletion, unread: dict[str, Any]) -> bool:
    """Tell a label of 0 or 1 that is left over from a data set for classification from KTO's feedback.

    Such a row is not in one of KTO's layouts, or it still has the classified text, which its prompt quotes.
    """
    if str(unread["label"]).strip().lower() in ("true", "false"):
        return False
    if not ({"prompt", "completion"} <= row.read or row.read.intersection(columns.CHAT_COLUMNS)):
        return True
    chat = parsed if isinstance(parsed, Conversation) else parsed.as_conversation()
    prompt = "\n".join(message.content for message in chat.messages if not message.trained)
    return any(isinstance(text, str) and " " in text.strip() and text.strip() in prompt for text in unread.values())


def _parse_named_columns(row: Columns, settings: DataSettings) -> ParsedRow:
    """If only one of data.prompt and data.completion is given, the other column has a standard name."""
    prompts = [name for name in columns.PROMPT_COLUMNS if name != (settings.completion or "").lower()]
    if settings.completion and not settings.prompt and not any(name in row for name in prompts):
        # With no column for it, the prompt can only be inside the completion.
        column = row.find("completion", settings.completion, ())
        whole = read_text_or_messages(row, column, training=True)
        if is_whole_chat(whole):
            return build_pair(row, [], whole)
        if column.lower() == "chosen" and isinstance(whole, str) and isinstance(row.get("rejected"), str):
            return split_whole_texts(row, "chosen", "rejected")[0]

    prompt_column = row.find_prompt(settings.prompt, excluded=settings.completion)
    defaults = [name for name in columns.COMPLETION_COLUMNS if name != (settings.prompt or "").lower()]
    column = row.find("completion", settings.completion, defaults)
    prompt = read_prompt(row, prompt_column, append_input=not settings.prompt, answer_column=column)
    return build_pair(row, prompt, read_text_or_messages(row, column, training=True))
