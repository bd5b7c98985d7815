"""Tokenizes conversations under a Jinja template, and refuses those of which the template would lose a part.

Each assistant turn is trained after exactly the tokens that it is given at inference. Turns are found by comparing what
the template renders, so it needs no {% generation %} markers. Some templates rewrite earlier turns, as Qwen3's does
when it drops their reasoning. A conversation then needs several sequences, called branches.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from graftwork.data.chat.continuation import TAG_WORD_OR_CHARACTER, ContinuationRenderer
from graftwork.data.chat.formats import FRAMINGS
from graftwork.data.chat.prefill import split_prefill, unfinished_reasoning
from graftwork.data.chat.template import (
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_RESULT,
    PROBE_TOOL,
    SENTINEL,
    ChatTemplate,
)
from graftwork.data.messages import THINK_CLOSE, THINK_OPEN, Conversation, Message, Tools
from graftwork.data.row_formats import MaskedTokens
from graftwork.data.sequences import common_prefix_length
from graftwork.data.tokenizer import Tokenizer
from graftwork.data.tokenizer_backends import match_any
from graftwork.errors import UserError

_ANCHOR = "Zq7anchor7qZ"
_THINK_TAG = re.compile(f"({THINK_OPEN}|{THINK_CLOSE})")
_REASONING_ENDS = tuple(framing.reasoning_end for framing in FRAMINGS)
_MAX_CACHED_STRUCTURES = 10_000
_TOOLS_INDEX = -1  # the tools are rendered before message 0
_ESCAPED_THINK_CLOSE = "<Zq7think7qZ>"
_EMPTY_THINK_END = re.compile(rf"\A\s*{THINK_CLOSE}\s*({THINK_OPEN})?")
_REOPENED_THINK = re.compile(rf"{THINK_CLOSE}\s*{THINK_OPEN}")


class JinjaRenderer:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self.source, self._tokenizer = source, tokenizer
        self._encode = tokenizer.cached_encoder([text for text in tokenizer.added_tokens if text in source])
        self._template = ChatTemplate(source, tokenizer, variables)
        self._stops = _StopTokens(self._template, tokenizer)
        self._checked_structures: set[int] = set()
        answer = self._template.probe(PROBE_QUESTION, replace(PROBE_ANSWER, content="Answer", reasoning=SENTINEL))
        self._drops_reasoning_of_answers = self._template.has_reasoning_field and SENTINEL not in answer
        self.stop_ids = self._stops.ids
        self._continuations = ContinuationRenderer(
            self._template, tokenizer, self._encode, self.stop_ids, self._stops.turn_end
        )
        # gpt-oss and others mark reasoning in their own way, and take think tags for a part of the answer.
        self.ignores_think_tags = self._template.has_reasoning_field and THINK_CLOSE not in source

    @cached_property
    def shows_tools(self) -> bool:
        chat = self._template.adapt_prompt(Conversation((PROBE_QUESTION,), (PROBE_TOOL,)))
        return PROBE_TOOL["function"]["name"] in self._template.probe(*chat.messages, tools=chat.tools)

    def render_prompt(self, conversation: Conversation) -> list[int]:
        """Return the tokens from which the model writes the next assistant turn."""
        messages = tuple(replace(message, trained=False) for message in conversation.messages)
        conversation = self._template.adapt_prompt(Conversation(messages, conversation.tools))
        text = self._prompt_text(conversation)
        self._check_nothing_lost(conversation, self._prompt_text)
        return self._encode(text)

    def render_prefill(self, conversation: Conversation) -> list[int]:
        """Return the tokens from which the model continues the last message, an assistant turn that is left open."""
        history, turn = split_prefill(conversation)
        if not (turn.content or turn.reasoning):
            return self.render_prompt(Conversation(history, conversation.tools))
        conversation = Conversation((*history, turn), conversation.tools)
        text = self._prefill_text(conversation)
        self._check_nothing_lost(conversation, self._prefill_text)
        return self._encode(text)

    def render_continuation(
        self,
        turn: Sequence[int],
        reply: Message,
        following: Sequence[Message],
        tools: Tools,
        *,
        history: Sequence[Message] = (),
    ) -> list[int]:
        """Return the tokens between a sampled turn, which was parsed as `reply`, and the next. They hold `following`.

        `history` is the chat before the turn, from which some templates count calls or repeat the system prompt.
        """
        return self._continuations.render(turn, reply, following, tools, history)

    def render_branches(self, conversation: Conversation) -> list[MaskedTokens]:
        """Return sequences that train each turn once. A turn extends the branch that its prompt starts with, if any."""
        branches: list[MaskedTokens] = []
        for index, message in enumerate(conversation.messages):
            if not message.trained:
                continue
            prompt_text, reply_text = self._split_turn(conversation, index)
            prompt, reply = self._tokenizer.encode_pair(prompt_text, reply_text, self._encode)
            branch = next((known for known in reversed(branches) if prompt[: len(known.ids)] == known.ids), None)
            if branch is None:
                branch = MaskedTokens([], [])
                branches.append(branch)
            context = prompt[len(branch.ids) :]
            branch.ids.extend(context + reply)
            branch.loss_mask.extend([False] * len(context) + [True] * len(reply))
        if branches:
            self._check_nothing_lost(conversation)
            return branches
        tokens = self._encode(self._template.render(conversation.messages, conversation.tools))
        return [MaskedTokens.from_parts(tokens, [])]

    def _prompt_text(self, conversation: Conversation) -> str:
        return self._template.render(conversation.messages, conversation.tools, add_generation_prompt=True)

    def _prefill_text(self, conversation: Conversation) -> str:
        """Render the chat up to the end of its last turn's text, as transformers' `continue_final_message` does."""
        template, tools, (*history, turn) = self._template, conversation.tools, conversation.messages
        end = f"{SENTINEL} "  # the space shows whether the template trims the text
        as_written = replace(turn, content=turn.content + end)
        thought = unfinished_reasoning(turn)
        turn = as_written if thought is None else replace(turn, reasoning=thought + end, content="")
        rendered = template.render(
            [*history, _preserve_reasoning(template, turn if template.has_reasoning_field else as_written)], tools
        )
        if _has_reasoning(turn) and (self._drops_reasoning_of_answers or _REOPENED_THINK.search(rendered)):
            # The template has no place for this reasoning, so the turn is written as it would be trained.
            rendered = "".join(self._split_turn(Conversation((*history, turn), tools), len(history)))
        text, found, rest = rendered.rpartition(SENTINEL)
        if not found:
            raise _lost_part_error(f"the opening in message {len(history) + 1} (assistant)")
        return (text if rest.startswith(" ") else text.rstrip()).replace(_ESCAPED_THINK_CLOSE, THINK_CLOSE)

    def _split_turn(self, conversation: Conversation, index: int) -> tuple[str, str]:
        """Return the text of the prompt for message `index`, and of that message up to and including its stop token."""
        template, messages, tools = self._template, conversation.messages, conversation.tools
        history = messages[:index]
        turn = _preserve_reasoning(template, messages[index])
        if history:
            prompt = template.render(history, tools, add_generation_prompt=True)
        else:
            prompt = _first_turn_prompt(template, template.render([turn], tools))

        def reply_to_prompt(turn: Message) -> tuple[str, bool]:
            rendered = template.render([*history, turn], tools)
            if rendered.startswith(prompt):
                return rendered[len(prompt) :], False
            return _align_reply(template, history, turn, tools)

        reply, prefilled = reply_to_prompt(turn)
        if turn.reasoning and not turn.tool_calls and self._drops_reasoning_of_answers:
            # Kimi K2-Thinking and Gemma 4 write reasoning only before a call. It is written here as it would be there.
            with_reasoning, without = (
                reply_to_prompt(replace(PROBE_CALL, reasoning=text))[0] for text in (turn.reasoning, "")
            )
            reply = _with_same_opening(reply, without, with_reasoning)

        reasoning_is_off = prompt.rstrip().endswith(THINK_CLOSE) or (prefilled and template.has_reasoning_field)
        if prompt.rstrip().endswith(THINK_OPEN):
            if _ESCAPED_THINK_CLOSE in reply:  # DeepSeek-V3.1's template closes the tag before the turn's own reasoning
                reply = _EMPTY_THINK_END.sub("", reply)
            elif THINK_CLOSE not in reply:  # left open, the tag would have the answer trained as reasoning
                reply = (f"\n{THINK_CLOSE}\n\n" if prompt.endswith("\n") else THINK_CLOSE) + reply
        elif reasoning_is_off and _has_reasoning(messages[index]):
            raise UserError(
                f"message {index + 1} has reasoning, but the chat template's prompt switches reasoning off. Switch it "
                "on in data.template_args (for most templates, enable_thinking=true), or remove the reasoning."
            )
        elif prefilled and template.has_reasoning_field and not prompt.rstrip().endswith(_REASONING_ENDS):
            # The prompt may open reasoning with marks of its own, as Gemma 4's does after a tool's result.
            closed = reply_to_prompt(replace(turn, reasoning=SENTINEL))[0]
            reply = closed.removeprefix(SENTINEL) if closed.startswith(SENTINEL) else reply
        reply = reply.replace(_ESCAPED_THINK_CLOSE, THINK_CLOSE)
        tool_is_next = index + 1 < len(messages) and messages[index + 1].role == "tool"
        return prompt, self._stops.terminate(reply, messages[index], tool_is_next=tool_is_next)

    def _check_nothing_lost(
        self, conversation: Conversation, as_prompt: Callable[[Conversation], str] | None = None
    ) -> None:
        """Require all of a trained turn in its reply, and all of any other message in the first prompt after it.

        A chat to sample from has no replies, and all of it must be in the text that `as_prompt` renders.

        Searching the rendered text for a message proves little: templates trim and escape, and a short text is found
        by chance. So each part gets a unique mark, and the marked chat is rendered. What a template keeps depends on
        a chat's structure and not on its words, so each structure is checked once.
        """
        structure = hash((as_prompt, len(conversation.tools), *map(_structure, conversation.messages)))
        if structure in self._checked_structures:
            return
        marks = _PartMarks()
        marked = marks.mark(conversation)
        first_unchecked = _TOOLS_INDEX
        if as_prompt:
            marks.require(as_prompt(marked), range(first_unchecked, len(marked.messages)))
        for index, message in enumerate(marked.messages):
            if message.trained and not as_prompt:
                prompt, reply = self._split_turn(marked, index)
                marks.require(prompt, range(first_unchecked, index))
                marks.require(reply, range(index, index + 1))
                first_unchecked = index + 1
        if len(self._checked_structures) >= _MAX_CACHED_STRUCTURES:
            self._checked_structures.clear()
        self._checked_structures.add(structure)


def _structure(message: Message) -> tuple[object, ...]:
    pieces = _THINK_TAG.split(message.content)  # text, tag, text, ...
    content = [piece if index % 2 else bool(piece.strip()) for index, piece in enumerate(pieces)]
    calls = [tuple(call.extras) for call in message.tool_calls]
    return message.role, message.trained, bool(message.reasoning), *content, *calls, *message.extras


class _PartMarks:
    """Appends a unique string to each part of a conversation, and later looks for those in rendered text."""

    def __init__(self) -> None:
        self._parts: dict[int, dict[str, str]] = {}  # message index -> mark -> what an error calls the marked part

    def mark(self, conversation: Conversation) -> Conversation:
        tools = []
        for tool in conversation.tools:
            name = tool["function"]["name"] + self._new_mark(_TOOLS_INDEX, "the tools")
            tools.append(tool | {"function": tool["function"] | {"name": name}})
        messages = [self._mark_message(index, message) for index, message in enumerate(conversation.messages)]
        return Conversation(tuple(messages), tuple(tools))

    def require(self, text: str, indices: range) -> None:
        for index in indices:
            for mark, part in self._parts.get(index, {}).items():
                if mark not in text:
                    raise _lost_part_error(part)

    def _new_mark(self, index: int, part: str) -> str:
        marks = self._parts.setdefault(index, {})
        mark = f"Zq{index + 1}mark{len(marks)}qZ"
        marks[mark] = part
        return mark

    def _mark_message(self, index: int, message: Message) -> Message:
        def new_mark(part: str) -> str:
            return self._new_mark(index, f"{part} of message {index + 1} ({message.role})")

        calls = []
        for number, call in enumerate(message.tool_calls, 1):
            part = f"parallel tool call {number}" if number > 1 else "the tool calls"
            calls.append(replace(call, arguments=call.arguments | {new_mark(part): ""}))
        if message.role == "assistant" and not message.trained:  # an earlier turn may lose its reasoning
            return replace(message, tool_calls=tuple(calls))

        pieces = _THINK_TAG.split(message.content)  # text, tag, text, ...
        part = "the tool result" if message.role == "tool" else "the content"
        if len(pieces) > 1:
            part = "text in or around the think tags"
        pieces[::2] = [piece + new_mark(part) if piece.strip() else piece for piece in pieces[::2]]
        reasoning = message.reasoning + new_mark("the reasoning") if message.reasoning else ""
        return replace(message, content="".join(pieces), reasoning=reasoning, tool_calls=tuple(calls))


class _StopTokens:
    """The tokens that end an assistant turn under a template: the EOS ids, and those found by probing it."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._added_token_pattern = match_any(tokenizer.added_tokens)
        stops = [text for eos in tokenizer.eos_ids for text, token in tokenizer.added_tokens.items() if token == eos]
        # One of these is appended to a turn that the template leaves without a stop token.
        self._after_answer = self._after_call = stops[0] if stops else ""
        self.turn_end = tokenizer.added_tokens.get(self._after_answer)

        if closing := self._added_tokens_after(PROBE_ANSWER):
            # A template may write more than the turn's end: a closing tag before it, or EOS after the whole chat.
            inside_chat = self._added_tokens_after(PROBE_ANSWER, PROBE_QUESTION)
            stops.append(next((text for text in closing if text in stops and text in inside_chat), closing[0]))
            self.turn_end = tokenizer.added_tokens[stops[-1]]
            closing = self._added_tokens_after(PROBE_CALL)
            if closing and not set(closing) & set(stops):
                stops.append(closing[-1])
        elif next_role := self._next_role_token(PROBE_ANSWER, PROBE_QUESTION):
            # GLM writes nothing after a turn: the model stops by writing the role token of whoever speaks next.
            self._after_answer, self.turn_end = next_role, None
            self._after_call = self._next_role_token(PROBE_CALL, PROBE_RESULT) or next_role
            stops += [self._after_answer.strip(), self._after_call.strip()]

        self._stop_pattern = match_any(stops)
        self.ids = frozenset(tokenizer.eos_ids) | {tokenizer.added_tokens[text] for text in stops}

    def terminate(self, reply: str, turn: Message, *, tool_is_next: bool) -> str:
        """Make `reply`, the rendered text of `turn`, end in its stop token: drop what follows it, or append one."""
        # A stop token that the message itself quotes does not end the turn.
        num_quoted = len(self._stop_pattern.findall(f"{turn.reasoning} {turn.content} {turn.tool_calls}"))
        stops = list(self._stop_pattern.finditer(reply))[num_quoted:]
        while len(stops) > 1 and not reply[stops[-2].end() : stops[-1].start()].strip():
            stops.pop()  # of several in a row, the first ends the turn
        if stops:
            return reply[: stops[-1].end()]
        if not self._after_answer:
            raise UserError(
                "the chat template ends a turn with no special token, and the tokenizer has no EOS, so the model "
                "could not learn to stop. Set eos_token in tokenizer_config.json, or give data.template=FILE."
            )
        return reply + (self._after_call if turn.tool_calls or tool_is_next else self._after_answer)

    def _text_after(self, turn: Message, *following: Message) -> str:
        """Return what the template writes between the text of `turn` and the next question, or the chat's end."""
        rendered = self._template.probe(PROBE_QUESTION, turn, *following)
        return rendered.partition(SENTINEL)[2].partition(PROBE_QUESTION.content)[0]

    def _added_tokens_after(self, turn: Message, *following: Message) -> list[str]:
        return self._added_token_pattern.findall(self._text_after(turn, *following))

    def _next_role_token(self, turn: Message, following: Message) -> str:
        """Return the special token that opens `following`, with any white space before it, or "" if there is none."""
        header = self._text_after(turn, following).removeprefix(self._text_after(turn))
        token = self._added_token_pattern.match(header, len(header) - len(header.lstrip()))
        return header[: token.end()] if token else ""


