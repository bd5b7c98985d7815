"""A batch's forward and backward passes, one micro-batch at a time. Every rank gets the whole batch's sums.

With `is_local`, units are numbered within their replica, and a result by unit goes only to that replica's ranks.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from graftwork.batch.packing import MicroBatch, Packer
from graftwork.config.sections.training import Recompute
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.shared_work import sum_over
from graftwork.engine.batch_loss import micro_batch_loss
from graftwork.engine.layerwise import run_layerwise
from graftwork.engine.losses import CustomLoss
from graftwork.engine.pipeline import StageOutput, run_forward, run_forward_and_backward
from graftwork.errors import NotFiniteError, UserError
from graftwork.layers.moe import RoutingInfo
from graftwork.models.protocol import CausalLM, LayerwiseLM
from graftwork.offload.streamer import WeightStreamer

ExpertLoad = dict[int, Tensor]  # MoE layer -> [experts] the number of tokens that each expert computed


class SharedOutOfMemoryError(torch.OutOfMemoryError):
    """Raised on every rank at the same point, so that they can repeat the batch together."""


@dataclass(frozen=True)
class BatchResult:
    loss: float  # the summed loss, divided by the normalizer
    trained_tokens: int
    aux_loss: float | None  # the router's load-balancing loss, before its coefficient
    expert_load: ExpertLoad
    notes: dict[int, Tensor]  # by example: what the loss returned beside its value


def add_expert_loads(total: ExpertLoad, more: ExpertLoad) -> ExpertLoad:
    return total | {layer: counts.long() + total.get(layer, 0) for layer, counts in more.items()}


def with_dummies(model: CausalLM, packer: Packer, batches: list[MicroBatch]) -> list[MicroBatch]:
    """Pads this replica's micro-batches, so that all replicas run the same number of passes."""
    count = model.mesh.dp.all_reduce_max(max(len(batches), 1))
    return batches + [packer.dummy_batch()] * (count - len(batches)) if count > len(batches) else batches


def score(
    model: CausalLM, batches: Sequence[MicroBatch], streamer: WeightStreamer | None, is_local: bool
) -> dict[int, Tensor]:
    """The log-probabilities of each unit's scored targets, by the unit's index."""
    scores = _outputs_by_unit(model, batches, streamer, lambda output: output)
    return _gather_by_unit(model.mesh, dict(zip(scores, _to_host(list(scores.values())), strict=True)), is_local)


def _gather_by_unit(mesh: Mesh, entries: dict[int, Tensor], is_local: bool) -> dict[int, Tensor]:
    """Every rank of a replica's last stage has the same `entries`."""
    if is_local:
        return mesh.pp.all_gather_object(entries)[-1]
    return mesh.all_gather_dict({} if mesh.cp.rank else entries)


def hidden_states(model: CausalLM, batches: Sequence[MicroBatch], streamer: WeightStreamer | None) -> dict[int, Tensor]:
    """The head's input [scored targets, hidden size] for this replica's units, on the last pipeline stage's host."""
    headless, device = [replace(batch, targets=None) for batch in batches], model.runtime.device
    states = _outputs_by_unit(model, headless, streamer, lambda hidden: hidden.to("cpu", non_blocking=True))
    if device.type != "cpu":
        torch.get_device_module(device).current_stream().synchronize()
    return states


@torch.no_grad()
def _outputs_by_unit(
    model: CausalLM, batches: Sequence[MicroBatch], streamer: WeightStreamer | None, keep: Callable[[Tensor], Tensor]
) -> dict[int, Tensor]:
    outputs: dict[int, Tensor] = {}

    def record(number: int, output: Tensor, *_: object) -> None:
        batch = batches[number]
        if model.mesh.is_last_stage and batch.units:
            outputs.update(zip(batch.units, keep(_by_unit(model, batch, output)).split(batch.counts), strict=True))

    def step(number: int, hidden: Tensor | None) -> Tensor:
        output = _forward(model, batches[number], hidden)[0]
        record(number, output)
        return output

    if streamer:
        run_layerwise(cast(LayerwiseLM, model), streamer, batches, record)
    else:
        run_forward(model, [batch.stream_rows for batch in batches], step)
    return outputs


