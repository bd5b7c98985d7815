"""Estimates, for one parallel layout, the peak memory of a rank in each pipeline stage and the bytes that it sends.

Weights, gradients and optimizer state are the sizes of real modules on the meta device. Activations, temporaries and
the collectives inside a pass are measured by `MetaModel`. Where shards are uneven, the figures are the first rank's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from torch import nn

from graftwork.config.sections.training import Recompute
from graftwork.config.settings import Settings
from graftwork.config.training import undoes_failed_steps
from graftwork.distributed.mesh import ParallelDims
from graftwork.distributed.sharding import ShardSpec
from graftwork.engine.fsdp import is_fsdp_sharded
from graftwork.engine.memory import MetaModel, PassCost
from graftwork.engine.model_config import ModelConfig
from graftwork.layers.base import ParameterInfo, parameter_infos, storage_dtype
from graftwork.lora.weights import AdapterLayer, LoraLayer
from graftwork.models.partition import stage_layers

# An allocator holds this much more than the tensors that come and go. It was fitted to runs on a CPU.
ALLOCATOR_SLACK = 0.125
# Recomputation frees activations between tensors that stay. This share of them is lost to malloc's fragmentation.
_FRAGMENTATION = 0.4


class StageMemory(NamedTuple):
    weights: int
    gradients: int
    optimizer: int
    activations: int
    cache: int  # the KV cache. Without `rl.max_staleness` it is gone before there are gradients or activations
    working: int  # the process itself, FSDP's gathered weights and the temporaries of a pass
    peak: int


class StageTraffic(NamedTuple):
    gradients: int
    weights: int  # FSDP's all-gathers
    experts: int
    tensor: int
    context: int
    pipeline: int


class FsdpGathering(NamedTuple):
    """The two ways to sample under FSDP. Both figures are 0 without it."""

    kept_bytes: int  # beyond `forward_peak`, if all of the stage's weights stay gathered
    sent_per_pass: int  # if they do not


class StagePlan(NamedTuple):
    layers: range
    memory: StageMemory
    sent: StageTraffic
    forward_peak: int  # in bytes, while it samples or scores, without the KV cache
    fsdp: FsdpGathering


class Workload(NamedTuple):
    """What one data replica computes in an optimizer step. Under `parallel.cp`, one rank's share of that."""

    sequence_tokens: int  # of a whole sequence, however many ranks split it
    tokens: int  # a shared prompt is counted once
    micro_batch_tokens: int
    micro_batches: int
    updates: int  # optimizer steps on one batch


@dataclass
class _ParameterBytes:
    """Of one layer, or of all that a stage holds outside its layers."""

    weights: int = 0  # the base's and the adapter's
    adapter: int = 0
    trained: int = 0
    reference: int = 0  # a frozen copy of the base, which full tuning needs as a reference policy
    unsharded: int = 0  # FSDP's gathered weights
    unsharded_grads: int = 0  # their gradients, before the reduce-scatter
    all_gather_sent: int = 0
    reduce_scatter_sent: int = 0
    all_reduce_sent: float = 0.0

    def add_trained(self, elements: int, shard: ShardSpec) -> None:
        self.trained += 4 * elements
        for group in (shard.tp_group, shard.dp_group, shard.pp_group):
            self.all_reduce_sent += 2 * _ring_share(group.size) * 4 * elements


