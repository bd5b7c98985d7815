"""Finds the tokens that a Jinja template writes between a sampled turn and the next one.

The chat is rendered with a stand-in for the turn, which has the turn's calls and ends in a sentinel. The tokens are cut
out of what follows the sentinel, so the sampled ones are never decoded and encoded again.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, product

from graftwork.data.chat.template import PROBE_ANSWER, PROBE_CALL, PROBE_QUESTION, SENTINEL, ChatTemplate
from graftwork.data.messages import Conversation, Message, Tools
from graftwork.data.sequences import common_prefix_length
from graftwork.data.tokenizer import EncodeFunction, Tokenizer
from graftwork.errors import UserError

TAG_WORD_OR_CHARACTER = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)

_MARK = "Zq7following{}qZ"
_PROBED_CALL = PROBE_CALL.tool_calls[0]
_TURN_TAIL = 128  # tokens that cover the closing tags of any format, even in a vocabulary of bytes


class ContinuationRenderer:
    """`turn_end` is the stop token that closes an answer, or None if the model stops on the next speaker's token."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        encode: EncodeFunction,
        stop_ids: Collection[int],
        turn_end: int | None,
    ) -> None:
        self._template, self._tokenizer, self._encode = template, tokenizer, encode
        self._stop_ids, self._turn_end = stop_ids, turn_end
        # A config may also stop on ordinary tokens, which in the template's own text end nothing.
        self._written_stops = {*stop_ids} & {*tokenizer.added_tokens.values()} or stop_ids

    def render(
        self,
        turn: Sequence[int],
        reply: Message,
        following: Sequence[Message],
        tools: Tools,
        history: Sequence[Message],
    ) -> list[int]:
        marks = [_MARK.format(index) for index in range(len(following))]
        marked = [replace(message, content=mark) for message, mark in zip(following, marks, strict=True)]
        ids = self._written_ids(turn, len(reply.tool_calls))
        # An episode may break a template's rules, as with a tool's result after an answer. A short chat then stands in.
        histories = [*([history] if history else []), [PROBE_QUESTION], [Message("system", "System"), PROBE_QUESTION]]
        lost = list(following)
        for stand_in, earlier in product(_stand_ins(reply, following), histories):
            marked_tail = self._tail(earlier, stand_in, marked, tools, ids)
            if marked_tail is None:
                continue
            lost = [message for message, mark in zip(following, marks, strict=True) if mark not in marked_tail]
            if not lost and (tail := self._tail(earlier, stand_in, following, tools, ids)) is not None:
                gap = marked_tail.partition(marks[0])[0] if marks else tail
                return self._join(turn, reply, stand_in, tail, gap)
        roles = " or ".join(dict.fromkeys(message.role for message in lost or following)) or "further"
        advice = 'Give the environment role = "user", or give' if "tool" in roles else "Give"
        raise UserError(
            f"the chat template has no place for a {roles} message after a reply. "
            f"{advice} another template with data.template=FILE."
        )

    def _tail(
        self, earlier: Sequence[Message], stand_in: Message, following: Sequence[Message], tools: Tools, ids: list[str]
    ) -> str | None:
        """Return what follows the stand-in's sentinel, or None if the template refuses the chat."""
        numbers = (f"call{number:05}" for number in count(1))  # Mistral's templates insist on nine letters and digits
        messages = (*_link_results(earlier, numbers), *_link_results([stand_in, *following], iter(ids or numbers)))
        chat = self._template.adapt_prompt(Conversation(messages, tuple(tools)))
        try:
            rendered = self._template.render(chat.messages, chat.tools, add_generation_prompt=True)
        except UserError:
            return None
        _, found, tail = rendered.partition(SENTINEL)
        return tail if found else None

    def _join(self, turn: Sequence[int], reply: Message, stand_in: Message, tail: str, gap: str) -> list[int]:
        """Drop from `tail` what the model has written itself. `gap` is its part before the next message's text."""
        tokens, gap_tokens = self._encode_within(tail), self._encode_within(gap)
        stop = self._first_stop(tokens[: common_prefix_length(tokens, gap_tokens)])
        if stop is None:
            closing = tail[: common_prefix_length(tail, self._closing(stand_in).rstrip())]
            rest = self._encode_within(tail[len(closing) :])
        else:
            closing, rest = self._tokenizer.decode(tokens[:stop]), tokens[stop:]
        if turn and turn[-1] in self._stop_ids:
            # Any stop token can close a turn, but one that opens the next message is needed: GLM's <|observation|>.
            return rest[1:] if stop is not None and rest[0] in (turn[-1], self._turn_end) else rest

        if bool(stand_in.tool_calls) != bool(reply.tool_calls):
            closing = ""
        elif reply.reasoning and not (reply.content or reply.tool_calls):
            closing = self._closing(Message("assistant", reasoning=SENTINEL)) or closing
        missing = _unwritten(closing, self._tokenizer.decode(turn[-_TURN_TAIL:]), is_call=bool(reply.tool_calls))
        return self._encode_within(missing) + rest

    def _closing(self, turn: Message) -> str:
        """Return the text between the sentinel in a chat's last turn and its stop token."""
        tokens = self._encode_within(self._template.probe(PROBE_QUESTION, turn).partition(SENTINEL)[2])
        return self._tokenizer.decode(tokens[: self._first_stop(tokens)])

    def _first_stop(self, tokens: Sequence[int]) -> int | None:
        return next((index for index, token in enumerate(tokens) if token in self._written_stops), None)

    def _encode_within(self, text: str) -> list[int]:
        """Encode text that follows other text, so that SentencePiece puts no space before it."""
        return self._tokenizer.encode_pair(SENTINEL, text, self._encode)[1]

    def _written_ids(self, turn: Sequence[int], num_calls: int) -> list[str]:
        """Return the ids that the model gave its calls, which their results must repeat, or [] if it gave none."""
        ids = self._id_pattern.findall(self._tokenizer.decode(turn)) if num_calls and self._id_pattern else []
        return ids if len(set(ids)) == len(ids) == num_calls else []

    @cached_property
    def _id_pattern(self) -> re.Pattern[str] | None:
        """Matches a call's id by the text before it, if the template writes ids, as Mistral's and Kimi K2's do."""
        named_id = f"functions.{_PROBED_CALL.name}:0"
        rendered = self._template.probe(PROBE_QUESTION, PROBE_CALL)
        for call_id, regex in ((_PROBED_CALL.extras["id"], r"[a-zA-Z0-9]{9}\b"), (named_id, r"functions\.[\w.-]+:\d+")):
            before, found, _ = rendered.partition(call_id)
            if found:
                return re.compile(rf"{re.escape(before.rstrip()[-7:])}\s*({regex})")
        return None


