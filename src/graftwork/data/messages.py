"""Chat messages in one form, parsed from those of OpenAI, transformers, ShareGPT, ms-swift and LLaMA-Factory.

The checks of single values, which the other row formats use too, are here as well. In all of them `name` is what an
error message calls the value, such as "messages[2]".
"""

import json
import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graftwork.data.loss_flags import SPAN_FLAGS, TURN_FLAGS, check_weight, is_trained
from graftwork.errors import UserError, suggest

Tools = Sequence[dict[str, Any]]  # each tool is {"type": "function", "function": schema}

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLE_ALIASES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_PARSED_KEYS = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call"}.union(
    REASONING_KEYS, TURN_FLAGS, SPAN_FLAGS
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_ASSISTANT_PARTS = {"reasoning": "reasoning", "thinking": "thinking", "tool_call": "tool_calls"}  # type -> its field


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    extras: dict[str, Any] = field(default_factory=dict)  # other keys, such as id, which go to the template unchanged


@dataclass(frozen=True)
class Message:
    role: str  # system, developer, user, assistant or tool
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    trained: bool = False  # whether its tokens count in the loss
    extras: dict[str, Any] = field(default_factory=dict)  # other keys, such as tool_call_id, as in ToolCall

    def with_reasoning_field(self) -> "Message":
        """Move a <think> block that opens the content into `reasoning`, unless that is already set."""
        thought, closed, answer = self.content.lstrip().partition(THINK_CLOSE)
        if self.reasoning or not (closed and thought.startswith(THINK_OPEN)):
            return self
        return replace(self, reasoning=thought.removeprefix(THINK_OPEN).strip(), content=answer.lstrip("\n"))

    def as_dict(self) -> dict[str, Any]:
        """Return the message as transformers writes it."""
        fields = {"role": self.role, "content": self.content, **self.extras}
        if self.reasoning:
            fields["reasoning_content"] = self.reasoning
        if self.tool_calls:
            fields["tool_calls"] = [
                {**call.extras, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return fields


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()

    def without_final_reply(self) -> "Conversation":
        """Drop all assistant turns at the end, which leaves a prompt."""
        others = [index for index, message in enumerate(self.messages) if message.role != "assistant"]
        return Conversation(self.messages[: max(others, default=-1) + 1], self.tools)

    def with_user_text(self, text: str) -> "Conversation":
        """Append `text` to the last user message. A chat that has none gets one, before any assistant turn."""
        if not text:
            return self
        messages = list(self.messages)
        if users := [index for index, message in enumerate(messages) if message.role == "user"]:
            messages[users[-1]] = replace(messages[users[-1]], content=messages[users[-1]].content + text)
        else:
            messages.insert(len(self.without_final_reply().messages), Message("user", text))
        return Conversation(tuple(messages), self.tools)

    def with_tools(self, tools: Tools) -> "Conversation":
        """Add `tools`, which take the place of any that have the same names."""
        by_name = {tool["function"]["name"]: tool for tool in (*self.tools, *tools)}
        return Conversation(self.messages, tuple(by_name.values())) if tools else self


def parse_messages(value: Any, column: str, *, training: bool = False) -> list[Message]:
    """Parse a list of messages, or its JSON text. With `training`, their flags are read to mark the trained turns."""
    entries = as_list(value, column, "messages")
    if not entries:
        raise UserError(f"{column} holds no message. Fill it, or remove the row.")
    messages: list[Message] = []
    for index, entry in enumerate(entries):
        name = f"{column}[{index}]"
        for fields in _split_exchange(entry, name):
            message = _parse_message(fields, name)
            if training:
                message = replace(message, trained=is_trained(fields, message.role, name))
            else:
                check_weight(fields, name)
            if _raw_role(fields) == "tool_call" and messages and messages[-1].role == "assistant":
                message = _add_calls(messages.pop(), message, name)
            messages.append(message)
    return messages


def parse_tools(value: Any) -> tuple[dict[str, Any], ...]:
    tools = []
    for index, entry in enumerate(as_list(value, "tools", "function schemas")):
        tool = _as_object(entry, f"tools[{index}]")
        if "function" not in tool:
            tool = {"type": "function", "function": {key: part for key, part in tool.items() if key != "type"}}
        tools.append(tool | {"function": _as_function(tool["function"], f"tools[{index}]")})
    return tuple(tools)


def _split_exchange(entry: Any, name: str) -> list[dict[str, Any]]:
    """Return a message as it is, and an exchange such as {"human": ..., "assistant": ...} as its messages."""
    if not isinstance(entry, dict):
        raise UserError(f"{name} should be an object with role and content, but is {describe(entry)}.")
    speakers = [key for key, value in entry.items() if value is not None]
    if not speakers or any(key not in _ROLE_ALIASES for key in speakers):
        return [entry]
    speakers.sort(key=lambda key: ("system", "developer", "user", "tool", "assistant").index(_ROLE_ALIASES[key]))
    return [{"role": key, "content": entry[key]} for key in speakers]


def _add_calls(turn: Message, calls: Message, name: str) -> Message:
    """ms-swift writes each call as a message of its own. They belong to one turn, with any text before them."""
    # A flag on the first of several calls holds for all of them.
    if turn.trained != calls.trained and not (turn.tool_calls and calls.trained):
        raise UserError(
            f"{name} is part of one turn with the message before it, but only one of the two is marked as trained. "
            "A turn is trained whole or not at all: give both the same flag."
        )
    return replace(turn, tool_calls=turn.tool_calls + calls.tool_calls)


def _raw_role(fields: dict[str, Any]) -> str | None:
    return next((str(fields[key]).strip().lower() for key in ("role", "from") if fields.get(key) is not None), None)


def _parse_message(entry: dict[str, Any], name: str) -> Message:
    fields = {key: value for key, value in entry.items() if value is not None}
    alias = _raw_role(fields)
    if alias not in _ROLE_ALIASES:
        problem = "no role" if alias is None else f"the unknown role {describe(alias)}"
        hint = suggest(alias or "", _ROLE_ALIASES)
        raise UserError(f"{name} has {problem}. Use system, user, assistant or tool.{hint}")
    role = _ROLE_ALIASES[alias]
    content = fields.get("content", fields.get("value"))
    if role == "assistant" and isinstance(content, list) and alias not in ("function_call", "tool_call"):
        content = _move_parts_to_fields(content, fields, name)
    raw_calls = fields.get("tool_calls") or fields.get("function_call")
    if alias in ("function_call", "tool_call") and not raw_calls:  # the call is the message's content
        raw_calls, content = content or {}, None
    calls = _parse_tool_calls(raw_calls, name)
    reasoning = _parse_reasoning(fields, name)
    refusal = fields["refusal"] if isinstance(fields.get("refusal"), str) else ""  # OpenAI's, in place of the content

    if role != "assistant" and (calls or reasoning):
        raise UserError(f"{name} is a {role} message with tool calls or reasoning, which belong to the assistant.")
    if not (calls or reasoning or refusal or "content" in entry or "value" in entry):
        raise UserError(f"{name} has no content: its keys are {describe(list(entry))}. Put its text under content.")
    extras = {key: value for key, value in fields.items() if key not in _PARSED_KEYS}
    return Message(role, _parse_content(content, role, name) or refusal, reasoning, calls, extras=extras)


def _move_parts_to_fields(parts: list[Any], fields: dict[str, Any], name: str) -> list[Any]:
    """LLaMA-Factory writes reasoning and tool calls as content parts. Put those in `fields`, and return the others."""
    others = []
    moved: dict[str, list[Any]] = {}
    for part in parts:
        if isinstance(part, dict) and (key := _ASSISTANT_PARTS.get(str(part.get("type")))):
            moved.setdefault(key, []).append(_part_value(part))
        else:
            others.append(part)
    for key, values in moved.items():
        if fields.get(key):
            raise UserError(f"{name} has {key} both as a field and as a content part. Keep one.")
        fields[key] = values if key == "tool_calls" else "".join(as_text(text, f"{name}'s {key}") for text in values)
    return others


def _parse_content(content: Any, role: str, name: str) -> str:
    if content is None:
        return ""
    if role == "tool" and not isinstance(content, str) and not _is_content_parts(content):
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        return "".join(_parse_content_part(part, name) for part in content)
    return as_text(content, f"{name}'s content")


def _is_content_parts(content: Any) -> bool:
    """Tell OpenAI's list of content parts from a tool result that happens to be a list."""
    kinds = ("text", "image", "image_url", "audio", "video")
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _parse_content_part(part: Any, name: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, f"a content part of {name}")
    if part.get("type", "text") not in _TEXT_PARTS:
        raise UserError(f"{name} has a content part of type {describe(part['type'])}. Only text is trained: remove it.")
    return as_text(_part_value(part), f"the text of a content part of {name}")


def _part_value(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", part.get("type", "text")) if part.get(key) is not None), None)


def _parse_reasoning(fields: dict[str, Any], name: str) -> str:
    values = [as_text(fields[key], f"{name}'s {key}") for key in REASONING_KEYS if key in fields]
    texts = {text for text in values if text.strip()}
    if len(texts) > 1:
        raise UserError(f"{name} has different texts under {' and '.join(REASONING_KEYS)}. Keep one.")
    return texts.pop() if texts else ""


def _parse_tool_calls(value: Any, name: str) -> tuple[ToolCall, ...]:
    name = f"a tool call of {name}"
    decoded = from_json(value, name)
    if decoded is None:
        return ()
    return tuple(_parse_tool_call(entry, name) for entry in (decoded if isinstance(decoded, list) else [decoded]))


def _parse_tool_call(entry: Any, name: str) -> ToolCall:
    call = {key: value for key, value in _as_object(entry, name).items() if value is not None}
    function = _as_function(call.get("function", call), name)
    name = f"the arguments field of {name}"
    arguments = from_json(function.get("arguments", function.get("parameters")), name)
    if arguments is not None and not isinstance(arguments, dict):
        raise UserError(f"{name} should be a JSON object, but is {describe(arguments)}.")
    extras = {key: call[key] for key in call if key not in ("type", "function", "name", "arguments", "parameters")}
    return ToolCall(function["name"], arguments or {}, extras)


def describe(value: Any) -> str:
    """Return a short, printable form of a user's value, for an error message."""
    return "null" if value is None else reprlib.repr(value)


def from_json(value: Any, name: str) -> Any:
    """Decode a value that may be stored as JSON text, as it is in a CSV cell. Blank text becomes None."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is text that is not JSON ({error}): {describe(value)}. Write it as JSON.") from None


def to_json_types(value: Any) -> Any:
    """Turn dates into text and tuples into lists. YAML, Parquet and Python callers can all supply those."""
    return json.loads(json.dumps(value, default=str))


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise UserError(f"{name} should be text, but is {describe(value)}.")


def as_list(value: Any, name: str, item_description: str) -> list[Any]:
    decoded = from_json(value, name)
    if decoded is not None and not isinstance(decoded, list):
        raise UserError(f"{name} should be a list of {item_description}, but is {describe(decoded)}.")
    return decoded or []


def _as_object(value: Any, name: str) -> dict[str, Any]:
    decoded = from_json(value, name)
    if not isinstance(decoded, dict):
        raise UserError(f"{name} should be a JSON object, but is {describe(decoded)}.")
    return decoded


def _as_function(value: Any, name: str) -> dict[str, Any]:
    function = _as_object(value, name)
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f"{name} names no function: {describe(function)}. Give it a name.")
    return function