class Estimator:
    """`process_bytes` is what the process takes without any tensor."""

    def __init__(self, model: MetaModel, process_bytes: int) -> None:
        self.model, self.dims, self._process_bytes = model, model.dims, process_bytes
        self.settings, self.spec = model.config.settings, model.config.decoder.spec

    @cached_property
    def frozen_bytes(self) -> int:
        """A rank's base weights under LoRA, in a layout of one stage."""
        model, no_adapters = self.model, nn.Identity()
        built = {i: self._parameter_bytes(parameter_infos(layer), no_adapters) for i, layer in model.layers.items()}
        parts = [self._parameter_bytes(self._outside_infos, no_adapters), *(built[i] for i in model.representatives)]
        return sum(part.weights for part in parts)

    @cached_property
    def adapter_bytes(self) -> list[int]:
        """A rank's share of the adapter's weights, in each pipeline stage."""
        return [sum(module.adapter for module in modules) for modules in self._stage_parameters]

    @property
    def gathered_root_bytes(self) -> int:
        """What FSDP gathers along with the head."""
        return self._stage_parameters[-1][0].unsharded

    @cached_property
    def _stage_parameters(self) -> list[list[_ParameterBytes]]:
        """For each pipeline stage, what it holds outside its layers, and then each layer."""
        model, last = self.model, self.dims.pp - 1
        built = {index: self._parameter_bytes(parameter_infos(layer), layer) for index, layer in model.layers.items()}
        return [
            [self._outside_layers(number == 0, number == last), *(built[model.representatives[i]] for i in layers)]
            for number, layers in enumerate(stage_layers(self.spec, self.dims.pp))
        ]

    def stages(
        self, work: Workload, recompute: Recompute, measure: bool = True, is_layerwise: bool = False
    ) -> list[StagePlan]:
        """With `measure=False` no pass is run, which gives quick lower bounds.

        With `is_layerwise`, what a layer saves counts only while it runs, since the caller puts its input away.
        """
        model = self.model
        costs = without_recompute = [PassCost()] * (self.spec.num_layers + 2)
        if measure:
            sizes = work.micro_batch_tokens, work.sequence_tokens
            costs = without_recompute = model.measure(*sizes, recompute)
            if is_layerwise:
                costs = without_recompute = [replace(c, saved=0, transient=c.saved + c.transient) for c in costs]
            elif model.runtime.device.type == "cpu" and model.config.trainable:
                without_recompute = model.measure(*sizes, "none")
        return self.stages_with(work, costs, without_recompute)

    def stages_with(
        self, work: Workload, costs: Sequence[PassCost], without_recompute: Sequence[PassCost] = ()
    ) -> list[StagePlan]:
        """`costs` are those of the embedding, of each layer and of the head."""
        stages, without_recompute = [], without_recompute or costs
        for number, layers in enumerate(stage_layers(self.spec, self.dims.pp)):
            is_first, is_last = number == 0, number == self.dims.pp - 1
            modules = slice(0 if is_first else layers.start + 1, None if is_last else layers.stop + 1)
            freed = sum(cost.saved for cost in without_recompute[modules]) - sum(cost.saved for cost in costs[modules])
            parameters = self._stage_parameters[number]
            memory, forward_peak = self._memory(work, number, layers, parameters, costs[modules], freed)
            sent = self._traffic(work, layers, parameters, costs[modules])
            kept = sum(module.unsharded for module in parameters) - self._gathered_bytes(parameters)
            fsdp = FsdpGathering(kept, sum(layer.all_gather_sent for layer in parameters[1:]))
            stages.append(StagePlan(layers, memory, sent, forward_peak, fsdp))
        return stages

    def _gathered_bytes(self, parameters: Sequence[_ParameterBytes]) -> int:
        """The most that FSDP holds during a pass."""
        whole = sum(module.unsharded for module in parameters)
        if not self.settings.parallel.reshard_after_forward:
            return whole
        # The running layer, and the next with its all-gather buffer.
        return min(whole, parameters[0].unsharded + 3 * max(layer.unsharded for layer in parameters[1:]))

    def _memory(
        self,
        work: Workload,
        stage: int,
        layers: range,
        parameters: Sequence[_ParameterBytes],
        costs: Sequence[PassCost],
        freed: int,
    ) -> tuple[StageMemory, int]:
        settings, on_cpu = self.settings, self.model.runtime.device.type == "cpu"
        snapshots = num_snapshots(self.model.config)
        weights = sum(module.weights + snapshots * module.adapter for module in parameters)
        if self.model.config.tunes_base and settings.uses_reference:
            weights += sum(module.reference for module in parameters)
        gradients = sum(module.trained for module in parameters)
        optimizer = 2 * gradients if settings.optim.name == "adamw" else 0

        saved = list(accumulate(cost.saved for cost in costs))
        transient = max(so_far + cost.transient for so_far, cost in zip(saved, costs, strict=True)) - saved[-1]
        # 1F1B fills the pipeline before its first backward pass. The gradients that cross take one more boundary.
        in_flight, boundary = min(self.dims.pp - stage, work.micro_batches), self._boundary_bytes(work, layers)
        activations = in_flight * (saved[-1] + boundary) + boundary

        gathered, process = self._gathered_bytes(parameters), self._process_bytes
        if on_cpu and undoes_failed_steps(settings):
            process += gradients + optimizer  # the copy of the trained weights and moments
        # HybridEP's buffer has room for every rank's tokens, in bf16.
        buffered = self.model.hybridep_capacity(work.micro_batch_tokens) * self.dims.dispatch_size
        process += 2 * buffered * self.spec.hidden_size
        # Without a backward pass, what a module would save lives only while it runs.
        forward = max(cost.saved + cost.transient for cost in costs)
        forward += work.micro_batch_tokens * self._boundary_width(layers)  # sampling splits no tokens over tp
        forward_working = process + gathered + int(forward * (1 + ALLOCATOR_SLACK))
        if not self.model.config.trainable:
            return StageMemory(
                weights, 0, 0, 0, 0, forward_working, weights + forward_working
            ), weights + forward_working
        # CUDA's caching allocator reuses the gradients' blocks, whose sizes are the same in every step.
        varying = activations + transient + (gradients if on_cpu else 0)
        wasted = int(_FRAGMENTATION * freed + ALLOCATOR_SLACK * varying)
        working = process + transient + gathered + max(module.unsharded_grads for module in parameters) + wasted
        peak = weights + gradients + optimizer + activations + working
        forward_peak = weights + (0 if settings.rl.offload_optimizer and not on_cpu else optimizer) + forward_working
        return StageMemory(weights, gradients, optimizer, activations, 0, working, peak), forward_peak

    def _traffic(
        self, work: Workload, layers: range, parameters: Sequence[_ParameterBytes], costs: Sequence[PassCost]
    ) -> StageTraffic:
        dims = self.dims
        gathered = sum(module.all_gather_sent for module in parameters)
        if self.settings.parallel.reshard_after_forward:  # the backward pass gathers each layer again
            gathered += sum(layer.all_gather_sent for layer in parameters[1:])
        full_micro_batches = work.tokens / work.micro_batch_tokens
        sent = (
            sum(module.all_reduce_sent + module.reduce_scatter_sent * work.micro_batches for module in parameters),
            gathered * work.micro_batches,
            sum(cost.all_to_all for cost in costs) * full_micro_batches * _ring_share(dims.dispatch_size),
            sum(cost.all_reduced for cost in costs) * full_micro_batches * 2 * _ring_share(dims.tp),
            sum(cost.context for cost in costs) * full_micro_batches,
            self._boundary_bytes(work, layers) * work.micro_batches,
        )
        return StageTraffic(*(int(size * work.updates) for size in sent))

    def _boundary_bytes(self, work: Workload, layers: range) -> int:
        return self.model.stream_tokens(work.micro_batch_tokens) * self._boundary_width(layers)

    def _boundary_width(self, layers: range) -> int:
        """The bytes of a token's hidden states as they enter the stage and as they leave it."""
        edges = (edge for edge in (layers.start, layers.stop) if 0 < edge < self.spec.num_layers)
        return sum(self.spec.stage_input_width(edge) for edge in edges) * self.model.runtime.dtype.itemsize

    @cached_property
    def _outside_infos(self) -> list[ParameterInfo]:
        """The parameters outside the layers. A tied head is listed only as the embedding."""
        in_layers = {parameter for layer in self.model.layers.values() for parameter in layer.parameters()}
        infos = reversed(list(parameter_infos(self.model.decoder)))
        return list({info.parameter: info for info in infos if info.parameter not in in_layers}.values())

    def _outside_layers(self, is_first: bool, is_last: bool) -> _ParameterBytes:
        decoder, is_tied = self.model.decoder, self.model.config.schema.is_tied

        def is_on_stage(name: str) -> bool:
            if "per_layer_" in name:  # Gemma 4's second embedding, with its projection
                return is_first
            if "embed_tokens" in name:
                return is_first or (is_last and is_tied)
            return is_last

        base = (info for info in self._outside_infos if is_on_stage(info.name))
        in_layers = {module for layer in self.model.layers.values() for module in layer.modules()}
        adapted = (module for name, module in decoder.adaptable_modules().items() if is_on_stage(name))
        return self._parameter_bytes(base, nn.ModuleList(module for module in adapted if module not in in_layers))

    def _parameter_bytes(self, base: Iterable[ParameterInfo], lora_root: nn.Module) -> _ParameterBytes:
        sizes, dtype, tunes_base = _ParameterBytes(), self.model.runtime.dtype, self.model.config.tunes_base
        for _, parameter, shard, storage in base:
            elements, frozen_size = parameter.numel(), storage_dtype(storage, dtype, False).itemsize
            if self.model.fsdp and is_fsdp_sharded(shard, storage):
                ranks = shard.dp_group.size
                elements = elements // len(parameter) * ceil(len(parameter) / ranks)
                sizes.unsharded += elements * ranks * frozen_size
                sizes.all_gather_sent += elements * (ranks - 1) * frozen_size
                if parameter.requires_grad:
                    sizes.unsharded_grads += elements * ranks * (frozen_size + 4)
                    sizes.reduce_scatter_sent += elements * (ranks - 1) * 4
                shard = shard.fsdp_sharded(range(0))
            sizes.weights += elements * storage_dtype(storage, dtype, tunes_base).itemsize
            sizes.reference += elements * frozen_size
            if parameter.requires_grad:
                sizes.add_trained(elements, shard)
        for layer in (module for module in lora_root.modules() if isinstance(module, AdapterLayer)):
            sizes.adapter += layer.copy_bytes if isinstance(layer, LoraLayer) else 0
            for matrix, shard in layer.sharded_tensors.values():
                sizes.adapter += matrix.nbytes
                sizes.add_trained(matrix.numel(), shard)
        sizes.weights += sizes.adapter
        return sizes


