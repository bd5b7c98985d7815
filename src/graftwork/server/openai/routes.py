"""OpenAI's routes that generate."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack
from itertools import product
from typing import Annotated

from fastapi import APIRouter, Depends, Response
from fastapi import Request as HttpRequest
from fastapi.responses import StreamingResponse

from graftwork.data.json_schema import json_rule
from graftwork.engine import Request
from graftwork.errors import UserError
from graftwork.server.openai.backend import BackendOf
from graftwork.server.openai.bodies import ChatBody, CompletionBody
from graftwork.server.openai.choices import ChatChoiceBuilder, TextChoiceBuilder
from graftwork.server.openai.completions import CompletionWriter
from graftwork.server.openai.models import model_routes
from graftwork.server.openai.prompts import PromptTokenizer
from graftwork.server.openai.replies import ReplyReader, reply_grammar
from graftwork.server.openai.responses import ResponseWriter
from graftwork.server.openai.responses_body import ResponsesBody
from graftwork.server.served_model import ServedModel

_DEFAULT_MAX_TOKENS = 16  # of /completions, as at OpenAI


def openai_routes(backend_of: BackendOf, tokenizer: PromptTokenizer) -> APIRouter:
    router = APIRouter()
    router.include_router(model_routes(backend_of))

    async def queued_call(http: HttpRequest) -> AsyncIterator[AsyncExitStack]:
        """FastAPI closes this stack when the response has ended, in whatever way.

        Sampling lives on it, because `StreamingResponse` does not close its generator when the client leaves.
        """
        with backend_of(http).queued_call():
            async with AsyncExitStack() as stack:
                yield stack

    async def respond(
        http: HttpRequest,
        stack: AsyncExitStack,
        model: ServedModel,
        writer: CompletionWriter | ResponseWriter,
        stream: bool,
    ) -> Response:
        outputs = await stack.enter_async_context(backend_of(http).sample(model, writer.requests))
        if stream:
            headers = {"cache-control": "no-cache"}
            return StreamingResponse(writer.events(outputs), headers=headers, media_type="text/event-stream")
        return await _cancel_on_disconnect(http, writer.whole(outputs))

    @router.post("/chat/completions")
    async def chat(http: HttpRequest, stack: Annotated[AsyncExitStack, Depends(queued_call)]) -> Response:
        body = await ChatBody.read(http)
        model = backend_of(http).model_for_call(body)
        request, choices = await _prepare_chat(tokenizer, model, body)
        return await respond(http, stack, model, CompletionWriter(body, [request], choices), body.stream)

    @router.post("/responses")
    async def create_response(http: HttpRequest, stack: Annotated[AsyncExitStack, Depends(queued_call)]) -> Response:
        body = await ResponsesBody.read(http)
        model = backend_of(http).model_for_call(as_chat := body.as_chat())
        request, (choice,) = await _prepare_chat(tokenizer, model, as_chat)
        writer = ResponseWriter(body, request, choice, model.limits.prefix_cache)
        return await respond(http, stack, model, writer, body.stream)

    @router.post("/completions")
    async def complete(http: HttpRequest, stack: Annotated[AsyncExitStack, Depends(queued_call)]) -> Response:
        body = await CompletionBody.read(http)
        model = backend_of(http).model_for_call(body)
        with_logprobs, top = body.logprobs is not None, body.logprobs or 0
        limit = min(_DEFAULT_MAX_TOKENS, model.limits.max_new_tokens) if body.max_tokens is None else body.max_tokens
        prompt_only = body.is_prompt_only  # the sampler always makes one token, which is then left out
        limit, options = 1 if prompt_only else limit, body.sampling_options()
        if (schema := body.response_format.checked_schema()) is not None:
            options["grammar"] = f"start: {json_rule(schema)}"
        requests = []
        for prompt in await tokenizer.encode_completion(model, body):
            prompt_logprobs = len(prompt) - 1 if body.echo and with_logprobs else 0
            requests.append(model.make_request(prompt, limit, top, prompt_logprobs, n=body.n, **options))
        await model.compile_grammar(requests[0])  # all have the same grammar and stops
        detokenizer = model.detokenizer(requests[0])
        choices = [
            TextChoiceBuilder(index, request, detokenizer, with_logprobs, body.echo, prompt_only, body.return_token_ids)
            for index, (request, _) in enumerate(product(requests, range(body.n)))
        ]
        return await respond(http, stack, model, CompletionWriter(body, requests, choices), body.stream)

    return router


async def _prepare_chat(
    tokenizer: PromptTokenizer, model: ServedModel, body: ChatBody
) -> tuple[Request, list[ChatChoiceBuilder]]:
    """Whatever can be refused is refused here, before a stream has sent its status."""
    if body.top_logprobs and not body.logprobs:
        raise UserError("top_logprobs needs logprobs to be true.")
    schema = body.response_format.checked_schema()
    prompt, tools = await tokenizer.encode_chat(model, body, model.max_length)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    parallel_calls = body.allows_parallel_calls

    def write_grammar() -> str | None:
        forced = body.tool_choice.forced(tools)
        return reply_grammar(model, prompt, tools, schema=schema, forced_tools=forced, parallel_calls=parallel_calls)

    is_free = schema is None and body.tool_choice.mode != "required"
    grammar = None if is_free else await tokenizer.run(write_grammar)
    request = model.make_request(prompt, limit, body.top_logprobs, n=body.n, grammar=grammar, **body.sampling_options())
    await model.compile_grammar(request, schema)
    readers = [ReplyReader(model, request, tools, parallel_calls) for _ in range(body.n)]
    return request, [
        ChatChoiceBuilder(index, request, model.detokenizer(request), body.logprobs, reader, body.return_token_ids)
        for index, reader in enumerate(readers)
    ]


async def _cancel_on_disconnect(http: HttpRequest, work: Awaitable[Response]) -> Response:
    """Starlette watches for a disconnect only while it streams, and by then it has sent the status 200."""
    response = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(http.receive())  # the body has been read, so no other message can come
    try:
        await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return response.result() if response.done() else Response(status_code=499)  # "client closed request"
    finally:
        response.cancel()
        disconnect.cancel()
