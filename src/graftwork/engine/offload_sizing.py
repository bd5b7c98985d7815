"""Counts a rank's memory under an `OffloadPlan`, and spends the memory that is left over on reading less."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from graftwork.engine.estimator import ALLOCATOR_SLACK, Estimator, StagePlan, Workload, num_snapshots
from graftwork.engine.free_memory import GIB, MemoryBudget
from graftwork.errors import UserError
from graftwork.lora.weights import LoraLayer
from graftwork.models.decoder import Decoder
from graftwork.offload.arena import arena_bytes
from graftwork.offload.layer_buffers import NUM_BUFFERS
from graftwork.offload.plan import OffloadPlan
from graftwork.offload.streamer import LayerWeights

_LEAST_SLOTS = 4  # two experts compute while two are read
_ASSUMED_MICRO_BATCHES = 8  # in a batch, where the data is not known
_EXPORT_COPIES = 2.5  # of the adapter, at the peak of an export, as measured
_HOST_SHARE_FOR_WEIGHTS, _HOST_SHARE_FOR_STATES = 0.75, 0.125  # of the host's free memory, beside a GPU


class OffloadSummary(NamedTuple):
    """In bytes, for one rank."""

    resident: int  # of the frozen weights, with the buffers that they stream through
    total: int  # of the frozen weights
    on_host: int  # copies of weights, and adapters with their gradients and moments
    read_from_host: int  # in a training step, as is the next
    read_from_disk: int
    read_to_decode: int  # from either, each time that a rollout's samples advance by a token


class OffloadSizer:
    def __init__(self, estimator: Estimator, budget: MemoryBudget, knows_batch: bool) -> None:
        self._estimator, self._budget, self._knows_batch = estimator, budget, knows_batch
        self._model = model = estimator.model
        self._settings, self._spec = estimator.settings, estimator.spec
        self._on_cpu = model.runtime.device.type == "cpu"
        named = model.decoder.quantizable_modules()
        built = {index: LayerWeights.of(layer, named) for index, layer in model.layers.items()}
        layers = [built[index] for index in model.representatives]
        stored = ([part for module in layer.dense.values() for part in module.stored_parameters] for layer in layers)
        self._dense = list(map(arena_bytes, stored))  # for each layer
        assert isinstance(model.decoder, Decoder), "only a native family is offloaded"
        self._embedding = sum(table.weight.nbytes for table in model.decoder.lookup_tables)
        self._stream_width = model.decoder.spec.stream_width

        all_experts = [layer.experts for layer in layers if layer.experts]
        self._experts = all_experts[0].num_local if all_experts else 0  # of one layer
        self._all_experts = self._experts * len(all_experts)
        stacks = (module for layer in layers for module in layer.routed.values())
        self._routed = sum(part.nbytes for module in stacks for part in module.stored_parameters)
        self._slot = self._routed // max(self._all_experts, 1)
        adapters = [[lora for lora in experts.modules() if isinstance(lora, LoraLayer)] for experts in all_experts]
        self._adapters = [sum(lora.a.nbytes + lora.b.nbytes for lora in layer) for layer in adapters]
        self._adapter_copies = sum(lora.copy_bytes for layer in adapters for lora in layer)

    def least_plans(self, work: Workload) -> Iterator[OffloadPlan]:
        """Plans that keep nothing for later, from the fastest to the one that takes least."""
        micro_batches = work.micro_batches if self._knows_batch else _ASSUMED_MICRO_BATCHES
        plan = OffloadPlan(frozenset(range(len(self._dense))), self._working_slots)
        yield plan
        if not self._on_cpu and any(self._adapters):
            yield (plan := replace(plan, adapters_on_host=True))
        if self._experts:
            yield replace(plan, expert_slots=self._experts)
        if self._experts > _LEAST_SLOTS:
            # The count is high where rows vary in length, since it takes every row to be the longest.
            yield replace(plan, expert_slots=_LEAST_SLOTS, micro_batches_per_sweep=micro_batches)

    def stage(self, work: Workload, plan: OffloadPlan, measure: bool = True) -> StagePlan:
        (stage,) = self._estimator.stages(work, "full", measure, is_layerwise=True)
        memory, freed_weights = stage.memory, self._offloadable - self._in_memory(plan)
        freed_gradients = freed_moments = added_working = 0
        if plan.adapters_on_host:
            freed_weights += (sum(self._adapters) + self._adapter_copies) * (1 + num_snapshots(self._model.config))
            freed_gradients = min(sum(self._adapters), memory.gradients)
            freed_moments = min(2 * sum(self._adapters), memory.optimizer)
            added_working = 3 * max(self._adapters)  # one layer's: in fp32, cast, and their gradients
        if self._on_cpu:  # an export copies the adapter, once the gradients and the pass's temporaries are gone
            exporting = int((_EXPORT_COPIES - 1) * memory.gradients)
            added_working = max(0, exporting - (memory.working - self._budget.process))
        states = plan.host_state_bytes if self._on_cpu else plan.device_state_bytes
        states = int((states + self._sweep_bytes(work, plan)) * (1 + ALLOCATOR_SLACK))
        change = states + added_working - freed_weights - freed_moments
        memory = memory._replace(
            weights=memory.weights - freed_weights,
            gradients=memory.gradients - freed_gradients,
            optimizer=memory.optimizer - freed_moments,
            activations=states,
            working=memory.working + added_working,
            peak=memory.peak + change - freed_gradients,
        )
        if self._settings.rl.offload_optimizer and not self._on_cpu:  # a rollout had no moments to free
            change += freed_moments
        return stage._replace(memory=memory, forward_peak=stage.forward_peak + change)

    def grown(self, plan: OffloadPlan, work: Workload, batch_tokens: int, spare: float) -> OffloadPlan:
        """Spends `spare` bytes, first on what saves the most. A batch has about `batch_tokens`."""
        if self._on_cpu:
            # At worst, a layer's temporaries reuse none of the freed memory. Giving that back costs page faults, so
            # training leaves room for them twice if it can.
            temporaries = self.stage(work, plan).memory.working - self._budget.process
            plan = replace(plan, resident_limit=self._budget.limit, temporary_bytes=temporaries)
            spare = max(0, spare - temporaries * self._trains)
        if self._experts:
            plan = replace(plan, micro_batches_per_sweep=self._sweep_size(plan, work))
            spare += self._sweep_bytes(work, plan) * (plan.expert_slots + spare // self._slot >= self._experts)
            plan, spare = self._with_more_slots(plan, spare, self._working_slots)
        if not self._knows_batch:
            batch_tokens = _ASSUMED_MICRO_BATCHES * work.micro_batch_tokens
        spec, state = self._spec, self._model.stream_tokens(batch_tokens) * self._model.runtime.dtype.itemsize
        if self._on_cpu:  # a hidden state that is kept saves a write and a read, and wears no disk
            layers = spec.num_layers * (2 if plan.expert_slots < self._experts else 1) if self._trains else 0
            wanted: float = state * self._stream_width * (layers + 2)
            most = spare if self._knows_batch else spare / 4
        else:
            wanted, most = state * 2 * spec.stage_input_width(spec.num_layers - 1), spare / 4
        if not self._knows_batch and self._settings.offload != "auto":  # nothing else wants the room
            wanted = math.inf
        states = min(wanted, most / (1 + ALLOCATOR_SLACK))
        spare -= states * (1 + ALLOCATOR_SLACK)
        if self._settings.offload == "auto":
            plan, spare = self._with_resident_layers(plan, spare)
            plan, _ = self._with_more_slots(plan, spare, self._all_experts)
        if self._on_cpu:
            return replace(plan, host_state_bytes=states)
        host = max(0, self._budget.host - self._host_adapter_bytes(plan))
        on_host = 0 if self._settings.offload == "disk" else host * _HOST_SHARE_FOR_WEIGHTS
        host_states = host * _HOST_SHARE_FOR_STATES
        return replace(plan, device_state_bytes=states, host_weight_bytes=on_host, host_state_bytes=host_states)

    def check_host(self, plan: OffloadPlan) -> None:
        """Refuses a run whose host lacks the memory for what must wait there."""
        has_weights = self._settings.offload == "host"
        needed = self._host_adapter_bytes(plan) + has_weights * self._streamed(plan) / _HOST_SHARE_FOR_WEIGHTS
        if needed > self._budget.host:
            what = "offload=host needs" if has_weights else "The experts' adapters do not fit on the device, and need"
            way = "Set offload=auto, which reads the rest from disk" if has_weights else "Lower lora.rank"
            raise UserError(
                f"{what} {needed / GIB:,.1f} GiB of host memory for a rank, and {self._budget.host / GIB:,.1f} GiB "
                f"are free. {way}."
            )

    def summary(self, plan: OffloadPlan, work: Workload, samples: int = 0) -> OffloadSummary:
        """`samples` decode together."""
        settings = self._settings
        streamed = [self._dense[index] for index in plan.streamed_layers]
        dense = sum(streamed) if len(streamed) > NUM_BUFFERS else 0
        routed = self._routed_reads(plan, work.tokens)
        if plan.expert_slots < self._experts:
            routed *= math.ceil(work.micro_batches / plan.micro_batches_per_sweep)
        teacher = self._model.config.teacher
        passes = 2 * work.updates + settings.scoring_passes + bool(teacher and teacher.shares_base)
        read, on_host = passes * (dense + routed), min(plan.host_weight_bytes, self._streamed(plan))
        from_host = read * min(1, on_host / max(1, self._streamed(plan) - self._embedding))
        total = self._estimator.frozen_bytes
        sizes = total - self._offloadable + self._in_memory(plan), total, on_host + self._host_adapter_bytes(plan)
        to_decode = dense + self._routed_reads(plan, samples) if samples else 0
        return OffloadSummary(*map(int, (*sizes, from_host, read - from_host, to_decode)))

    def _routed_reads(self, plan: OffloadPlan, tokens: int) -> float:
        """Under even routing, the bytes of the experts that are not cached and get rows from any rank's tokens."""
        moe = self._spec.moe
        reached = 1 - (1 - moe.top_k / moe.experts) ** (tokens * self._model.dims.dispatch_size) if moe else 0
        return reached * (self._all_experts - plan.expert_slots) * self._slot

    @property
    def _trains(self) -> bool:
        return self._model.config.trainable

    @property
    def _working_slots(self) -> int:
        """For the layer that computes, and the next."""
        return min(2 * self._experts, self._all_experts)

    @property
    def _offloadable(self) -> int:
        return sum(self._dense) + self._routed + self._embedding

    def _streamed(self, plan: OffloadPlan) -> int:
        """Any expert may leave the device, so the host keeps them all."""
        routed = self._routed if plan.expert_slots < self._all_experts else 0
        return sum(self._dense[index] for index in plan.streamed_layers) + routed + self._embedding

    def _in_memory(self, plan: OffloadPlan) -> int:
        """Of the offloadable weights, those that are resident, and the buffers."""
        streamed = [self._dense[index] for index in plan.streamed_layers]
        buffers = min(NUM_BUFFERS, len(streamed)) * max(streamed, default=0)
        return sum(self._dense) - sum(streamed) + buffers + plan.expert_slots * self._slot

    def _host_adapter_bytes(self, plan: OffloadPlan) -> int:
        per_weight = (4 if self._settings.optim.name == "adamw" else 2) if self._trains else 1
        per_weight += num_snapshots(self._model.config)
        return plan.adapters_on_host * per_weight * sum(self._adapters)

    def _sweep_size(self, plan: OffloadPlan, work: Workload) -> int:
        """Rows are packed whole, so a batch may take up to twice the micro-batches that its tokens would fill."""
        return 2 * work.micro_batches if self._knows_batch else plan.micro_batches_per_sweep

    def _sweep_bytes(self, work: Workload, plan: OffloadPlan) -> int:
        """The experts' input, the gradient of their output and an fp32 sum, for all the micro-batches of a sweep."""
        moe = self._spec.moe
        if not moe or plan.expert_slots >= self._experts:
            return 0
        tokens = work.tokens if self._knows_batch else work.micro_batch_tokens * plan.micro_batches_per_sweep
        rows = tokens * (moe.top_k if self._model.dims.ep > 1 else 1)  # each choice then arrives as a row of its own
        width, itemsize = moe.latent or self._spec.hidden_size, self._model.runtime.dtype.itemsize
        return rows * width * (2 * itemsize + 4) + 32 * tokens * moe.top_k  # and the sorted routes and gates

    def _with_more_slots(self, plan: OffloadPlan, spare: float, most: int) -> tuple[OffloadPlan, float]:
        more = int(max(0, min(most - plan.expert_slots, spare // max(self._slot, 1))))
        return replace(plan, expert_slots=plan.expert_slots + more), spare - more * self._slot

    def _with_resident_layers(self, plan: OffloadPlan, spare: float) -> tuple[OffloadPlan, float]:
        """Keeps as many layers as fit, spread evenly, so that each read has the most computing to hide behind."""
        layers = len(self._dense)
        for count in range(layers + 1):
            streamed = frozenset((2 * turn + 1) * layers // (2 * count) for turn in range(count))
            larger = replace(plan, streamed_layers=streamed)
            if (cost := self._in_memory(larger) - self._in_memory(plan)) <= spare:
                return larger, spare - cost
        return plan, spare