def num_snapshots(config: ModelConfig) -> int:
    """The frozen copies of the adapter that unfinished episodes may be sampling from."""
    staleness = config.settings.rl.max_staleness if config.trainable and config.settings.is_rl else 0
    return staleness + 1 if staleness else 0


def sequences_per_row(settings: Settings) -> int:
    """The completions of a prompt in RL, and otherwise 1: a preference pair is never split."""
    return (settings.sampling.n or 8) if settings.is_rl else 1


def workload(settings: Settings, dims: ParallelDims, token_budget: int, row_tokens: int) -> Workload:
    """In RL every completion is taken to reach its limit."""
    rl, rows, n = settings.rl, settings.train.batch_size, sequences_per_row(settings)
    if settings.is_rl:
        sequences = ceil(rows * n / (dims.dp * rl.minibatches))
        length = indivisible = row_tokens + settings.token_limit
        tokens = ceil(sequences / n) * row_tokens + sequences * settings.token_limit
    else:
        length = row_tokens
        indivisible = 2 * length if settings.preference and settings.preference.takes_pairs else length
        tokens = ceil(rows / dims.dp) * (2 * length if settings.preference else length)  # KTO's rows may be pairs too
    indivisible, tokens = ceil(indivisible / dims.cp), ceil(tokens / dims.cp)
    micro_batch_tokens = max(indivisible, min(token_budget, ceil(tokens / dims.pp)))
    micro_batches = max(dims.pp, ceil(tokens / micro_batch_tokens))
    updates = rl.epochs * rl.minibatches if settings.is_rl else 1
    return Workload(length, tokens, micro_batch_tokens, micro_batches, updates)


def _ring_share(ranks: int) -> float:
    """The share of a tensor that a rank sends in one pass around a ring. An all-reduce makes two passes."""
    return (ranks - 1) / ranks
