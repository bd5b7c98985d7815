"""A module's own parameters, each with how it is sharded."""

import torch
from torch import nn

from graftwork.parallel.shard import Shard


class Weighted(nn.Module):
    """The facts are kept on the module, since FSDP replaces the parameters."""

    weight: nn.Parameter

    def __init__(self) -> None:
        super().__init__()
        self.shards: dict[str, Shard] = {}

    def declare(self, name: str, shard: Shard) -> None:
        self.shards[name] = shard
        self.register_parameter(name, nn.Parameter(torch.empty(shard.region.local_shape)))