@torch.enable_grad()
def forward_backward(
    model: CausalLM,
    batches: Sequence[MicroBatch],
    loss: CustomLoss,
    normalizer: float,
    recompute: Callable[[int], Recompute],
    aux_coef: float,
    streamer: WeightStreamer | None,
    is_local: bool,
) -> BatchResult:
    """Accumulates this rank's gradients, and does not all-reduce them.

    `recompute` chooses the activation recomputation for a micro-batch from its number of tokens.
    """
    mesh, device = model.mesh, model.runtime.device
    batch_load = _count_routes(model, batches) if aux_coef and (len(batches) > 1 or mesh.dp_cp.size > 1) else None
    totals = torch.zeros(2, dtype=torch.float64, device=device)  # the loss and the auxiliary loss
    moe_layers: list[int] = []  # of this stage
    loads: list[Tensor] = []  # [MoE layers, experts] for each micro-batch
    notes: dict[int, Tensor] = {}
    errors: list[Exception] = []
    reports_loss = mesh.is_last_stage and not mesh.cp.rank  # context-parallel ranks all compute the same loss

    def defer(error: Exception) -> None:
        if mesh.world.size == 1:
            raise error
        errors.append(error)  # it is raised on every rank, once they have finished the pass together

    batch_losses = [micro_batch_loss(loss, batch, defer) for batch in batches if mesh.is_last_stage]

    def step(number: int, hidden: Tensor | None) -> StageOutput:
        batch = batches[number]
        output, routings = _forward(model, batch, hidden, recompute(batch.size), bool(aux_coef))
        return StageOutput(output, stage_loss(number, output, routings))

    def stage_loss(number: int, output: Tensor, routings: dict[int, RoutingInfo]) -> Tensor:
        batch, objective = batches[number], torch.zeros((), device=device)
        load = {layer: routing.tokens_per_expert for layer, routing in routings.items()}
        if load:
            moe_layers[:] = load
            counts = torch.stack(list(load.values()))
            loads.append(counts if batch.units else torch.zeros_like(counts))
        if aux_coef and load and batch.units:
            aux_loss = _load_balancing_loss(routings, batch_load or load, len(model.spec.moe_layers))
            totals[1] += aux_loss.detach()
            objective = objective + aux_coef * aux_loss
        if not mesh.is_last_stage:
            return objective
        if not batch.units:  # a dummy batch still needs a backward pass, to join the other replicas' collectives
            return objective + 0 * output.sum()
        total, batch_notes = batch_losses[number](_by_unit(model, batch, output))
        if output.requires_grad and not total.requires_grad:  # other ranks would wait for this backward pass
            defer(UserError("The loss has no gradient. To leave an example out, return 0 * logprobs.sum()."))
            return objective + 0 * output.sum()
        mean = total / normalizer
        notes.update(batch_notes)
        if reports_loss:
            totals[0] += mean.detach()
        return objective + mean.float()

    try:
        if streamer:
            run_layerwise(cast(LayerwiseLM, model), streamer, batches, stage_loss)
        else:
            run_forward_and_backward(model, [batch.stream_rows for batch in batches], step)
    except torch.OutOfMemoryError as error:
        if not _has_independent_replicas(model):
            raise
        errors.append(SharedOutOfMemoryError(str(error)))
    tokens = sum(sum(batch.counts) for batch in batches) if reports_loss else 0
    counts = torch.stack(loads).sum(0) if loads else totals.new_empty(0)
    totals, counts, *host_notes = _to_host([totals, counts, *notes.values()])
    sums = [0, 0, 0] if mesh.tp.rank else [*totals.tolist(), tokens]  # tensor-parallel ranks agree
    total, aux_loss, trained_tokens, has_notes, has_errors = sum_over(mesh.world, *sums, len(notes), len(errors))
    if has_errors:  # no rank may repeat the batch while another gives it up
        errors += chain.from_iterable(mesh.world.all_gather_object(errors[:1]))  # its own comes first
        raise min(errors, key=lambda error: isinstance(error, SharedOutOfMemoryError))
    if not math.isfinite(total):
        raise NotFiniteError(f"The loss is not finite ({total}).")
    stages = mesh.pp.all_gather_object((moe_layers, (mesh.dp_cp.all_reduce(counts) if loads else counts).numpy()))
    notes = _gather_by_unit(mesh, dict(zip(notes, host_notes, strict=True)), is_local) if has_notes else {}
    return BatchResult(
        loss=total,
        trained_tokens=int(trained_tokens),
        aux_loss=aux_loss if aux_coef else None,
        expert_load={
            layer: torch.tensor(row) for layers, rows in stages for layer, row in zip(layers, rows, strict=True)
        },
        notes=dict(sorted(notes.items())),
    )


