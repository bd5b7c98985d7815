"""This rank's shard of the model, in memory, with the LoRA layers of any number of adapters on it."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Self, cast

import torch
from torch import nn

from graftwork.allocator import prefer_huge_pages
from graftwork.checkpoint.base_weights import QuantState
from graftwork.distributed.mesh import FirstPassTimeout, Mesh
from graftwork.distributed.sharding import ShardedStateDict, ShardedTensor
from graftwork.engine.adapter_config import AdapterConfig
from graftwork.engine.fsdp import Fsdp
from graftwork.engine.model_config import ModelConfig
from graftwork.layers.adaptable import LoraModule
from graftwork.layers.base import WeightFormat, is_trainable, parameter_infos, storage_dtype
from graftwork.layers.joined import join_weights
from graftwork.layers.linear import Linear
from graftwork.lora.weights import AdapterLayer, LoraLayer
from graftwork.models.backends import build_model
from graftwork.models.decoder import Decoder
from graftwork.offload.streamer import WeightStreamer


class LocalModel:
    """The constructor allocates the weights, and `loaded` also reads them from the checkpoint."""

    def __init__(
        self, config: ModelConfig, mesh: Mesh, tunes_base: bool, stored_format: Callable[[str], WeightFormat | None]
    ) -> None:
        """`stored_format` gives the format of a module's weight in the checkpoint."""
        parallel, runtime = config.settings.parallel, config.runtime
        self.decoder = decoder = build_model(config.decoder.spec, runtime, mesh)
        decoder.set_weight_formats(config.quantize, stored_format)
        unallocated = set(decoder.parameters())
        self._fsdp = Fsdp(decoder, parallel.reshard_after_forward, tunes_base) if parallel.fsdp else None
        self.first_rollout = FirstPassTimeout(mesh, parallel.timeout, compiles=runtime.device.type != "cpu")
        self.streamer = WeightStreamer(cast(Decoder, decoder), config.offload) if config.offload else None
        self._offloaded = self.streamer.modules if self.streamer else {}
        offloaded = {parameter for module in self._offloaded.values() for parameter in module.stored_parameters}
        # Layer by layer, so that FSDP shards each before the next is allocated.
        for module in (*decoder.layers, decoder):
            for _, parameter, _, storage in parameter_infos(module):
                if parameter in unallocated:
                    unallocated.remove(parameter)
                    dtype = storage_dtype(storage, runtime.dtype, tunes_base)
                    if parameter in offloaded:  # one element stands in for it, until the streamer has a place for it
                        empty = torch.empty(1, dtype=dtype, device=runtime.device).expand(parameter.shape)
                    else:
                        empty = torch.empty_like(parameter, dtype=dtype, device=runtime.device)
                    # Swapping in place keeps a tied head tied.
                    torch.utils.swap_tensors(parameter, nn.Parameter(empty, tunes_base and is_trainable(storage)))
            for owner in module.modules():
                for name, buffer in owner.named_buffers(recurse=False):
                    setattr(owner, name, buffer.to(runtime.device))
            if self._fsdp:
                self._fsdp.shard(module)
            elif not self.streamer:
                join_weights(module, runtime.dtype)
        if runtime.device.type == "cpu" and not self._fsdp:
            storages = (parameter.untyped_storage() for parameter in decoder.parameters())
            prefer_huge_pages((storage.data_ptr(), storage.nbytes()) for storage in storages)
        shards = decoder.base_shards()
        plain = {name: ShardedTensor(weight, shards[name]) for name, weight in decoder.base_parameters().items()}
        self.weights = self._fsdp.local_parameters(shards) if self._fsdp else plain

    @classmethod
    def loaded(cls, config: ModelConfig, mesh: Mesh, tunes_base: bool) -> Self:
        model = cls(config, mesh, tunes_base, config.base.stored_format)
        model._load(config)
        return model

    def _load(self, config: ModelConfig) -> None:
        weights, quantized = dict(self.weights), {}
        for name, projection in self.decoder.projections().items():
            if projection.codec:
                codes, shard = weights.pop(f"{name}.codes")
                # The loader reads the weight, not the codes: the rows that FSDP leaves here, and the weight's columns.
                unpacked = projection.shard.region
                region = shard.region.with_axis(-1, unpacked.shape[-1], unpacked.spans[-1])
                weights[f"{name}.weight"] = ShardedTensor(codes, replace(shard, region=region))
                quantized[f"{name}.weight"] = QuantState(projection.codec, weights.pop(f"{name}.scales").tensor)
        self._checkpoint = config.base
        self.base = ShardedStateDict(self.decoder.mesh.world, weights)
        self.fingerprint, source = config.base.load(self.base, quantized, self._offloaded)
        if streamer := self.streamer:
            device, host_bytes = self.decoder.runtime.device, streamer.plan.host_weight_bytes
            self.base.world.run_on_all(lambda: source.prepare(device, streamer.host_order, host_bytes))
            streamer.start(source)
            weakref.finalize(self, streamer.close)

    def add_lora(self, lora_id: str, adapter: AdapterConfig) -> dict[str, ShardedTensor]:
        """Puts this rank's shard of an adapter on the model, and returns its parameters by name. All ranks call it."""
        modules, device = self.decoder.adaptable_modules(), self.decoder.runtime.device
        dropout, layers, fresh = adapter.settings.lora.dropout, list[AdapterLayer](), list[LoraLayer]()
        for target in adapter.specs:
            if isinstance(module := modules.get(target.projection), LoraModule):  # or it is in another pipeline stage
                home = torch.device("cpu") if module.offloads_lora else device
                layers.append(layer := module.add_lora(lora_id, target, adapter.initial_weights(target), dropout, home))
                fresh += [] if target in adapter.warm_start else [layer]
                if self.streamer and module.offloads_lora:
                    self.streamer.host_adapters.adopt(layer)
        for target in (target for target, spec in adapter.specs.items() if spec.uses_gate_a):
            up, gate = (modules[own.projection].lora_layers(lora_id)[own.part] for own in (target, target.gate))
            up.share_a(gate)
        for name, copy in adapter.copies.items():
            if users := [modules[owner] for owner in copy.users(name, adapter.schema) if owner in modules]:
                layers.append(self.decoder.add_copy(lora_id, name, copy, users, partial(self._checkpoint.read, name)))
        if adapter.is_dora:
            self.refresh_norms(lora_id)
            for layer in fresh:  # so that it starts as the base
                layer.magnitude.detach().copy_(cast(torch.Tensor, layer.norms))
        return _parameters_of([layer.requires_grad_(adapter.trainable) for layer in layers])

    def copy_lora(self, source_id: str, lora_id: str) -> dict[str, ShardedTensor]:
        """Adds a frozen copy of another adapter, and returns its parameters by name."""
        frozen: dict[AdapterLayer, AdapterLayer] = {}  # a tied layer is in two modules
        for module in self.decoder.adaptable_modules().values():
            for key, layer in module.adapter_layers(source_id).items():
                frozen[layer] = copy = frozen.get(layer) or layer.snapshot()
                module.set_layer(lora_id, key, copy)
                if self.streamer and isinstance(copy, LoraLayer) and cast(LoraModule, module).offloads_lora:
                    self.streamer.host_adapters.adopt(copy)
        return _parameters_of(list(frozen.values()))

    @torch.inference_mode(False)
    def refresh_norms(self, lora_id: str) -> None:
        """For DoRA, after every change of its weights. It reads each adapted weight once. All ranks call it."""
        done: set[nn.Module] = set()
        with self.streaming():
            for block in self._each_block():
                for module in block.modules():
                    if isinstance(module, Linear) and module not in done and module.lora_layers(lora_id):
                        module.refresh_norms(lora_id, self.decoder.runtime.dtype)
                        done.add(module)

    def remove_lora(self, lora_id: str) -> None:
        self.decoder.remove_lora(lora_id)

    def refresh_lora(self, lora_id: str, version: Hashable) -> None:
        self.decoder.refresh_lora(lora_id, version)

    def unsharded(self) -> AbstractContextManager[None]:
        """Under FSDP, keeps all weights all-gathered until the context ends."""
        return self._fsdp.unsharded() if self._fsdp else nullcontext()

    def with_head(self) -> AbstractContextManager[None]:
        """Under FSDP, keeps what is outside the layers all-gathered, for `compute_logits` outside a pass."""
        return self._fsdp.gathered(self.decoder) if self._fsdp else nullcontext()

    def streaming(self) -> AbstractContextManager[None]:
        """Every pass runs in this context, which fails if offloaded weights could not be read as they were loaded."""
        return self.streamer.running() if self.streamer else nullcontext()

    def finalize_grads(self) -> None:
        """Ends a batch. Under FSDP, hands the gradients to the local shards and frees the all-gathered weights."""
        if self._fsdp:
            self._fsdp.move_grads_to_local()
            self._fsdp.reshard()

    def _each_block(self) -> Iterator[nn.Module]:
        """Yields each layer while its dense weights are in memory, and last the whole model, for what is outside."""
        for index, layer in zip(self.decoder.stage, self.decoder.layers, strict=True):
            if self.streamer:
                self.streamer.enter(index)
            with self._fsdp.gathered(layer) if self._fsdp else nullcontext():
                yield layer
        with self._fsdp.gathered(self.decoder) if self._fsdp else nullcontext():
            yield self.decoder


def _parameters_of(layers: list[AdapterLayer]) -> dict[str, ShardedTensor]:
    return {name: shard for layer in layers for name, shard in layer.sharded_tensors.items()}
