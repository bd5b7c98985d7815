"""Inkling's native adapter: its own names, one rank, shared-outer experts, and gate and up under one A.

Shapes: S shared experts, I their width, H hidden, r rank.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F

from graftwork.checkpoint.adapter_tensors import AdapterTensors
from graftwork.checkpoint.factors import Parts, apart, is_blank, joined, split, with_shared_outer, zeros
from graftwork.checkpoint.peft_config import PeftConfig
from graftwork.errors import UserError
from graftwork.nn.adapter import Factors, Site
from graftwork.targets.families import HF_LEAVES, INKLING_ATTENTION, NUMBERED_LEAVES
from graftwork.targets.inventory import Inventory, within_layer
from graftwork.targets.weight import Weight


def is_native(tensors: AdapterTensors, inventory: Inventory) -> bool:
    return inventory.naming.has_inkling_layout and any(".attn.w" in key for key in tensors.keys)


def read_native(tensors: AdapterTensors, config: PeftConfig, inventory: Inventory) -> dict[str, Parts]:
    found: dict[str, Parts] = {}
    for module, pieces in _modules(inventory).items():
        weight, (rank, alpha) = inventory.weights[pieces[0].projection], config.size(tensors.names(module))
        a_shape, b_shape = weight.factor_shapes(pieces[0].part, rank, shared=weight.is_stack)
        if weight.is_routed:
            pairs = [Factors(tensors.take(module, "A", a_shape), tensors.take(module, "B", b_shape), alpha)]
        elif weight.is_stack:  # A [r, S * I] or B [S * I, r], expert by expert
            a = (
                tensors.take(module, "A", (rank, a_shape[0] * a_shape[2]))
                .unflatten(1, (a_shape[0], -1))
                .transpose(0, 1)
            )
            pairs = [Factors(a, tensors.take(module, "B", (b_shape[0] * b_shape[1], rank)).view(b_shape), alpha)]
        else:
            height = len(pieces) * b_shape[0]
            a, b = (
                tensors.take(module, "A", a_shape),
                tensors.take(module, "B", (_kept_rows(inventory, weight, height), rank), (height, rank)),
            )
            pairs = [Factors(a, each, alpha) for each in F.pad(b, (0, 0, 0, height - len(b))).chunk(len(pieces))]
            pairs = apart(pairs) or pairs
        for piece, pair in zip(pieces, pairs, strict=True):
            found.setdefault(piece.projection, {})[piece.part] = pair
    return found


def native_pairs(inventory: Inventory, adapter: dict[str, Parts]) -> Iterator[tuple[str, Factors]]:
    """Each module with its factors as they are stored. The layout is fixed, so what was not trained is zeros."""
    require_places(inventory, adapter)
    like = next(each for parts in adapter.values() for each in parts.values())
    for module, pieces in _modules(inventory).items():
        weights = [inventory.weights[piece.projection] for piece in pieces]
        pairs = [
            split(weight, adapter.get(weight.name, {})).get(piece.part) or zeros(weight, piece.part, like)
            for weight, piece in zip(weights, pieces, strict=True)
        ]
        # An untrained half takes the other's A, so that the rank stays.
        weight, trained = weights[0], max(pairs, key=lambda each: not is_blank(each))
        pair = joined([replace(trained, b=0 * trained.b) if is_blank(each) else each for each in pairs])
        if weight.is_stack:
            pair = require_shared_outer(weight, pair, "inkling")
        if weight.is_stack and not weight.is_routed:
            pair = Factors(torch.cat(list(pair.a), dim=1), pair.b.flatten(0, 1), pair.alpha)
        yield module, Factors(pair.a, pair.b[: _kept_rows(inventory, weight, len(pair.b))], pair.alpha)


def require_places(inventory: Inventory, weights: Iterable[str]) -> None:
    for name in (name for name in weights if not inventory.weights[name].group):
        raise UserError(f"lora.export=inkling has no place for {name}. Use lora.export=fused.")


def require_shared_outer(weight: Weight, factors: Factors, layout: str) -> Factors:
    if shared := with_shared_outer(weight, factors):
        return shared
    raise UserError(
        f"lora.export={layout} holds one {weight.outer_factor} for all of {weight.name}, and here each expert has its "
        "own. No exact conversion exists: keep another layout, or train with lora.experts=shared_outer."
    )


def _modules(inventory: Inventory) -> dict[str, list[Site]]:
    modules: dict[str, list[Site]] = {}
    for weight in (each for each in inventory.weights.values() if each.group):
        for piece in weight.pieces:
            layer, name = within_layer(piece.name)
            block, _, leaf = name.rpartition(".")
            if leaf in INKLING_ATTENTION:
                name = f"attn.{INKLING_ATTENTION[leaf]}"
            elif weight.is_stack:
                name = f"{block}.{NUMBERED_LEAVES[HF_LEAVES.index(leaf)]}"
            elif leaf in HF_LEAVES[:2]:
                name = f"{block}.gate_up_proj"
            modules.setdefault(f"language_model.{'' if layer is None else f'layers.{layer}.'}{name}", []).append(piece)
    return modules


def _kept_rows(inventory: Inventory, weight: Weight, rows: int) -> int:
    """The head's rows past the true vocabulary are padding, whose logits the model cuts off."""
    return inventory.family.token_count if weight.group == "unembed" else rows
