"""Prints a plan, for people or as JSON."""

import json
import math
from collections.abc import Sequence
from typing import Any

from graftwork.config.settings import Settings
from graftwork.distributed.mesh import ParallelDims
from graftwork.engine import summarize
from graftwork.engine.estimator import StageMemory, StageTraffic
from graftwork.engine.speed import DISK_BYTES_PER_SECOND, HOST_BYTES_PER_SECOND, link_bytes_per_second
from graftwork.models.backends import AnySpec
from graftwork.models.spec import DecoderSpec
from graftwork.planning.layout import ParallelLayout, RolloutSize
from graftwork.planning.layout_search import WORLD_SIZES
from graftwork.planning.plan import PlannedOffload, RunPlan, make_plan

_GIB = 2**30
_LABEL_WIDTH = 11


def plan(settings: Settings, as_json: bool, card: str | None, row_tokens: int | None) -> None:
    run_plan = make_plan(settings, card, row_tokens)
    print(json.dumps(_fields(run_plan)) if as_json else _text(run_plan, bool(card)))


def _fields(plan: RunPlan) -> dict[str, Any]:
    config, moe, rollout = plan.model.config, plan.model.config.decoder.spec.moe, plan.layout.rollout
    return {
        "parameters": config.parameters,
        "trainable_parameters": config.trainable_parameters,
        "device": config.runtime.device.type,
        "dtype": config.runtime.dtype_name,
        "experts_per_rank": moe and moe.experts // plan.layout.dims.ep,
        "row_tokens": plan.row_tokens,
        "micro_batch_tokens": plan.layout.work.micro_batch_tokens,
        "micro_batches": plan.layout.work.micro_batches,
        "recompute": plan.layout.recompute,
        "cache_gib": rollout and plan.layout.sizes.cache_gib,
        "samples_at_once": rollout and rollout.concurrent_samples,
        "rollout_gathered_bytes": rollout and rollout.decode_steps * rollout.gathered_per_step,
        **_layout_fields(plan.layout),
        "offload": plan.offload and _offload_fields(plan.offload),
        "teacher_parameters": config.teacher and (0 if config.teacher.shares_base else config.teacher.model.parameters),
        "teacher_offloaded": config.teacher and plan.offloads_teacher,
        "card_bytes": plan.card_bytes,
        "fits": plan.fits,
        "smallest_layout": plan.smallest and _layout_fields(plan.smallest),
    }


def _offload_fields(offload: PlannedOffload) -> dict[str, Any]:
    fields = offload._asdict()
    return {f"{name}_bytes": size for name, size in fields.pop("sizes")._asdict().items()} | fields


def _layout_fields(layout: ParallelLayout) -> dict[str, Any]:
    stages = [
        {
            "first_layer": stage.layers.start,
            "layers": len(stage.layers),
            "memory_bytes": stage.memory._asdict(),
            "sent_bytes": stage.sent._asdict(),
        }
        for stage in layout.stages
    ]
    mesh = layout.settings
    return {"world_size": layout.dims.world_size, "mesh": mesh, "peak_bytes": layout.peak, "stages": stages}


