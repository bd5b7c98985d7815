"""Constrains a chat request's reply, and reads its tokens as reasoning, content and tool calls."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graftwork.data.chat import grammars
from graftwork.data.messages import Message, Tools
from graftwork.engine import Request
from graftwork.server.served_model import ServedModel


def reply_grammar(
    model: ServedModel,
    prompt: Sequence[int],
    tools: Tools,
    *,
    schema: dict[str, Any] | None,
    forced_tools: Tools,
    parallel_calls: bool,
) -> str | None:
    """Return the grammar of a reply that calls one of `forced_tools`, or else calls one of `tools` or fits `schema`.

    With neither a schema nor forced tools, the reply is free, and the result is None.
    """
    if forced_tools:
        tools, schema = forced_tools, None
    elif schema is None:
        return None
    return grammars.reply_grammar(model.processor, prompt, schema=schema, tools=tools, parallel_calls=parallel_calls)


def tool_call_id(request: Request, sample_index: int, position: int) -> str:
    """An id may come back inside a later prompt, so it is as reproducible as the reply itself."""
    key = request.seed, request.prompt, sample_index, position
    return f"call_{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"


class ReplyReader:
    """Reads one choice."""

    def __init__(self, model: ServedModel, request: Request, tools: Tools, parallel_calls: bool) -> None:
        self._max_calls = None if parallel_calls else 1
        self._parser = model.processor.reply_format.parser(
            request.prompt,
            tools,
            stop_ids=request.stop_ids,
            stop_strings=request.sampling.stop,
            is_constrained=request.grammar is not None,
        )

    def read(self, tokens: Sequence[int], is_finished: bool) -> Message:
        """Each part of the result only grows as tokens are added, so that it can be streamed."""
        reply = self._parser.read(tokens, is_finished)
        return replace(reply, tool_calls=reply.tool_calls[: self._max_calls])
