"""The step-wise sampler: `add_request`, `step` and `abort`. All generation is a loop over these three.

Every rank makes the same calls and gets the same outputs. Each data replica computes a share of the samples on a
scheduler and a KV cache of its own. Replicas that need one another's weights in every pass step together: those that
share experts, and under FSDP all of them, unless the weights stay gathered.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from graftwork.engine.adapters import AdapterRegistry, NamedAdapter
from graftwork.engine.local_model import LocalModel
from graftwork.engine.model_config import ModelConfig
from graftwork.engine.requests import reply_grammar_of
from graftwork.errors import NotFiniteError, UserError
from graftwork.sampling.detokenizer import Detokenizer
from graftwork.sampling.grammar import compile_grammar
from graftwork.sampling.kv_cache import PAGE_SIZE
from graftwork.sampling.request import Request, TokenOutput
from graftwork.sampling.scheduler import Scheduler
from graftwork.sampling.sequence import SequenceGroup

_IDLE, _BUSY, _FAILED = 0, 1, 2  # a replica's status; replicas agree on the largest
_EDITED, _STALE = 1, 2  # a caller has changed some weights; the weights of a running request have changed
_MAX_IMBALANCE = 1.5  # a cached prefix draws requests to a replica until it has so many times the mean


@dataclass
class _ActiveRequest:
    group: SequenceGroup
    adapter: NamedAdapter
    num_unfinished: int  # over all replicas


class Sampler:
    def __init__(self, config: ModelConfig, model: LocalModel, adapters: AdapterRegistry) -> None:
        self._config, self._model, self._adapters = config, model, adapters
        self._mesh = mesh = model.decoder.mesh
        self._gathers_layers = config.settings.parallel.fsdp and not config.samples_unsharded
        self._peers = mesh.dp_cp if self._gathers_layers else mesh.dispatch
        self._active: dict[int, _ActiveRequest]
        self._new: list[SequenceGroup]  # added since the last step
        self._reset()

    @property
    def busy(self) -> bool:
        """Whether `step` has work. An aborted request may need a few more steps to leave the batch."""
        return bool(self._new) or self._any_replica_busy

    @property
    def is_worth_keeping(self) -> bool:
        """Whether it should stay while idle, because its recorded graphs last only as long as it does."""
        return self.scheduler.serves_graphs and self.scheduler.allocated_bytes <= self.scheduler.max_spare_bytes

    def add_request(self, request_id: int, request: Request) -> None:
        """The request joins the batch at the next step.

        It must be within `ModelConfig.completion_limit`, and its grammar must have passed `check_grammar`.
        """
        adapter = self._adapters[request.adapter]
        assert adapter.model is self._model and request_id not in self._active
        adapter.refresh_copies()
        detokenizer = Detokenizer(adapter.processor.optional_tokenizer, request.stop_ids, request.sampling.stop)
        group = SequenceGroup(request_id, request, detokenizer, adapter.lora_id, adapter.version)
        if grammar := reply_grammar_of(self._config, adapter.processor, request):
            tokenizer, vocab_size = adapter.processor.tokenizer, self._config.vocab_size
            group.matcher = compile_grammar(grammar, tokenizer, request.stop_ids, vocab_size)
        self._active[request_id] = _ActiveRequest(group, adapter, request.n)
        self._new.append(group)

    def abort(self, request_id: int) -> None:
        """Ends a request, which then gives no more output. One that has finished is ignored."""
        if active := self._active.pop(request_id, None):
            self._new = [group for group in self._new if group is not active.group]
            self.scheduler.abort(active.group)

    def step(self, max_steps: float = 1) -> list[TokenOutput]:
        """Advances every running sample by up to `max_steps` tokens. An error ends all requests.

        A GPU goes on with the next token while the caller handles these, so `busy` may outlast the last output.
        Replicas exchange their outputs once per call, so a caller that can wait saves time with a larger `max_steps`.
        """
        try:
            self._check_weights_unchanged()
            self._drop_graphs_if_weights_moved()
            self._schedule_new_requests()
            weights = self._model.with_head() if self._gathers_layers else self._model.unsharded()
            with self._model.first_rollout.during("forward"):
                with weights, self._model.streaming():
                    # A token takes one of the scheduler's steps for each pipeline stage.
                    outputs, status = self._run_scheduler(max_steps * self._mesh.pp.size)
                pages = self.scheduler.cache.num_pinned_pages if self._mesh.is_last_stage else 0
                shares, statuses, used = zip(*self._mesh.all_gather_results((outputs, status, pages)), strict=True)
            if _FAILED in statuses:
                raise NotFiniteError("The model's logits are not finite.")
        except BaseException:
            self._reset()
            raise
        self._any_replica_busy, self.num_cached_tokens = _BUSY in statuses, sum(used) * PAGE_SIZE
        outputs = [output for share in shares for output in share]
        for request_id in (output.request_id for output in outputs if output.sample):
            self._active[request_id].num_unfinished -= 1
            if not self._active[request_id].num_unfinished:
                del self._active[request_id]
        return outputs

    def drain(self) -> list[TokenOutput]:
        """Steps until every request has finished."""
        return self.step(math.inf)

    def clear(self) -> None:
        """Forgets every cached prefix, and keeps the KV cache's memory and the graphs that point into it."""
        self.scheduler.forget_prefixes()

    def drop_adapter(self, lora_id: str) -> None:
        """Frees its graphs, and every cached prefix of weights that no adapter has any more."""
        self.scheduler.keep_prefixes_of({None, *(adapter.version for adapter in self._adapters)})
        if graphs := self.scheduler.runner.graphs:
            graphs.drop_adapter(lora_id)

    def _reset(self) -> None:
        config = self._config
        # FSDP and offloading move the weights between steps, and transformers' code may wait for the device.
        allows_graphs = not (config.settings.parallel.fsdp or config.offload or config.source.is_wrapped)
        limits = config.settings.sampling.model_copy(update={"cache_gib": config.cache_gib})
        self.scheduler = Scheduler(self._model.decoder, limits, config.micro_batch_tokens, allows_graphs, self._peers)
        self.num_cached_tokens = 0  # that running requests hold, over all replicas
        self._active, self._new = {}, []
        self._any_replica_busy = False
        self._rotation = 0
        self._exposed_addresses: list[int] = []
        self._exposed_versions: list[Hashable] = []

    def _check_weights_unchanged(self) -> None:
        """A pipeline stage that holds no part of an adapter sees no edit of it, and must still act as the others do."""
        versions = {adapter: adapter.version for adapter in {active.adapter for active in self._active.values()}}
        is_stale = any(
            active.adapter.is_removed or versions[active.adapter] != active.group.weights_version
            for active in self._active.values()
        )
        if (stages := self._mesh.pp).size > 1:
            exposed = [adapter.version for adapter in self._adapters if adapter.is_exposed]
            change = stages.all_reduce_max(_STALE if is_stale else _EDITED * (exposed != self._exposed_versions))
            is_stale, self._exposed_versions = change == _STALE, exposed
            if change:
                self.scheduler.forget_prefixes()
        if is_stale:
            raise UserError(
                "The weights changed while they were being sampled from. Finish first, or sample from a snapshot."
            )

    def _drop_graphs_if_weights_moved(self) -> None:
        """A caller who holds the parameters may assign to their `data`, and a graph would read the old memory."""
        exposed = (adapter.parameters.local.values() for adapter in self._adapters if adapter.is_exposed)
        addresses = [shard.tensor.data_ptr() for shards in exposed for shard in shards]
        if addresses != self._exposed_addresses and (decode_graphs := self.scheduler.runner.graphs):
            decode_graphs.graphs.clear()
        self._exposed_addresses = addresses

    def _schedule_new_requests(self) -> None:
        """Gives each replica a contiguous run of the new samples, so that few prompts are prefilled twice."""
        if not self._new:
            return
        replicas = self._mesh.dp_cp
        if replicas.size > 1:
            self._schedule_near_prefixes()
        # The runs rotate among busy replicas, since a lone sample would otherwise always go to the same one.
        self._rotation = self._rotation + 1 if self._any_replica_busy else 0
        total = sum(group.request.n for group in self._new)
        share, first = replicas.shard_range(total, (replicas.rank + self._rotation) % replicas.size), 0
        for group in self._new:
            if indices := range(max(share.start - first, 0), min(share.stop - first, group.request.n)):
                self.scheduler.add(group, indices)
            first += group.request.n
        self._new = []

    def _schedule_near_prefixes(self) -> None:
        """A next turn goes to the replica that has cached the earlier ones, unless that replica is much busier."""
        turns = [group for group in self._new if group.request.keep_cache and group.request.n == 1]
        if not turns:
            return
        own = self.scheduler.num_sequences, [self.scheduler.cached_length(group) for group in turns]
        counts, cached = zip(*self._mesh.dp_cp.all_gather_object(own), strict=True)
        loads, others = list(counts), dict.fromkeys(self._new)
        mean_load = (sum(loads) + len(self._new)) / len(loads)
        for group, lengths in zip(turns, zip(*cached, strict=True), strict=True):
            best = lengths.index(max(lengths))
            if lengths[best] - min(lengths) >= len(group.prompt) / 4 and loads[best] < _MAX_IMBALANCE * mean_load + 1:
                loads[best] += 1
                del others[group]
                if best == self._mesh.dp_cp.rank:
                    self.scheduler.add(group, [0])
        self._new = list(others)

    def _run_scheduler(self, max_steps: float) -> tuple[list[TokenOutput], int]:
        """Peers step together, until all of them are done or one fails."""
        outputs: list[TokenOutput] = []
        status, steps = _BUSY if self.scheduler.busy else _IDLE, 0
        while steps < max_steps and self._peers.all_reduce_max(status) == _BUSY:
            steps += 1
            try:
                outputs += self.scheduler.step()
                status = _BUSY if self.scheduler.busy else _IDLE
            except NotFiniteError:
                status = _FAILED
        return outputs, status
