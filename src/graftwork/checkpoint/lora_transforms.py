"""Rearranges LoRA matrices without changing the update that they stand for.

A is [rank, in] and B is [out, rank]. Stacked experts add a leading axis, whose size is 1 for a shared matrix.
Only the *outer* matrix, the one on the hidden state's side, can be shared: A of gate and up, and B of down.
A weight's *parts* are equal blocks of its output rows: gate and up, in a fused `gate_up_proj`.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.errors import UserError
from graftwork.lora.projections import ProjectionInfo
from graftwork.lora.weights import WHOLE, AdapterWeights, LoraTarget, LoraWeights

LoraParts = dict[str, LoraWeights]  # the LoRA of one weight, keyed by part or by WHOLE


def group_by_weight(adapter: AdapterWeights) -> dict[str, LoraParts]:
    grouped: dict[str, LoraParts] = {}
    for target, lora in adapter.items():
        grouped.setdefault(target.projection, {})[target.part] = lora
    return grouped


def zero_lora(weight: ProjectionInfo, part: str, like: LoraWeights) -> LoraWeights:
    a, b = map(torch.zeros, weight.lora_shapes(part, like.rank))
    return LoraWeights(a, b, like.alpha)


def is_all_zero(lora: LoraWeights) -> bool:
    """If both A and B are zero they get no gradient, so they can only be a placeholder for an untrained weight."""
    return not (lora.a.any() or lora.b.any()) and lora.magnitude is None


def pad_and_rescale(lora: LoraWeights, rank: int, scale: float) -> LoraWeights:
    """Zero-pads to `rank` and changes the scale to `scale`, multiplying B to make up for it."""
    padding = rank - lora.rank
    b = lora.b if scale == lora.scale else lora.b * (lora.scale / scale)
    return LoraWeights(F.pad(lora.a, (0, 0, 0, padding)), F.pad(b, (0, padding)), scale * rank, lora.magnitude)


def with_vocab_size(weight: ProjectionInfo, lora: LoraWeights, size: int) -> LoraWeights:
    """Cuts LoRA on the embedding or the head to `size` tokens, or pads it with zeros.

    It may share an engine with an adapter that has added tokens, and must load without that one too.
    """
    if weight.kind == "embedding":
        return replace(lora, a=F.pad(lora.a, (0, size - lora.a.shape[1])))
    missing = size - len(lora.b)
    magnitude = None if lora.magnitude is None else F.pad(lora.magnitude, (0, missing), value=1)
    return replace(lora, b=F.pad(lora.b, (0, 0, 0, missing)), magnitude=magnitude)


def common_rank_and_scale(loras: Collection[LoraWeights]) -> tuple[int, float]:
    """Returns the largest rank and the most frequent scale."""
    return max(lora.rank for lora in loras), Counter(lora.scale for lora in loras).most_common(1)[0][0]


def expand_shared(weight: ProjectionInfo, lora: LoraWeights) -> LoraWeights:
    """Repeats a shared matrix for every expert."""
    a, b = (matrix.expand(*weight.shape[:-2], -1, -1) for matrix in (lora.a, lora.b))
    return replace(lora, a=a, b=b)


def with_shared_outer(weight: ProjectionInfo, lora: LoraWeights) -> LoraWeights | None:
    """Keeps a single copy of the outer matrix. Returns None if it differs between experts."""
    a, b = lora.a, lora.b
    outer = a if weight.outer_matrix == "A" else b
    if not (outer == outer[:1]).all():
        return None
    return LoraWeights(a[:1], b, lora.alpha) if outer is a else LoraWeights(a, b[:1], lora.alpha)


def require_shared_outer(weight: ProjectionInfo, lora: LoraWeights, layout: str) -> LoraWeights:
    if shared := with_shared_outer(weight, lora):
        return shared
    raise UserError(
        f"lora.export={layout} holds one {weight.outer_matrix} for all of {weight.name}, and here each expert has its "
        "own. No exact conversion exists: keep another layout, or train with lora.experts=shared_outer."
    )


def split_parts(weight: ProjectionInfo, parts: LoraParts) -> LoraParts:
    """Splits the LoRA of a whole fused weight into one for each part. They share A."""
    if not weight.parts or WHOLE not in parts:
        return parts
    whole = parts[WHOLE]
    return {part: LoraWeights(whole.a, whole.b[..., weight.rows(part), :], whole.alpha) for part in weight.parts}


def fuse_parts(weight: ProjectionInfo, parts: LoraParts) -> LoraWeights:
    """Returns one LoRA for a whole stacked weight, with no shared matrix. A missing part gets zero rows in B."""
    parts = {part: expand_shared(weight, lora) for part, lora in parts.items()}
    if WHOLE in parts:
        return parts[WHOLE]
    fused, rows = concat_outputs(list(parts.values())), [weight.rows(part) for part in parts]
    return LoraWeights(fused.a, F.pad(fused.b, (0, 0, rows[0].start, weight.shape[-2] - rows[-1].stop)), fused.alpha)


def concat_outputs(loras: Sequence[LoraWeights]) -> LoraWeights:
    """Returns a LoRA that concatenates the outputs of `loras`. Differing A's are stacked, with B block-diagonal."""
    first = loras[0]
    blocks = [pad_and_rescale(lora, lora.rank, first.scale).b for lora in loras]
    if all(torch.equal(lora.a, first.a) for lora in loras):
        return LoraWeights(first.a, torch.cat(blocks, dim=-2), first.alpha)
    rank = sum(lora.rank for lora in loras)
    start, rows = 0, []
    for block in blocks:
        rows.append(F.pad(block, (start, rank - start - block.shape[-1])))
        start += block.shape[-1]
    return LoraWeights(torch.cat([lora.a for lora in loras], dim=-2), torch.cat(rows, dim=-2), first.scale * rank)