def _text(plan: RunPlan, has_card: bool) -> str:
    config, work, dims, stages = plan.model.config, plan.layout.work, plan.layout.dims, plan.layout.stages
    facts, settings = summarize(config), config.settings
    if moe := config.decoder.spec.moe:
        share = f", 1/{dims.expert_tp} of each" if dims.expert_tp > 1 else ""
        facts["Experts"] = f"{moe.experts // dims.ep} of {moe.experts} per rank{share}"
    facts["A step"] = (
        f"{settings.train.batch_size:,} {'prompts' if settings.is_rl else 'rows'}, taken as {plan.row_tokens:,} tokens "
        f"each (--row-tokens)\n{work.micro_batches:,} x {work.micro_batch_tokens * dims.cp:,} tokens per replica, "
        f"train.recompute={plan.layout.recompute}"
    )
    if dims.cp > 1 or plan.layout.sequence:
        facts["A rank"] = _describe_share(plan)
    if plan.layout.rollout:
        facts["A rollout"] = _describe_rollout(plan.layout, plan.layout.rollout)
    if config.runtime.device.type != "cpu" and settings.train.save_every:
        copy = max(stage.memory.gradients + stage.memory.optimizer for stage in stages)
        facts["Saving"] = f"in the background if the host has room for a copy, of up to {copy / _GIB:,.1f} GiB a rank"
    if plan.offloads_teacher:
        facts["Teacher"] += ", offloaded"
    if plan.offload:
        facts |= _offload_facts(plan, plan.offload)
    lines = [label.ljust(_LABEL_WIDTH) + text.replace("\n", "\n" + " " * _LABEL_WIDTH) for label, text in facts.items()]
    labels = [f"{stage.layers.start}-{stage.layers.stop - 1}" for stage in stages]
    lines += _table("Memory of a rank, GiB", StageMemory._fields, labels, [stage.memory for stage in stages])
    if dims.world_size > 1:
        sent = [(*stage.sent, sum(stage.sent)) for stage in stages]
        lines += _table("Sent by a rank to train on a batch, GiB", (*StageTraffic._fields, "total"), labels, sent)
    if plan.card_bytes is not None:
        if not plan.fits and plan.to_allow_offloading:
            lines += ["", f"To offload frozen weights, {plan.to_allow_offloading}."]
        lines += ["", _verdict(plan, plan.card_bytes, has_card)]
    return "\n".join(lines)


def _describe_share(plan: RunPlan) -> str:
    """Of a micro-batch whose tokens are split."""
    model, layout, tokens = plan.model, plan.layout, plan.layout.work.micro_batch_tokens
    lines = [f"computes {tokens:,} tokens at once"]
    if layout.sequence:
        lines[0] += f", and holds the residual stream of {model.stream_tokens(tokens):,}"
    if layout.dims.cp == 1:
        return lines[0]
    lines.append(_describe_heads(model.config.decoder.spec, layout.dims))
    if model.runtime.device.type != "cpu":
        rate, sent = link_bytes_per_second(layout.dims.cp * layout.dims.tp), max(s.sent.context for s in layout.stages)
        lines.append(
            f"spends about {sent / rate:,.2f} s of a step in the all-to-alls for that (at {rate / 1e9:g} GB/s)"
        )
    return "\n".join(lines)


def _describe_heads(spec: AnySpec, dims: ParallelDims) -> str:
    assert isinstance(spec, DecoderSpec), "only a native family splits rows"
    # Gated DeltaNet's value heads stay with their key head.
    counts = sorted({getattr(layer.mixer, "key_heads", layer.mixer.heads) for layer in spec.layers})
    shares = {heads: math.ceil(heads / (dims.tp * dims.cp)) for heads in counts}
    text = "attends over whole rows with " + " or ".join(f"{share} of {heads}" for heads, share in shares.items())
    excess = max(share * dims.tp * dims.cp / heads - 1 for heads, share in shares.items())
    return f"{text} heads" + f", which is {excess:.0%} more than an even share" * (excess > 0)


def _describe_rollout(layout: ParallelLayout, rollout: RolloutSize) -> str:
    limits = " (sampling.cache_gib, sampling.max_batch)" if rollout.concurrent_samples < rollout.samples else ""
    lines = [f"{rollout.samples:,} samples per replica, {rollout.concurrent_samples:,} at a time{limits}"]
    if layout.dims.pp > 1:
        lines[0] += f", in {min(layout.dims.pp, rollout.concurrent_samples)} groups that take turns on the stages"
    if layout.dims.cp > 1:
        lines.append(f"on {layout.dims.dp_cp:,} replicas, since context-parallel ranks sample apart")
    if sent := rollout.gathered_per_step:
        lines.append(
            f"FSDP gathers the weights for every token: a rank sends {sent / _GIB:,.2f} GiB each time, and up to "
            f"{rollout.decode_steps * sent / _GIB:,.0f} GiB in all"
        )
    elif layout.fsdp:
        lines.append("FSDP gathers the weights once, and they stay")
    return "\n".join(lines)


