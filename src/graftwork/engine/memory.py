"""Measures a training pass's memory and traffic by running it on the meta device, whose tensors hold no data.

`graftwork plan` reports these figures, and a run sizes itself by them.
"""

import logging
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from graftwork.batch.example import Example
from graftwork.batch.packing import Packer
from graftwork.config.sections.training import Recompute
from graftwork.distributed.collectives import RankGroup
from graftwork.distributed.mesh import Mesh, ParallelDims
from graftwork.distributed.token_dispatch import AllToAllDispatcher, DispatchOutput, TokenDispatcher
from graftwork.engine.adapter_config import AdapterConfig
from graftwork.engine.adapters import DEFAULT_ADAPTER
from graftwork.engine.fsdp import is_fsdp_sharded
from graftwork.engine.meta_device import CONTEXT_GROUP, DeviceEmulation, run_cached
from graftwork.engine.model_config import DEFAULT_MAX_LENGTH, ModelConfig
from graftwork.errors import error_summary
from graftwork.kernels.logprobs import CHUNK_ELEMENTS
from graftwork.kernels.runtime import Runtime
from graftwork.layers.base import WeightFormat, is_trainable, parameter_infos, storage_dtype
from graftwork.layers.joined import join_weights
from graftwork.layers.moe import Moe
from graftwork.lora.projections import split_layer_index
from graftwork.lora.weights import LoraWeights
from graftwork.models.backends import AnyModel, build_model
from graftwork.models.spec import DecoderSpec
from graftwork.models.wrapped.model import WrappedModel
from graftwork.sampling.kv_cache import CacheCapacity

log = logging.getLogger(__name__)

_META = torch.device("meta")
_GUESSED_STATES = 40  # what a layer saves, in copies of its input


@dataclass
class PassCost:
    """The bytes that one micro-batch costs a rank in the embedding, one layer or the head, forward and backward."""

    saved: int = 0  # by autograd for the backward pass, without the weights
    transient: int = 0  # the most that is alive beyond what this module and the earlier ones have saved
    all_reduced: int = 0
    all_to_all: int = 0  # to the experts
    context: int = 0  # sent to the other context-parallel ranks


