"""Finds the layout that fits a card on the fewest ranks. Measuring is slow, so lower bounds rule out most layouts."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

from graftwork.config.parse import with_overrides
from graftwork.distributed.mesh import ParallelDims
from graftwork.engine.estimator import Estimator, sequences_per_row
from graftwork.engine.memory import MetaModel, PassCost
from graftwork.engine.memory_count import MICRO_BATCH_SIZES
from graftwork.engine.model_config import ModelConfig
from graftwork.engine.sizing import Sizer
from graftwork.engine.teacher import teacher_dims
from graftwork.errors import UserError
from graftwork.kernels.runtime import choose_runtime
from graftwork.models.partition import valid_parallel_dims
from graftwork.planning.layout import ParallelLayout, planning_sizer

WORLD_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_MAX_TP, _MAX_PP, _MAX_CP = 8, 32, 64
# Rows are split only down to this many tokens a rank. With fewer, a GPU waits for its launches and its collectives.
_LEAST_SHARE = 1024


class LayoutSearch:
    def __init__(self, config: ModelConfig, row_tokens: int, card_bytes: int) -> None:
        self._config, self._row_tokens, self._card_bytes = config, row_tokens, card_bytes
        self._one_rank = self._sizer(MetaModel(config, dims=ParallelDims(), fsdp=False, sequence=False))
        self._unsharded = ParallelLayout.leanest(self._one_rank, row_tokens, measure=False)
        self._longest = self._unsharded.work.sequence_tokens

    def smallest(self) -> ParallelLayout | None:
        """Of the layouts that fit on the fewest ranks, the one that sends least. It splits rows only if it must."""
        memory = self._unsharded.stages[0].memory
        for world_size in WORLD_SIZES:
            if world_size * self._card_bytes < memory.weights + memory.optimizer:
                continue
            for sequence, cps in self._ways_to_split_rows(world_size):
                models = (model for cp in cps for model in self._candidates(world_size, cp, sequence))
                if best := self._best(map(self._sizer, models)):
                    return ParallelLayout.chosen(best, self._row_tokens)
        return None

    def _ways_to_split_rows(self, world_size: int) -> Iterator[tuple[bool, list[int]]]:
        """First not at all, then by sequence parallelism, which sends no more than tp does, and then by cp too."""
        yield False, [1]
        if self._longest >= 2 * _LEAST_SHARE and not self._config.source.is_wrapped:
            yield True, [1]
            most = min(_MAX_CP, self._longest // _LEAST_SHARE)
            yield True, [cp for cp in range(2, most + 1) if world_size % cp == 0]

    def _best(self, sizers: Iterable[Sizer]) -> Sizer | None:
        bounds = {sizer: ParallelLayout.leanest(sizer, self._row_tokens, measure=False) for sizer in sizers}
        best, least_traffic = None, math.inf
        for sizer, bound in sorted(bounds.items(), key=lambda item: item[1].traffic):
            if bound.traffic < least_traffic and self._may_fit(sizer, bound):
                layout = ParallelLayout.leanest(sizer, self._row_tokens)
                if layout.peak <= self._card_bytes and layout.traffic < least_traffic and _decodes_well(sizer):
                    best, least_traffic = sizer, layout.traffic
        return best

    def _may_fit(self, sizer: Sizer, bound: ParallelLayout) -> bool:
        """At best, a rank has an equal share of what the longest row costs one rank."""
        if bound.peak > self._card_bytes or (bound.rollout and not bound.rollout.concurrent_samples):
            return False
        if self._longest < 2 * _LEAST_SHARE:
            return True
        ways = bound.dims.cp * bound.dims.tp
        # Under full recomputation a layer saves only its input, which tp alone does not split.
        savers = bound.dims.cp if bound.recompute == "full" and not bound.sequence else ways
        costs = [PassCost(cost.saved // savers, cost.transient // ways) for cost in self._cost_of_row]
        stages = Estimator(sizer.model, sizer.budget.process).stages_with(bound.work, costs)
        return all(stage.memory.peak <= self._card_bytes for stage in stages)

    @cached_property
    def _cost_of_row(self) -> list[PassCost]:
        """On one rank, less what a short row costs too, such as dequantized weights."""
        model, mode = self._one_rank.model, self._one_rank.leanest_mode
        long, short = (model.measure(tokens, tokens, mode) for tokens in (self._longest, MICRO_BATCH_SIZES[-1]))
        return [
            PassCost(max(0, more.saved - less.saved), max(0, more.transient - less.transient))
            for more, less in zip(long, short, strict=True)
        ]

    def _candidates(self, world_size: int, cp: int, sequence: bool) -> Iterator[MetaModel]:
        """The layouts that the recipe's other settings allow. `sequence` applies to those with tp."""
        config = self._config
        sequences = config.settings.train.batch_size * sequences_per_row(config.settings)
        # A larger ep never costs memory, so only the largest is tried.
        widest = {(dims.tp, dims.pp): dims for dims in valid_parallel_dims(config.decoder.spec, world_size, cp)}
        teacher = config.teacher.model.decoder.spec if config.teacher else None
        for dims in widest.values():
            if dims.tp > _MAX_TP or dims.pp > _MAX_PP or dims.dp > sequences or (sequence and cp * dims.tp == 1):
                continue
            if teacher and teacher_dims(teacher, dims) not in valid_parallel_dims(teacher, world_size, cp):
                continue
            for fsdp in (False, True):
                switches = {"fsdp": fsdp, "sequence": sequence and dims.tp > 1}
                try:
                    settings = with_overrides(config.settings, {"parallel": dims._asdict() | switches})
                    runtime = choose_runtime(settings, assume_gpu=True)
                except UserError:
                    continue
                yield MetaModel(config, runtime, dims, fsdp, sequence=switches["sequence"])

    def _sizer(self, model: MetaModel) -> Sizer:
        sizer = planning_sizer(model, self._card_bytes, self._row_tokens)
        sizer.samples_unsharded = True  # for the bounds, since no other way to sample is suggested
        return sizer


def _decodes_well(sizer: Sizer) -> bool:
    """FSDP can sample on fewer ranks by gathering the weights for every token, which is too slow to suggest."""
    settings = sizer.model.config.settings
    if not (settings.is_rl and sizer.model.fsdp):
        return True
    sizer.choose()
    return sizer.samples_unsharded
