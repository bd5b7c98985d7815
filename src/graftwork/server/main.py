"""Starts the server, and stops it on a signal. Whatever can be refused is checked before any weights load."""

import asyncio
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from graftwork.config.sections.serve import ServeSettings
from graftwork.config.settings import Settings
from graftwork.distributed import parallel_state
from graftwork.engine import AdapterConfig, Engine, ModelConfig, ServerSizer, summarize
from graftwork.errors import RunError, UserError
from graftwork.files import raise_open_file_limit, user_path
from graftwork.server.bases import frozen_bases
from graftwork.server.engine_loop import EngineExecutor
from graftwork.server.engine_settings import fit_lora_defaults, serving_settings
from graftwork.server.http import check_client, guarded_app, is_loopback, json_response
from graftwork.server.initial_adapters import InitialAdapters, list_adapters, open_base_for
from graftwork.server.openai.models import adapter_routes
from graftwork.server.openai.prompts import PromptTokenizer
from graftwork.server.openai.routes import openai_routes
from graftwork.server.openai.tokenize import tokenizer_routes
from graftwork.server.service import ModelService
from graftwork.server.store import CheckpointStore
from graftwork.server.tinker.checkpoints import checkpoint_routes
from graftwork.server.tinker.sampling_routes import sampling_routes
from graftwork.server.tinker.service_routes import session_routes
from graftwork.server.tinker.sessions import SessionRegistry
from graftwork.server.tinker.training_routes import training_routes

log = logging.getLogger(__name__)

_KEY_VARIABLE = "GRAFTWORK_API_KEY"
_GRACE_SECONDS = 5  # after a signal, open requests get this long to finish, and then so do Tinker's pending calls


def run_server(given: Settings) -> None:
    settings, world = serving_settings(given), parallel_state.get_world_group()
    key, listed = _api_key(settings.serve), list_adapters(given)
    source = open_base_for(given, listed)
    settings = fit_lora_defaults(settings, given, source)
    config = ModelConfig(settings, source=source)
    config.adapter = AdapterConfig(settings, config.schema, trainable=False)  # empty, since clients bring their own
    initial = InitialAdapters(listed, config)
    configs = [config, *frozen_bases(settings)]
    with ExitStack() as stack:
        listener: socket.socket
        store: CheckpointStore

        def claim_port_and_folder() -> None:
            nonlocal listener, store
            # Every queued call holds a socket, and so does every call that is told to try again.
            raise_open_file_limit(2 * settings.serve.max_queue, f"serve.max_queue={settings.serve.max_queue}")
            listener = stack.enter_context(_listen(settings.serve))
            store = stack.enter_context(CheckpointStore.claim(_state_folder(settings)))
            config.file_pool = store.scratch / "shared"

        world.run_on_rank0(claim_port_and_folder)
        sizer, *frozen_sizers = _check_bases(configs)
        engine = Engine(sizer)
        world.run_on_rank0(lambda: store.bind_to_model(settings.model, engine.fingerprint))
        initial_models = initial.move_to(engine)
        executor = EngineExecutor(engine, *map(Engine, frozen_sizers))
        if world.rank:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)  # rank 0 says when to stop
            executor.follow()
            return
        service = ModelService(store, executor)
        service.catalog.loaded = {name: service.adapters.register(adapter) for name, adapter in initial_models.items()}
        service.catalog.second_names = {adapter.alias for adapter in listed if adapter.alias}
        _serve(service, key, listener)
        executor.stop_followers()


def _check_bases(configs: list[ModelConfig]) -> list[ServerSizer]:
    """Divides the memory, and then opens every checkpoint, so that no base loads if a later one cannot."""
    for config in configs:
        for name, value in summarize(config).items():
            if name in ("Model", "Compute", "Layout"):
                log.info("%s: %s", name, value)
    sizers = ServerSizer.for_bases(configs)
    for config in configs:
        _ = config.base
    return sizers


def _serve(service: ModelService, key: str | None, listener: socket.socket) -> None:
    config = uvicorn.Config(
        _build_app(service, key),
        log_level="critical",
        ws="none",
        timeout_keep_alive=120,  # longer than clients keep a connection, so that none is closed as they reuse it
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server, loop = uvicorn.Server(config), service.engine.http_loop
    thread = threading.Thread(target=loop.run_until_complete, args=[server.serve([listener])], daemon=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    thread.start()
    host, port = listener.getsockname()[:2]
    print(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", flush=True)
    service.engine.run(thread.is_alive)
    if not server.should_exit:
        raise RunError("The HTTP server has stopped.")


def _build_app(service: ModelService, key: str | None) -> FastAPI:
    sessions = SessionRegistry(service)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(sessions.sweep_forever())
        yield
        sweeper.cancel()
        await sessions.futures.close(_GRACE_SECONDS)

    app = guarded_app(partial(check_client, key), service.limits.max_body_mib, service.metrics, lifespan=lifespan)
    app.include_router(openai_routes(lambda _: service, PromptTokenizer()), prefix="/v1")
    app.include_router(adapter_routes(service), prefix="/v1")
    tokenizer = tokenizer_routes(service)
    for prefix in ("", "/v1"):  # vLLM has them at the root, and some clients append them to their base URL
        app.include_router(tokenizer, prefix=prefix)
    for routes in (session_routes, training_routes, sampling_routes, checkpoint_routes):
        app.include_router(routes(service, sessions), prefix="/api/v1")

    @app.get("/health")
    @app.get("/api/v1/healthz")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _state_folder(settings: Settings) -> Path:
    default = re.sub(r"[^\w.]+", "-", f"{Path(settings.model).name}-serve").strip("-.")
    return user_path(settings.output) if settings.output else Path("runs", default)


def _api_key(serve: ServeSettings) -> str | None:
    key = serve.api_key or os.environ.get(_KEY_VARIABLE) or None
    if key is None and not is_loopback(serve.host):
        remedy = f"Set {_KEY_VARIABLE} or serve.api_key."
        raise UserError(f"serve.host={serve.host} is not loopback, and needs a key. {remedy}")
    if key and not re.fullmatch(r"[!-~]+", key):
        raise UserError("The API key should be printable ASCII with no spaces, as HTTP headers carry it.")
    if key and not key.startswith("tml-"):
        log.warning("The Tinker SDK sends only keys that start with tml-, and this one does not.")
    return key


def _listen(serve: ServeSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in serve.host else socket.AF_INET
    try:
        return socket.create_server((serve.host, serve.port), family=family)
    except (OSError, TypeError) as error:
        message = f"Cannot listen on {serve.host}, port {serve.port} ({error}). Change serve.host or serve.port."
        raise UserError(message) from None
