"""The self-check's probes for the batch-invariant kernels.

Each returns results to compare with the reference, as any probe does, and also names results that must be equal.
A sum in another order changes few values once they are rounded to bf16, so each compares thousands.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graftwork.batch.forward_batch import DecodeBlock, KVCacheMetadata, LoraMapping, Prefill, Segment
from graftwork.kernels.activation import Activation
from graftwork.kernels.base import Kernels
from graftwork.kernels.cuda.attention import AttentionSizes, random_modifiers
from graftwork.kernels.cuda.dense import probe_logprobs
from graftwork.kernels.cuda.expert_probes import probe_route, random_term
from graftwork.kernels.cuda.matmul import random_experts, random_quantized
from graftwork.kernels.cuda.self_check import ProbeInputs
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.lora import MultiLoraTerms
from graftwork.kernels.quantization import QuantCodec, QuantizedWeight
from graftwork.kernels.routing import RoutingRule, SigmoidRoutingSpec

_ROWS = 70  # more than one tile
_EXPERTS = 4


def probe_invariant_matmul(
    kernels: Kernels, inputs: ProbeInputs, codec: QuantCodec | None, height: int, columns: range
) -> Sequence[Tensor]:
    """Some rows of the weight also give their columns alone, as a projection does that is not joined to others."""
    x, own = inputs.normal(_ROWS, len(columns)).detach(), slice(height // 3, None)
    weight: Tensor | QuantizedWeight
    part: Tensor | QuantizedWeight
    if codec:
        weight = random_quantized(inputs, codec, (height,), columns)
        assert weight.scales is not None
        part = replace(weight, values=weight.values[own], scales=weight.scales[own])
    else:
        weight = inputs.normal(height, len(columns)).detach()
        part = weight[own]
    y = inputs.in_any_batch(lambda x: kernels.matmul(x, weight), x)
    inputs.equal_pairs.append((y[:, own], kernels.matmul(x, part)))
    return [y]


def probe_invariant_grouped_matmul(
    kernels: Kernels,
    inputs: ProbeInputs,
    codec: QuantCodec | None,
    height: int,
    columns: range,
    trains: bool,
    in_slots: bool,
) -> Sequence[Tensor]:
    x, weight = inputs.normal(2 * _ROWS, len(columns)), random_experts(inputs, codec, height, columns, in_slots)
    variables = [x, weight.requires_grad_()] if trains and isinstance(weight, Tensor) else [x]

    def multiply(x: Tensor, experts: Tensor) -> Tensor:
        return kernels.grouped_linear(x, weight, _sorted(experts))

    return inputs.with_gradients(inputs.in_any_batch(multiply, x, inputs.routes(len(x), 1).experts), *variables)


def probe_invariant_lora(
    kernels: Kernels,
    inputs: ProbeInputs,
    rank: int,
    in_features: int,
    out_features: int,
    first: int,
    last: int,
    has_experts: bool,
) -> Sequence[Tensor]:
    """An adapter has a batch to itself, and then every second row of a batch that it shares with the base model."""
    y, x = inputs.normal(_ROWS, out_features), inputs.normal(_ROWS, in_features)
    term = random_term(inputs, rank, in_features, slice(first, last), *([_EXPERTS] if has_experts else []))
    routes = inputs.routes(_ROWS, 1) if has_experts else None
    if routes:
        alone = kernels.add_grouped_lora(y.clone(), x, term, routes)
    else:  # as a projection that is not joined to others
        own = kernels.add_lora(y[:, first:last].clone(), x, [replace(term, columns=slice(0, last - first))])
        alone = torch.cat([y[:, :first], own, y[:, last:]], dim=1)
    mapping = LoraMapping((None, "adapter"), torch.arange(_ROWS, device=inputs.device) % 2)
    mixed = kernels.add_multi_lora(y.clone(), x, MultiLoraTerms([[], [term]]), mapping, routes)
    inputs.equal_pairs += [(mixed[1::2], alone[1::2]), (mixed[::2], y[::2])]
    return inputs.with_gradients(torch.cat([alone, mixed]), y, x, term.a, term.b)


def probe_invariant_route(
    kernels: Kernels,
    inputs: ProbeInputs,
    experts: int,
    top_k: int,
    renormalize: bool,
    sigmoid: SigmoidRoutingSpec | None,
) -> Sequence[Tensor]:
    """The gates are also the same when the router is trained, and when its own choices are replayed."""
    score_bias = inputs.normal(experts).detach().float() / 8 if sigmoid else None
    rule, logits = RoutingRule(experts, top_k, renormalize, sigmoid, score_bias), inputs.normal(_ROWS, experts)
    gates = inputs.in_any_batch(lambda logits: kernels.route(logits, rule, None, False).gates, logits)
    chosen = kernels.route(logits, rule, None, False).topk_ids
    inputs.equal_pairs.append((gates, kernels.route(logits, rule, chosen, False).gates))
    return probe_route(kernels, inputs, experts, top_k, renormalize, sigmoid)


def probe_invariant_unpermute(kernels: Kernels, inputs: ProbeInputs, top_k: int, width: int) -> Sequence[Tensor]:
    by_token, gates = inputs.normal(9, top_k, width), inputs.normal(9, top_k).float()

    def combine(by_token: Tensor, gates: Tensor, topk_ids: Tensor) -> Tensor:
        routes = SortedRoutes.sort(topk_ids, _EXPERTS)
        return kernels.unpermute(by_token.flatten(0, 1).index_select(0, routes.order), gates, routes)

    summed = inputs.in_any_batch(combine, by_token, gates, inputs.integers(_EXPERTS, 9, top_k))
    return inputs.with_gradients(summed, by_token, gates)


def probe_invariant_rms_norm(kernels: Kernels, inputs: ProbeInputs, width: int) -> Sequence[Tensor]:
    x, weight = inputs.normal(_ROWS, width), inputs.normal(width)
    return inputs.with_gradients(inputs.in_any_batch(lambda x: kernels.rms_norm(x, weight, 0.1), x), x, weight)


def probe_invariant_activation(
    kernels: Kernels, inputs: ProbeInputs, activation: Activation, width: int
) -> Sequence[Tensor]:
    """The inputs are the halves of one tensor, and then tensors of their own."""
    gate, up = (2 * inputs.normal(_ROWS, 2 * width).detach()).chunk(2, dim=1)
    output = inputs.in_any_batch(lambda gate, up: kernels.activate(activation, gate, up), gate, up)
    inputs.equal_pairs.append((output, kernels.activate(activation, gate.contiguous(), up.contiguous())))
    return [output]


@torch.no_grad()
def probe_invariant_attention(kernels: Kernels, inputs: ProbeInputs, sizes: AttentionSizes) -> Sequence[Tensor]:
    """One sequence is trained alone, and as a branch of a tree. Then it is prefilled in two chunks, and decoded."""
    length, prefix, other, device = 135, 37, 5, inputs.device
    heads = sizes.heads, sizes.kv_heads, sizes.kv_heads
    q, k, v = (inputs.normal(length + other, count, sizes.dim) for count in heads)
    mods = random_modifiers(inputs, sizes, torch.arange(length))

    def train(rows: Tensor, *segments: Segment) -> Tensor:
        arguments = q[rows], k[rows], v[rows], segments, sizes.scale, sizes.window
        return kernels.tree_attention(*arguments) if mods is None else kernels.modified_tree_attention(*arguments, mods)

    tokens = torch.arange(length + other, device=device)
    alone = train(tokens[:length], Segment(length, None))
    packed = torch.cat([tokens[:prefix], tokens[length:], tokens[prefix:length]])
    tree = train(packed, Segment(prefix, None), Segment(other, 0), Segment(length - prefix, 0))
    inputs.equal_pairs.append((alone, torch.cat([tree[:prefix], tree[prefix + other :]])))

    slots, layers = tokens.flip(0), {0: [k.new_zeros(sizes.kv_heads, len(k), sizes.dim) for _ in range(2)]}

    def sample(rows: slice, prefills: tuple[Prefill, ...], decodes: tuple[DecodeBlock, ...]) -> Tensor:
        cache = KVCacheMetadata(layers, slots[rows], prefills, decodes, ())
        return kernels.modified_cached_attention(q[rows], k[rows], v[rows], cache, 0, sizes.scale, sizes.window, mods)

    # The second pass also decodes the last eight tokens, as samples of the first chunk that have different lengths.
    decoded = tokens[length - 8 : length]
    block = DecodeBlock(
        slots[None, :prefix],
        slots[prefix:length].expand(8, -1),
        decoded[:, None] - tokens[:length],
        tokens[:8],
        tokens[:8],
    )
    first_chunk = sample(slice(prefix), (Prefill(prefix, slots[:prefix]),), ())
    rest = sample(slice(prefix, length), (Prefill(length - 8 - prefix, slots[: length - 8]),), (block,))
    inputs.equal_pairs.append((alone, torch.cat([first_chunk, rest])))
    return [tree, rest]


def probe_invariant_logprobs(kernels: Kernels, inputs: ProbeInputs, vocab_size: int) -> Sequence[Tensor]:
    """The trainer's log-probability is the same with its gradient, and in the sampler."""
    logits, targets = 4 * inputs.normal(9, vocab_size).detach(), inputs.integers(vocab_size, 9)
    trained = inputs.in_any_batch(lambda x, ids: kernels.target_logprobs(x.clone(), ids, True)[0], logits, targets)
    inputs.equal_pairs.append((trained, kernels.score_tokens(logits, targets, 0).logprobs[:, 0]))
    return probe_logprobs(kernels, inputs, vocab_size)


def _sorted(experts: Tensor) -> SortedRoutes:
    """The routes of rows whose experts [N] already ascend."""
    return SortedRoutes.sort(experts[:, None], _EXPERTS)
