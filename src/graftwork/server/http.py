"""What both APIs share over HTTP: body parsing, errors, Prometheus metrics, and the checks on every caller."""

import hmac
import ipaddress
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self
from urllib.parse import urlsplit

from fastapi import FastAPI, Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graftwork.errors import RunError, UserError

log = logging.getLogger(__name__)

DOWNLOADS = "/api/v1/downloads/"  # these URLs are signed, and need no API key
BODY_BYTES: ContextVar[int] = ContextVar("body_bytes", default=0)  # of the request that is being handled

CallerCheck = Callable[[str, Headers], None]  # given a request's path and headers, raises if it may not be made


class ApiError(UserError):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class StrictBody(BaseModel):
    """A JSON body that refuses undeclared fields, so that no option is silently ignored."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field, reason = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                raise UserError(f"{field:.200} is not supported by this server. Leave it out.") from None
            raise UserError(f"{field or 'The body':.200}: {reason:.300}.") from None


class LenientBody(StrictBody):
    """The body of a bookkeeping call, in which an unknown field cannot change a result."""

    model_config = ConfigDict(extra="ignore")


def json_response(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def as_api_error(error: Exception) -> ApiError:
    """An unexpected exception goes to the server's log, and the client learns only its type."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError | RunError):
        return ApiError(400 if isinstance(error, UserError) else 500, str(error))
    log.error("A call failed.", exc_info=error)
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has more.")


def openai_error(error: ApiError) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    kind = kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def error_response(path: str, error: Exception) -> Response:
    error = as_api_error(error)
    return json_response({"detail": str(error)} if path.startswith("/api/") else openai_error(error), error.status)


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="graftwork", registry=self.registry)
        gauge = partial(Gauge, namespace="graftwork", registry=self.registry)
        histogram = partial(Histogram, namespace="graftwork", registry=self.registry, buckets=(1, 2, 4, 8, 16, 32))

        self.responses = counter("responses", "HTTP responses", ["route", "status"])
        self.tokens = counter("tokens", "Prompt, cached, sampled, scored, trained and replayed tokens", ["kind"])
        self.busy_seconds = counter("busy_seconds", "Time spent running the model", ["work"])
        self.base_busy_seconds = counter("base_busy_seconds", "Time spent running each base", ["base"])
        self.queued_calls = gauge("queued_calls", "Calls that are waiting or running")
        self.adapters = gauge("adapters", "Adapters in memory")
        self.sessions = gauge("sessions", "Open Tinker sessions")
        self.cached_tokens = gauge("cached_tokens", "Slots of the KV caches that running requests hold")
        self.batch_adapters = histogram("batch_adapters", "Adapters in one batch", ["work"])


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def has_key(headers: Headers, expected: str) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""
    return any(hmac.compare_digest(key.encode(), expected.encode()) for key in keys)


def check_client(key: str | None, path: str, headers: Headers) -> None:
    """The server's `CallerCheck`, with its API key if it has one."""
    if path == "/health" or path.startswith(DOWNLOADS):
        return
    if key:
        if not has_key(headers, key):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        return
    # Any web page can make a browser call loopback, directly or by DNS rebinding.
    host = f"//{headers.get('host', 'localhost')}"
    with suppress(ValueError):
        if all(is_loopback(urlsplit(url).hostname) for url in (host, headers.get("origin", host))):
            return
    raise ApiError(403, "Without an API key, this server answers only calls to and from a loopback name.")


def guarded_app(
    check_caller: CallerCheck, max_body_mib: int, metrics: ServerMetrics | None = None, **options: Any
) -> FastAPI:
    """An app with no routes yet, whose every error is an API's error response. `options` are FastAPI's."""

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"This server has no route {request.method} {request.url.path:.200}.")
        return error_response(request.url.path, error)

    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: refuse, UserError: refuse}, **options)
    app.add_middleware(GuardMiddleware, check_caller, max_body_mib, metrics)
    return app


class GuardMiddleware:
    """Checks the caller and the body's size, counts responses, and turns any exception into an error response."""

    def __init__(self, app: ASGIApp, check: CallerCheck, max_body_mib: int, metrics: ServerMetrics | None) -> None:
        self._app, self._check_caller, self._max_body_mib, self._metrics = app, check, max_body_mib, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        response_started = False

        async def send_and_count(message: Message) -> None:
            nonlocal response_started
            if message["type"] == "http.response.start":
                response_started = True
                if self._metrics:
                    route = getattr(scope.get("route"), "path", "other")
                    self._metrics.responses.labels(route, message["status"]).inc()
            await send(message)

        async def receive_buffered() -> Message:
            return buffered.pop() if buffered else await receive()

        try:
            headers = Headers(scope=scope)
            self._check_caller(scope["path"], headers)
            buffered: list[Message] = [{"type": "http.request", "body": await self._read_body(headers, receive)}]
            BODY_BYTES.set(len(buffered[0]["body"]))
            await self._app(scope, receive_buffered, send_and_count)
        except Exception as error:
            response = error_response(scope["path"], error)
            if not response_started:
                await response(scope, receive, send_and_count)

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        body, declared = bytearray(), int(headers.get("content-length", 0))
        message: Message = {"more_body": True}
        while max(declared, len(body)) <= self._max_body_mib * 2**20:
            if not message.get("more_body"):
                return bytes(body)
            if (message := await receive())["type"] == "http.disconnect":
                raise ApiError(400, "The body was cut short.")
            body += message.get("body", b"")
        raise ApiError(413, f"The body is over this server's {self._max_body_mib} MiB (serve.max_body_mib).")