def _lost_part_error(part: str) -> UserError:
    return UserError(
        f"the chat template would lose {part}. Give a template that loses nothing with data.template=FILE, "
        "or change the row."
    )


def _has_reasoning(turn: Message) -> bool:
    return bool(turn.reasoning or turn.content.rpartition(THINK_CLOSE)[0].replace(THINK_OPEN, "").strip())


def _preserve_reasoning(template: ChatTemplate, turn: Message) -> Message:
    """Move reasoning to where the template keeps it: its own field, or between think tags in the content."""
    if not (turn.reasoning or THINK_CLOSE in turn.content):
        return turn
    if template.has_reasoning_field:
        return turn.with_reasoning_field() if template.doubles_think_tags else turn
    if "think>" not in template.source and re.search("thinking|thought|reasoning", template.source):
        return turn  # the model marks reasoning in some other way, which think tags would contradict
    thought = f"{THINK_OPEN}\n{turn.reasoning.strip()}\n{THINK_CLOSE}\n\n" if turn.reasoning else ""
    # DeepSeek-R1's template would cut off all that precedes the closing tag, even in the last turn.
    return replace(turn, content=(thought + turn.content).replace(THINK_CLOSE, _ESCAPED_THINK_CLOSE), reasoning="")


def _first_turn_prompt(template: ChatTemplate, rendered: str) -> str:
    """Cut the prompt of a turn that opens its chat out of the rendered turn, since templates refuse an empty chat."""
    with_header = template.probe(PROBE_QUESTION, add_generation_prompt=True)
    header = with_header[common_prefix_length(with_header, template.probe(PROBE_QUESTION)) :]
    if not header or header not in rendered:
        raise UserError(
            "the chat opens with an assistant turn, for which the chat template has no prompt. "
            "Put a user message before it, or give it weight 0."
        )
    return rendered[: rendered.index(header) + len(header)]


