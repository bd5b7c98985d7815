"""Holds the function of `rl.agent` inside a worker process, and points its OpenAI clients at each episode's address."""

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from graftwork.trainers.rewards.values import as_reward_value
from graftwork.trainers.user_code.calls import awaited, load_callable, passing_named_arguments, seed_generators

MODEL_NAME = "policy"  # it has no slash, before which several frameworks expect a provider


class Credentials(NamedTuple):
    base_url: str
    api_key: str


class AgentHost:
    """The file is imported with `outside_episodes` in the environment, which the endpoint refuses."""

    def __init__(self, spec: str, columns: Sequence[str], outside_episodes: Credentials) -> None:
        self._what = f"rl.agent={spec}"
        self.own_port = urlsplit(outside_episodes.base_url).port
        _keep_traffic_local()
        _export(outside_episodes)
        offered = {*columns, *Credentials._fields, "model", "prompt"}
        self._function = passing_named_arguments(self._what, load_callable("rl.agent", spec), offered)
        self._shared_clients = _clients_for(outside_episodes)
        _warm_up(outside_episodes)

    def play(self, credentials: Credentials, row: dict[str, Any], origin: str, seed: int) -> float | None:
        _export(credentials)
        for client in self._shared_clients:
            client.base_url, client.api_key = f"{credentials.base_url}/", credentials.api_key
        seed_generators(seed)
        reward = awaited(self._function(**row | credentials._asdict() | {"model": MODEL_NAME}))
        return as_reward_value(reward, f"{origin}: {self._what}")


def _export(credentials: Credentials) -> None:
    """LangChain, LiteLLM and LlamaIndex read the address under its older name."""
    os.environ |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), credentials.base_url)
    os.environ["OPENAI_API_KEY"] = credentials.api_key


def _keep_traffic_local() -> None:
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        os.environ |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},127.0.0.1" if exempt else "127.0.0.1")
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # it would send every episode to OpenAI


def _clients_for(credentials: Credentials) -> list[Any]:
    """The clients that the import has built from the environment. The `openai` module is such a client too."""
    if not (openai := sys.modules.get("openai")):
        return []
    # `isinstance` would ask each object for its class, which makes a lazy proxy load.
    clients = [found for found in gc.get_objects() if issubclass(type(found), (openai.OpenAI, openai.AsyncOpenAI))]
    return [
        client
        for client in (*clients, openai)
        if str(client.base_url or credentials.base_url).startswith(credentials.base_url)
    ]


def _warm_up(credentials: Credentials) -> None:
    """The openai package imports much on first use. Done here, that is paid once, and the forked workers share it."""
    if openai := sys.modules.get("openai"):
        with suppress(Exception), openai.OpenAI(**credentials._asdict()) as client:
            _ = client.chat.completions, client.completions, client.responses
