"""One chat template: renders messages, spelt in the way that it reads them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graftwork.data.messages import REASONING_KEYS, Message, ToolCall
from graftwork.data.tokenizer import Tokenizer
from graftwork.errors import UserError

Tools = Sequence[dict[str, Any]]

# A template is opaque, so its habits are learnt by rendering small chats and looking for this text.
PROBE = "Zq7probe7qZ"
_CALL_ID = "call00001"  # Mistral's templates take nine letters and digits
QUESTION = Message("user", "Question")
ANSWER = Message("assistant", PROBE)
CALL = Message("assistant", calls=(ToolCall("lookup", {"key": PROBE}, {"id": _CALL_ID}),))
RESULT = Message("tool", "Result", extras={"tool_call_id": _CALL_ID, "name": "lookup"})

_CALL_TAG = re.compile(r"<\|?(?:tool|function)_?calls?\|?>")


@dataclass(frozen=True)
class _CallStyle:
    arguments_as_text: bool = False
    empty_content: str | None = ""
    tag: str | None = None  # set where the template ignores tool_calls, and expects them in the content after this


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._variables = variables
        self._calls = _CallStyle()
        self._choose_call_style()
        thoughtful = (Message("assistant", "Answer", PROBE), Message("assistant", "", PROBE, CALL.calls))
        self.reads_reasoning = any(PROBE in self.probe(QUESTION, turn) for turn in thoughtful)

    def render(self, messages: Sequence[Message], tools: Tools = (), *, prompt: bool = False) -> str:
        """The chat as text; with `prompt`, followed by what opens the assistant's next turn."""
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
        try:
            return self.render(messages, prompt=prompt)
        except UserError:
            return ""

    def _choose_call_style(self) -> None:
        for self._calls in (_CallStyle(as_text, empty) for empty in ("", None) for as_text in (False, True)):
            text = self.probe(QUESTION, CALL)
            if PROBE in text and repr(CALL.calls[0].arguments) not in text:  # Python's repr of a dict is not JSON
                return
        tag = _CALL_TAG.search(self.source)
        self._calls = _CallStyle(tag=tag[0] if tag and "tool_calls" not in self.source.replace(tag[0], "") else None)

    def _spell(self, message: Message) -> dict[str, Any]:
        role = "system" if message.role == "developer" and "developer" not in self.source else message.role
        spelt = {"role": role, "content": message.content, **message.extras}
        if message.reasoning:
            spelt |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        if message.calls and self._calls.tag:
            spelt["content"] = self._with_calls(message, self._calls.tag)
        elif message.calls:
            spelt["content"] = message.content or self._calls.empty_content
            spelt["tool_calls"] = [self._spell_call(call) for call in message.calls]
        return spelt

    def _spell_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = _json(call.arguments) if self._calls.arguments_as_text else call.arguments
        return {**call.extras, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _with_calls(self, message: Message, tag: str) -> str:
        """The content and then the calls: each between a pair of tags, or all in one list after a lone tag."""
        calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
        closing = "</" + tag[1:]
        if closing not in self.source:
            return message.content + tag + _json(calls)
        return "\n".join(filter(None, [message.content, *(f"{tag}\n{_json(call)}\n{closing}" for call in calls)]))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
