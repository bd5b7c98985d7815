"""Learns which tokens end an assistant's turn under a template, and ends a reply with one."""

from graftwork.data.messages import Message
from graftwork.data.template import ANSWER, CALL, PROBE, QUESTION, RESULT, ChatTemplate
from graftwork.data.tokenizer import Tokenizer
from graftwork.data.vocabulary import any_of
from graftwork.errors import UserError


class Stops:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._any_marker = any_of(list(tokenizer.markers))
        stops = [text for token in tokenizer.eos_ids for text, own in tokenizer.markers.items() if own == token]
        # What to add to a turn that the template leaves without a stop token.
        self._after_answer = self._after_call = stops[0] if stops else ""

        if closing := self._markers_after(ANSWER):
            # A template may write more than the turn's end: a closing tag before it, or EOS after the whole chat.
            inside_chat = self._markers_after(ANSWER, QUESTION)
            stops.append(next((text for text in closing if text in stops and text in inside_chat), closing[0]))
            closing = self._markers_after(CALL)
            if closing and not set(closing) & set(stops):
                stops.append(closing[-1])
        elif next_role := self._next_role_marker(ANSWER, QUESTION):
            # GLM writes nothing after a turn: the model stops by writing the marker of whoever speaks next.
            self._after_answer, self._after_call = next_role, self._next_role_marker(CALL, RESULT) or next_role
            stops += [self._after_answer.strip(), self._after_call.strip()]

        self._any_stop = any_of(stops)
        self.ids = frozenset(tokenizer.eos_ids) | {tokenizer.markers[text] for text in stops}

    def end(self, reply: str, turn: Message, *, tool_is_next: bool) -> str:
        """`reply` through its stop token, and nothing after it."""
        quoted = len(self._any_stop.findall(f"{turn.reasoning} {turn.content} {turn.calls}"))
        written = list(self._any_stop.finditer(reply))[quoted:]
        while len(written) > 1 and not reply[written[-2].end() : written[-1].start()].strip():
            written.pop()
        if written:
            return reply[: written[-1].end()]
        if not self._after_answer:
            raise UserError(
                "the chat template ends a turn with no special token, and the tokenizer has no EOS, so the model "
                "could not learn to stop. Set eos_token in tokenizer_config.json, or give data.template=FILE."
            )
        return reply + (self._after_call if turn.calls or tool_is_next else self._after_answer)

    def _text_after(self, turn: Message, *following: Message) -> str:
        """What the template writes between the text of `turn` and that of the next question, or the chat's end."""
        return self._template.probe(QUESTION, turn, *following).partition(PROBE)[2].partition(QUESTION.content)[0]

    def _markers_after(self, turn: Message, *following: Message) -> list[str]:
        return self._any_marker.findall(self._text_after(turn, *following))

    def _next_role_marker(self, turn: Message, following: Message) -> str:
        """The special token that opens `following`, with any white space before it. Empty if there is none."""
        opening = self._text_after(turn, following).removeprefix(self._text_after(turn))
        marker = self._any_marker.match(opening, len(opening) - len(opening.lstrip()))
        return opening[: marker.end()] if marker else ""
