"""How long a rank's passes and reads take, by round figures. Only their ratios matter."""

import math
from functools import cached_property
from typing import NamedTuple

from graftwork.config.sections.training import Recompute
from graftwork.engine.estimator import Estimator, Workload
from graftwork.engine.offload_sizing import OffloadSummary

HOST_BYTES_PER_SECOND, DISK_BYTES_PER_SECOND = 2e10, 2e9  # PCIe 4, and an NVMe disk
_NODE_GPUS = 8
_NVLINK_BYTES_PER_SECOND, _NETWORK_BYTES_PER_SECOND = 3e11, 4e10  # what one H100 sends, and its 400 Gb/s adapter
# The work of a training pass, in forward passes. A frozen weight has no gradient, so a backward pass counts as one.
_PASSES = {"none": 2.0, "attention": 2.25, "selective": 2.6, "full": 3.0}


class _Device(NamedTuple):
    flops: float
    bytes_per_second: float
    host_seconds: float  # to launch one layer's kernels


_CPU, _GPU = _Device(2e11, 1e10, 0), _Device(4e14, 3e12, 1e-3)


def link_bytes_per_second(adjacent_ranks: int) -> float:
    """How fast a GPU sends within each group of so many ranks. Groups that do not tile a node use the network."""
    return _NETWORK_BYTES_PER_SECOND if _NODE_GPUS % adjacent_ranks else _NVLINK_BYTES_PER_SECOND


class Speed:
    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._config, self._dims = estimator, estimator.model.config, estimator.model.dims
        self._device = _CPU if estimator.model.runtime.device.type == "cpu" else _GPU

    def forward_seconds(self, tokens: int) -> float:
        """A pass reads every weight, even of an MoE, and computes with those that a token uses."""
        busy = self._weight_bytes * self._dims.pp / self._device.bytes_per_second + self._arithmetic_seconds(tokens)
        return max(busy, self._device.host_seconds * self._config.decoder.spec.num_layers)

    def training_seconds_per_token(self, tokens: int, mode: Recompute) -> float:
        return _PASSES[mode] * self.forward_seconds(tokens) / tokens

    def tokens_that_hide_reading(self, summary: OffloadSummary, updates: int) -> int:
        """A replica's update on more tokens than this computes for longer than it reads."""
        reading = summary.read_from_host / HOST_BYTES_PER_SECOND + summary.read_from_disk / DISK_BYTES_PER_SECOND
        return math.ceil(reading / updates / (_PASSES["full"] * self._arithmetic_seconds(1)))

    def _arithmetic_seconds(self, tokens: int) -> float:
        return 2 * self._active_parameters * tokens / self._dims.tp / self._device.flops

    @cached_property
    def _weight_bytes(self) -> int:
        """With those that are offloaded."""
        one_token = Workload(1, self._dims.pp, 1, self._dims.pp, 1)
        return max(stage.memory.weights for stage in self._estimator.stages(one_token, "none", measure=False))

    @cached_property
    def _active_parameters(self) -> float:
        config, moe = self._config, self._config.decoder.spec.moe
        if not moe:
            return config.parameters
        routed = sum(math.prod(info.shape) for info in config.schema.projections.values() if info.is_routed)
        return config.parameters - routed * (1 - moe.top_k / moe.experts)
