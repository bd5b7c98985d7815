"""The loopback HTTP server through which agents reach the policy. Each episode has an address and a key of its own."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count

import uvicorn
from fastapi import Request as HttpRequest
from starlette.datastructures import Headers

from graftwork.server.http import ApiError, guarded_app, has_key
from graftwork.server.openai.prompts import PromptTokenizer
from graftwork.server.openai.routes import openai_routes
from graftwork.trainers.rollouts.agent_calls import AgentEpisode
from graftwork.trainers.rollouts.agent_relay import loopback_listener
from graftwork.trainers.user_code.agent import Credentials

_PREFIX = "/episodes/{episode}/v1"
_MAX_BODY_MIB = 64
_REFUSAL = (
    "This address and key are not those of a running episode. Each episode has its own, so build the client inside "
    "the agent's function, from base_url and api_key or from the environment, and do not keep it for the next."
)


class AgentEndpoint:
    """It is served on the event loop that makes it. Chat templates that print the time are given `now`."""

    def __init__(self, now: datetime) -> None:
        listener = loopback_listener()
        self.port: int = listener.getsockname()[1]
        self._running: dict[str, tuple[str, AgentEpisode]] = {}  # each episode with its key, by its name in the address
        self._numbers, self._tokenizer = count(1), PromptTokenizer(now)
        app = guarded_app(self._check_caller, _MAX_BODY_MIB)
        app.include_router(openai_routes(self._episode_of, self._tokenizer), prefix=_PREFIX)
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="critical",
            ws="none",
            lifespan="off",
            # Agents seldom close their clients, and one that is shared may outlive the event loop of its connections.
            headers=[("connection", "close")],
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def close(self) -> None:
        self._server.should_exit = True
        await self._serving
        self._tokenizer.close()

    def outside_episodes(self, port: int) -> Credentials:
        return self._credentials("none", port)

    @contextmanager
    def open(self, episode: AgentEpisode, port: int) -> Iterator[Credentials]:
        """`port` is the endpoint's own, or that of a relay to it."""
        credentials = self._credentials(name := str(next(self._numbers)), port)
        self._running[name] = credentials.api_key, episode
        try:
            yield credentials
        finally:
            del self._running[name]
            episode.end()

    def _credentials(self, name: str, port: int) -> Credentials:
        return Credentials(f"http://127.0.0.1:{port}{_PREFIX.format(episode=name)}", f"sk-{secrets.token_hex(24)}")

    def _check_caller(self, path: str, headers: Headers) -> None:
        self._find(path, headers)

    def _episode_of(self, http: HttpRequest) -> AgentEpisode:
        return self._find(http.scope["path"], http.headers)

    def _find(self, path: str, headers: Headers) -> AgentEpisode:
        found = self._running.get(path.removeprefix("/episodes/").partition("/")[0])
        if not (found and has_key(headers, found[0])):
            raise ApiError(401, _REFUSAL, "invalid_api_key")
        return found[1]
