"""Refuses a conversation of which its chat template would lose a part.

Searching the rendered text for a message proves little: templates trim and escape, and a short text is found by
chance. So each part gets a unique mark, and the marked chat is rendered. What a template keeps depends on a chat's
outline, not on its words, so each outline is rendered once.
"""

import re
from dataclasses import replace

from graftwork.data.messages import Conversation, Message
from graftwork.data.stops import Stops
from graftwork.data.template import END_THINK, THINK, ChatTemplate
from graftwork.data.turns import lost, split_turn

_THINK_TAG = re.compile(f"({THINK}|{END_THINK})")
_REMEMBERED_OUTLINES = 10_000


class Audit:
    def __init__(self, template: ChatTemplate, stops: Stops) -> None:
        self._template = template
        self._stops = stops
        self._passed: set[int] = set()

    def check(self, conversation: Conversation, *, as_prompt: bool = False) -> None:
        """A trained turn must be whole in its reply, and all else in the first prompt that follows it."""
        outline = hash((as_prompt, len(conversation.tools), *map(_outline, conversation.messages)))
        if outline in self._passed:
            return
        marks = _Marks()
        marked = marks.mark(conversation)
        seen = -1  # the tools come first, at -1
        for index, message in enumerate(marked.messages):
            if message.trained:
                prompt, reply = split_turn(self._template, self._stops, marked, index)
                marks.require(prompt, range(seen, index))
                marks.require(reply, range(index, index + 1))
                seen = index + 1
        if as_prompt:
            prompt = self._template.render(marked.messages, marked.tools, prompt=True)
            marks.require(prompt, range(seen, len(marked.messages)))
        if len(self._passed) >= _REMEMBERED_OUTLINES:
            self._passed.clear()
        self._passed.add(outline)


def _outline(message: Message) -> tuple[object, ...]:
    pieces = [piece if at % 2 else bool(piece.strip()) for at, piece in enumerate(_THINK_TAG.split(message.content))]
    calls = [tuple(call.extras) for call in message.calls]
    return message.role, message.trained, bool(message.reasoning), *pieces, *calls, *message.extras


class _Marks:
    def __init__(self) -> None:
        self._parts: dict[int, dict[str, str]] = {}  # message index -> mark -> what the marked part is called

    def mark(self, conversation: Conversation) -> Conversation:
        tools = [
            tool | {"function": tool["function"] | {"name": tool["function"]["name"] + self._new(-1, "the tools")}}
            for tool in conversation.tools
        ]
        messages = [self._mark_message(index, message) for index, message in enumerate(conversation.messages)]
        return Conversation(tuple(messages), tuple(tools))

    def require(self, text: str, indices: range) -> None:
        for index in indices:
            for mark, part in self._parts.get(index, {}).items():
                if mark not in text:
                    raise lost(part)

    def _new(self, index: int, part: str) -> str:
        marks = self._parts.setdefault(index, {})
        mark = f"Zq{index + 1}mark{len(marks)}qZ"
        marks[mark] = part
        return mark

    def _mark_message(self, index: int, message: Message) -> Message:
        def new(part: str) -> str:
            return self._new(index, f"{part} of message {index + 1} ({message.role})")

        calls = []
        for number, call in enumerate(message.calls, 1):
            part = f"parallel tool call {number}" if number > 1 else "the tool calls"
            calls.append(replace(call, arguments=call.arguments | {new(part): ""}))
        if message.role == "assistant" and not message.trained:  # an earlier turn may lose its reasoning
            return replace(message, calls=tuple(calls))

        pieces = _THINK_TAG.split(message.content)  # text, tag, text, ...
        name = "the tool result" if message.role == "tool" else "the content"
        name = "text in or around the think tags" if len(pieces) > 1 else name
        pieces[::2] = [piece + new(name) if piece.strip() else piece for piece in pieces[::2]]
        reasoning = message.reasoning and message.reasoning + new("the reasoning")
        return replace(message, content="".join(pieces), reasoning=reasoning, calls=tuple(calls))