def split_block_diagonal(blocks: Sequence[LoraWeights], may_be_empty: bool = False) -> list[LoraWeights] | None:
    """Undoes `concat_outputs`, given its result cut into row blocks. Returns None unless B is block-diagonal."""
    used = torch.stack([block.b.flatten(0, -2).any(0) for block in blocks])  # [blocks, rank]
    if (used.sum(0) != 1).any() or not (may_be_empty or used.any(1).all()):
        return None
    return [_select_ranks(block, mask) for block, mask in zip(blocks, used, strict=True)]


def undo_export(weight: ProjectionInfo, parts: LoraParts) -> AdapterWeights:
    """Restores the form that training has: drops zero padding, unstacks A's, and keeps one copy of a shared matrix."""
    parts = {part: _unpad(lora) for part, lora in parts.items() if not is_all_zero(lora)}
    loras = list(parts.values())
    if len(loras) > 1 and all(torch.equal(loras[0].a, lora.a) and loras[0].alpha == lora.alpha for lora in loras):
        parts = {WHOLE: concat_outputs(loras)}
    elif weight.parts and WHOLE in parts:
        separate = split_block_diagonal(list(split_parts(weight, parts).values()), may_be_empty=True)
        if separate:
            parts = {part: lora for part, lora in zip(weight.parts, separate, strict=True) if lora.rank}
    adapter = {}
    for part, lora in parts.items():
        # An untrained B is zero in every expert, which does not mean that it is shared.
        if weight.is_stacked and (lora.a if weight.outer_matrix == "A" else lora.b).any():
            lora = with_shared_outer(weight, lora) or lora
        adapter[LoraTarget(weight.name, part)] = lora
    return adapter


def update_norm(lora: LoraWeights) -> float:
    """The Frobenius norm of `scale * B @ A`, computed from rank x rank matrices without forming the update."""
    a, b = lora.a.double(), lora.b.double()
    return abs(lora.scale) * float(((b.mT @ b) * (a @ a.mT)).sum().clamp(min=0).sqrt())


def interleave_rows(b: Tensor) -> Tensor:
    """Reorders rows from [gate 0, gate 1, ..., up 0, up 1, ...] to [gate 0, up 0, gate 1, up 1, ...]."""
    return b.unflatten(-2, (2, -1)).transpose(-3, -2).flatten(-3, -2)


def deinterleave_rows(b: Tensor) -> Tensor:
    return b.unflatten(-2, (-1, 2)).transpose(-3, -2).flatten(-3, -2)


def _unpad(lora: LoraWeights) -> LoraWeights:
    """Drops the rank indices that are zero in both A and B."""
    used = lora.a.movedim(-2, 0).flatten(1).any(1) | lora.b.flatten(0, -2).any(0)
    return lora if used.all() or not used.any() else _select_ranks(lora, used)


def _select_ranks(lora: LoraWeights, mask: Tensor) -> LoraWeights:
    return LoraWeights(lora.a[..., mask, :], lora.b[..., mask], lora.scale * int(mask.sum()), lora.magnitude)
