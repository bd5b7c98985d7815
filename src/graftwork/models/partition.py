"""Which sizes of parallelism can split a model, and which layers each pipeline stage gets."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product

from graftwork.distributed.mesh import ParallelDims
from graftwork.errors import UserError
from graftwork.models.protocol import ModelSpec
from graftwork.models.spec import DecoderSpec
from graftwork.models.wrapped.spec import WrappedSpec

_MAX_SUGGESTIONS = 3


def check_parallel_dims(spec: DecoderSpec | WrappedSpec, dims: ParallelDims, started: int | None) -> None:
    """Refuse `dims` if they cannot run, and suggest the nearest ones that can.

    `started` is the number of ranks that a launcher has started, if any.
    """
    error = next(_parallelism_errors(spec, dims), None)
    if started not in (None, dims.world_size):
        ranks = "1 rank was" if started == 1 else f"{started} ranks were"
        error = f"dp x cp x tp x pp is {dims.world_size}, but {ranks} started"
    if error is None:
        return
    world_size = started or dims.world_size
    valid = [other for cp in {1, dims.cp} for other in valid_parallel_dims(spec, world_size, cp)]
    valid.sort(key=lambda other: sum(max(pair) / min(pair) for pair in zip(other, dims, strict=True)))
    suggestions = "; ".join(map(str, valid[:_MAX_SUGGESTIONS]))
    raise UserError(f"{error}. With a world size of {world_size}, these would work: {suggestions}.")


def valid_parallel_dims(spec: DecoderSpec | WrappedSpec, world_size: int, cp: int = 1) -> Iterator[ParallelDims]:
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    for tp, pp, ep in product(divisors, repeat=3):
        dp, remainder = divmod(world_size, cp * tp * pp)
        if not remainder and not any(_parallelism_errors(spec, dims := ParallelDims(dp, tp, pp, ep, cp))):
            yield dims


def _parallelism_errors(spec: DecoderSpec | WrappedSpec, dims: ParallelDims) -> Iterator[str]:
    dp, tp, pp, ep, cp = dims
    if not isinstance(spec, DecoderSpec):
        if tp * pp * ep * cp > 1:
            yield "A model that runs through transformers is split only by parallel.fsdp"
        return
    if (stage_ranks := dp * cp * tp) % ep:
        yield f"parallel.ep={ep} does not divide dp x cp x tp = {stage_ranks}, the ranks that it spreads experts over"
    if ep > 1 and spec.moe is None:
        yield f"parallel.ep={ep} spreads routed experts, and this model has none"
    if pp > spec.num_layers:
        yield f"parallel.pp={pp} is more than the model's {spec.num_layers} layers"
    elif pp > (starts := len(_possible_stage_starts(spec))):
        kind = "that no shared keys and values pass by" if spec.kv_sources else "with an indexer"
        yield f"parallel.pp={pp} is more than the model's {starts} layers {kind}, at which stages start"
    for layer in dict.fromkeys(spec.layers):
        yield from layer.mixer.parallelism_errors(dims)
        yield from layer.feed_forward.parallelism_errors(dims)
    if tp > spec.vocab_size:
        yield f"parallel.tp={tp} is more than the vocabulary"


def stage_layers(spec: DecoderSpec | WrappedSpec, stages: int) -> list[range]:
    """Divide the layers so that the busiest stage has the fewest active parameters. The last also runs the head."""
    if not isinstance(spec, DecoderSpec):
        return [range(spec.num_layers)]
    layer_costs = [
        layer.mixer.active_parameters(spec.hidden_size) + layer.feed_forward.active_parameters(spec.hidden_size)
        for layer in spec.layers
    ]
    bounds = [*_possible_stage_starts(spec), spec.num_layers]
    costs = [sum(layer_costs[start:stop]) for start, stop in pairwise(bounds)]  # of runs that cannot be divided
    costs[-1] += spec.vocab_size * spec.hidden_size

    def cuts(limit: int) -> list[int]:
        """Fill the stages up to `limit` from the last to the first, leaving at least one run for each earlier stage."""
        starts = [len(costs)]
        for earlier_stages in reversed(range(stages)):
            start = starts[0] - 1
            while start > earlier_stages and sum(costs[start - 1 : starts[0]]) <= limit:
                start -= 1
            starts.insert(0, start)
        return starts

    # A stage always gets one run, even above the limit. So a large head does not unbalance the other stages.
    limit = bisect_left(range(sum(costs) + 1), True, key=lambda limit: cuts(limit)[0] == 0)
    return [range(bounds[start], bounds[stop]) for start, stop in pairwise(cuts(limit))]


def stage_specs(spec: ModelSpec, stages: int) -> list[ModelSpec]:
    """For each pipeline stage, a spec with only its layers, by which to count what they cache."""
    if stages == 1 or not isinstance(spec, DecoderSpec):
        return [spec]
    return [replace(spec, layers=spec.layers[layers.start : layers.stop]) for layers in stage_layers(spec, stages)]


def _possible_stage_starts(spec: DecoderSpec) -> list[int]:
    return list(filter(spec.can_start_stage, range(spec.num_layers)))
