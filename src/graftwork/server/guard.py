"""What every request passes before a route sees it: who may call, and how much they may send."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graftwork.server.metrics import Metrics
from graftwork.server.wire import Refusal, error_response

DOWNLOADS = "/api/v1/downloads/"  # these addresses are signed instead


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, body_mib: int, metrics: Metrics) -> None:
        self._app, self._key, self._body_mib, self._metrics = app, key, body_mib, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        statuses = []

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                statuses.append(message["status"])
                self._metrics.responses.labels(getattr(scope.get("route"), "path", "other"), message["status"]).inc()
            await send(message)

        async def replaying() -> Message:
            return unread.pop() if unread else await receive()

        try:
            headers = Headers(scope=scope)
            if scope["path"] != "/health" and not scope["path"].startswith(DOWNLOADS):
                self._check_caller(headers)
            unread: list[Message] = [{"type": "http.request", "body": await self._body(headers, receive)}]
            await self._app(scope, replaying, counting)
        except Exception as error:
            response = error_response(scope["path"], error)
            if not statuses:
                await response(scope, receive, counting)

    def _check_caller(self, headers: Headers) -> None:
        if self._key:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            sent = headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""
            if not any(hmac.compare_digest(each.encode(), self._key.encode()) for each in sent):
                raise Refusal(401, "The API key is missing or wrong.", "invalid_api_key")
            return
        # A web page can make its reader's browser call loopback, also under a name that it points there.
        host = f"//{headers.get('host', 'localhost')}"
        if not all(map(_names_loopback, (host, headers.get("origin", host)))):
            raise Refusal(403, "Without an API key, this server answers only calls to and from a loopback name.")

    async def _body(self, headers: Headers, receive: Receive) -> bytes:
        limit, body = self._body_mib * 2**20, bytearray()
        message: Message = {"more_body": True}
        declared = int(headers.get("content-length", 0))
        while max(declared, len(body)) <= limit:
            if not message.get("more_body"):
                return bytes(body)
            if (message := await receive())["type"] == "http.disconnect":
                raise Refusal(400, "The body was cut short.")
            body += message.get("body", b"")
        raise Refusal(413, f"The body is over this server's {self._body_mib} MiB (serve.max_body_mib).")


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False
