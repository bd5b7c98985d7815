"""Models, completions, and vLLM's two routes that load and unload adapters."""

import time
from collections.abc import AsyncIterator
from itertools import product

from fastapi import APIRouter, Depends, Request, Response

from graftwork.errors import UserError
from graftwork.server.openai.answer import Answer
from graftwork.server.openai.bodies import Chat, Completion, Load, Unload
from graftwork.server.openai.choices import ChatChoice, Json, TextChoice
from graftwork.server.openai.prompts import Prompts
from graftwork.server.service import Service
from graftwork.server.wire import json_response, parse

_COMPLETION_TOKENS = 16  # OpenAI's default


def openai_routes(service: Service) -> APIRouter:
    router, catalogue, orders, started = APIRouter(), service.catalogue, service.orders, int(time.time())
    prompts = Prompts(service.encoder, orders)

    async def queued() -> AsyncIterator[None]:
        with service.place_in_queue():
            yield

    def card(name: str) -> Json:
        own = {"parent": None if catalogue.is_base(name) else catalogue.base, "max_model_len": orders.max_length}
        return {"id": name, "object": "model", "created": started, "owned_by": "graftwork"} | own

    @router.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(card, catalogue.names()))})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        catalogue.find(name)
        return json_response(card(name))

    @router.post("/chat/completions", dependencies=[Depends(queued)])
    async def chat(request: Request) -> Response:
        body = parse(Chat, await request.body())
        weights = catalogue.find(body.model)
        if body.top_logprobs and not body.logprobs:
            raise UserError("top_logprobs needs logprobs to be true.")
        prompt, conversation = await prompts.of_chat(body)
        limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        order = body.order(orders, prompt, limit, body.top_logprobs)
        choices = [
            ChatChoice(index, order, orders.rules(order), body.logprobs, conversation.tools, body.parallel_tool_calls)
            for index in range(body.n)
        ]
        return Answer(body, [order], choices, service.sample(lambda: weights, [order]))

    @router.post("/completions", dependencies=[Depends(queued)])
    async def complete(request: Request) -> Response:
        body = parse(Completion, await request.body())
        weights, with_logprobs = catalogue.find(body.model), body.logprobs is not None
        echo_alone = body.echo and body.max_tokens == 0
        default = min(_COMPLETION_TOKENS, service.limits.max_new_tokens)
        limit = 1 if echo_alone else default if body.max_tokens is None else body.max_tokens
        made = [
            body.order(orders, each, limit, body.logprobs or 0, len(each) - 1 if body.echo and with_logprobs else 0)
            for each in await prompts.of_completion(body)
        ]
        choices = [
            TextChoice(index, order, orders.rules(order), with_logprobs, body.echo, echo_alone)
            for index, (order, _) in enumerate(product(made, range(body.n)))
        ]
        return Answer(body, made, choices, service.sample(lambda: weights, made))

    @router.post("/load_lora_adapter", dependencies=[Depends(queued)])
    async def load(request: Request) -> Response:
        body = parse(Load, await request.body())
        await catalogue.load(body.lora_name, body.lora_path)
        return json_response(card(body.lora_name))

    @router.post("/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        catalogue.unload(name := parse(Unload, await request.body()).lora_name)
        return json_response({"id": name, "object": "model", "deleted": True})

    return router
