"""Base classes of the modules that hold adapters' parameters, and the way in which a mixed batch goes through them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext
from graftwork.distributed.sharding import ShardSpec
from graftwork.kernels.lora import ProjectionOperands
from graftwork.layers.base import ShardedModule
from graftwork.lora.copies import CopyLayer
from graftwork.lora.weights import AdapterLayer, LoraLayer, LoraTarget, LoraWeights

# (an adapter, the module's output so far, its input) -> the output under that adapter
AdapterChange = Callable[[str | None, Tensor, Tensor], Tensor]


class AdaptableModule(ShardedModule):
    """An adapter has either LoRA on it, by part, or copies of its parameters, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.adapters = nn.ModuleDict()  # adapter name -> part or parameter -> its layer
        # The same in plain dicts, which are faster: all of them, and the two kinds apart.
        self._layers: dict[str | None, dict[str, AdapterLayer]] = {}
        self._lora_layers: dict[str | None, dict[str, LoraLayer]] = {}
        self._copy_layers: dict[str | None, dict[str, CopyLayer]] = {}

    def set_layer(self, adapter: str, key: str, layer: AdapterLayer) -> None:
        self._layers[adapter] = self.adapter_layers(adapter) | {key: layer}
        self.adapters[adapter] = nn.ModuleDict(self._layers[adapter])
        if isinstance(layer, LoraLayer):
            self._lora_layers[adapter] = self.lora_layers(adapter) | {key: layer}
        elif isinstance(layer, CopyLayer):
            self._copy_layers[adapter] = self.copy_layers(adapter) | {key: layer}

    def remove_layers(self, adapter: str) -> None:
        if self._layers.pop(adapter, None):
            del self.adapters[adapter]
            self._lora_layers.pop(adapter, None)
            self._copy_layers.pop(adapter, None)

    def adapter_layers(self, adapter: str | None) -> dict[str, AdapterLayer]:
        return self._layers.get(adapter, {})

    def lora_layers(self, adapter: str | None) -> dict[str, LoraLayer]:
        return self._lora_layers.get(adapter, {})

    def copy_layers(self, adapter: str | None) -> dict[str, CopyLayer]:
        return self._copy_layers.get(adapter, {})

    def base_shard(self, parameter: str) -> ShardSpec:
        return self.shards[parameter]

    @property
    def base_parameter_names(self) -> list[str]:
        return list(self.shards)

    def needs_own_code(self, adapter: str | None) -> bool:
        """Whether the adapter does more here than the kernels' LoRA terms can, and so needs `for_each_adapter`."""
        return adapter in self._copy_layers

    def for_each_adapter(self, lora: LoraContext, y: Tensor, x: Tensor, change: AdapterChange) -> Tensor:
        """Changes each row of y by its own adapter, if that `needs_own_code`.

        In a mixed batch, `change` gets all rows, so that no shape depends on the data. Those of other adapters are
        zeroed first, so that a value that is not finite reaches no other adapter's gradient.
        """
        if not lora.mapping:
            return change(lora.adapter, y, x) if self.needs_own_code(lora.adapter) else y
        for index, adapter in enumerate(lora.adapters):
            if self.needs_own_code(adapter):
                is_own = lora.mapping.adapter_indices == index
                own_y, own_x = (rows.where(is_own[:, None] if rows.ndim > 1 else is_own, 0) for rows in (y, x))
                y = torch.where(is_own[:, None], change(adapter, own_y, own_x), y)
        return y

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight.T` for an fp32 parameter of an adapter, by the same kernel as every projection."""
        operands = ProjectionOperands(weight if self.kernels.casts_weights else weight.to(x.dtype))
        return self.kernels.project(x, [operands])[0]


class LoraModule(AdaptableModule):
    """A projection or an embedding."""

    shard: ShardSpec  # of its weight, whatever the format
    offloads_lora = False  # whether its adapters wait on the host

    def base_shard(self, parameter: str) -> ShardSpec:
        return self.shard if parameter == "weight" else self.shards[parameter]

    @property
    def base_parameter_names(self) -> list[str]:
        return list(dict.fromkeys(["weight", *self.shards]))

    def lora_shards(self, part: str, rank: int, shared: bool = False) -> tuple[ShardSpec, ShardSpec]:
        """Derive the sharding of LoRA's A and B from that of the weight."""
        raise NotImplementedError

    def add_lora(
        self, adapter: str, target: LoraTarget, weights: LoraWeights, dropout: float, device: torch.device
    ) -> LoraLayer:
        """Keep this rank's shard of the unsharded `weights`, under an adapter's name."""
        shards = self.lora_shards(target.part, weights.rank, weights.is_shared)
        self.set_layer(adapter, target.part, layer := LoraLayer(target, weights, shards, dropout, device))
        return layer
