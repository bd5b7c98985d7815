"""Counts a distillation's teacher in a rank's memory, and offloads it where it would not fit.

The teacher's forward passes come before the student's, so only its weights are there all the time.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from graftwork.engine.estimator import ALLOCATOR_SLACK, Estimator, StagePlan, Workload
from graftwork.engine.free_memory import MemoryBudget
from graftwork.engine.memory import MetaModel
from graftwork.engine.offload_sizing import OffloadSizer
from graftwork.engine.teacher import teacher_dims
from graftwork.offload.plan import OffloadPlan

_BOUND_STATES = 256  # fp32 copies of the hidden state, which no layer's forward pass comes near


class TeacherSizer:
    def __init__(self, student: MetaModel, budget: MemoryBudget) -> None:
        assert student.config.teacher
        self._student, self._process = student, budget.process
        self.config, self._shares_base = student.config.teacher
        dims = teacher_dims(self.config.decoder.spec, student.dims)
        self._model = MetaModel(self.config, dims=dims, fsdp=student.fsdp, sequence=student.sequence)
        self._estimator = Estimator(self._model, 0)
        # The host's memory is divided by size, in case both models are offloaded.
        share = (
            0 if self._shares_base else self.config.parameters / (self.config.parameters + student.config.parameters)
        )
        self._budget = budget._replace(process=0, host=budget.host * share if share else 0)
        self.offload: OffloadPlan | None = None

    @property
    def can_offload(self) -> bool:
        model, config = self._model, self.config
        is_invariant_moe = config.settings.batch_invariant and not self._on_cpu and config.decoder.spec.moe_layers
        obstacles = self._shares_base, config.source.is_wrapped, model.dims.pp > 1, model.fsdp, is_invariant_moe
        return self._student.config.settings.offload != "none" and not any(obstacles)

    def least_plans(self, work: Workload) -> Iterator[OffloadPlan]:
        return self._offload_sizer.least_plans(work)

    def grow(self, work: Workload, spare: float) -> None:
        """Spends `spare` bytes on reading less. Under `offload=host` or `disk` they go only to the hidden states."""
        assert self.offload
        self.offload = self._offload_sizer.grown(self.offload, work, work.tokens, max(0, spare))
        self._offload_sizer.check_host(self.offload)

    def added_to(self, stages: Sequence[StagePlan], work: Workload, measure: bool) -> list[StagePlan]:
        """The student's stages, with what the teacher takes beside them."""
        if self._shares_base:
            own = [(size, 0) for size in self._estimator.adapter_bytes]
        else:
            frozen = self._offload_sizer.stage(work, self.offload, measure) if self.offload else None
            plans = [frozen] if frozen else self._estimator.stages(work, "none", measure)
            own = [(plan.memory.weights, plan.memory.peak - plan.memory.weights) for plan in plans]
        result = []
        for stage, (weights, passing) in zip(stages, own, strict=True):
            memory, kept = stage.memory, self._kept_bytes(work) if stage is stages[-1] else 0
            scoring = memory.weights + self._process + passing
            peak = max(memory.peak, scoring + memory.optimizer) + weights + kept
            memory = memory._replace(weights=memory.weights + weights, working=memory.working + kept, peak=peak)
            forward_peak = max(stage.forward_peak, scoring + memory.optimizer) + weights + kept
            result.append(stage._replace(memory=memory, forward_peak=forward_peak))
        return result

    def upper_bound(self, work: Workload) -> int:
        """Far more than it adds, found without building or running anything."""
        layer = _BOUND_STATES * 4 * work.micro_batch_tokens * self.config.decoder.spec.hidden_size
        base = 0 if self._shares_base else 6 * self.config.parameters + layer
        return base + 8 * self.config.adapter.num_parameters + self._state_bytes(work)

    def _kept_bytes(self, work: Workload) -> int:
        """What stays while the student runs on data: the last hidden states, and under FSDP the gathered head."""
        is_gathered = self._student.config.settings.distills_on_data and not self._shares_base
        return self._state_bytes(work) + (self._estimator.gathered_root_bytes if is_gathered else 0)

    def _state_bytes(self, work: Workload) -> int:
        if not self._student.config.settings.distills_on_data:
            return 0
        # A GPU holds one micro-batch's at a time. The others wait on the host.
        tokens = (work.micro_batch_tokens + work.tokens * self._on_cpu) * self._model.dims.cp  # of whole rows
        state = tokens * self.config.decoder.spec.hidden_size * self._model.runtime.dtype.itemsize
        return int(state * (1 + ALLOCATOR_SLACK))

    @property
    def _on_cpu(self) -> bool:
        return self._model.runtime.device.type == "cpu"

    @cached_property
    def _offload_sizer(self) -> OffloadSizer:
        return OffloadSizer(self._estimator, self._budget, knows_batch=True)
