"""Tokenizes conversations in Kimi K3's chat format, which has no Jinja template.

Each piece of text is tokenized alone and special tokens are inserted by id, so nothing in a row can become a special
token. No turn changes an earlier one, so a conversation is always one sequence.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from graftwork.data.chat.prefill import split_prefill, unfinished_reasoning
from graftwork.data.chat.replies import K3_CLOSE, K3_END, K3_OPEN, K3_SEP, K3_TOKENS, K3Tag, parse_k3_tags
from graftwork.data.messages import Conversation, Message, ToolCall, Tools, describe, to_json_types
from graftwork.data.row_formats import MaskedTokens
from graftwork.data.tokenizer import Tokenizer
from graftwork.data.tokenizer_backends import uses_tiktoken
from graftwork.errors import UserError, suggest
from graftwork.files import read_json

_VARIABLES = ("thinking", "thinking_effort")
_EFFORTS = ("low", "high", "max")  # the text below also names medium, which Moonshot's encoder refuses
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}
_DEFAULT_TOOL = "environment"  # a tool result must name a tool, even after a turn that called none

# The model was trained on these two system messages, so their wording must not change.
_TOOLS_TEXT = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_EFFORT_TEXT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)


def has_k3_format(folder: Path, tokenizer: Tokenizer) -> bool:
    path = folder / "config.json"
    # Only the outer model type tells, since K3's text_config claims to be kimi_linear.
    if not path.is_file() or read_json(path).get("model_type") != "kimi_k3":
        return False
    missing = [text for text in K3_TOKENS if text not in tokenizer.added_tokens]
    if missing and uses_tiktoken(folder):
        raise UserError(
            f"Kimi K3's chat format needs {', '.join(missing)}, which {folder / 'tokenizer_config.json'} lacks. "
            "Use the model's own tokenizer files, or set data.template to none or a Jinja file."
        )
    return not missing


class K3Renderer:
    """Has the same public methods as `JinjaRenderer`, which documents them."""

    source = "".join(K3_TOKENS)  # in place of a template, the tokens that one would hold
    shows_tools = True

    def __init__(self, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self._thinking, self._effort = _parse_variables(variables)
        self._tokenizer = tokenizer
        self._encode = tokenizer.encode_ordinary
        self._ids = tokenizer.added_tokens
        self._first_tag = "think" if self._thinking else "response"
        self.stop_ids = frozenset(tokenizer.eos_ids) | {self._ids[K3_END]}

    def render_prompt(self, conversation: Conversation) -> list[int]:
        messages = [replace(message, trained=False) for message in conversation.messages]
        return self._render_chat(messages, conversation.tools).ids + self._generation_prompt()

    def render_prefill(self, conversation: Conversation) -> list[int]:
        history, turn = split_prefill(conversation)
        if not (turn.content or turn.reasoning):
            return self.render_prompt(Conversation(history, conversation.tools))
        closing = self._close_tag("response") + self._end_of_message()
        if (thought := unfinished_reasoning(turn)) is not None and self._thinking:
            turn = replace(turn, reasoning=thought, content="")
            closing = self._close_tag("think") + self._open_tag("response") + closing
        return self._render_chat([*history, turn], conversation.tools).ids[: -len(closing)]

    def render_continuation(
        self,
        turn: Sequence[int],
        reply: Message,
        following: Sequence[Message],
        tools: Tools,
        *,
        history: Sequence[Message] = (),
    ) -> list[int]:
        """Nothing after a turn depends on the tools or the history in this format."""
        tags = [part for part in parse_k3_tags(turn, self._tokenizer.backend) if isinstance(part, K3Tag)]
        # A result also answers a call that was not parsed, because it is unfinished or no tools were offered.
        called = [tag.attribute("tool") for tag in tags if tag.name == "call" and not tag.is_closing]
        names = called[len(reply.tool_calls) :] + [""] * len(following)
        calls = (*reply.tool_calls, *(ToolCall(name or _DEFAULT_TOOL, {}) for name in names))
        stand_in = Message("assistant", tool_calls=calls)
        _, *rendered = self._render_messages([stand_in, *following])
        ending = [] if turn and turn[-1] in self.stop_ids else self._close_open_tags(tags)
        return ending + [token for _, header, body in rendered for token in header + body] + self._generation_prompt()

    def render_branches(self, conversation: Conversation) -> list[MaskedTokens]:
        messages = conversation.messages
        end = max((index + 1 for index, message in enumerate(messages) if message.trained), default=len(messages))
        return [self._render_chat(messages[:end], conversation.tools)]

    def _render_chat(self, messages: Sequence[Message], tools: Tools) -> MaskedTokens:
        ids: list[int] = []
        if tools:
            schemas = json.dumps(to_json_types(tools), ensure_ascii=False, separators=(",", ":"), sort_keys=True)
            ids += self._message(_TOOLS_TEXT.format(schemas), role="system", type="tool-declare")
        if self._effort:
            ids += self._message(_EFFORT_TEXT.format(self._effort), role="system", type="thinking-effort")
        loss_mask = [False] * len(ids)
        for message, header, body in self._render_messages(messages):
            ids += header + body
            loss_mask += [False] * len(header) + [message.trained] * len(body)
        return MaskedTokens(ids, loss_mask)

    def _render_messages(self, messages: Sequence[Message]) -> Iterator[tuple[Message, list[int], list[int]]]:
        """Yield each message with its opening tag and the rest of its tokens."""
        for number, message, attributes in _with_attributes(messages):
            body = self._reply(message, number) if message.role == "assistant" else self._encode(message.content)
            yield message, self._open_tag("message", **attributes), body + self._end_of_message()

    def _reply(self, turn: Message, number: int) -> list[int]:
        turn = turn.with_reasoning_field()  # data made for other models keeps its reasoning in <think> tags
        if turn.reasoning and turn.trained and not self._thinking:
            raise UserError(
                f"message {number} has reasoning, but data.template_args has thinking=false. "
                "Set thinking=true, or remove the reasoning."
            )
        ids = self._element("think", self._encode(turn.reasoning)) if self._thinking else []
        ids += self._element("response", self._encode(turn.content))
        calls = [token for index, call in enumerate(turn.tool_calls, 1) for token in self._tool_call(call, index)]
        return ids + self._element("tools", calls) if calls else ids

    def _tool_call(self, call: ToolCall, index: int) -> list[int]:
        arguments: list[int] = []
        for key, value in to_json_types(call.arguments).items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            json_type = _JSON_TYPES.get(type(value), "null")
            arguments += self._element("argument", self._encode(text), key=key, type=json_type)
        return self._element("call", arguments, tool=call.name, index=index)

    def _close_open_tags(self, tags: Sequence[K3Tag]) -> list[int]:
        """Return the tokens that complete a turn which a stop string cut short after these `tags`."""
        open_names = ["message", self._first_tag]
        for tag in tags:
            if not tag.is_closing:
                open_names.append(tag.name)
            elif open_names[-1:] == [tag.name]:
                open_names.pop()
        ids = [self._ids[K3_SEP]] if tags and not tags[-1].is_complete else []
        for name in reversed(open_names):
            if name == "message" and self._thinking and all(tag.name != "response" for tag in tags):
                ids += self._element("response", [])
            ids += self._close_tag(name)
        return [*ids, self._ids[K3_END]]

    def _generation_prompt(self) -> list[int]:
        return self._open_tag("message", role="assistant") + self._open_tag(self._first_tag)

    def _message(self, text: str, **attributes: object) -> list[int]:
        return self._open_tag("message", **attributes) + self._encode(text) + self._end_of_message()

    def _end_of_message(self) -> list[int]:
        return [*self._close_tag("message"), self._ids[K3_END]]

    def _element(self, name: str, body: list[int], /, **attributes: object) -> list[int]:
        return self._open_tag(name, **attributes) + body + self._close_tag(name)

    def _open_tag(self, name: str, /, **attributes: object) -> list[int]:
        pieces = [name]
        for key, value in attributes.items():
            pieces += [f" {key}", '="', str(value).replace("&", "&amp;").replace('"', "&quot;"), '"']
        return [self._ids[K3_OPEN], *(token for piece in pieces for token in self._encode(piece)), self._ids[K3_SEP]]

    def _close_tag(self, name: str) -> list[int]:
        return [self._ids[K3_CLOSE], *self._encode(name), self._ids[K3_SEP]]


def _parse_variables(variables: dict[str, Any]) -> tuple[bool, str | None]:
    """Check data.template_args, and return its `thinking` and its `thinking_effort`."""
    for name in variables:
        if name not in _VARIABLES:
            raise UserError(
                f"data.template_args has {name}, which is not a variable of Kimi K3's chat format. "
                f"It takes {', '.join(_VARIABLES)}.{suggest(name, _VARIABLES)}"
            )
    thinking = variables.get("thinking", True)
    if not isinstance(thinking, bool):
        raise UserError(f"thinking in data.template_args should be true or false, but is {describe(thinking)}.")
    effort = variables.get("thinking_effort", "max" if thinking else None)
    if effort is not None and effort not in _EFFORTS:
        raise UserError(
            f"thinking_effort in data.template_args should be {', '.join(_EFFORTS)} or null, but is {describe(effort)}."
        )
    if effort and not thinking:
        raise UserError("data.template_args has thinking_effort, which does nothing with thinking=false. Remove one.")
    return thinking, effort


def _with_attributes(messages: Sequence[Message]) -> Iterator[tuple[int, Message, dict[str, object]]]:
    """Yield the messages in rendering order, each with its number in the row and the attributes of its opening tag."""
    calls: Sequence[ToolCall] = ()
    num_results = 0  # since the last assistant turn
    for are_results, run in groupby(enumerate(messages, 1), lambda entry: entry[1].role == "tool"):
        if are_results:
            for number, result, tool in _match_results(list(run), calls):
                num_results += 1
                if not tool and num_results > len(calls):
                    raise UserError(
                        f"message {number} is a tool's result that answers no call, and Kimi K3's chat format must "
                        "name the tool. Add the call to the assistant turn before it, or give the message a name."
                    )
                tool = tool or calls[num_results - 1].name
                yield number, result, {"role": "tool", "tool": tool, "index": num_results}
            continue
        for number, message in run:
            if message.extras.get("tools"):
                raise UserError(f"message {number} has tools of its own. Move them to the row's tools column.")
            if message.role == "assistant":
                calls, num_results = message.tool_calls, 0
            named = {"name": name} if (name := message.extras.get("name")) else {}
            yield number, message, {"role": "system" if message.role == "developer" else message.role, **named}


def _match_results(results: list[tuple[int, Message]], calls: Sequence[ToolCall]) -> list[tuple[int, Message, Any]]:
    """Add the tool's name, if known, to numbered results. If each has the id of one call, sort them by call."""
    call_ids = [str(call.extras["id"]) if "id" in call.extras else None for call in calls]
    result_ids = [str(result.extras.get("tool_call_id", result.extras.get("id"))) for _, result in results]
    if any(call_ids.count(result_id) != 1 for result_id in result_ids):
        return [(number, result, result.extras.get("tool") or result.extras.get("name")) for number, result in results]
    by_call = sorted(zip(map(call_ids.index, result_ids), results, strict=True))
    return [(number, result, calls[index].name) for index, (number, result) in by_call]
