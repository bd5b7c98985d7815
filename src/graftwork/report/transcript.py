"""Turns an episode's messages into what the report shows of them. An agent's messages may have any shape."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_MESSAGES_AT_EACH_END = 15
_CALLS_SHOWN = 20  # of one message


class ShownMessage(NamedTuple):
    role: str
    heading: str
    reasoning: str = ""
    text: str = ""
    calls: Sequence[str] = ()


def transcript(messages: Sequence[Mapping[str, Any]]) -> list[ShownMessage]:
    """Of a long episode it keeps both ends, and says how much is left out between them."""
    end = _MESSAGES_AT_EACH_END
    if (hidden := len(messages) - 2 * end) < 2:
        return list(map(_shown, messages))
    gap = ShownMessage("gap", f"{hidden:,} more messages are in rollouts.jsonl")
    return [*map(_shown, messages[:end]), gap, *map(_shown, messages[-end:])]


def _shown(message: Mapping[str, Any]) -> ShownMessage:
    role, calls = str(message.get("role")), list(message.get("tool_calls") or ())
    hidden = [f"and {len(calls) - _CALLS_SHOWN:,} more calls"] if len(calls) > _CALLS_SHOWN else []
    return ShownMessage(
        role if role in ("assistant", "tool") else "other",
        f"{role} · {message['name']}" if message.get("name") else role,
        _text(message.get("reasoning_content") or message.get("thinking")),
        _text(message.get("content")),
        [*map(_call, calls[:_CALLS_SHOWN]), *hidden],
    )


def _text(content: Any) -> str:
    if isinstance(content, list):  # of parts
        return "".join(_text(part.get("text", part) if isinstance(part, Mapping) else part) for part in content)
    return content if isinstance(content, str) else "" if content is None else _as_json(content)


def _call(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping):
        return _text(call)
    arguments = function.get("arguments")
    if isinstance(arguments, Mapping):
        arguments = ", ".join(f"{name}={_as_json(value)}" for name, value in arguments.items())
    return f"{function.get('name')}({_text(arguments)})"


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
