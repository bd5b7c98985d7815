"""One chat template: renders messages, spelt in the way that it reads them."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graftwork.data.messages import REASONING_KEYS, Message, ToolCall
from graftwork.data.tokenizer import Tokenizer
from graftwork.errors import UserError

Tools = Sequence[dict[str, Any]]

THINK, END_THINK = "<think>", "</think>"

# A template is opaque, so its habits are learnt by rendering small chats and looking for this text.
PROBE = "Zq7probe7qZ"
_CALL_ID = "call00001"  # Mistral's templates take nine letters and digits
QUESTION = Message("user", "Question")
ANSWER = Message("assistant", PROBE)
CALL = Message("assistant", calls=(ToolCall("lookup", {"key": PROBE}, {"id": _CALL_ID}),))
RESULT = Message("tool", "Result", extras={"tool_call_id": _CALL_ID, "name": "lookup"})

_CALL_TAG = re.compile(r"<\|?tool_?call\|?>")


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._variables = json.loads(json.dumps(variables, default=str))  # YAML reads 2025-01-31 as a date
        # Granite's template ignores tool_calls, and its system prompt names the tag that opens calls in the content.
        tag = None if "tool_calls" in source else _CALL_TAG.search(source)
        self._call_tag = tag[0] if tag else None
        # Some templates paste arguments in as they are, which for a dict fails or writes Python instead of JSON.
        self._arguments_as_text = self._names_in_ids = False
        call, arguments = self.probe(QUESTION, CALL), CALL.calls[0].arguments
        if PROBE not in call or repr(arguments) in call:
            self._arguments_as_text = True
            if _json(arguments) not in self.probe(QUESTION, CALL):  # no better, and tojson would encode them twice
                self._arguments_as_text = False
        # Kimi's templates write a call's id and not its name, so the id must hold the name.
        self._names_in_ids = _CALL_ID in call and CALL.calls[0].name not in call

        thought = f"{PROBE}thought"
        self.reads_reasoning = any(
            thought in self.probe(QUESTION, replace(turn, reasoning=thought)) for turn in (ANSWER, CALL)
        )
        inline = self.probe(QUESTION, replace(ANSWER, content=f"{THINK}{thought}{END_THINK}Answer"))
        self.doubles_think_tags = inline.rpartition(QUESTION.content)[2].count(END_THINK) > 1

    def render(self, messages: Sequence[Message], tools: Tools = (), *, prompt: bool = False) -> str:
        """The chat as text; with `prompt`, followed by what opens the assistant's next turn."""
        if self._names_in_ids:
            messages = _with_named_ids(messages)
        try:
            return self._tokenizer.pretrained.apply_chat_template(
                [self._spell(message) for message in messages],
                tools=list(tools) or None,
                chat_template=self.source,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(
                f"the chat template refuses these messages ({type(error).__name__}: {error}). "
                "Change the row, or give another template with data.template=FILE."
            ) from error

    def probe(self, *messages: Message, prompt: bool = False) -> str:
        """As `render`, but empty for a chat that the template refuses."""
        for opening in ((), (Message("system", "System"),)):  # a template may insist on a system message
            with contextlib.suppress(UserError):
                return self.render((*opening, *messages), prompt=prompt)
        return ""

    def _spell(self, message: Message) -> dict[str, Any]:
        role = "system" if message.role == "developer" and "developer" not in self.source else message.role
        spelt = {"role": role, "content": message.content, **message.extras}
        if message.reasoning:
            spelt |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        if message.calls and self._call_tag:
            spelt["content"] = self._with_calls(message, self._call_tag)
        elif message.calls:
            spelt["tool_calls"] = [self._spell_call(call) for call in message.calls]
        return spelt

    def _spell_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = _json(call.arguments) if self._arguments_as_text else call.arguments
        return {**call.extras, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _with_calls(self, message: Message, tag: str) -> str:
        """The content and then the calls: each between a pair of tags, or all in one list after a lone tag."""
        calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
        closing = "</" + tag[1:]
        if closing not in self.source:
            return message.content + tag + _json(calls)
        return "\n".join(filter(None, [message.content, *(f"{tag}\n{_json(call)}\n{closing}" for call in calls)]))


def _with_named_ids(messages: Sequence[Message]) -> list[Message]:
    """Calls get the id functions.NAME:N, with N counted through the chat, and each result that of its call."""
    named, count = [], 0
    waiting: list[tuple[Any, str]] = []  # the id in the row and the new one, of each call that has no result yet
    for message in messages:
        if message.calls:
            calls, waiting = [], []
            for call in message.calls:
                old, prefix = call.extras.get("id"), f"functions.{call.name}:"
                new = str(old) if str(old).startswith(prefix) else f"{prefix}{count}"
                calls.append(replace(call, extras=call.extras | {"id": new}))
                waiting.append((old, new))
                count += 1
            message = replace(message, calls=tuple(calls))
        elif message.role == "tool" and waiting:
            place = next((at for at, (old, _) in enumerate(waiting) if old == message.extras.get("tool_call_id")), 0)
            message = replace(message, extras=message.extras | {"tool_call_id": waiting.pop(place)[1]})
        named.append(message)
    return named


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
