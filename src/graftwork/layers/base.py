"""Base classes that record how each parameter is sharded and stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from graftwork.distributed.sharding import ShardSpec
from graftwork.kernels.base import TORCH_KERNELS, Kernels
from graftwork.kernels.quantization import ExpertSlots, QuantCodec, QuantizedWeight

# "compute": in the compute dtype, or in fp32 while it is trained.
# "fp32": always in fp32, and not sharded by FSDP. For small parameters.
# "fp32_frozen": like "fp32", and never trained.
# A dtype: frozen, and stored in that dtype.
StorageKind = Literal["compute", "fp32", "fp32_frozen"] | torch.dtype
# How a frozen weight is stored, if not in the compute dtype.
WeightFormat = QuantCodec | Literal["bfloat16"]


def storage_dtype(storage: StorageKind, compute: torch.dtype, tunes_base: bool) -> torch.dtype:
    if isinstance(storage, torch.dtype):
        return storage
    return compute if storage == "compute" and not tunes_base else torch.float32


def is_trainable(storage: StorageKind) -> bool:
    return storage in ("compute", "fp32")


class ShardedModule(nn.Module):
    """A module that records its parameters' sharding itself, because FSDP replaces the parameter objects."""

    weight: nn.Parameter
    kernels: Kernels = TORCH_KERNELS  # the decoder replaces this with its runtime's kernels

    def __init__(self) -> None:
        super().__init__()
        self.shards: dict[str, ShardSpec] = {}
        self.storage_kinds: dict[str, StorageKind] = {}

    def add_parameter(self, name: str, shard: ShardSpec, storage: StorageKind = "compute") -> None:
        self.shards[name] = shard
        self.storage_kinds[name] = storage
        self.register_parameter(name, nn.Parameter(torch.empty(shard.region.local_shape)))


class QuantizableModule(ShardedModule):
    """A projection or an embedding, whose large weight may be stored in bf16 or quantized while it is frozen.

    `set_weight_format` decides how the weight is stored, and the forward pass gets it only through `read_weight`.
    An offloaded weight has no memory of its own: its parameters are views of a buffer that layers take turns in, or
    they only give its shape, and `expert_cache` says where its experts are at the moment.
    """

    def __init__(self, shard: ShardSpec) -> None:
        super().__init__()
        self.shard = shard  # of the weight, whatever its format
        self.codec: QuantCodec | None = None
        self.add_parameter("weight", shard)
        self.expert_cache: Callable[[], tuple[Sequence[Tensor], ExpertSlots]] | None = None

    @property
    def stored_parameters(self) -> list[nn.Parameter]:
        """The weight, or its codes and scales."""
        return [self.get_parameter("codes"), self.get_parameter("scales")] if self.codec else [self.weight]

    def set_weight_format(self, weight_format: WeightFormat) -> None:
        """Call this before the weight is allocated. Quantizing replaces `weight` by `codes` and `scales`."""
        if not isinstance(weight_format, QuantCodec):
            self.storage_kinds["weight"] = torch.bfloat16
            return
        del self.weight, self.shards["weight"], self.storage_kinds["weight"]
        self.codec = codec = weight_format
        region = self.shard.region
        # A rank keeps every quantization group that its columns touch, so that sharding changes no quantized value.
        groups = codec.groups_covering(region.spans[-1][0])
        num_groups = len(codec.groups_covering(range(region.shape[-1])))
        for name, size, dtype in (("codes", codec.bytes_per_group, torch.uint8), ("scales", 1, codec.scale_dtype)):
            local = region.with_axis(-1, num_groups * size, (range(groups.start * size, groups.stop * size),))
            with torch.device("meta"):
                self.add_parameter(name, replace(self.shard, region=local), dtype)

    def read_weight(self, dtype: torch.dtype, cast: bool = True) -> Tensor | QuantizedWeight:
        """The weight for a matmul in `dtype`. Kernels dequantize a `QuantizedWeight` one block at a time.

        Without `cast`, a plain tensor keeps the dtype in which it is stored.
        """
        stored, slots = self.expert_cache() if self.expert_cache else (self.stored_parameters, None)
        values = stored[0]
        if self.codec:
            (columns,) = self.shard.region.spans[-1]
            first = columns.start % self.codec.group_size
            return QuantizedWeight(values, dtype, range(first, first + len(columns)), self.codec, stored[1], slots)
        if not slots and self.storage_kinds["weight"] in ("compute", "fp32_frozen", dtype):
            return values.to(dtype) if cast else values
        return QuantizedWeight(values, dtype, range(values.shape[-1]), slots=slots)

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        weight = self.read_weight(dtype)
        return weight if isinstance(weight, Tensor) else self.kernels.dequantize(weight)


class ParameterInfo(NamedTuple):
    name: str
    parameter: nn.Parameter
    shard: ShardSpec
    storage: StorageKind


def parameter_infos(root: nn.Module) -> Iterator[ParameterInfo]:
    """Yield every parameter under `root` except those of adapters. A tied one appears under both of its names."""
    for path, module in root.named_modules():
        records = vars(module)  # of a `ShardedModule`, or of a transformers module that has been given them
        for name, shard in records.get("shards", {}).items():
            yield ParameterInfo(f"{path}.{name}", getattr(module, name), shard, records["storage_kinds"][name])
