"""Lets coroutines sample, each at its own pace.

They run on rank 0, on an event loop with a thread of its own, which also runs while the model trains. The main thread
owns the engine. It hands their requests to every rank's sampler, and steps it.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from graftwork.config.sections.sampling import SamplingSettings
from graftwork.data.processor import TextProcessor
from graftwork.distributed import parallel_state
from graftwork.engine import Engine, ModelConfig, Request, Sample, Sampler, TokenOutput, blank_request

Result = TypeVar("Result")

_HEARTBEAT_SECONDS = 0.2  # the other ranks wait for rank 0 in a broadcast, which has a time-out
_SHARED_STEPS = 16  # that several ranks take between two exchanges, or that share one gathering of the weights


class _Orders(NamedTuple):
    """What every rank does before its sampler's next steps."""

    new: dict[int, Request]
    aborted: list[int]
    is_finished: bool


class SamplingLoop(AbstractContextManager["SamplingLoop"]):
    def __init__(self) -> None:
        self._world, self._request_ids = parallel_state.get_world_group(), count()
        self._inbox: SimpleQueue[tuple[int, Request | None] | None] = SimpleQueue()  # None only wakes the main thread
        self._listeners: dict[int, Callable[[TokenOutput], None]] = {}
        # Every rank keeps the samples of plain completions, by their request's id and their index, for `take_samples`.
        self._drawn: dict[int, dict[int, Sample]] = {}
        self._request_of_seed: dict[int, int] = {}
        self._idle: tuple[float, float | None] = 0.0, None  # the seconds so far, and since when it is idle now
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    # For the event loop's thread

    @property
    def idle_seconds(self) -> float:
        """A clock that runs only while the main thread is in `run` and has nothing to sample."""
        seconds, since = self._idle
        return seconds if since is None else seconds + time.perf_counter() - since

    def submit(
        self, request: Request, emit: Callable[[TokenOutput], None] | None = None
    ) -> list[asyncio.Future[Sample]]:
        """A future for each of the request's samples. Cancelling one aborts them all. `emit` gets every output."""
        request_id, futures = next(self._request_ids), [self._loop.create_future() for _ in range(request.n)]

        def receive(output: TokenOutput) -> None:
            if emit:
                emit(output)
            if output.sample and not futures[output.sample_index].done():
                futures[output.sample_index].set_result(output.sample)
                if all(future.done() for future in futures):
                    del self._listeners[request_id]

        def abort_if_cancelled(future: asyncio.Future[Sample]) -> None:
            if future.cancelled() and request_id in self._listeners:
                del self._listeners[request_id]
                self._inbox.put((request_id, None))
                for other in futures:
                    other.cancel()

        for future in futures:
            future.add_done_callback(abort_if_cancelled)
        self._listeners[request_id] = receive
        self._inbox.put((request_id, request))
        return futures

    async def sample(self, request: Request, emit: Callable[[TokenOutput], None] | None = None) -> list[Sample]:
        return await asyncio.gather(*self.submit(request, emit))

    # For the main thread of every rank

    def call(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """Runs work that does not sample. Every rank gets its result, or its `UserError` or `RunError`."""
        return self._world.run_on_rank0(lambda: self.call_here(work))

    def call_here(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """As `call`, but with no word to other ranks, which may have failed."""
        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def run(self, config: ModelConfig, work: Callable[[], Coroutine[Any, Any, Result]], sampler: Sampler) -> Result:
        """As `call`, while the sampler serves every coroutine. Requests of those that go on stay in the sampler."""
        result = self._start(work) if self._world.rank == 0 else Future()
        try:
            while not (orders := self._world.run_on_rank0(lambda: self._next_orders(result, sampler))).is_finished:
                for request_id, request in orders.new.items():
                    sampler.add_request(request_id, request)
                    if not config.settings.rl.has_episodes:
                        self._drawn[request_id], self._request_of_seed[request.seed] = {}, request_id
                for request_id in orders.aborted:
                    sampler.abort(request_id)
                outputs = sampler.step(_steps_at_once(config)) if sampler.busy else []
                for output in outputs:
                    if output.sample and output.request_id in self._drawn:
                        self._drawn[output.request_id][output.sample_index] = output.sample
                if outputs and self._world.rank == 0:
                    self._loop.call_soon_threadsafe(self._deliver, outputs)
            return self._world.run_on_rank0(result.result)
        finally:
            result.cancel()

    def take_samples(self, seed: int) -> list[Sample]:
        """Those of a finished request, in a run without episodes. Each rank has them from its own sampler."""
        drawn = self._drawn.pop(self._request_of_seed.pop(seed))
        return [drawn[index] for index in range(len(drawn))]

    def _start(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> Future[Result]:
        """Lets `work` and the tasks that it makes submit their first requests, so that those always share a batch."""

        async def pass_turns() -> None:
            for _ in range(3):
                await asyncio.sleep(0)

        result = asyncio.run_coroutine_threadsafe(work(), self._loop)
        result.add_done_callback(lambda _: self._inbox.put(None))
        self.call_here(pass_turns)
        return result

    def _next_orders(self, result: Future[Any], sampler: Sampler) -> _Orders:
        orders, messages = _Orders({}, [], is_finished=result.done()), []
        if orders.is_finished:
            return orders
        if not sampler.busy:
            self._idle = self.idle_seconds, time.perf_counter()
            try:
                with suppress(Empty):
                    messages.append(self._inbox.get(timeout=_HEARTBEAT_SECONDS))
            finally:
                self._idle = self.idle_seconds, None
        messages += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for request_id, request in filter(None, messages):
            if request:
                orders.new[request_id] = request
            elif not orders.new.pop(request_id, None):  # one that is left from the last step may have lost its adapter
                orders.aborted.append(request_id)
        return orders

    def _deliver(self, outputs: list[TokenOutput]) -> None:
        for output in outputs:
            if receive := self._listeners.get(output.request_id):
                receive(output)


@dataclass(frozen=True)
class Policy:
    """The weights that a group samples from, with the run's `sampling.*`."""

    loop: SamplingLoop
    config: ModelConfig
    processor: TextProcessor
    blank: Request  # with no prompt and no seed
    # By n and the token limit. Requests that share one are cheaper to send to the other ranks.
    _samplings: dict[tuple[int, int], SamplingSettings] = field(default_factory=dict)

    @classmethod
    def of(cls, engine: Engine, adapter: str, loop: SamplingLoop) -> "Policy":
        config, processor, has_turns = engine.config, engine.processor(adapter), engine.settings.rl.has_episodes
        return cls(
            loop,
            config,
            processor,
            blank_request(config, adapter, processor, {}, final_only=True, keep_cache=has_turns),
        )

    def request(self, prompt: list[int], seed: int, origin: str, n: int = 1) -> Request:
        limit = self.config.completion_limit(len(prompt), self.blank.sampling.max_new_tokens, origin)
        if (n, limit) not in self._samplings:
            self._samplings[n, limit] = self.blank.sampling.model_copy(update={"n": n, "max_new_tokens": limit})
        return replace(self.blank, prompt=prompt, seed=seed, sampling=self._samplings[n, limit])


def _steps_at_once(config: ModelConfig) -> float:
    """FSDP may gather all weights for each call of the sampler, and offloading starts to read them anew."""
    rl = config.settings.rl
    if (config.settings.parallel.fsdp and config.samples_unsharded) or config.offload:
        return _SHARED_STEPS if rl.has_episodes or rl.max_staleness else math.inf
    return _SHARED_STEPS if config.parallel_dims.world_size > 1 else 1