class MetaModel:
    """The first rank's shard of the model and its adapter, on the meta device. The defaults are the config's own."""

    def __init__(
        self,
        config: ModelConfig,
        runtime: Runtime | None = None,
        dims: ParallelDims | None = None,
        fsdp: bool | None = None,
        adapter: AdapterConfig | None = None,
        sequence: bool | None = None,
    ) -> None:
        self.config, self.runtime, self.dims = config, runtime or config.runtime, dims or config.parallel_dims
        self.fsdp = config.settings.parallel.fsdp if fsdp is None else fsdp
        self.sequence = config.settings.parallel.sequence if sequence is None else sequence
        self._adapter, self._is_guessed = adapter, False
        self._hybridep_capacity: int | None = None  # until its buffer is made
        self.measure = cache(self._measure_or_guess if config.source.is_wrapped else self._measure)

    @property
    def adapter(self) -> AdapterConfig:
        return self._adapter or self.config.adapter

    def stream_tokens(self, tokens: int) -> int:
        """Of a context-parallel rank's tokens, those whose hidden states a rank holds between blocks."""
        return -(-tokens // self.dims.tp) if self.sequence else tokens

    def hybridep_capacity(self, tokens: int) -> int:
        """A rank's tokens in HybridEP's buffer. Until that is made, what micro-batches of up to `tokens` ask for."""
        if self._hybridep_capacity is not None:
            return self._hybridep_capacity
        usual_row = min(self.config.max_length, DEFAULT_MAX_LENGTH)
        return max(tokens, usual_row) if self.runtime.dispatcher == "hybridep" else 0

    def set_hybridep_capacity(self, tokens: int) -> None:
        """A longer micro-batch goes through all-to-all, which keeps many more activations for the backward pass."""
        self._hybridep_capacity = tokens
        self.measure.cache_clear()
        if self.is_served:
            self.with_largest_client.set_hybridep_capacity(tokens)

    def cache_capacity(self, gib: float) -> CacheCapacity:
        return CacheCapacity.of(self.config.decoder.spec, self.runtime, gib, self.dims.tp, self.dims.pp)

    @property
    def is_served(self) -> bool:
        """A server has no adapter of its own, since its clients bring theirs."""
        return self.config.trainable and not self.adapter.trainable

    @cached_property
    def with_largest_client(self) -> "MetaModel":
        """A server's model with the largest adapter that a client can ask for."""
        adapter = AdapterConfig.for_client(self.config.settings, self.config.schema)
        return MetaModel(self.config, self.runtime, self.dims, self.fsdp, adapter, self.sequence)

    @cached_property
    def representatives(self) -> list[int]:
        """For each layer, the one that is built and measured in its place.

        Of layers with the same spec, formats and LoRA targets, the second stands for the rest, because the first also
        pays for what they share, such as attention masks. The last layer skips unscored tokens, and stands for itself.
        """
        if not isinstance(spec := self.config.decoder.spec, DecoderSpec):  # its layers cannot be built apart
            return list(range(spec.num_layers))
        layers, targets = spec.layers, defaultdict[int | None, list[Hashable]](list)
        for target, lora_spec in self.adapter.specs.items():
            index, name = split_layer_index(target.projection)
            targets[index].append((name, target.part, lora_spec))
        for weight in self.adapter.copies:
            index, name = split_layer_index(weight)
            targets[index].append((name,))
        formats = defaultdict(list)  # a quantizer may have skipped some layers
        for name in self.config.decoder.projections():
            formats[split_layer_index(name)[0]].append(self.config.expected_format(name))
        alike: dict[Hashable, list[int]] = defaultdict(list)
        input_needs_grad, representatives = not targets or "embed_tokens" in str(targets[None]), []
        for index, layer in enumerate(layers[:-1]):
            group = alike[layer, tuple(formats[index]), tuple(targets[index]), input_needs_grad]
            group.append(index)
            representatives.append(group[:2][-1])
            input_needs_grad |= bool(targets[index])
        return [*representatives, len(layers) - 1]

    @cached_property
    def layers(self) -> dict[int, nn.Module]:
        """The layers that are built, by their index in the whole model."""
        return dict(zip(sorted(set(self.representatives)), self.decoder.layers, strict=True))

    @cached_property
    def decoder(self) -> AnyModel:
        """The embedding, the representative layers and the head, in one pipeline stage."""
        config, runtime, built = self.config, self.runtime, sorted(set(self.representatives))
        spec = config.decoder.spec
        if isinstance(spec, DecoderSpec):
            spec = replace(spec, layers=tuple(spec.layers[index] for index in built))
        mesh = replace(Mesh.fake(self.dims, self.sequence), cp=RankGroup(CONTEXT_GROUP, size=self.dims.cp))
        decoder = build_model(spec, runtime, mesh)

        def expected_format(module: str) -> WeightFormat | None:
            index, name = split_layer_index(module)
            is_renumbered = index is not None and isinstance(spec, DecoderSpec) and built[index] != index
            whole_name = f"{config.schema.layer_prefix}{built[index or 0]}.{name}" if is_renumbered else module
            return config.expected_format(whole_name)

        decoder.set_weight_formats(config.quantize, expected_format)
        for _, parameter, shard, storage in parameter_infos(decoder):
            is_gathered = self.fsdp and is_fsdp_sharded(shard, storage)  # FSDP gathers in the compute dtype
            parameter.requires_grad_(config.tunes_base and is_trainable(storage))
            parameter.data = parameter.to(storage_dtype(storage, runtime.dtype, config.tunes_base and not is_gathered))
        if not self.fsdp:
            join_weights(decoder, runtime.dtype)
        self._add_adapter(decoder, built)
        decoder.refresh_lora(DEFAULT_ADAPTER)
        for module in decoder.modules():
            if isinstance(module, Moe):
                dispatch = partial(self._dispatch, mesh.dispatch, module.experts.num_local)
                module.dispatch = partial(_dispatch_evenly, dispatch, module.spec.experts)
        return decoder

    def _dispatch(self, group: RankGroup, num_experts: int, x: Tensor, *routing: Any) -> DispatchOutput:
        if len(x) <= self.hybridep_capacity(len(x)):
            return _fake_hybridep(group, num_experts, x, *routing)
        return AllToAllDispatcher(group, num_experts)(x, *routing)

    def _add_adapter(self, decoder: AnyModel, built: list[int]) -> None:
        adapter, schema, modules = self.adapter, self.config.schema, decoder.adaptable_modules()

        def find(module: str) -> Any:
            """None for a layer that is not built. Those that are have other indices here."""
            index, name = split_layer_index(module)
            if index is not None and index not in built:
                return None
            is_renumbered = index is not None and built.index(index) != index
            return modules[f"{schema.layer_prefix}{built.index(index or 0)}.{name}" if is_renumbered else module]

        for target, spec in adapter.specs.items():
            if module := find(target.projection):
                shards = module.lora_shards(target.part, spec.rank, spec.is_shared)
                a, b = (torch.empty(shard.region.shape, device=_META) for shard in shards)
                weights = LoraWeights(a, b, 1.0, b[:, 0] if spec.is_dora else None)
                module.add_lora(DEFAULT_ADAPTER, target, weights, adapter.settings.lora.dropout, _META)
        for name, copy in adapter.without_weights().copies.items():
            if users := list(filter(None, map(find, copy.users(name, schema)))):
                decoder.add_copy(
                    DEFAULT_ADAPTER, name, copy, users, lambda part: torch.empty(part.local_shape, device=_META)
                )

    def _measure_or_guess(self, tokens: int, row_tokens: int, recompute: Recompute) -> list[PassCost]:
        """Code of transformers that goes by the values of tensors cannot run on the meta device."""
        if not self._is_guessed:
            try:
                return self._measure(tokens, row_tokens, recompute)
            except Exception as error:
                self._is_guessed = True
                message = "The memory of a pass is a rough guess, since this model cannot be measured: %s."
                log.warning(message, error_summary(error))
        spec = self.config.decoder.spec
        state = tokens * spec.hidden_size * self.runtime.dtype.itemsize
        layer = _GUESSED_STATES * state
        layers = [PassCost(state if recompute == "full" else layer, layer)] * spec.num_layers
        return [PassCost(state), *layers, PassCost(state, 3 * 4 * min(tokens * spec.vocab_size, CHUNK_ELEMENTS))]

    @torch.enable_grad()
    def _measure(self, tokens: int, row_tokens: int, recompute: Recompute) -> list[PassCost]:
        """The costs of the embedding, of each layer and of the head, for a micro-batch of rows of `row_tokens`.

        `tokens` are those of the first context-parallel rank, which has a largest share of the heads.
        """
        if self.is_served:
            return self.with_largest_client._measure(tokens, row_tokens, recompute)
        decoder, dropout_key = self.decoder, 0 if self.adapter.settings.lora.dropout else None
        whole, split = tokens * self.dims.cp, decoder.mesh.token_split
        lengths = (min(row_tokens, whole - start) for start in range(0, whole, row_tokens))
        packer = Packer(whole, _META, (DEFAULT_ADAPTER,), dropout_key, share_prefixes=False, split=split)
        (batch,) = packer.pack([Example(np.zeros(length + 1, int)) for length in lengths])
        if batch.targets and self.config.teacher and self.config.settings.distills_on_data:
            teacher = partial(_fake_teacher_logprobs, len(batch.outputs), self.config.teacher.model.vocab_size)
            batch = replace(batch, targets=replace(batch.targets, teacher=teacher))
        trained = [parameter for parameter in decoder.parameters() if parameter.requires_grad]
        for parameter in trained:  # as an earlier micro-batch leaves them
            parameter.grad = torch.empty_like(parameter)

        modules = [
            decoder.embedding if isinstance(decoder, WrappedModel) else decoder.model.embed_tokens,
            *self.layers.values(),
        ]
        weights = [*decoder.parameters(), *decoder.lora_copy_tensors(), *(weight.grad for weight in trained)]
        reads_routes = self.runtime.device.type == "cpu" or self.runtime.experts != "torch_mm"
        reads_routes &= bool(decoder.spec.moe) or not isinstance(decoder, WrappedModel)
        tracker = _MemoryTracker(len(modules) + 1, weights, real_indices=reads_routes)

        def after_module(position: int, module: nn.Module, inputs: Any, output: Any) -> None:
            hidden = output if isinstance(output, Tensor) else output[0]
            if not trained:  # a frozen model's layers are measured by what they would save
                hidden.requires_grad_()
            for selected in batch.forward_batch.selections.values():  # they stay, whatever is recomputed
                if selected is not None:
                    tracker.save(selected)
            tracker.running = position + 1
            if hidden.requires_grad:
                hidden.register_hook(lambda _: setattr(tracker, "running", position))

        with DeviceEmulation(self.runtime.device, tracker.count_collective), tracker:
            hooks = [module.register_forward_hook(partial(after_module, i)) for i, module in enumerate(modules)]
            with saved_tensors_hooks(tracker.save, lambda tensor: tensor):
                loss = decoder(batch.tokens, batch.forward_batch, batch.outputs, batch.targets, recompute)[0].sum()
            for hook in hooks:
                hook.remove()
            # `Tensor.backward` would suspend the function mode, which recomputed layers need.
            _engine_run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, accumulate_grad=True)
        embedding, *layers, head = tracker.finish()
        by_index = dict(zip(self.layers, layers, strict=True))
        return [embedding, *(by_index[index] for index in self.representatives), head]