def _stand_ins(reply: Message, following: Sequence[Message]) -> list[Message]:
    """Return one of the reply's kind, then one of the other: some templates take a result only after a call."""
    names = [message.extras.get("name", _PROBED_CALL.name) for message in following if message.role == "tool"]
    calls = reply.tool_calls or [replace(_PROBED_CALL, name=name) for name in names or [_PROBED_CALL.name]]
    *others, last = (replace(call, arguments={}) for call in calls)
    with_calls = Message("assistant", tool_calls=(*others, replace(last, arguments=_PROBED_CALL.arguments)))
    return [with_calls, PROBE_ANSWER] if reply.tool_calls else [PROBE_ANSWER, with_calls]


def _link_results(messages: Sequence[Message], ids: Iterator[str]) -> Iterator[Message]:
    """Give each call the next of `ids`, and each result its call's id and name. Results with no id go in order."""
    unanswered: list[tuple[object, dict[str, str]]] = []  # each call's old id, and the fields for its result
    for message in messages:
        if message.role == "assistant":
            calls = tuple(replace(call, extras={"id": next(ids, "call00000")}) for call in message.tool_calls)
            unanswered = [
                (old.extras.get("id"), {"tool_call_id": new.extras["id"], "name": new.name})
                for old, new in zip(message.tool_calls, calls, strict=True)
            ]
            message = replace(message, tool_calls=calls)
        elif message.role == "tool" and unanswered:
            answers = message.extras.get("tool_call_id")
            index = next((index for index, (old_id, _) in enumerate(unanswered) if old_id == answers), 0)
            message = replace(message, extras=message.extras | unanswered.pop(index)[1])
        elif message.role == "tool":
            fields = {"tool_call_id": _PROBED_CALL.extras["id"], "name": _PROBED_CALL.name}
            message = replace(message, extras=fields | message.extras)
        yield message


def _unwritten(closing: str, written: str, *, is_call: bool) -> str:
    """Return the rest of `closing`, after as much of it as ends `written`, a turn that has no stop token."""
    parts = TAG_WORD_OR_CHARACTER.findall(closing)
    backwards = TAG_WORD_OR_CHARACTER.findall(written.rstrip())[::-1]
    size, end = max((common_prefix_length(parts[:end][::-1], backwards), end) for end in range(len(parts) + 1))
    if not size:  # a call that was parsed is whole, so other text has come after it
        return "" if is_call else closing
    rest = "".join(parts[end:])
    return rest.removeprefix(written[len(written.rstrip()) :])
