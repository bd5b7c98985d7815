"""Formats one sample as an OpenAI choice, either whole or as the chunks of a stream."""

import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from graftwork.data.messages import Message, ToolCall
from graftwork.data.tokenizer import Tokenizer
from graftwork.engine import Detokenizer, FinishReason, Request, SampledToken, TokenOutput
from graftwork.server.openai.bodies import Json
from graftwork.server.openai.replies import ReplyReader, tool_call_id


def lost_space(tokenizer: Tokenizer, first_token: int) -> str:
    """The space, if any, that SentencePiece drops from the start of a completion that is decoded alone."""
    return " " if tokenizer.token_bytes(first_token) == f" {tokenizer.decode([first_token])}".encode() else ""


class ChoiceBuilder(ABC):
    def __init__(
        self, index: int, request: Request, detokenizer: Detokenizer, with_logprobs: bool, with_token_ids: bool
    ) -> None:
        self._index, self._request, self._detokenizer, self._with_logprobs = index, request, detokenizer, with_logprobs
        self.tokens: list[int] = []
        self.num_cached_tokens = 0
        self._with_token_ids, self._num_sent_ids = with_token_ids, 0
        self._unsent_logprobs: list[SampledToken] = []
        self._finish: FinishReason | None = None
        self._unreported_ids = request.stop_ids  # they are not in the text, so they get no log-probability entry

    def add(self, output: TokenOutput) -> None:
        self.tokens.append(output.token.token)
        self.num_cached_tokens = max(self.num_cached_tokens, output.num_cached_tokens)
        self._finish = output.finish
        if self._with_logprobs and output.token.token not in self._unreported_ids:
            self._unsent_logprobs.append(output.token)

    def start_stream(self) -> Json | None:
        """The chunk that comes before any token, if the format has one."""
        return None

    @abstractmethod
    def flush(self) -> Json | None:
        """What was added since the last call, or None if there is nothing to send yet."""

    def _flush_token_ids(self) -> Json:
        """Every sampled id is sent once, those of a stop token and of a stop string too."""
        unsent, self._num_sent_ids = self.tokens[self._num_sent_ids :], len(self.tokens)
        return {"token_ids": unsent} if self._with_token_ids else {}

    def _text(self) -> str:
        return self._detokenizer.text(self.tokens) if self._finish else self._detokenizer.stable_text(self.tokens)

    def _decode(self, tokens: Sequence[int]) -> str:
        tokenizer = self._detokenizer.tokenizer
        return tokenizer.decode(tokens) if tokenizer else "".join(f"<{token}>" for token in tokens)

    def _token_bytes(self, token: int) -> bytes:
        tokenizer = self._detokenizer.tokenizer
        return tokenizer.token_bytes(token) if tokenizer else f"<{token}>".encode()

    def _token_text(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="replace")


