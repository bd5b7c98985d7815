"""The self-check's probes for an MoE's kernels and for LoRA with several adapters. A rank of 0 means no LoRA term."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.batch.forward_batch import LoraMapping
from graftwork.kernels.activation import Activation
from graftwork.kernels.base import Kernels
from graftwork.kernels.cuda.matmul import random_experts
from graftwork.kernels.cuda.self_check import ProbeInputs
from graftwork.kernels.grouped_gemm import GroupedKernel, SortedRoutes
from graftwork.kernels.lora import LoraTerm, MultiLoraTerms
from graftwork.kernels.quantization import QuantCodec
from graftwork.kernels.reference.experts import PendingUpdate
from graftwork.kernels.routing import RoutingRule, SigmoidRoutingSpec

_ROWS = 150  # enough that one of the four experts gets two tiles


def probe_route(
    kernels: Kernels,
    inputs: ProbeInputs,
    experts: int,
    top_k: int,
    renormalize: bool,
    sigmoid: SigmoidRoutingSpec | None,
) -> Sequence[Tensor]:
    shared = sigmoid.shared if sigmoid else 0
    logits = inputs.normal(11, experts + shared)
    if sigmoid is None:  # in bf16 random logits would tie, and a tie may be broken either way
        places = inputs.integers(2**40, *logits.shape).argsort(1)
        logits = (4 - places / 8).to(logits.dtype).requires_grad_()
    score_bias = inputs.normal(experts).detach().float() / 8 if sigmoid else None
    global_scale = inputs.normal(1).detach().float() if shared else None
    rule = RoutingRule(experts, top_k, renormalize, sigmoid, score_bias, global_scale)
    recorded = inputs.integers(experts, 11, top_k)
    recorded[::2] = -1
    results: list[Tensor] = []
    for replayed in (None, recorded):
        topk_ids, gates, _ = kernels.route(logits, rule, replayed, with_probabilities=False)
        # With one renormalized gate the gradient is zero, and its rounding errors would have nothing to compare with.
        is_constant = top_k + shared == 1 and renormalize
        results += [_exact(topk_ids), *([gates] if is_constant else inputs.with_gradients(gates, logits))]
    return results


def probe_sort(kernels: Kernels, inputs: ProbeInputs) -> Sequence[Tensor]:
    choices = inputs.integers(5, 700, 3)
    routes = kernels.sort_routes(choices.where(choices != 1, 2), 6, "torch_mm")
    tiles = routes.tiles[routes.tiles[:, 1] < routes.tiles[:, 2]]
    tables = routes.order, routes.experts, routes.inverse_order, routes.ends, routes.counts, tiles
    return [_exact(table) for table in tables]


def probe_permute(kernels: Kernels, inputs: ProbeInputs, top_k: int, width: int) -> Sequence[Tensor]:
    x = inputs.normal(7, width)
    return inputs.with_gradients(kernels.permute(x, inputs.routes(7, top_k)), x)


def probe_unpermute(kernels: Kernels, inputs: ProbeInputs, top_k: int, width: int, has_gates: bool) -> Sequence[Tensor]:
    rows, gates = inputs.normal(7 * top_k, width), inputs.normal(7, top_k).float() if has_gates else None
    return _with_gradients(inputs, kernels.unpermute(rows, gates, inputs.routes(7, top_k)), None, rows, gates)


def probe_permute_and_project(
    kernels: Kernels,
    inputs: ProbeInputs,
    codec: QuantCodec | None,
    height: int,
    columns: range,
    tile_rows: int,
    top_k: int,
    rank: int,
    in_slots: bool = False,
) -> Sequence[Tensor]:
    """The kernels are not compiled for the weight's height, so only its remainder is kept."""
    weight = random_experts(inputs, codec, min(height, 128 + height % 128), columns, in_slots)
    x = inputs.normal(_tokens(top_k, 3 * tile_rows), len(columns))
    term = random_term(inputs, rank, len(columns), slice(0, 1), 4) if rank else None
    projected, update = kernels.permute_and_project(x, weight, term, inputs.routes(len(x), top_k))
    return _with_gradients(inputs, projected, update, x, term.a if term else None)


