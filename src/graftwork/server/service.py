"""What the routes of both APIs share: the bases, the adapters, and the checkpoints."""

from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace

from graftwork.engine import Request, TokenOutput
from graftwork.server.adapters import AdapterCache, AdapterResolver, ModelCatalog
from graftwork.server.admission import CallLimiter
from graftwork.server.engine_loop import EngineExecutor, EngineLoop
from graftwork.server.http import BODY_BYTES, ServerMetrics
from graftwork.server.openai.bodies import ChoicesBody
from graftwork.server.served_model import ServedModel
from graftwork.server.store import CheckpointStore
from graftwork.server.streams import Emit, buffered_outputs

_LEAST_CALLS_PER_SAMPLER = 512


class ModelService:
    def __init__(self, store: CheckpointStore, executor: EngineExecutor) -> None:
        config = executor.configs[0]
        self._config, self.settings, self.limits = config, config.settings, config.settings.serve
        self.bases = {base.settings.model: ServedModel(base, lambda: None) for base in executor.configs}
        self.base = self.bases[self.settings.model]  # the one that has adapters, and trains
        self.store, self.metrics = store, ServerMetrics()
        self.engine = EngineLoop(executor, self.metrics)
        self.adapters = AdapterCache(self.engine, self.limits.max_adapters, store.scratch)
        self.catalog = ModelCatalog(config, list(self.bases), store, self.adapters, self.engine)
        self._calls = CallLimiter(self.limits)
        self.metrics.queued_calls.set_function(lambda: self._calls.num_calls)
        self.metrics.adapters.set_function(lambda: len(self.adapters))

    @property
    def max_calls_per_sampler(self) -> int:
        """How many calls a sampling client of Tinker's SDK is told to send at once. It holds back the rest itself.

        That is enough to fill the batch twice, and few enough for three such clients to meet no 429.
        """
        batch = self.settings.sampling.max_batch * self._config.parallel_dims.dp_cp
        return max(1, min(max(2 * batch, _LEAST_CALLS_PER_SAMPLER), self.limits.max_queue // 4))

    def model_names(self) -> list[str]:
        return self.catalog.names()

    def find(self, name: str) -> ServedModel:
        if self.catalog.is_base(name):
            return self.find_base(name)
        adapter = self.catalog.find(name)
        return self.model_for(lambda: adapter)

    def find_base(self, name: str) -> ServedModel:
        return self.bases[self.catalog.base_name(name)]

    def model_for_call(self, body: ChoicesBody) -> ServedModel:
        return self.find(body.model)

    def model_for(self, resolve: AdapterResolver) -> ServedModel:
        return ServedModel(self._config, resolve)

    def queued_call(self, client: Hashable = None) -> AbstractContextManager[None]:
        """Counts the call that is being handled against the queue's limits, for as long as the context lasts."""
        return self._calls.hold(client, BODY_BYTES.get())

    def sample(
        self, model: ServedModel, requests: Sequence[Request], client: Hashable = None
    ) -> AbstractAsyncContextManager[AsyncIterator[TokenOutput]]:
        """Yields the requests' outputs as an iterator. Leaving the context aborts whatever is unfinished.

        Outputs are buffered, so a client that reads slowly does not keep its adapter in memory. Requests wait
        behind those of the same `client` and adapter, and take turns with all others.
        """

        async def produce(emit: Emit) -> None:
            async with self.adapters.acquire(model.resolve) as name:
                named = [replace(request, adapter=name) for request in requests]
                await self.engine.sample(model.config.settings.model, client, named, emit)

        return buffered_outputs(produce)
