"""Builds a chat from a row: from its messages or its prompt and completion, with its system prompt and tools."""

import re
from dataclasses import replace
from typing import Any

from graftwork.data.messages import (
    Conversation,
    Message,
    as_list,
    as_text,
    describe,
    from_json,
    parse_messages,
    parse_tools,
)
from graftwork.data.nested import decode_cell
from graftwork.data.row_formats.columns import CHAT_COLUMNS, INPUT_COLUMNS, SYSTEM_COLUMNS, Columns
from graftwork.data.row_formats.parsed import PromptCompletion
from graftwork.errors import UserError

TextOrMessages = str | list[Message]

_MESSAGES_COLUMNS = (*CHAT_COLUMNS, "chosen_messages", "rejected_messages")  # text in these is JSON
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{(?=.*["'](role|from)["']\s*:)\s*["'](role|from|content|value)["']""", re.S)


def read_text_or_messages(row: Columns, column: str, *, training: bool = False) -> TextOrMessages:
    value = row[column]
    if isinstance(value, dict):
        return parse_messages([value], column, training=training)
    if isinstance(value, list) or column.lower() in _MESSAGES_COLUMNS:
        return parse_messages(value, column, training=training)
    text = as_text(value, column)
    if _MESSAGES_AS_TEXT.match(text):
        row.warnings.append(
            f"{column} is text that looks like a list of messages, and the model sees its brackets and quotes. "
            "To have it read as messages, store it as a list in a JSON or Parquet file."
        )
    return text


def read_prompt(row: Columns, column: str, *, append_input: bool, answer_column: str = "") -> TextOrMessages:
    """With `append_input`, an `input` or `context` column joins a text prompt, and an `article` joins a question."""
    prompt = read_text_or_messages(row, column)
    if not (append_input and isinstance(prompt, str)):
        return prompt
    has_article = column == "question" and isinstance(row.peek("article"), str)  # Axolotl's context_qa
    inputs = (*INPUT_COLUMNS, "article") if has_article else INPUT_COLUMNS
    columns = [name for name in inputs if name not in (column, answer_column.lower())]
    parts = [prompt, *(as_text(row.get(name, ""), name) for name in columns)]
    return "\n\n".join(part for part in parts if part.strip())


def read_tools(row: Columns) -> tuple[dict[str, Any], ...]:
    if row.has_value("tools"):
        return parse_tools(row["tools"])
    # OpenAI's older name counts only for schemas beside a chat, since data sets of code have `functions` too.
    match decode_cell(row.peek("functions")):
        case [dict(), *_] as schemas if row.first_with_value(CHAT_COLUMNS):
            row.read.add("functions")
            return parse_tools(schemas)
    return ()


def read_template_args(row: Columns) -> dict[str, Any]:
    """Return the row's own variables for the chat template."""
    column = "chat_template_kwargs"
    variables = (from_json(row[column], column) if row.has_value(column) else None) or {}
    if not isinstance(variables, dict):
        raise UserError(f"{column} should be a JSON object, but is {describe(variables)}.")
    if row.has_value("enable_thinking"):
        if (thinking := as_flag(row["enable_thinking"])) is None:
            raise UserError(f"enable_thinking should be true or false, but is {describe(row['enable_thinking'])}.")
        variables = variables | {"enable_thinking": thinking}
    return {name: value for name, value in variables.items() if value is not None}


def as_flag(value: Any) -> bool | None:
    """Read true, false, 1 or 0, also as the text of a CSV cell. Anything else gives None."""
    return {"true": True, "1": True, "false": False, "0": False}.get(str(value).strip().lower().removesuffix(".0"))


def build_chat(row: Columns, messages: list[Message]) -> Conversation:
    """Add the row's system prompt and tools. As in other trainers, a chat's own system message wins over the column."""
    system = read_system(row)
    if system.strip() and messages[0].role != "system":
        messages = [Message("system", system), *messages]
    elif system.strip() not in messages[0].content:
        row.warnings.append(
            "the chat has a system message of its own, so the model does not see the system column. "
            "To use both, join them in that message."
        )
    return Conversation(tuple(messages), read_tools(row))


def build_pair(
    row: Columns, prompt: TextOrMessages, completion: TextOrMessages, *, train_history: bool = False
) -> PromptCompletion | Conversation:
    history = _read_history(row, train_history)
    if isinstance(prompt, str) and isinstance(completion, str) and not history and not read_tools(row):
        return PromptCompletion(read_system(row), prompt, completion)

    context = [Message("user", prompt)] if isinstance(prompt, str) else prompt
    if isinstance(completion, str):
        completion = [Message("assistant", completion, trained=True)]
    if (without_repeat := _split_at_prompt(context, completion)) is not None:
        context, completion = without_repeat
    elif isinstance(prompt, str) and is_whole_chat(completion):
        context = []  # as in TRL
        if not any(prompt.strip() in message.content for message in completion):
            row.warnings.append(
                "the answer is a whole chat with questions of its own, so the model does not see the prompt column. "
                "To use both, put the prompt in the chat."
            )
    elif context and context[-1].role == completion[0].role == "assistant" and completion[0].content:
        row.warnings.append(
            "the prompt ends in an assistant turn, and the answer follows as a second one. "
            "Remove that turn or, if it is the answer's opening, join the two."
        )
    return build_chat(row, history + as_context(context) + completion)


def as_context(messages: list[Message] | tuple[Message, ...]) -> list[Message]:
    return [replace(message, trained=False) for message in messages]


def is_whole_chat(value: TextOrMessages) -> bool:
    """Tell whether messages hold their own prompt: a user speaks before the assistant does."""
    roles = [] if isinstance(value, str) else [message.role for message in value]
    return next((role for role in roles if role in ("user", "assistant")), None) == "user"


def _split_at_prompt(prompt: list[Message], completion: list[Message]) -> tuple[list[Message], list[Message]] | None:
    """If the completion repeats the prompt or its end, return the context and the answer that hold it only once."""
    if completion[0].role in ("assistant", "tool"):
        return None
    asked, chat = (
        [(message.role, message.content.strip(), message.tool_calls) for message in messages]
        for messages in (prompt, completion)
    )
    for start in range(len(prompt)):
        if chat[: len(prompt) - start] == asked[start:]:
            return prompt, completion[len(prompt) - start :]
    for end in range(len(prompt), len(completion)):
        if chat[end - len(prompt) : end] == asked:
            return completion[:end], completion[end:]
    return None


def read_system(row: Columns) -> str:
    column = row.first_with_value(SYSTEM_COLUMNS)
    return as_text(row[column], column) if column else ""


def _read_history(row: Columns, trained: bool) -> list[Message]:
    messages = []
    for index, pair in enumerate(as_list(row.get("history"), "history", "[instruction, answer] pairs")):
        name = f"history[{index}]"
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"{name} should be an [instruction, answer] pair, but is {describe(pair)}.")
        question, answer = (as_text(text, name) for text in pair)
        messages += [Message("user", question), Message("assistant", answer, trained=trained)]
    return messages