def _offload_facts(plan: RunPlan, offload: PlannedOffload) -> dict[str, str]:
    spec, sizes = plan.model.config.decoder.spec, offload.sizes
    resident = f"{sizes.resident / _GIB:,.2f} of {sizes.total / _GIB:,.2f} GiB of frozen weights: the head, and "
    resident += f"{offload.resident_layers} of {spec.num_layers} layers"
    if spec.moe:
        experts = spec.moe.experts // plan.layout.dims.ep * len(spec.moe_layers)
        resident += f" apart from their routed experts\nand {offload.resident_experts:,} of {experts:,} routed experts"
    facts = {"Resident": resident}
    if sizes.on_host:
        adapters = ", with the experts' adapters, gradients and moments" * offload.adapters_on_host
        facts["Host"] = f"{sizes.on_host / _GIB:,.1f} GiB per rank{adapters}"
    sources = {"the host": sizes.read_from_host, "disk": sizes.read_from_disk}
    rates = {"the host": HOST_BYTES_PER_SECOND, "disk": DISK_BYTES_PER_SECOND}
    if reads := [
        f"{size / _GIB:,.2f} GiB from {name} (at {rates[name] / 1e9:g} GB/s)" for name, size in sources.items() if size
    ]:
        when = "to train on a batch" if plan.layout.rollout else "in a step"
        facts["Reading"] = (
            f"{' and '.join(reads)} {when}\nIt hides behind computing from about "
            f"{offload.tokens_that_hide_reading:,} tokens per replica, and this step has {plan.layout.work.tokens:,}"
        )
    if sizes.read_to_decode and (rollout := plan.layout.rollout):
        facts["Decoding"] = (
            f"reads {sizes.read_to_decode / _GIB:,.2f} GiB for each token of the samples that run together, and up to "
            f"{rollout.decode_steps * sizes.read_to_decode / _GIB:,.1f} GiB in a rollout"
        )
    return facts


def _table(title: str, columns: Sequence[str], labels: Sequence[str], rows: Sequence[Sequence[int]]) -> list[str]:
    cells = [("layers", *columns)]
    cells += [(label, *(f"{size / _GIB:,.2f}" for size in row)) for label, row in zip(labels, rows, strict=True)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", title, *("  ".join(map(str.rjust, line, widths)) for line in cells)]


def _verdict(plan: RunPlan, card_bytes: int, has_card: bool) -> str:
    memory_gib = plan.model.config.settings.memory_gib
    is_setting = memory_gib and int(memory_gib * _GIB) == card_bytes
    limit = f"memory_gib={memory_gib:g}" if is_setting else f"the card's {card_bytes / _GIB:g}"
    sizes = f"{plan.layout.peak / _GIB:,.1f} GiB of {limit}"
    offloads = plan.offload or plan.offloads_teacher
    if plan.fits and offloads and plan.smallest:
        return (
            f"It fits by offloading: {sizes}. The smallest layout that holds all weights is on "
            f"{plan.smallest.dims.world_size:,}, with {plan.smallest.peak / _GIB:,.1f} GiB per rank:\n  {plan.smallest}"
        )
    if plan.fits:
        return f"It fits{' by offloading' if offloads else ''}: {sizes}."
    if not has_card:
        return f"It does not fit: {sizes}. With --card, the plan looks for a parallel layout that does."
    if plan.smallest is None:
        return (
            f"It does not fit: {sizes}. No layout of up to {WORLD_SIZES[-1]:,} ranks does. "
            "Try train.recompute=auto, shorter rows or a larger batch."
        )
    return (
        f"It does not fit: {sizes}. The smallest layout that does is on {plan.smallest.dims.world_size:,}, "
        f"with {plan.smallest.peak / _GIB:,.1f} GiB per rank:\n  {plan.smallest}"
    )