def _fake_teacher_logprobs(num_rows: int, vocab_size: int, rows: slice) -> Tensor:
    return torch.empty(len(range(num_rows)[rows]), vocab_size, device=_META).log_softmax(1)


class _MemoryTracker(TorchDispatchMode):
    """Follows the lifetime of every storage but the weights', and charges it to the module that is running."""

    def __init__(self, num_modules: int, weights: Sequence[Any], real_indices: bool) -> None:
        super().__init__()
        self.real_indices = real_indices
        self.costs, self._peaks = [PassCost() for _ in range(num_modules)], [0] * num_modules
        self._seen = weakref.WeakSet(weight.untyped_storage() for weight in weights)
        self._saved = self._seen.copy()
        self.running = self._live_bytes = 0

    def save(self, tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()) not in self._saved:
            self._saved.add(storage)
            self.costs[self.running].saved += storage.nbytes()
        return tensor.detach()

    def count_collective(self, kind: str, size: int) -> None:
        cost = self.costs[self.running]
        setattr(cost, kind, getattr(cost, kind) + size)

    def finish(self) -> list[PassCost]:
        saved = 0
        for cost, peak in zip(self.costs, self._peaks, strict=True):
            saved += cost.saved
            cost.transient = max(0, peak - saved)
        return self.costs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = run_cached(func, args, kwargs or {}, self.real_indices)
        if func is torch.ops.aten._to_copy.default and result.is_meta and not args[0].is_meta:
            # Kernels cache their small tables from the host, so counting one would depend on the passes before.
            self._seen.add(result.untyped_storage())
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        scratch = args[0].nbytes if func is torch.ops.aten.logsumexp.default else 0  # a chunk of logits, under tp
        self._peaks[self.running] = max(self._peaks[self.running], self._live_bytes + scratch)
        return result

    def _free(self, size: int) -> None:
        self._live_bytes -= size


