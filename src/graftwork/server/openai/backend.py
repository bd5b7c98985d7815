"""What OpenAI's routes need of whatever samples for them: the server's `ModelService`, or an agent's episode in RL."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol, TypeVar

from fastapi import Request as HttpRequest

from graftwork.engine import Request, TokenOutput
from graftwork.server.openai.bodies import ChoicesBody
from graftwork.server.served_model import ServedModel

Model = TypeVar("Model", bound=ServedModel)


class OpenAIBackend(Protocol[Model]):
    def model_names(self) -> list[str]: ...

    def find(self, name: str) -> ServedModel:
        """The model of that name, to describe it."""

    def queued_call(self) -> AbstractContextManager[None]:
        """A call that generates is handled inside this context, from its body to the end of its response."""

    def model_for_call(self, body: ChoicesBody) -> Model:
        """The model that makes this call's prompts and requests."""

    def sample(
        self, model: Model, requests: Sequence[Request]
    ) -> AbstractAsyncContextManager[AsyncIterator[TokenOutput]]:
        """Yields the outputs, with an index into `requests` as their `request_id`. Leaving aborts the rest."""


BackendOf = Callable[[HttpRequest], OpenAIBackend[Any]]
