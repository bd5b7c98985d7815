"""OpenAI's routes that list the models, and vLLM's two that load and unload adapters."""

import time
from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from graftwork.server.http import StrictBody, json_response
from graftwork.server.openai.backend import BackendOf, OpenAIBackend
from graftwork.server.openai.bodies import Json
from graftwork.server.service import ModelService

_STARTED = int(time.time())


class UnloadAdapterBody(StrictBody):
    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str = Field(min_length=1, max_length=4096)


def model_routes(backend_of: BackendOf) -> APIRouter:
    router = APIRouter()

    @router.get("/models")
    async def models(http: HttpRequest) -> Response:
        backend = backend_of(http)
        return json_response({"object": "list", "data": [_model_card(backend, name) for name in backend.model_names()]})

    @router.get("/models/{name:path}")
    async def describe(http: HttpRequest, name: str) -> Response:
        return json_response(_model_card(backend_of(http), name))

    return router


def adapter_routes(service: ModelService) -> APIRouter:
    router, catalog = APIRouter(), service.catalog

    @router.post("/load_lora_adapter")
    async def load(http: HttpRequest) -> Response:
        with service.queued_call():
            body = LoadAdapterBody.parse(await http.body())
            await catalog.load(body.lora_name, body.lora_path)
            return json_response(_model_card(service, body.lora_name))

    @router.post("/unload_lora_adapter")
    async def unload(http: HttpRequest) -> Response:
        catalog.unload(name := UnloadAdapterBody.parse(await http.body()).lora_name)
        return json_response({"id": name, "object": "model", "deleted": True})

    return router


def _model_card(backend: OpenAIBackend[Any], name: str) -> Json:
    model = backend.find(name)
    extras = {"parent": model.config.settings.model if model.resolve() else None, "max_model_len": model.max_length}
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "graftwork"} | extras