class _OpaqueKernel(torch.autograd.Function):
    """Stands in for a GPU kernel: it allocates an output and the gradients, and saves what the kernel would."""

    @staticmethod
    def forward(ctx: Any, shape: Sequence[int], saved: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs]
        return inputs[0].new_empty(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # reading them triggers any recomputation, as the real kernel would
        return None, None, *(grad.new_empty(shape, dtype=dtype) for shape, dtype in ctx.inputs)


def _dispatch_evenly(
    dispatch: TokenDispatcher, experts: int, x: Tensor, gates: Tensor, topk_ids: Tensor, tags: Any
) -> DispatchOutput:
    """A dispatcher reads its token counts on the host, so it gets real indices even if the rest of a pass has none."""
    tracker = _get_current_dispatch_mode()
    if not topk_ids.is_meta or not isinstance(tracker, _MemoryTracker):
        return dispatch(x, gates, topk_ids, tags)
    before, tracker.real_indices = tracker.real_indices, True
    received = dispatch(x, gates, torch.from_numpy(np.arange(topk_ids.numel()) % experts).view(topk_ids.shape), tags)
    tracker.real_indices = before
    return received._replace(expert_ids=received.expert_ids.to(_META))


def _fake_hybridep(
    group: RankGroup, num_experts: int, x: Tensor, gates: Tensor, topk_ids: Tensor, tags: Any
) -> DispatchOutput:
    """DeepEP's dispatcher sends the gates with the rows, and saves neither."""
    expert_ids = topk_ids[topk_ids < group.size * num_experts] % num_experts
    sizes = [len(expert_ids)]

    def combine(rows: Tensor) -> Tensor:
        return _OpaqueKernel.apply(x.shape, (), group.all_to_all(rows, sizes, sizes))

    rows = group.all_to_all(_OpaqueKernel.apply((*sizes, x.shape[1]), (), x), sizes, sizes)
    return DispatchOutput(rows, expert_ids, _OpaqueKernel.apply(sizes, (), gates), None, combine)
