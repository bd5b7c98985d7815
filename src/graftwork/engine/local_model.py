"""This rank's share of a model, in memory."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import nn

from graftwork.checkpoint.base import Quantised
from graftwork.checkpoint.files import writing
from graftwork.checkpoint.peft_export import write_adapter
from graftwork.engine.blueprint import Blueprint
from graftwork.models.decoder import Decoder
from graftwork.nn.adapter import Factors, Site
from graftwork.nn.weighted import Holding, declared, stored_type
from graftwork.parallel.holdings import Holdings
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Held
from graftwork.targets.plan import Size
from graftwork.train.fsdp import Fsdp


class LocalModel:
    """Making one gives the weights their memory. `loaded` also fills them."""

    def __init__(
        self, blueprint: Blueprint, mesh: Mesh, tunes_base: bool, stored: Callable[[str], Holding | None]
    ) -> None:
        """`stored` gives what a module's weight is in the checkpoint."""
        parallel, runtime = blueprint.settings.parallel, blueprint.runtime
        self._blueprint, self.decoder = blueprint, Decoder(blueprint.decoder.spec, runtime, mesh)
        self.decoder.compact(blueprint.quantize, stored)
        decoder, unplaced = self.decoder, set(self.decoder.parameters())
        self._fsdp = Fsdp(decoder, parallel.reshard_after_forward, tunes_base) if parallel.fsdp else None
        for module in (*decoder.model.layers.values(), decoder):
            for _, parameter, _, storage in declared(module):
                if parameter in unplaced:
                    unplaced.remove(parameter)
                    dtype, is_trained = (
                        stored_type(storage, runtime.dtype, tunes_base),
                        tunes_base and storage != "fixed",
                    )
                    empty = torch.empty_like(parameter, dtype=dtype, device=runtime.device)
                    torch.utils.swap_tensors(parameter, nn.Parameter(empty, is_trained))  # a tied head stays tied
            for owner in module.modules():
                for name, buffer in owner.named_buffers(recurse=False):
                    setattr(owner, name, buffer.to(runtime.device))
            if self._fsdp:
                self._fsdp.shard(module)
        shards = decoder.base_shards()
        plain = {name: Held(each, shards[name]) for name, each in decoder.base_parameters().items()}
        self.held = self._fsdp.hold(shards) if self._fsdp else plain

    @classmethod
    def loaded(cls, blueprint: Blueprint, mesh: Mesh, tunes_base: bool) -> Self:
        model = cls(blueprint, mesh, tunes_base, blueprint.base.holding)
        model._load()
        return model

    def _load(self) -> None:
        weights, quantised = dict(self.held), {}
        for name, projection in self.decoder.projections().items():
            if projection.codec:
                (codes, shard), whole = weights.pop(f"{name}.codes"), projection.shard.region
                # The rows that FSDP leaves here, and the weight's own columns.
                region = shard.region.with_axis(-1, whole.shape[-1], whole.spans[-1])
                weights[f"{name}.weight"] = Held(codes, replace(shard, region=region))
                quantised[f"{name}.weight"] = Quantised(projection.codec, weights.pop(f"{name}.scales").tensor)
        self.base = Holdings(self.decoder.mesh.world, weights)
        self.fingerprint = self._blueprint.base.load(self.base, quantised)

    def attach(
        self, slot: str, sites: Iterable[Site], factors: Callable[[Site], Factors], trained: bool, dropout: float = 0.0
    ) -> dict[str, Held]:
        """Keeps this rank's part of each site's whole `factors`, and returns those parameters by name."""
        projections, everywhere = self.decoder.projections(), self._blueprint.decoder.projections()
        held: dict[str, Held] = {}
        for site in sites:
            assert site.projection in everywhere, f"no stage has {site.projection}"
            if site.projection in projections:
                low_rank = projections[site.projection].attach(
                    slot, site, factors(site), dropout, self.decoder.runtime.device
                )
                low_rank.requires_grad_(trained)
                held |= dict(zip(site.parameter_names, low_rank.held, strict=True))
        return held

    def snapshot(self, slot: str, to: str) -> dict[str, Held]:
        """As `attach`, for a frozen copy of another slot."""
        held: dict[str, Held] = {}
        for name, projection in self.decoder.projections().items():
            for part, low_rank in projection.attached(slot).items():
                copied = projection.adopt(to, part, low_rank.snapshot())
                held |= dict(zip(Site(name, part).parameter_names, copied.held, strict=True))
        return held

    def detach(self, slot: str) -> None:
        for projection in self.decoder.projections().values():
            projection.detach(slot)

    def export_adapter(self, folder: Path, plan: Mapping[Site, Size], parameters: Holdings) -> None:
        """For PEFT. The first rank gathers and writes it."""
        adapter = {}
        for site, size in plan.items():
            a, b = map(parameters.gather, site.parameter_names)
            if a is not None and b is not None:
                adapter[site] = Factors(a, b, size.alpha)

        def write() -> None:
            with writing(folder):
                write_adapter(folder, self._blueprint.inventory, adapter, self._blueprint.export)

        parameters.world.lead(write)

    def gathered(self) -> AbstractContextManager[None]:
        return self._fsdp.gathered() if self._fsdp else nullcontext()

    def settle(self) -> None:
        """Ends a run of passes."""
        if self._fsdp:
            self._fsdp.take_gradients()
            self._fsdp.release()