def probe_expert_activation(
    kernels: Kernels,
    inputs: ProbeInputs,
    activation: Activation,
    width: int,
    up_rank: int,
    down_rank: int,
    has_bias: bool,
) -> Sequence[Tensor]:
    routes = inputs.routes(_tokens(2), 2)
    projected, gates = 2 * inputs.normal(len(routes.order), 2 * width), inputs.normal(_tokens(2), 2).float()
    bias = inputs.normal(4, 2 * width).float() if has_bias else None
    update = _update(inputs, routes, 2 * width, up_rank)
    term = random_term(inputs, down_rank, width, slice(0, 1), 4) if down_rank else None
    hidden, pending = kernels.activate_and_shrink(activation, projected, update, bias, gates, term, routes)
    leaves = projected, gates, bias, *(update[:2] if update else ()), term.a if term else None
    return _with_gradients(inputs, hidden, pending, *leaves)


def probe_project_and_unpermute(
    kernels: Kernels,
    inputs: ProbeInputs,
    codec: QuantCodec | None,
    height: int,
    columns: range,
    tile_rows: int,
    top_k: int,
    rank: int,
    in_slots: bool = False,
) -> Sequence[Tensor]:
    weight = random_experts(inputs, codec, height, columns, in_slots)
    routes = inputs.routes(_tokens(top_k, 3 * tile_rows), top_k)
    hidden, update = inputs.normal(len(routes.order), len(columns)), _update(inputs, routes, height, rank)
    summed = kernels.project_and_unpermute(hidden, weight, update, routes)
    return inputs.with_gradients(summed, hidden, *(update[:2] if update else ()))


def probe_grouped_lora(
    kernels: Kernels, inputs: ProbeInputs, rank: int, in_features: int, out_features: int, first: int, last: int
) -> Sequence[Tensor]:
    """The LoRA term covers the output columns from `first` to `last`."""
    y, x = inputs.normal(_ROWS, out_features), inputs.normal(_ROWS, in_features)
    term = random_term(inputs, rank, in_features, slice(first, last), 4)
    kernel: GroupedKernel = "loop" if y.itemsize == 4 else "torch_mm"
    updated = kernels.add_grouped_lora(y.clone(), x, term, inputs.routes(_ROWS, 1, kernel))
    return inputs.with_gradients(updated, y, x, term.a, term.b)


def probe_multi_lora(
    kernels: Kernels,
    inputs: ProbeInputs,
    rank: int,
    in_features: int,
    out_features: int,
    first: int,
    last: int,
    has_experts: bool,
) -> Sequence[Tensor]:
    """Two adapters and the base model share the rows."""
    rows = 24
    y, x = inputs.normal(rows, out_features), inputs.normal(rows, in_features)
    experts, routes = ((4,), inputs.routes(rows, 1)) if has_experts else ((), None)
    one, other = (random_term(inputs, rank, in_features, slice(first, last), *experts) for _ in range(2))
    mapping = LoraMapping(("one", None, "other"), inputs.integers(3, rows))
    updated = kernels.add_multi_lora(y.clone(), x, MultiLoraTerms([[one], [], [other]]), mapping, routes)
    return inputs.with_gradients(updated, y, x, one.a, one.b, other.a, other.b)


def _tokens(top_k: int, rows: int = _ROWS) -> int:
    return -(-rows // top_k)


def _exact(integers: Tensor) -> Tensor:
    """Small values in place of indices, so that a single wrong one exceeds the tolerance."""
    return (integers % 61).float()


def random_term(inputs: ProbeInputs, rank: int, in_features: int, columns: slice, *experts: int) -> LoraTerm:
    a, b = inputs.normal(*experts, rank, in_features), inputs.normal(*experts, columns.stop - columns.start, rank)
    return LoraTerm(a, b, (rank * in_features) ** -0.5, columns, None)


def _update(inputs: ProbeInputs, routes: SortedRoutes, width: int, rank: int) -> PendingUpdate | None:
    if not rank:
        return None
    return PendingUpdate(inputs.normal(len(routes.order), rank), inputs.normal(4, width, rank), (2 * rank) ** -0.5)


def _with_gradients(
    inputs: ProbeInputs, rows: Tensor, update: PendingUpdate | None, *leaves: Tensor | None
) -> Sequence[Tensor]:
    outputs = [rows, update.low] if update else [rows]
    d_outputs = [inputs.normal(*output.shape).detach() for output in outputs]
    return *outputs, *torch.autograd.grad(outputs, [leaf for leaf in leaves if leaf is not None], d_outputs)
