"""The engine's thread, which takes turns among training batches and the sampling steps of each base."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count
from queue import Empty, SimpleQueue
from typing import Concatenate, ParamSpec, TypeVar

from graftwork.distributed import parallel_state
from graftwork.engine import Engine, ExampleResult, MixedExample, ModelConfig, Request, TokenOutput
from graftwork.errors import NotFiniteError, RunError, UserError
from graftwork.server.admission import FairQueue
from graftwork.server.http import ServerMetrics

Params = ParamSpec("Params")
Result = TypeVar("Result")
EngineCall = Callable[Concatenate[Engine, Params], Result]  # a method of `Engine`, or a module-level function

_IDLE_SECONDS = 0.2
_BATCH_WAIT = 0.3  # how long a training batch waits for recent clients, as a fraction of the last batch's time


class EngineExecutor:
    """Runs a call on every rank. Rank 0 serves HTTP and broadcasts the call, and the other ranks repeat it.

    There is an engine for each base, and the first is the one that trains.
    """

    def __init__(self, *engines: Engine) -> None:
        self._engines, self._world = engines, parallel_state.get_world_group()
        self.configs = [engine.config for engine in engines]
        # After any other error, ranks might be waiting in different collectives, so the server has to stop.
        self.recoverable_errors = (Exception,) if self._world.size == 1 else (UserError, RunError)

    def run(self, function: EngineCall[Params, Result], *args: Params.args, **kwargs: Params.kwargs) -> Result:
        return self.run_on(0, function, *args, **kwargs)

    def run_on(
        self, base: int, function: EngineCall[Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        self._world.run_on_rank0(lambda: (base, function, args, kwargs))
        return function(self._engines[base], *args, **kwargs)

    def send_heartbeat(self) -> None:
        """Keeps the other ranks of an idle server from timing out in their broadcast."""
        self._world.run_on_rank0(lambda: "heartbeat")

    def stop_followers(self) -> None:
        self._world.run_on_rank0(lambda: "stop")

    def follow(self) -> None:
        """The main loop of every rank but 0."""
        while (message := self._world.run_on_rank0(object)) != "stop":
            if isinstance(message, tuple):
                base, function, args, kwargs = message
                with suppress(*self.recoverable_errors):  # rank 0 gets the same error, and reports it
                    function(self._engines[base], *args, **kwargs)


def step_sampler(engine: Engine, new: Mapping[int, Request], aborted: list[int]) -> tuple[list[TokenOutput], bool, int]:
    sampler = engine.sampler
    for request_id in aborted:
        sampler.abort(request_id)
    for request_id, request in new.items():
        sampler.add_request(request_id, request)
    return sampler.step(), sampler.busy, sampler.num_cached_tokens


@dataclass(eq=False)
class QueuedRequest:
    request: Request
    deliveries: "asyncio.Queue[Delivery]"  # which only the HTTP thread touches
    client: Hashable = None  # with the request's adapter, this says whose turn it waits for
    is_aborted: bool = False  # set by the HTTP thread
    num_finished: int = 0
    num_generated: Counter[int] = field(default_factory=Counter)  # tokens by sample index, since the last restart
    num_delivered: Counter[int] = field(default_factory=Counter)


Delivery = tuple[QueuedRequest, TokenOutput | Exception]


class SamplingQueue:
    """Feeds requests to one base's sampler, and pairs each output with its request.

    Logits that are not finite fail a whole batch. Its requests then restart, one adapter at a time, so that only those
    of the faulty adapter fail. Sampling is seeded, so a restart repeats the same tokens, and they are not sent twice.
    """

    def __init__(self, executor: EngineExecutor, metrics: ServerMetrics, base: int = 0) -> None:
        self._executor, self._metrics, self._request_ids = executor, metrics, count()
        self._base, config = base, executor.configs[base]
        replicas, stages = config.parallel_dims.dp_cp, config.parallel_dims.pp
        self._max_samples = config.settings.sampling.max_batch * replicas
        self._waiting = FairQueue[QueuedRequest](config.micro_batch_tokens * replicas * stages)
        self._cached_tokens = 0
        self._running: dict[int, QueuedRequest] = {}
        self._retries: deque[list[QueuedRequest]] = deque()  # one list for each adapter of a failed batch
        self._is_retrying = self._sampler_is_busy = False

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._retries or self._sampler_is_busy)

    def add(self, queued: QueuedRequest) -> None:
        self._waiting.add(queued, queued.request, (queued.client, queued.request.adapter))
        self._metrics.tokens.labels("prompt").inc(len(queued.request.prompt))

    def withdraw(self, queued: QueuedRequest) -> None:
        """Frees an aborted request that is still waiting. One that is running leaves at the next step."""
        self._waiting.remove(queued)

    def step(self) -> list[Delivery]:
        aborted = [request_id for request_id, queued in self._running.items() if queued.is_aborted]
        for request_id in aborted:
            self._waiting.remove(self._running.pop(request_id))
        new: dict[int, QueuedRequest] = {}
        for queued in self._admit():
            if queued.is_aborted:
                self._waiting.remove(queued)
            else:
                new[next(self._request_ids)] = queued
        self._running |= new
        try:
            requests = {request_id: queued.request for request_id, queued in new.items()}
            stepped = self._executor.run_on(self._base, step_sampler, requests, aborted)
        except self._executor.recoverable_errors as error:
            return self._recover(error)
        outputs, self._sampler_is_busy, cached_tokens = stepped
        self._report_cache(cached_tokens)
        self._metrics.tokens.labels("sampled").inc(len(outputs))
        if adapters := {self._running[output.request_id].request.adapter for output in outputs}:
            self._metrics.batch_adapters.labels("sampling").observe(len(adapters))

        deliveries: list[Delivery] = []
        for output in outputs:
            queued, index = self._running[output.request_id], output.sample_index
            self._waiting.mark_started(queued)
            if not queued.num_delivered:
                self._metrics.tokens.labels("cached").inc(output.num_cached_tokens)
            queued.num_generated[index] += 1
            if queued.num_generated[index] > queued.num_delivered[index] or output.finish:
                queued.num_delivered[index] += 1
                deliveries.append((queued, output))
            queued.num_finished += output.finish is not None
            if queued.num_finished == queued.request.n:
                del self._running[output.request_id]
        return deliveries

    def _admit(self) -> list[QueuedRequest]:
        if self._is_retrying and (self._running or self._sampler_is_busy):
            return []
        self._is_retrying = bool(self._retries)
        if self._retries:
            return self._retries.popleft()
        num_samples = sum(queued.request.n - queued.num_finished for queued in self._running.values())
        return self._waiting.admit(self._max_samples - num_samples)

    def _report_cache(self, cached_tokens: int) -> None:
        """The gauge is the sum over all bases."""
        self._metrics.cached_tokens.inc(cached_tokens - self._cached_tokens)
        self._cached_tokens = cached_tokens

    def _recover(self, error: Exception) -> list[Delivery]:
        failed, self._running = self._running.values(), {}
        self._sampler_is_busy = False
        self._report_cache(0)
        for queued in failed:
            self._waiting.remove(queued)
        if self._is_retrying or not isinstance(error, NotFiniteError):
            return [(queued, error) for queued in failed]
        by_adapter: dict[str, list[QueuedRequest]] = {}
        for queued in failed:
            queued.num_generated, queued.num_finished = Counter(), 0
            by_adapter.setdefault(queued.request.adapter, []).append(queued)
        self._retries += by_adapter.values()
        return []


class _TrainingCall:
    """One client's `forward` or `forward_backward`. All of its data are for one adapter."""

    def __init__(self, data: Sequence[MixedExample], backward: bool, config: ModelConfig) -> None:
        self.data, self.backward, self.adapter = data, backward, data[0].adapter
        self.future: Future[list[ExampleResult]] = Future()
        self.results: dict[int, ExampleResult] = {}
        indices = sorted(range(len(data)), key=lambda index: data[index].example.tokens.tobytes())  # to share prefixes
        costs = config.token_costs([data[index].example for index in indices])
        self.remaining = deque(zip(indices, costs, strict=True))