def _align_reply(template: ChatTemplate, history: Sequence[Message], turn: Message, tools: Tools) -> tuple[str, bool]:
    """Find the reply in a chat that does not start with its prompt, and tell whether the prompt prefills any text.

    Either the new turn changes earlier ones (gpt-oss drops a tool call's reasoning once an answer follows), or the
    prompt goes beyond the turn's header. Comparing only what follows the previous message removes the first cause.
    """
    anchored = [*history[:-1], replace(history[-1], content=history[-1].content + _ANCHOR)]
    _, found_in_prompt, prompt_tail = template.render(anchored, tools, add_generation_prompt=True).rpartition(_ANCHOR)
    _, found_in_chat, chat_tail = template.render([*anchored, turn], tools).rpartition(_ANCHOR)
    if not (found_in_prompt and found_in_chat):
        raise _lost_part_error(f"the content of message {len(history)} ({history[-1].role})")
    if chat_tail.startswith(prompt_tail):
        return chat_tail[len(prompt_tail) :], False

    prefill, reply = TAG_WORD_OR_CHARACTER.findall(prompt_tail), TAG_WORD_OR_CHARACTER.findall(chat_tail)
    common = common_prefix_length(prefill, reply)
    prefill, reply = prefill[common:], reply[common:]
    # If the prompt inserts its text inside the header, the rest of the header ends `prefill` and starts `reply`.
    overlap = next((size for size in range(len(prefill), 0, -1) if prefill[-size:] == reply[:size]), 0)
    return "".join(reply[overlap:]), bool("".join(prefill).strip())


def _with_same_opening(reply: str, before: str, after: str) -> str:
    """Change the opening of `reply` in the way that turns `before` into `after`, if it opens as `before` does."""
    shared = common_prefix_length(before[::-1], after[::-1])
    old, new = before[: len(before) - shared], after[: len(after) - shared]
    return new + reply.removeprefix(old) if reply.startswith(old) else reply
