"""An agent's calls in one episode: which of them go on from an earlier reply, and the sequences that train them all.

An agent sends each reply back as text, which seldom encodes to the tokens that were drawn. So a prompt that holds a
known reply is built on that call's own tokens. Nothing here depends on the order in which the calls arrive.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from graftwork.data.messages import Message, Tools
from graftwork.data.processor import Renderer
from graftwork.data.tokenizer import Tokenizer
from graftwork.engine import Sample
from graftwork.trainers.rollouts.records import Transcript


class ChatContext(NamedTuple):
    """What a chat call shows the model."""

    messages: Sequence[Message]
    tools: Tools
    variables: str  # of the template, as JSON


class Spelling(NamedTuple):
    """A text completion's prompt and reply, as a later prompt may start with them."""

    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Turn:
    """One choice of a call, which the agent has been sent whole."""

    sample: Sample
    reply: Message
    repeat: int  # how often the episode had made the same request before
    index: int  # among the call's choices
    chat: ChatContext | None = None  # None for a text completion
    spellings: Sequence[Spelling] = ()
    stop_string: str = ""  # the one that ended a chat's reply, if any

    @property
    def tokens(self) -> list[int]:
        return self.sample.prompt_ids + self.sample.completion_ids

    @property
    def order(self) -> tuple[object, ...]:
        """A turn sorts after all that it extends. Of retries the last comes last, and of choices the first."""
        prompt = self.sample.prompt_ids
        return len(prompt), prompt, self.repeat, -self.index, self.sample.completion_ids


class CallTree:
    """The event loop adds to `turns` while the tokenizer's thread builds prompts, so that thread reads a copy."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []

    def continue_chat(self, renderer: Renderer, chat: ChatContext) -> list[int] | None:
        """The prompt of a chat whose last assistant message is a known reply, after that reply's own context."""
        messages = chat.messages
        position = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=-1)
        if not 0 <= position < len(messages) - 1:
            return None
        history, returned, following = messages[:position], messages[position], messages[position + 1 :]
        context = chat._replace(messages=history)
        parents = [turn for turn in [*self.turns] if _has_context(turn, context) and _is_reply_of(turn, returned)]
        if not parents:
            return None
        parent = max(parents, key=lambda turn: (_likeness(turn.reply, returned), turn.order))
        # The results that follow name their calls by the agent's ids, which need not be those that it was given.
        drawn, reply = parent.sample.completion_ids, replace(parent.reply, tool_calls=returned.tool_calls)
        return parent.tokens + renderer.render_continuation(drawn, reply, following, chat.tools, history=history)

    def continue_text(self, tokenizer: Tokenizer, text: str) -> list[int] | None:
        """The prompt of a text that starts with an earlier one and its completion."""
        known = [(spelling, turn) for turn in [*self.turns] for spelling in turn.spellings]
        found = [(spelling, turn) for spelling, turn in known if text.startswith(spelling.text)]
        if not found:
            return None
        start, _ = max(found, key=lambda pair: (len(pair[0].text), pair[1].order))
        return start.tokens + tokenizer.encode_pair(start.text, text[len(start.text) :])[1]

    def lines(self) -> list[list[Turn]]:
        """Each turn is in one line, and extends the tokens of the turn before it. The longest context comes last."""
        lines: list[list[Turn]] = []
        for turn in sorted(self.turns, key=lambda turn: turn.order):
            extended = [index for index, line in enumerate(lines) if _extends(turn, line[-1])]
            lines.append([*(lines.pop(extended[-1]) if extended else []), turn])
        return lines


def join_line(line: Sequence[Turn], tokenizer: Tokenizer | None) -> tuple[Sample, Transcript]:
    """A line as one sequence, in which only its own turns are marked as sampled, and as messages."""

    def decode(tokens: Sequence[int]) -> str:
        return tokenizer.decode(tokens, keep_special_tokens=False) if tokenizer else ""

    first = line[0]
    sample, completion = first.sample, [first.reply]
    prompt = first.chat.messages if first.chat else [Message("user", decode(sample.prompt_ids))]
    for earlier, turn in pairwise(line):
        between = turn.sample.prompt_ids[len(earlier.tokens) :]
        sample = sample.continued(between, text := decode(between), turn.sample)
        if earlier.chat and turn.chat:
            completion += turn.chat.messages[len(earlier.chat.messages) + 1 :]
        elif text:
            completion.append(Message("user", text))
        completion.append(turn.reply)
    return sample, Transcript(*([message.as_dict() for message in part] for part in (prompt, completion)))


def _extends(turn: Turn, earlier: Turn) -> bool:
    tokens = earlier.tokens
    return turn.sample.prompt_ids[: len(tokens)] == tokens


def _has_context(turn: Turn, context: ChatContext) -> bool:
    if not turn.chat or len(turn.chat.messages) != len(context.messages):
        return False
    is_same_setup = turn.chat.tools == context.tools and turn.chat.variables == context.variables
    return is_same_setup and all(map(_is_same_message, turn.chat.messages, context.messages))


def _is_reply_of(turn: Turn, returned: Message) -> bool:
    """The stop string is cut from a reply, and an agent may put it back."""
    reply = turn.reply
    return any(
        _is_same_message(replace(reply, content=reply.content + end), returned) for end in ("", turn.stop_string)
    )


def _is_same_message(known: Message, returned: Message) -> bool:
    """Ids never count. An assistant's message may lose its reasoning, and the white space around its content."""
    if known.role != returned.role:
        return False
    if known.role != "assistant":
        return known.content == returned.content and known.extras.get("name") == returned.extras.get("name")
    known, returned = known.with_reasoning_field(), returned.with_reasoning_field()
    calls = [[(call.name, call.arguments) for call in message.tool_calls] for message in (known, returned)]
    keeps_reasoning = returned.reasoning.strip() in ("", known.reasoning.strip())
    return known.content.strip() == returned.content.strip() and calls[0] == calls[1] and keeps_reasoning


def _likeness(reply: Message, returned: Message) -> tuple[bool, bool]:
    """Tells apart several replies that `returned` could be."""
    ids = [[call.extras.get("id") for call in message.tool_calls] for message in (reply, returned)]
    return ids[0] == ids[1], reply.content == returned.content
