"""OpenEnv's wire protocol: a schema over HTTP, and a session of JSON messages over one WebSocket."""

import ipaddress
import json
from contextlib import ExitStack, suppress
from http.client import HTTPException
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

from graftwork.errors import RunError, UserError, error_summary
from graftwork.trainers.environments.protocol import Json

_IS_SECURE = {"http": False, "ws": False, "https": True, "wss": True}
_MOST_BYTES = 2**26  # of one message
_SCHEMA_SECONDS = 30
_CLOSE_SECONDS = 2


class OpenEnvError(RunError):
    """The server's own report of a failure."""

    def __init__(self, details: Json) -> None:
        super().__init__(f"The server answered {details.get('code')}: {details.get('message')}")
        self.code, self.details = details.get("code"), details


class OpenEnvServer:
    def __init__(self, what: str, url: str) -> None:
        self._what = what
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_valid = parts.scheme in _IS_SECURE and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError(f"{what} should give the server's address, as in openenv:http://localhost:8000.")
        if parts.username is not None or parts.query:
            raise UserError("The address in rl.environment has a user name or a query, which is not supported.")
        suffix = "s" * _IS_SECURE[parts.scheme]
        base = parts.netloc + parts.path.rstrip("/").removesuffix("/ws")
        self.schema_url, self.socket_url = f"http{suffix}://{base}/schema", f"ws{suffix}://{base}/ws"
        self.uses_proxies = not _is_loopback(parts.hostname or "")  # to a proxy, loopback is its own machine

    def action_schema(self) -> Json:
        opener = build_opener(ProxyHandler(None if self.uses_proxies else {}))
        try:
            with opener.open(self.schema_url, timeout=_SCHEMA_SECONDS) as response:
                body = response.read(_MOST_BYTES)
        except (OSError, HTTPException, UnicodeError) as error:
            reason = error_summary(error).removeprefix("<urlopen error ").removesuffix(">")
            raise UserError(
                f"{self._what}: GET {self.schema_url} failed ({reason}). Start the server, and check its address."
            ) from None
        with suppress(ValueError, LookupError, TypeError):
            return dict(json.loads(body)["action"])
        raise UserError(f"{self._what}: {self.schema_url} describes no action, so this is not an OpenEnv server.")


class OpenEnvSession:
    """The server keeps an instance of its environment for as long as this connection is open."""

    def __init__(self, server: OpenEnvServer, timeout: float) -> None:
        from websockets.sync.client import connect

        self._stack = ExitStack()
        # A server that is busy with a step may answer no ping, and rl.timeout bounds every call already.
        connection = connect(
            server.socket_url,
            proxy=True if server.uses_proxies else None,
            open_timeout=timeout,
            ping_interval=None,
            close_timeout=_CLOSE_SECONDS,
            max_size=_MOST_BYTES,
        )
        self._socket = self._stack.enter_context(connection)

    def request(self, kind: str, data: Json) -> Json:
        """Sends a reset or a step, and returns its `observation`, `reward` and `done`."""
        from websockets.exceptions import ConnectionClosed

        with suppress(ConnectionClosed):  # a server that turns a session away sends its reason and closes at once
            self._socket.send(json.dumps({"type": kind, "data": data}))
        match json.loads(self._socket.recv()):
            case {"type": "observation", "data": {"observation": dict()} as result}:
                return dict(result)
            case {"type": "error", "data": dict(details)}:
                raise OpenEnvError(details)
            case other:
                raise RunError(f"The server answered a {kind} with {other!r:.200}, which is no observation.")

    def close(self) -> None:
        """Waits for the server to close its end, which it does once it has room for another session."""
        from websockets.exceptions import ConnectionClosed

        with self._stack, suppress(ConnectionClosed, TimeoutError):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(_CLOSE_SECONDS)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"