def _forward(
    model: CausalLM, batch: MicroBatch, hidden: Tensor | None, recompute: Recompute = "none", route_all: bool = False
) -> tuple[Tensor, dict[int, RoutingInfo]]:
    """The pass gets a copy of the metadata, so that what layers keep on it is freed before the batch ends."""
    inputs = batch.tokens if hidden is None else hidden
    return model(inputs, replace(batch.forward_batch), batch.outputs, batch.targets, recompute, route_all)


def _by_unit(model: CausalLM, batch: MicroBatch, output: Tensor) -> Tensor:
    """Makes each unit whole, as its loss needs it.

    Context-parallel ranks exchange their rows, and each gets back the gradient of its own. A target in a shared prefix
    is computed once, and repeated here for each unit that has it.
    """
    if batch.places:
        own = output.view(len(batch.outputs), -1)
        rows = own.new_zeros(batch.places.total + 1, own.shape[1]).index_copy_(0, batch.places.indices, own)
        output = model.mesh.cp.reduce_from_tp(rows[:-1]).view(-1, *output.shape[1:])
    return output if batch.copies is None else output.index_select(0, batch.copies)


def _has_independent_replicas(model: CausalLM) -> bool:
    """Only ranks that exchange nothing within a pass can still meet after one of them has left it early."""
    from torch.distributed.fsdp import FSDPModule  # slow to import

    mesh = model.mesh
    return 1 < mesh.world.size == mesh.dp.size and mesh.dispatch.size == 1 and not isinstance(model, FSDPModule)


def _to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of the tensors, each with a storage of its own, for one transfer a dtype and one wait in all."""
    results = list(tensors)
    by_dtype: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            by_dtype.setdefault(tensor.dtype, []).append(index)
    # The largest copy goes last, because one of no elements would not wait.
    groups = sorted(by_dtype.values(), key=lambda indices: sum(tensors[index].numel() for index in indices))
    for number, indices in enumerate(groups, 1):
        joined = torch.cat([tensors[index].flatten() for index in indices])
        joined = joined.to("cpu", non_blocking=number < len(by_dtype))  # the last copy waits for the earlier ones
        for index, part in zip(indices, joined.split([tensors[index].numel() for index in indices]), strict=True):
            results[index] = part.view(tensors[index].shape)
    return [tensor.clone() for tensor in results]


def _load_balancing_loss(routings: Mapping[int, RoutingInfo], load: ExpertLoad, num_moe_layers: int) -> Tensor:
    """One micro-batch's share of the Switch Transformer's auxiliary loss, averaged over the MoE layers.

    A layer's loss is E * sum_e(f_e * p_e): f_e is the share of the batch's tokens that chose expert e, and p_e its mean
    probability. Given the whole batch's `load`, that is a sum over tokens. Even routing gives a loss of top-k.
    """
    losses = []
    for layer, routing in routings.items():
        tokens = load[layer].sum() / routing.topk_ids.shape[1]
        losses.append(len(load[layer]) * (load[layer] / tokens) @ (routing.probability_sums / tokens))
    return torch.stack(losses).sum() / num_moe_layers


@torch.no_grad()
def _count_routes(model: CausalLM, batches: Sequence[MicroBatch]) -> ExpertLoad:
    """An extra forward pass, since each micro-batch's load-balancing loss needs the whole batch's expert load."""
    loads: list[ExpertLoad] = []

    def step(number: int, hidden: Tensor | None) -> Tensor:
        batch = batches[number]
        hidden, routings = _forward(model, replace(batch, targets=None), hidden, route_all=True)
        loads.append({layer: routing.tokens_per_expert * bool(batch.units) for layer, routing in routings.items()})
        return hidden

    run_forward(model, [batch.stream_rows for batch in batches], step)
    total = reduce(add_expert_loads, loads, ExpertLoad())
    return {layer: model.mesh.dp_cp.all_reduce(counts) for layer, counts in total.items()}