class ChatChoiceBuilder(ChoiceBuilder):
    def __init__(
        self,
        index: int,
        request: Request,
        detokenizer: Detokenizer,
        with_logprobs: bool,
        reader: ReplyReader,
        with_token_ids: bool = False,
    ) -> None:
        super().__init__(index, request, detokenizer, with_logprobs, with_token_ids)
        self._reader = reader
        self._sent, self._is_stream = Message("assistant"), False

    def start_stream(self) -> Json:
        """It has no log-probabilities, because the official client would count those of a first chunk twice."""
        self._is_stream = True
        return {"index": self._index, "delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}

    def flush(self) -> Json | None:
        is_finished, sent = self._finish is not None, self._sent
        reply = self._reader.read(self.tokens, is_finished)
        message: Json = {} if self._is_stream else {"role": "assistant", "content": None if reply.tool_calls else ""}
        if content := reply.content[len(sent.content) :]:
            message["content"] = content
        if reasoning := reply.reasoning[len(sent.reasoning) :]:
            message["reasoning_content"] = reasoning
        if calls := list(enumerate(reply.tool_calls))[len(sent.tool_calls) :]:
            message["tool_calls"] = [self._tool_call(index, call) for index, call in calls]
        if not (message or is_finished):
            return None
        logprobs = [
            self._logprob(token.token, token.logprob)
            | {"top_logprobs": [self._logprob(*top) for top in token.top_logprobs]}
            for token in self._unsent_logprobs
        ]
        self._sent, self._unsent_logprobs = reply, []
        return {
            "index": self._index,
            "delta" if self._is_stream else "message": message,
            "logprobs": {"content": logprobs} if self._with_logprobs else None,
            "finish_reason": "tool_calls" if reply.tool_calls and self._finish == "stop" else self._finish,
        } | self._flush_token_ids()

    def _logprob(self, token: int, logprob: float) -> Json:
        return {"token": self._token_text(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}

    def _tool_call(self, index: int, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        position = {"index": index} if self._is_stream else {}
        call_id = tool_call_id(self._request, self._index, index)
        return {"id": call_id, "type": "function", "function": function} | position


class TextChoiceBuilder(ChoiceBuilder):
    def __init__(
        self,
        index: int,
        request: Request,
        detokenizer: Detokenizer,
        with_logprobs: bool,
        echo: bool,
        prompt_only: bool,
        with_token_ids: bool = False,
    ) -> None:
        super().__init__(index, request, detokenizer, with_logprobs, with_token_ids)
        self._echo, self._prompt_only = self._decode(request.prompt) if echo else "", prompt_only
        self._num_sent_chars = self._text_offset = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unscored = request.prompt[:1] if echo else []  # a prompt's first token has no log-probability
        self._unsent_prompt_tokens = len(request.prompt) if echo else 0
        if echo:  # clients that score a prompt drop the last entry, which they take to be the sampled token's
            self._unreported_ids = frozenset()

    def add(self, output: TokenOutput) -> None:
        self._unsent_logprobs += output.prompt_logprobs
        if self._prompt_only:
            self._finish, self.num_cached_tokens = "length", output.num_cached_tokens
        else:
            super().add(output)

    def flush(self) -> Json | None:
        text = self._echo + (self._continuation() if self.tokens else "")
        if len(text) <= self._num_sent_chars and not self._finish:
            return None
        is_first = not self._num_sent_chars
        new_text, self._num_sent_chars = text[self._num_sent_chars :], len(text)
        logprobs = self._flush_logprobs() if self._with_logprobs else None
        choice: Json = {"index": self._index, "text": new_text, "logprobs": logprobs, "finish_reason": self._finish}
        if self._with_token_ids and is_first:
            choice["prompt_token_ids"] = self._request.prompt
        return choice | self._flush_token_ids()

    def _continuation(self) -> str:
        tokenizer = self._detokenizer.tokenizer
        return lost_space(tokenizer, self.tokens[0]) + self._text() if tokenizer else self._text()

    def _is_shown(self, token: int) -> bool:
        """Whether a sampled token adds to the text. A special one does not, though an echoed prompt shows its own."""
        tokenizer = self._detokenizer.tokenizer
        return not tokenizer or tokenizer.backend.decode([token], keep_special_tokens=False) == self._decode([token])

    def _flush_logprobs(self) -> Json:
        unscored, scored = self._unscored, self._unsent_logprobs
        self._unscored, self._unsent_logprobs = [], []
        tokens, offsets = [*unscored, *(token.token for token in scored)], []
        texts = list(map(self._token_text, tokens))
        if unscored:  # a text's first token has no space before it
            texts[0] = self._decode(unscored)
        for index, token in enumerate(tokens):
            # A stop string is cut from the text, but its tokens keep their entries.
            offsets.append(min(self._text_offset, self._num_sent_chars) if self._finish else self._text_offset)
            if index < len(unscored) and "\ufffd" not in texts[0]:
                self._text_offset += len(texts[0])
            elif index < self._unsent_prompt_tokens or self._is_shown(token):
                self._text_offset += len(self._utf8.decode(self._token_bytes(token)))
        self._unsent_prompt_tokens = 0  # they all come with the first output
        # Reversed, so that of two tokens with the same text the more likely one is kept.
        candidates = (reversed([*token.top_logprobs, (token.token, token.logprob)]) for token in scored)
        top_logprobs = [{self._token_text(token): logprob for token, logprob in row} for row in candidates]
        nulls: list[Any] = [None] * len(unscored)
        return {
            "tokens": texts,
            "token_logprobs": nulls + [token.logprob for token in scored],
            "top_logprobs": nulls + top_logprobs,
            "text_offset": offsets,
        }
