"""What the native decoder and a wrapped transformers model have in common: named weights, and adapters on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from graftwork.config.settings import Quantize
from graftwork.distributed.collectives import SINGLE_RANK
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.kernels.runtime import Runtime, get_kernels
from graftwork.layers.adaptable import AdaptableModule
from graftwork.layers.base import QuantizableModule, ShardedModule, StorageKind, WeightFormat, parameter_infos
from graftwork.layers.linear import Projection
from graftwork.layers.lora_copies import LoraCopies
from graftwork.lora.copies import CopyLayer, ReadBase, TrainedCopy


class ShardedModel(nn.Module, ABC):
    """One rank's shard of a model. It is built on the meta device, and takes no memory until it is allocated."""

    def __init__(self, runtime: Runtime, mesh: Mesh | None) -> None:
        super().__init__()
        self.runtime, self.mesh, self.kernels = runtime, mesh or Mesh(), get_kernels(runtime)
        self._lora_copies: dict[str, LoraCopies] = {}

    @property
    @abstractmethod
    def layers(self) -> Sequence[nn.Module]:
        """Those of this pipeline stage, in their order."""

    @abstractmethod
    def set_weight_formats(self, quantize: Quantize, stored: Callable[[str], WeightFormat | None]) -> None:
        """Choose how each frozen weight is stored. `stored` maps a module's name to its format in the checkpoint."""

    @abstractmethod
    def _hf_name(self, path: str) -> str:
        """The name in transformers of the module or parameter at this path."""

    def projections(self) -> dict[str, Projection]:
        return {self._hf_name(path): module for path, module in self.named_modules() if isinstance(module, Projection)}

    def adaptable_modules(self) -> dict[str, AdaptableModule]:
        """The projections, the embedding and the norms of the residual stream, by their Hugging Face names."""
        found = ((path, module) for path, module in self.named_modules() if isinstance(module, AdaptableModule))
        return {self._hf_name(path): module for path, module in found}

    def add_copy(
        self, adapter: str, name: str, copy: TrainedCopy, users: Sequence[AdaptableModule], read_base: ReadBase
    ) -> CopyLayer:
        """Gives this stage's `users` of the base's parameter `name` this rank's shard of an adapter's copy of it."""
        key, mesh = name.rpartition(".")[2], self.mesh
        base = users[0].base_shard(key)
        shard = replace(base, pp_group=mesh.tied_embedding if copy.is_tied else SINGLE_RANK)
        if copy.tokens:
            shard = replace(shard, region=Region.full(copy.shape(base.region.shape)), tp_group=mesh.tp)
        values = copy.local_values(shard.region, base.region.shape, read_base)
        values = values if values.is_meta else values.to(self.runtime.device)
        layer = CopyLayer(name, copy, values, shard, base.region.spans[0][0])
        for module in users:
            module.set_layer(adapter, key, layer)
        return layer

    def quantizable_modules(self) -> dict[str, QuantizableModule]:
        """The projections and the embedding, by their Hugging Face names."""
        found = ((path, module) for path, module in self.named_modules() if isinstance(module, QuantizableModule))
        return {self._hf_name(path): module for path, module in found}

    @torch.inference_mode(False)  # under a caller's inference mode, the copies could never be trained with or updated
    def refresh_lora(self, adapter: str, version: Hashable = None) -> None:
        """Update an adapter's copies in the compute dtype, unless they are of this `version`. None always updates.

        The first call allocates them. From then on passes read only the copies, so call it after every change.
        """
        if self.kernels.fuses_projections:
            if adapter not in self._lora_copies:
                self._lora_copies[adapter] = LoraCopies(self, adapter, self.runtime.dtype)
            self._lora_copies[adapter].refresh(version)

    def remove_lora(self, adapter: str) -> None:
        self._lora_copies.pop(adapter, None)
        for module in self.adaptable_modules().values():
            module.remove_layers(adapter)

    def lora_copy_tensors(self) -> list[Tensor]:
        return [tensor for copies in self._lora_copies.values() for tensor in copies.tensors]

    def base_parameters(self) -> dict[str, nn.Parameter]:
        """Every parameter except those of adapters. A tied head appears only under the embedding's name."""
        return {self._hf_name(path): weight for path, weight in self.named_parameters() if ".adapters." not in path}

    def base_shards(self) -> dict[str, ShardSpec]:
        return {self._hf_name(info.name): info.shard for info in parameter_infos(self)}

    def base_storage_kinds(self) -> dict[str, StorageKind]:
        return {self._hf_name(info.name): info.storage for info in parameter_infos(self)}

    def tied_names(self) -> dict[str, list[str]]:
        """All names of each parameter that has several, such as a tied embedding's, by the first of them."""
        names: dict[nn.Parameter, list[str]] = {}
        for path, parameter in self.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(self._hf_name(path))
        return {several[0]: several for several in names.values() if len(several) > 1}

    def _hand_out_kernels(self) -> None:
        for module in self.modules():
            if isinstance(module, ShardedModule):
                module.kernels = self.kernels
