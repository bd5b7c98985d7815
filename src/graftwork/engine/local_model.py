"""This rank's share of a model, in memory."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from graftwork.engine.blueprint import Blueprint
from graftwork.models.decoder import Decoder
from graftwork.nn.adapter import Factors, Site
from graftwork.parallel.holdings import Holdings
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Held
from graftwork.train.fsdp import Fsdp


class LocalModel:
    def __init__(self, blueprint: Blueprint, mesh: Mesh, tunes_base: bool) -> None:
        parallel, runtime = blueprint.settings.parallel, blueprint.runtime
        self.decoder = decoder = Decoder(blueprint.decoder.spec, runtime, mesh)
        self._fsdp = Fsdp(decoder, parallel.reshard_after_forward) if parallel.fsdp else None
        shards = decoder.base_shards()
        for module in (*decoder.model.layers.values(), decoder):
            for parameter in (each for each in module.parameters() if each.is_meta):
                empty = torch.empty_like(
                    parameter, dtype=torch.float32 if tunes_base else runtime.dtype, device=runtime.device
                )
                torch.utils.swap_tensors(parameter, nn.Parameter(empty, tunes_base))  # a tied head stays tied
            for owner in module.modules():
                for name, buffer in owner.named_buffers(recurse=False):
                    setattr(owner, name, buffer.to(runtime.device))
            if self._fsdp:
                self._fsdp.shard(module)
        plain = {name: Held(each, shards[name]) for name, each in decoder.base_parameters().items()}
        self.base = Holdings(mesh.world, self._fsdp.hold(shards) if self._fsdp else plain)
        self.fingerprint = blueprint.base.load(self.base)

    def attach(
        self, slot: str, sites: Iterable[Site], factors: Callable[[Site], Factors], trained: bool, dropout: float = 0.0
    ) -> dict[str, Held]:
        """Keeps this rank's part of each site's whole `factors`, and returns those parameters by name."""
        projections, held = self.decoder.projections(), dict[str, Held]()
        for site in (site for site in sites if site.projection in projections):
            low_rank = projections[site.projection].attach(
                slot, site, factors(site), dropout, self.decoder.runtime.device
            )
            low_rank.requires_grad_(trained)
            held |= dict(zip(site.parameter_names, low_rank.held, strict=True))
        return held

    def gathered(self) -> AbstractContextManager[None]:
        return self._fsdp.gathered() if self._fsdp else nullcontext()

    def settle(self) -> None:
        """Ends a run of passes."""
        if self._fsdp:
            self._fsdp.take_gradients()
            self._fsdp.release()
