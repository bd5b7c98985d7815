"""FSDP2 over the base weights: one unit per layer, and a root unit for the embedding, the final norm and the head.

LoRA weights are attached afterwards and stay replicated, because they are small and adapters come and go.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from graftwork.distributed.collectives import RankGroup
from graftwork.distributed.sharding import ShardedTensor, ShardSpec
from graftwork.errors import UserError
from graftwork.layers.base import StorageKind, parameter_infos
from graftwork.layers.moe import Experts
from graftwork.models.backends import AnyModel


def is_fsdp_sharded(shard: ShardSpec, storage: StorageKind) -> bool:
    """False for weights that no other replica stores, and for small ones that the all-gather's cast would round."""
    return shard.dp_group.size > 1 and storage not in ("fp32", "fp32_frozen", torch.int64, torch.bool)


class Fsdp:
    def __init__(self, decoder: AnyModel, reshard_after_forward: bool, tunes_base: bool) -> None:
        self._param_dtype = decoder.runtime.dtype if tunes_base else None  # frozen weights are gathered as stored
        self._decoder, self._reshard = decoder, reshard_after_forward
        self._units: dict[Any, bool] = {}  # FSDP module -> its reshard_after_forward
        infos = list(parameter_infos(decoder))
        self._ignored = {info.parameter for info in infos if not is_fsdp_sharded(info.shard, info.storage)}
        quantized = {info.parameter for info in infos if info.storage == torch.uint8}
        if torch.__version__ < "2.13" and quantized - self._ignored:
            raise UserError("FSDP shards quantized weights from PyTorch 2.13 on. Upgrade, or set quantize=none.")
        self._views: list[tuple[Any, nn.Parameter]] = []

    def shard(self, module: nn.Module) -> None:
        """Call this on every layer as soon as it is allocated, and last on the decoder itself."""
        mesh, is_root = self._decoder.mesh, module is self._decoder
        if mesh.dispatch.size > 1 and mesh.expert_dp.size > 1 and not is_root:
            for experts in (child for child in module.modules() if isinstance(child, Experts)):
                self._wrap(experts, mesh.expert_dp, self._reshard)
        # The backward pass starts at the head, so freeing the root's weights would gain nothing.
        self._wrap(module, mesh.dp_cp, self._reshard and not is_root)

    def local_parameters(self, shards: Mapping[str, ShardSpec]) -> dict[str, ShardedTensor]:
        """Views each DTensor's local rows as a plain parameter, for the weight loader and the optimizer."""
        local = {}
        parameters: dict[str, Any] = self._decoder.base_parameters()
        for name, parameter in parameters.items():
            if parameter in self._ignored:
                local[name] = ShardedTensor(parameter, shards[name])
                continue
            view = nn.Parameter(parameter.to_local().detach(), parameter.requires_grad)
            replicas = shards[name].dp_group
            start = -(-len(parameter) // replicas.size) * replicas.rank  # FSDP splits rows as torch.chunk does
            local[name] = ShardedTensor(view, shards[name].fsdp_sharded(range(start, start + len(view))))
            self._views.append((parameter, view))
        return local

    def move_grads_to_local(self) -> None:
        for parameter, view in self._views:
            if parameter.grad is not None:
                view.grad, parameter.grad = parameter.grad.to_local(), None

    def reshard(self) -> None:
        """Frees the all-gathered weights, which an optimizer step would leave stale."""
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def gathered(self, unit: Any) -> Iterator[None]:
        """All-gathers one layer's own weights, or the root's, outside a pass."""
        unit.unshard()
        try:
            yield
        finally:
            unit.reshard()

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Keeps all weights gathered, so that replicas may run different numbers of forward passes."""
        for unit in self._units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            for unit, reshard in self._units.items():
                unit.set_reshard_after_forward(reshard, recurse=False)
            self.reshard()

    def _wrap(self, module: nn.Module, group: RankGroup, reshard: bool) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        runtime = self._decoder.runtime
        unit: Any = fully_shard(
            module,
            mesh=DeviceMesh.from_group(group.process_group, "cuda" if runtime.device.type == "cuda" else "cpu"),
            reshard_after_forward=reshard,
            mp_policy=MixedPrecisionPolicy(self._param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            ignored_params=self._ignored,
        )
        unit.set_gradient_divide_factor(1.0)  # a sum, not a mean
        unit.set_force_sum_reduction_for_comms(True)
        self._units[unit] = reshard
