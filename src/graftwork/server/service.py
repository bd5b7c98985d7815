"""What the routes of both APIs share: the engine, its adapters, the checkpoints, and the limits on a request."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from graftwork.config.sections.sampling import SamplingSettings
from graftwork.data.processor import TextProcessor
from graftwork.engine import BASE_ADAPTER, Detokenizer, ModelConfig, Request, TokenOutput
from graftwork.errors import UserError
from graftwork.server.adapters import AdapterCache, AdapterResolver, FrozenAdapter, ModelCatalog
from graftwork.server.engine_loop import EngineExecutor, EngineLoop
from graftwork.server.http import ApiError, ServerMetrics
from graftwork.server.store import CheckpointStore

_MAX_TOP_LOGPROBS, _MAX_STOPS, _MAX_STOP_LENGTH = 20, 64, 256
_MIN_TEMPERATURE = 1e-4  # below it, sampling is greedy


class ModelService:
    def __init__(self, config: ModelConfig, store: CheckpointStore, executor: EngineExecutor) -> None:
        self._config, self.settings, self.limits = config, config.settings, config.settings.serve
        self.max_length = min(self.limits.max_length, config.context_length)
        self.store, self.metrics = store, ServerMetrics()
        self.engine = EngineLoop(executor, config, self.metrics)
        self.adapters = AdapterCache(self.engine, self.limits.max_adapters, store.scratch)
        self.catalog = ModelCatalog(config, store, self.adapters, self.engine)
        self._num_queued = 0
        self.metrics.queued_calls.set_function(lambda: self._num_queued)
        self.metrics.adapters.set_function(lambda: len(self.adapters))

    @contextmanager
    def queued_call(self) -> Iterator[None]:
        """Counts a call against `serve.max_queue` for as long as it lasts."""
        if self._num_queued >= self.limits.max_queue:
            message = f"{self._num_queued} calls are queued (serve.max_queue). Try again later."
            raise ApiError(429, message, "queue_full")
        self._num_queued += 1
        try:
            yield
        finally:
            self._num_queued -= 1

    @asynccontextmanager
    async def sample(
        self, resolve: AdapterResolver, requests: Sequence[Request]
    ) -> AsyncIterator[AsyncIterator[TokenOutput]]:
        """Yields the requests' outputs as an iterator. Leaving the context aborts whatever is unfinished.

        Outputs are buffered, so a client that reads slowly does not keep its adapter in memory.
        """
        buffer: asyncio.Queue[TokenOutput | None] = asyncio.Queue()

        async def produce() -> None:
            async with self.adapters.acquire(resolve) as name:
                await self.engine.sample([replace(request, adapter=name) for request in requests], buffer.put_nowait)

        async def outputs() -> AsyncIterator[TokenOutput]:
            while output := await buffer.get():
                yield output
            producer.result()

        producer = asyncio.create_task(produce())
        producer.add_done_callback(lambda _: buffer.put_nowait(None))
        try:
            yield outputs()
        finally:
            producer.cancel()
            await asyncio.gather(producer, return_exceptions=True)

    def processor(self, adapter: FrozenAdapter | None) -> TextProcessor:
        """The tokenizer, chat template and stop tokens of an adapter, or of the base."""
        return adapter.processor if adapter else self._config.processor

    def make_request(
        self,
        processor: TextProcessor,
        prompt: list[int],
        max_tokens: int | None,
        top_logprobs: int,
        prompt_logprobs: int = 0,
        *,
        n: int,
        temperature: float,
        top_p: float,
        top_k: int,
        stop: str | Sequence[str | int] | None,
        ignore_eos: bool,
        seed: int | None,
    ) -> Request:
        """Checks either API's sampling options against the server's limits. `sample` fills in the adapter."""
        if not prompt:
            raise UserError("The prompt is empty.")
        max_new_tokens = self._max_new_tokens(len(prompt), max_tokens)
        self.check_token_ids(min(prompt), max(prompt), "The prompt")
        self.check_num_samples(n)
        if temperature < 0 or not 0 <= top_p <= 1 or top_k < -1:
            raise UserError("temperature should be at least 0, top_p from 0 to 1, and top_k at least -1.")
        if not 0 <= top_logprobs <= _MAX_TOP_LOGPROBS:
            raise UserError(f"A position reports at most {_MAX_TOP_LOGPROBS} top logprobs, not {top_logprobs}.")
        stops = [stop] if isinstance(stop, str) else stop or ()
        texts = tuple(entry for entry in stops if isinstance(entry, str))
        ids = {entry for entry in stops if isinstance(entry, int)}
        if len(stops) > _MAX_STOPS or not all(0 < len(text) <= _MAX_STOP_LENGTH for text in texts):
            raise UserError(f"stop takes at most {_MAX_STOPS} entries, each of 1 to {_MAX_STOP_LENGTH} characters.")
        self.check_token_ids(min(ids, default=0), max(ids, default=0), "stop")
        sampling = SamplingSettings(
            n=n,
            max_new_tokens=max_new_tokens,
            stop=texts,
            temperature=temperature if temperature >= _MIN_TEMPERATURE else 0,
            top_p=top_p or 1,
            top_k=min(max(top_k, 0), self._config.vocab_size) if top_p else 1,
        )
        stop_ids = frozenset(ids if ignore_eos else ids | processor.stop_ids)
        seed = secrets.randbits(63) if seed is None else seed
        request = Request(prompt, sampling, stop_ids, seed, BASE_ADAPTER, top_logprobs, prompt_logprobs)
        self.detokenizer(processor, request)  # refuses stop strings if the model has no tokenizer
        return request

    def detokenizer(self, processor: TextProcessor, request: Request) -> Detokenizer:
        return Detokenizer(processor.optional_tokenizer, request.stop_ids, request.sampling.stop)

    def check_length(self, length: int, what: str) -> None:
        if length > self.max_length:
            allowed = f"this server allows {self.max_length:,} (the model's context, or serve.max_length)"
            raise ApiError(400, f"{what} has {length:,} tokens, and {allowed}.", "context_length_exceeded")

    def check_token_ids(self, lowest: int, highest: int, what: str) -> None:
        size = self._config.vocab_size
        if lowest < 0 or highest >= size:
            raise UserError(f"{what} has token {lowest if lowest < 0 else highest}; the vocabulary has {size} ids.")

    def check_num_samples(self, count: int) -> None:
        if not 0 < count <= self.limits.max_n:
            raise UserError(f"A request may ask for 1 to {self.limits.max_n} samples (serve.max_n), not {count}.")

    def _max_new_tokens(self, prompt_length: int, asked: int | None) -> int:
        allowed = self.limits.max_new_tokens
        if asked is not None and not 0 < asked <= allowed:
            raise UserError(f"max_tokens is {asked}, and this server allows 1 to {allowed} (serve.max_new_tokens).")
        self.check_length(prompt_length + (asked or 1), f"The prompt of {prompt_length:,} with its answer")
        room = min(allowed, self.max_length - prompt_length, self._config.cache_room(prompt_length))
        return self._config.completion_limit(prompt_length, asked or max(1, room), "The request")
