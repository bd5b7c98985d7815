"""Splits a chat, at one assistant turn, into the prompt that the model is given and the reply that it writes."""

import re
from collections.abc import Sequence
from dataclasses import replace

from graftwork.data.messages import Conversation, Message
from graftwork.data.stops import Stops
from graftwork.data.template import END_THINK, PROBE, QUESTION, THINK, ChatTemplate, Tools
from graftwork.errors import UserError

_HIDDEN_END_THINK = "<Zq7think7qZ>"
_UNIT = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)  # a tag, a word or one character


def split_turn(template: ChatTemplate, stops: Stops, conversation: Conversation, index: int) -> tuple[str, str]:
    """The prompt for message `index`, and that message as it is written when last, through its stop token."""
    messages, tools = conversation.messages, conversation.tools
    before, turn = messages[:index], _keep_reasoning(template, messages[index])
    whole = template.render([*before, turn], tools)
    prompt = template.render(before, tools, prompt=True) if before else _opening_prompt(template, whole)
    if whole.startswith(prompt):
        reply, prefilled = whole[len(prompt) :], False
    else:
        reply, prefilled = _align(template, before, turn, tools)
    reply = reply.replace(_HIDDEN_END_THINK, END_THINK)

    if prompt.rstrip().endswith(THINK):
        if END_THINK not in reply:  # without this, the answer would be trained as reasoning
            reply = (f"\n{END_THINK}\n\n" if prompt.endswith("\n") else END_THINK) + reply
    elif _has_reasoning(messages[index]) and (
        prompt.rstrip().endswith(END_THINK) or (prefilled and template.reads_reasoning)
    ):
        raise UserError(
            f"message {index + 1} has reasoning, but the chat template's prompt switches reasoning off. Switch it on "
            "in data.template_args (for most templates, enable_thinking=true), or remove the reasoning."
        )
    tool_is_next = index + 1 < len(messages) and messages[index + 1].role == "tool"
    return prompt, stops.end(reply, messages[index], tool_is_next=tool_is_next)


def lost(part: str) -> UserError:
    return UserError(
        f"the chat template would lose {part}. Give a template that loses nothing with data.template=FILE, "
        "or change the row."
    )


def _has_reasoning(turn: Message) -> bool:
    return bool(turn.reasoning or turn.content.rpartition(END_THINK)[0].replace(THINK, "").strip())


def _keep_reasoning(template: ChatTemplate, turn: Message) -> Message:
    """Moves reasoning to where the template keeps it: its own field, or between think tags in the content."""
    if not (turn.reasoning or END_THINK in turn.content):
        return turn
    if template.reads_reasoning:
        if not template.doubles_think_tags or turn.reasoning or not turn.content.lstrip().startswith(THINK):
            return turn
        thought, _, answer = turn.content.partition(END_THINK)
        return replace(turn, reasoning=thought.replace(THINK, "", 1).strip(), content=answer.lstrip("\n"))
    if "think>" not in template.source and re.search("thinking|thought|reasoning", template.source):
        return turn  # the model marks reasoning in some other way, which think tags would contradict
    thought = f"{THINK}\n{turn.reasoning.strip()}\n{END_THINK}\n\n" if turn.reasoning else ""
    # DeepSeek-R1's template would cut off all that precedes the closing tag, even in the last turn.
    return replace(turn, content=(thought + turn.content).replace(END_THINK, _HIDDEN_END_THINK), reasoning="")


def _opening_prompt(template: ChatTemplate, whole: str) -> str:
    """The prompt of a turn that opens its chat. Templates take no empty chat, so it is cut from the turn's text."""
    asked = template.probe(QUESTION, prompt=True)
    header = asked[_shared_length(asked, template.probe(QUESTION)) :]
    if not header or header not in whole:
        raise UserError(
            "the chat opens with an assistant turn, for which the chat template has no prompt. "
            "Put a user message before it, or give it weight 0."
        )
    return whole[: whole.index(header) + len(header)]


def _align(template: ChatTemplate, before: Sequence[Message], turn: Message, tools: Tools) -> tuple[str, bool]:
    """The reply where the chat does not start with its prompt, and whether the prompt writes text of its own.

    Either the new turn changes earlier ones (gpt-oss drops a tool call's reasoning once an answer follows), or the
    prompt goes beyond the turn's header. Comparing only what follows the previous message removes the first cause.
    """
    anchored = [*before[:-1], replace(before[-1], content=before[-1].content + PROBE)]
    _, found_prompt, prompt_tail = template.render(anchored, tools, prompt=True).rpartition(PROBE)
    _, found_turn, turn_tail = template.render([*anchored, turn], tools).rpartition(PROBE)
    if not (found_prompt and found_turn):
        raise lost(f"the content of message {len(before)} ({before[-1].role})")
    if turn_tail.startswith(prompt_tail):
        return turn_tail[len(prompt_tail) :], False

    extra, reply = _UNIT.findall(prompt_tail), _UNIT.findall(turn_tail)
    shared = _shared_length(extra, reply)
    extra, reply = extra[shared:], reply[shared:]
    # The prompt may have put text inside the header, whose end then also starts what is left of the turn.
    overlap = next((size for size in range(len(extra), 0, -1) if extra[-size:] == reply[:size]), 0)
    return "".join(reply[overlap:]), bool("".join(extra).strip())


def _shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
