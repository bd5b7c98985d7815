"""A module's own parameters, each with how it is sharded and stored."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import nn

from graftwork.ops.codecs import Codec
from graftwork.ops.kernels import PLAIN, Kernels
from graftwork.parallel.shard import Shard

# plain: in the compute type, or fp32 while it is trained. exact: small, always fp32, and outside FSDP.
# fixed: exact, and never trained. A type: frozen, and held in that.
Storage = Literal["plain", "exact", "fixed"] | torch.dtype
Holding = Codec | Literal["bfloat16"]


def stored_type(storage: Storage, compute: torch.dtype, tunes_base: bool) -> torch.dtype:
    if isinstance(storage, torch.dtype):
        return storage
    return compute if storage == "plain" and not tunes_base else torch.float32


class Weighted(nn.Module):
    """The facts are kept on the module, since FSDP replaces the parameters."""

    weight: nn.Parameter
    kernels: Kernels = PLAIN  # the decoder sets its runtime's

    def __init__(self) -> None:
        super().__init__()
        self.shards: dict[str, Shard] = {}
        self.storages: dict[str, Storage] = {}

    def declare(self, name: str, shard: Shard, storage: Storage = "plain") -> None:
        self.shards[name], self.storages[name] = shard, storage
        self.register_parameter(name, nn.Parameter(torch.empty(shard.region.local_shape)))

    def hold_as(self, holding: Holding) -> None:
        """For a frozen `weight` that has no memory yet."""
        assert holding == "bfloat16", "only projections are quantised"
        self.storages["weight"] = torch.bfloat16


class Declared(NamedTuple):
    name: str
    parameter: nn.Parameter
    shard: Shard
    storage: Storage


def declared(root: nn.Module) -> Iterator[Declared]:
    """Every parameter within `root` but the adapters', a tied one under each of its names."""
    for path, module in root.named_modules():
        if isinstance(module, Weighted):
            for name, shard in module.shards.items():
                yield Declared(f"{path}.{name}", getattr(module, name), shard, module.storages[name])