class TrainingQueue:
    """Cuts training calls into batches. Small calls share a batch, and long ones take turns."""

    def __init__(self, executor: EngineExecutor, config: ModelConfig, metrics: ServerMetrics) -> None:
        self._executor, self._metrics = executor, metrics
        self._token_budget = config.micro_batch_tokens * config.parallel_dims.dp_cp * config.parallel_dims.pp
        self.calls: deque[_TrainingCall] = deque()
        self._recent_adapters: deque[set[str]] = deque(maxlen=2)  # of the last two batches
        self._deadline = 0.0

    @property
    def seconds_until_due(self) -> float:
        """A batch with room left waits for recent clients. Otherwise, clients that fall out of step never share one."""
        if not self.calls:
            return math.inf
        wait, present = self._deadline - time.monotonic(), {call.adapter for call in self.calls}
        if wait <= 0 or all(adapters <= present for adapters in self._recent_adapters):
            return 0
        totals = accumulate(cost.alone for call in self.calls for _, cost in call.remaining)
        return 0 if any(total >= self._token_budget for total in totals) else wait

    def run_batch(self) -> None:
        backward, batch = self.calls[0].backward, self._take_batch()
        data = [call.data[index] for call, indices in batch.items() for index in indices]
        start = time.monotonic()
        try:
            results = iter(self._executor.run(Engine.run_mixed_batch, data, backward))
        except self._executor.recoverable_errors as error:
            for call in batch:
                call.future.set_exception(error)
            return
        self._recent_adapters.append({call.adapter for call in batch})
        self._deadline = start + (1 + _BATCH_WAIT) * (time.monotonic() - start)
        self._metrics.batch_adapters.labels("training").observe(len(batch))
        for example, _, _ in data:
            self._metrics.tokens.labels("trained" if backward else "scored").inc(len(example.tokens))
            if (routes := example.replay.routes) is not None:
                self._metrics.tokens.labels("replayed").inc(int((routes >= 0).any((1, 2)).sum()))
        for call, indices in batch.items():
            call.results |= zip(indices, results, strict=False)
            if not_finite := [index for index in indices if not call.results[index].is_finite]:
                dropped = ", so the gradient since the last optim_step was dropped" if backward else ""
                call.future.set_exception(UserError(f"The loss of datum {not_finite[0]} is not finite{dropped}."))
            elif call.remaining:
                self.calls.append(call)
            else:
                call.future.set_result([call.results[index] for index in range(len(call.data))])

    def _take_batch(self) -> dict[_TrainingCall, list[int]]:
        """Fills a batch from the calls at the front, and takes those calls out of the queue."""
        batch: dict[_TrainingCall, list[int]] = {}
        room = self._token_budget
        for call in self.calls:
            while call.remaining and call.backward == self.calls[0].backward:
                index, cost = call.remaining[0]
                tokens = cost.following if call in batch else cost.alone
                if tokens > room and batch:
                    break
                batch.setdefault(call, []).append(index)
                call.remaining.popleft()
                room -= tokens
        self.calls = deque(call for call in self.calls if call not in batch)
        return batch


