"""Tensors that are spread over ranks. Where several hold a region, the first of them owns it."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from graftwork.errors import NotFiniteError
from graftwork.parallel.group import Group
from graftwork.parallel.shard import Box, Held, Region


class Holdings:
    """Every rank must make one, from what it holds."""

    def __init__(self, world: Group, held: Mapping[str, Held]) -> None:
        self.world, self.held = world, dict(held)
        self._owners: dict[str, dict[Region, int]] = {}
        for rank, regions in enumerate(world.collect({name: each.shard.region for name, each in held.items()})):
            for name, region in regions.items():
                self._owners.setdefault(name, {}).setdefault(region, rank)
        # Over all ranks these count each element once.
        self.owned = {name for name, each in held.items() if self._owners[name][each.shard.region] == world.rank}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the whole tensors, those that this rank holds nothing of too."""
        return {name: next(iter(regions)).shape for name, regions in self._owners.items()}

    def owner(self, name: str, box: Box) -> int | None:
        """The rank that owns all of a block, if one does."""
        return next((rank for region, rank in self._owners[name].items() if region.contains(box)), None)

    def block(self, name: str, box: Box) -> Tensor:
        """One that this rank holds all of."""
        tensor, shard = self.held[name]
        ((_, held),) = shard.region.overlaps(box)
        return tensor.detach()[held]

    def require_finite(self) -> None:
        """Before they are written. Every rank must ask."""

        def check() -> None:
            for name, each in self.held.items():
                if not each.tensor.isfinite().all():
                    raise NotFiniteError(f"{name} is not finite, so nothing was written.")

        self.world.each(check)

    def gather(self, name: str, gradient: bool = False) -> Tensor | None:
        """The whole tensor, or its gradient, on the first rank's host. Every rank must ask, in the same order."""
        local = None
        if name in self.owned:
            local = self.held[name].tensor.grad if gradient else self.held[name].tensor
            assert local is not None
            local = local.detach().cpu().contiguous()
        if self.world.rank:
            if local is not None:
                dist.send(local, group=self.world.handle, group_dst=0)
            return None

        whole = None
        for region, rank in self._owners[name].items():
            part = local if local is not None and rank == 0 else self._receive(region, rank)
            if region.is_whole:
                whole = part
                continue
            whole = part.new_empty(region.shape) if whole is None else whole
            for inside, held in region.overlaps():
                whole[inside] = part[held]
        return whole

    def _receive(self, region: Region, rank: int) -> Tensor:
        """What is trained is fp32, and nothing else is gathered."""
        dist.recv(part := torch.empty(region.local_shape), group=self.world.handle, group_src=rank)
        return part
