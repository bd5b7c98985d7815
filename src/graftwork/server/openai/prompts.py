"""Turns a request's texts and messages into prompts."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

from graftwork.data.chat.template import variables_read
from graftwork.data.json_schema import check_schema
from graftwork.data.messages import Conversation, Tools, parse_messages, parse_tools
from graftwork.data.processor import TextProcessor
from graftwork.errors import UserError
from graftwork.server.http import ApiError
from graftwork.server.openai.bodies import ChatPrompt, CompletionBody, TemplateVariables
from graftwork.server.served_model import ServedModel

MAX_CHARS_PER_TOKEN = 32  # a text that is too long even at this rate is refused without being tokenized

T = TypeVar("T")
ChatEnding = Literal["new_turn", "open_turn", "closed_turn"]  # where a rendered chat stops


class RenderedChat(NamedTuple):
    prompt: list[int]
    tools: Tools  # those that the prompt shows


class PromptTokenizer:
    """Tokenizes on a thread of its own, so that a long prompt does not block the event loop.

    Chat templates that print the time are given `now`, or else the present.
    """

    def __init__(self, now: datetime | None = None) -> None:
        self._thread, self._now = ThreadPoolExecutor(1, "tokenizer"), now
        self._processor_for = lru_cache(maxsize=64)(self._make_processor)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    async def encode_chat(
        self, model: ServedModel, body: ChatPrompt, max_length: int, ending: ChatEnding = "new_turn"
    ) -> RenderedChat:
        return await self.run(lambda: self._render_chat(model, body, max_length, ending))

    async def encode_completion(self, model: ServedModel, body: CompletionBody) -> list[list[int]]:
        prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        if not prompts:
            raise UserError("The prompt is empty.")
        if ids := [token for token in prompts if isinstance(token, int)]:
            return [ids]
        model.check_num_samples(len(prompts) * body.n)
        if texts := [check_size(prompt, model.max_length) for prompt in prompts if isinstance(prompt, str)]:
            return await self.run(lambda: [model.text_prompt(text) if text else [] for text in texts])
        return [prompt for prompt in prompts if isinstance(prompt, list)]

    def _render_chat(self, model: ServedModel, body: ChatPrompt, max_length: int, ending: ChatEnding) -> RenderedChat:
        check_size(json.dumps([body.messages, body.tools, body.chat_template_kwargs], ensure_ascii=False), max_length)
        tools = () if body.tool_choice.mode == "none" else body.tool_choice.shown(parse_tools(body.tools))
        for function in (tool["function"] for tool in tools):
            if isinstance(schema := function.get("parameters"), dict):
                check_schema(schema, f"The schema of the tool {function['name']:.100}")
        conversation = Conversation(tuple(parse_messages(body.messages, "messages")), tuple(tools))
        variables = json.dumps(_template_variables(model.processor, body), sort_keys=True)
        try:
            renderer = self._processor_for(model.processor, variables, date.today()).renderer_for(conversation)
            if ending == "closed_turn":  # no message is marked as trained, so there is one branch
                return RenderedChat(renderer.render_branches(conversation)[0].ids, tools)
            if ending == "open_turn":
                return RenderedChat(renderer.render_prefill(conversation), tools)
            return RenderedChat(model.chat_prompt(renderer, conversation, variables), tools)
        except UserError as error:  # its message speaks of a data file
            message = str(error).replace("data.template_args", "the request").replace("the row", "the request")
            raise UserError(message) from None

    def _make_processor(self, processor: TextProcessor, variables: str, _: date) -> TextProcessor:
        """The date is part of the cache key, because some chat templates print it."""
        return processor.with_template_args(json.loads(variables), self._now or datetime.now())


def check_size(text: str, max_length: int) -> str:
    if len(text) > MAX_CHARS_PER_TOKEN * max_length:
        message = f"The prompt has {len(text):,} characters, too many for {max_length:,} tokens."
        raise ApiError(400, message, "context_length_exceeded")
    return text


def _template_variables(processor: TextProcessor, body: ChatPrompt) -> TemplateVariables:
    """A template with no levels of effort may have a switch, as Qwen3's does. One with neither refuses an effort."""
    effort, given = body.reasoning_effort, body.chat_template_kwargs
    if effort is None:
        return given
    known = {name for source in processor.chat.templates.values() for name in variables_read(source, "in use")}
    if "reasoning_effort" in known or not known:  # Kimi K3 has no template, and its renderer checks the variables
        return given | {"reasoning_effort": effort}
    if "enable_thinking" not in known:
        raise UserError("This model's chat template has no reasoning_effort or enable_thinking. Leave the effort out.")
    return {"enable_thinking": effort != "none"} | given