class EngineLoop:
    """`run` is the engine's thread. The coroutines run on the HTTP thread, and reach it through one inbox."""

    def __init__(self, executor: EngineExecutor, metrics: ServerMetrics) -> None:
        self._executor, self._config, self._metrics = executor, executor.configs[0], metrics
        self._training = TrainingQueue(executor, self._config, metrics)
        self._sampling = {
            config.settings.model: SamplingQueue(executor, metrics, base)
            for base, config in enumerate(executor.configs)
        }
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.http_loop = asyncio.new_event_loop()

    async def call(self, function: EngineCall[Params, Result], *args: Params.args, **kwargs: Params.kwargs) -> Result:
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(self._executor.run(function, *args, **kwargs))
            except self._executor.recoverable_errors as error:
                future.set_exception(error)

        self._inbox.put(run)
        return await asyncio.shield(asyncio.wrap_future(future))  # the engine finishes even if the caller leaves

    async def train(self, data: Sequence[MixedExample], backward: bool) -> list[ExampleResult]:
        call = _TrainingCall(data, backward, self._config)
        self._inbox.put(lambda: self._training.calls.append(call))
        return await asyncio.shield(asyncio.wrap_future(call.future))

    async def sample(
        self, base: str, client: Hashable, requests: Sequence[Request], emit: Callable[[TokenOutput], None]
    ) -> None:
        """Emits each output, with an index into `requests` as its `request_id`. Cancelling this aborts them."""
        deliveries, queue = asyncio.Queue[Delivery](), self._sampling[base]
        indices = {QueuedRequest(request, deliveries, client): index for index, request in enumerate(requests)}
        unfinished = {(queued, index) for queued in indices for index in range(queued.request.n)}
        try:
            for queued in indices:
                self._inbox.put(partial(queue.add, queued))
            while unfinished:
                queued, output = await deliveries.get()
                if isinstance(output, Exception):
                    raise output
                if (queued, output.sample_index) in unfinished:  # a restart finishes some samples a second time
                    emit(output._replace(request_id=indices[queued]))
                    if output.finish:
                        unfinished.remove((queued, output.sample_index))
        finally:
            for queued in indices:
                queued.is_aborted = True
                if unfinished:
                    self._inbox.put(partial(queue.withdraw, queued))

    def run(self, should_continue: Callable[[], bool]) -> None:
        """Training and each base's sampling get equal shares of the time while they have work."""
        used: dict[str | None, float] = dict.fromkeys([None, *self._sampling], 0.0)  # seconds; None is training
        while should_continue():
            self._read_inbox()
            due: list[str | None] = [] if self._training.seconds_until_due else [None]
            due += [base for base, queue in self._sampling.items() if queue.busy]
            if not due:
                self._executor.send_heartbeat()
                continue
            turn = min(due, key=used.__getitem__)
            used = {other: max(seconds, used[turn]) for other, seconds in used.items()}  # idle time earns no credit
            used[turn] += self._take_turn(turn)

    def _read_inbox(self) -> None:
        is_sampling = any(queue.busy for queue in self._sampling.values())
        if not is_sampling and (wait := min(self._training.seconds_until_due, _IDLE_SECONDS)):
            with suppress(Empty):
                self._inbox.get(timeout=wait)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _take_turn(self, base: str | None) -> float:
        """Runs a sampling step of that base, or else a training batch, and returns the seconds that it took."""
        start = time.perf_counter()
        if base is None:
            self._training.run_batch()
        elif deliveries := self._sampling[base].step():
            self.http_loop.call_soon_threadsafe(_deliver, deliveries)
        seconds = time.perf_counter() - start
        self._metrics.busy_seconds.labels("training" if base is None else "sampling").inc(seconds)
        self._metrics.base_busy_seconds.labels(base or self._config.settings.model).inc(seconds)
        return seconds


def _deliver(deliveries: list[Delivery]) -> None:
    for queued, output in deliveries:
        queued.deliveries.put_nowait((queued, output))
