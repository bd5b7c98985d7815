"""Ties offloaded weights to the layers, so that any pass finds a layer's weights in place when it gets there."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Self

from torch import nn
from torch.utils.hooks import RemovableHandle

from graftwork.allocator import release_freed_memory
from graftwork.checkpoint.weight_source import WeightSource
from graftwork.errors import NotFiniteError
from graftwork.layers.base import QuantizableModule
from graftwork.layers.joined import join_weights
from graftwork.layers.linear import Projection
from graftwork.layers.moe import Experts
from graftwork.models.decoder import Decoder
from graftwork.offload.arena import arena_bytes
from graftwork.offload.expert_cache import ExpertCache
from graftwork.offload.experts import OffloadedExperts
from graftwork.offload.host_adapters import HostAdapters
from graftwork.offload.layer_buffers import LayerBuffers
from graftwork.offload.plan import OffloadPlan
from graftwork.offload.reader import WeightReader

Modules = dict[str, QuantizableModule]  # by their Hugging Face names


class LayerWeights(NamedTuple):
    """The weights of one layer that can be offloaded."""

    dense: Modules  # those that every token uses
    routed: Modules
    experts: Experts | None

    @classmethod
    def of(cls, layer: nn.Module, decoder_modules: Modules) -> Self:
        experts = next((module for module in layer.modules() if isinstance(module, Experts)), None)
        own, routed = set(layer.modules()), set(experts.modules() if experts else ())
        dense = {name: module for name, module in decoder_modules.items() if module in own and module not in routed}
        return cls(dense, {name: module for name, module in decoder_modules.items() if module in routed}, experts)


def _joined(parts: Iterable[Modules]) -> Modules:
    return {name: module for part in parts for name, module in part.items()}


class WeightStreamer:
    """Make it before the weights are allocated, allocate all but those of `modules`, and then call `start`."""

    def __init__(self, decoder: Decoder, plan: OffloadPlan) -> None:
        self.plan, self._decoder = plan, decoder
        named = decoder.quantizable_modules()
        tables = decoder.lookup_tables
        self._layers = {int(index): LayerWeights.of(layer, named) for index, layer in decoder.model.layers.items()}
        self._embedding = {name: table for name, module in named.items() for table in tables if module is table}
        dense = _joined(self._layers[index].dense for index in sorted(plan.streamed_layers))
        routed = _joined(layer.routed for layer in self._layers.values())
        self.modules = dense | routed | dict(self._embedding)
        # Host memory goes to the most used weights first. Experts that all stay on the device need none.
        num_experts = sum(layer.experts.num_local for layer in self._layers.values() if layer.experts)
        self.host_order = [*dense, *(routed if plan.expert_slots < num_experts else ()), *self._embedding]
        self.host_adapters = HostAdapters(decoder.runtime.device)
        for module in (module for module in routed.values() if isinstance(module, Projection)):
            module.offloads_lora = plan.adapters_on_host
        self.experts: dict[int, OffloadedExperts] = {}
        self._current: int | None = None
        self._hooks: list[RemovableHandle] = []

    def start(self, source: WeightSource) -> None:
        decoder, device = self._decoder, self._decoder.runtime.device
        matrices = (
            [part if part.ndim == 2 else part[0] for part in module.stored_parameters]
            for name, module in self.modules.items()
            if name not in self._embedding
        )
        self.reader = reader = WeightReader(source, device, max(map(arena_bytes, matrices), default=0))
        streamed = {i: (decoder.model.layers[str(i)], self._layers[i].dense) for i in self.plan.streamed_layers}
        self._buffers = LayerBuffers(streamed, reader, device, decoder.runtime.dtype)
        join_weights(decoder, decoder.runtime.dtype)  # those of the resident layers
        self._start_experts()
        for name, module in self._embedding.items():
            module.read_rows = partial(reader.embedding_rows, name, module.weight)
        for index, layer in decoder.model.layers.items():
            self._hooks.append(layer.register_forward_pre_hook(lambda *_, index=int(index): self.enter(index)))

    def close(self) -> None:
        """Unties the layers, whose references back to this would keep all its memory until a garbage collection."""
        for hook in self._hooks:
            hook.remove()
        for _, routed, experts in self._layers.values():
            if experts:
                experts.offloaded = None
            for module in routed.values():
                module.expert_cache = None
        for table in self._embedding.values():
            table.read_rows = None

    def enter(self, index: int, is_backward: bool = False, has_whole_batch: bool = False) -> None:
        """Begins a visit to a layer, unless that is the running one. A layer that is simply called does so itself."""
        if index == self._current:
            return
        self.leave()
        if self.reader.failure and self._decoder.mesh.world.size == 1:
            self.reader.check()
        self._buffers.enter(index, is_backward)
        if experts := self.experts.get(index):
            # A decode step has too little to compute to hide a read, and its routing says little about the next one's.
            following = self.experts.get(index - 1 if is_backward else index + 1) if has_whole_batch else None
            experts.enter(following, is_backward)
        self._current = index

    def leave(self) -> None:
        if self._current in self.experts:
            self.experts[self._current].leave()
        self._current = None
        self.host_adapters.leave_layer()
        self.make_room()

    def make_room(self, times: int = 1) -> None:
        """Keeps a CPU within its limit during the next piece of work, such as one micro-batch's run of a layer."""
        if self.plan.resident_limit is not None:
            release_freed_memory(self.plan.resident_limit - times * self.plan.temporary_bytes)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps any number of passes. All ranks leave it together, and raise if one's weights may have been wrong."""
        try:
            yield
        except NotFiniteError:  # which wrong weights would explain
            self._check()
            raise
        finally:
            self.leave()
            self.host_adapters.end_pass()  # first, so that a second Ctrl-C leaves no gradient for the next pass
            self.reader.drain()
        self._check()

    def _check(self) -> None:
        self._decoder.mesh.world.run_on_all(self.reader.check)
        self.reader.totals()  # which frees the events that timed the waits

    def _start_experts(self) -> None:
        """If a checkpoint stores its layers' experts in several formats, each format gets a share of the slots."""
        by_format: dict[Hashable, dict[int, Experts]] = defaultdict(dict)
        for index, (_, routed, experts) in self._layers.items():
            if experts:
                formats = tuple((module.codec, module.stored_parameters[0].dtype) for module in routed.values())
                by_format[formats][index] = experts
        for layers in by_format.values():
            slots = max(2, self.plan.expert_slots * len(layers) // sum(map(len, by_format.values())))
            modules = [self._layers[index].routed for index in layers]
            cache = ExpertCache(modules, slots, self.reader, self._decoder.runtime.device)
            for number, (index, experts) in enumerate(layers.items()):
                self.experts[index] = OffloadedExperts(experts, cache, number)
