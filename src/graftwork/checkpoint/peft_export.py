"""Writes an adapter for PEFT, vLLM and SGLang, with experts in the per-expert or the fused layout.

Tensors keep their true ranks, and patterns in the config describe those that differ from the most common one.
"""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.checkpoint.files import write_tensors
from graftwork.checkpoint.peft_config import CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE
from graftwork.models.decoder import Decoder
from graftwork.models.family import ExpertLayout
from graftwork.nn.adapter import WHOLE, Adapter, Factors
from graftwork.nn.linear import GroupedLinear, Projection
from graftwork.nn.moe import Router

# Servers fuse each of these sets into one weight or one kernel, and need an adapter for all of it or none.
_TOGETHER = (("q_proj", "k_proj", "v_proj"), ("experts.gate_up_proj", "experts.down_proj"))


class _Size(NamedTuple):
    """What the config must say of the modules that `pattern`, a regular expression, names."""

    pattern: str
    rank: int
    alpha: float
    parts: int = 1  # PEFT multiplies the config's rank and alpha by this when it fuses per-expert tensors


@torch.no_grad()
def write_adapter(
    folder: Path, decoder: Decoder, adapter: Adapter, layout: ExpertLayout, base_model: str, dropout: float
) -> None:
    projections = decoder.projections()
    tensors: dict[str, Tensor] = {}
    modules: list[str] = []
    parameters: list[str] = []
    sizes: list[_Size] = []

    def add(module: str, a: Tensor, b: Tensor) -> None:
        tensors[f"{KEY_PREFIX}{module}.lora_A.weight"], tensors[f"{KEY_PREFIX}{module}.lora_B.weight"] = a, b

    for name, parts in _by_projection(adapter, projections).items():
        projection, (block, _, leaf) = projections[name], name.rpartition(".")
        if not isinstance(projection, GroupedLinear):
            factors, is_parameter = parts[WHOLE], isinstance(projection, Router)
            add(name, factors.a, factors.b)
            (parameters if is_parameter else modules).append(target := f"{name}.weight" if is_parameter else name)
            sizes.append(_Size(re.escape(target), factors.rank, factors.alpha))
        elif layout == "fused":
            factors = _stack_parts(projection, parts)
            # PEFT wraps the block for gate_up_proj first, then for down_proj. B's columns are rank-major.
            module = f"{block}.base_layer" if projection.parts else block
            add(module, factors.a.flatten(0, 1), factors.b.permute(1, 2, 0).flatten(1))
            parameters.append(name)
            sizes.append(_Size(re.escape(name), factors.rank, factors.alpha))
        else:
            split = _equal_parts(projection, parts) if projection.parts else {leaf: parts[WHOLE]}
            for part, factors in split.items():
                for expert, pair in enumerate(zip(factors.a, factors.b, strict=True)):
                    add(f"{block}.{expert}.{part}", *pair)
                modules.append(f"{block}.{part}")  # with an expert's index in a target, PEFT drops the experts
                sizes.append(_Size(rf"{re.escape(block)}\.\d+\.{part}", factors.rank, factors.alpha))  # for vLLM
            sizes.append(_Size(re.escape(name), factors.rank, factors.alpha, len(split)))  # for PEFT

    ordinary = [each for site, each in adapter.items() if not isinstance(projections[site.projection], GroupedLinear)]
    ((rank, alpha), _), *_ = Counter((each.rank, each.alpha) for each in ordinary or sizes).most_common()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": _tidy(alpha),
        # PEFT refuses dropout on a stacked weight.
        "lora_dropout": dropout if len(ordinary) == len(adapter) and not parameters else 0.0,
        "bias": "none",
        "use_rslora": False,
        "inference_mode": True,
        "target_modules": modules,
        "target_parameters": parameters or None,
        "rank_pattern": _pattern({size: size.rank for size in sizes}, rank),
        "alpha_pattern": _pattern({size: size.alpha for size in sizes}, alpha),
    }
    write_tensors(folder / WEIGHTS_FILE, tensors)
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")


def _by_projection(adapter: Adapter, projections: dict[str, Projection]) -> dict[str, dict[str, Factors]]:
    """Each projection's factors by part, in the model's order, with zeros for the untrained members of a set."""
    found: dict[str, dict[str, Factors]] = defaultdict(dict)
    for site, factors in adapter.items():
        found[site.projection][site.part] = factors
    for site, factors in adapter.items():
        for names in _TOGETHER:
            for name in (name for name in names if site.projection.endswith(f".{name}")):
                for sibling in (site.projection.removesuffix(name) + other for other in names):
                    if sibling not in found:
                        found[sibling][WHOLE] = _zeros(projections[sibling], WHOLE, factors)
    return {name: found[name] for name in projections if name in found}


def _zeros(projection: Projection, part: str, like: Factors) -> Factors:
    a, b = (like.a.new_zeros(shape) for shape in projection.factor_shapes(part, like.rank))
    return Factors(a, b, like.alpha)


def _stack_parts(projection: Projection, parts: dict[str, Factors]) -> Factors:
    """One pair with the parts' update: their A's stacked, and B block-diagonal."""
    if WHOLE in parts:
        return parts[WHOLE]
    height, scale = projection.weight.shape[-2], next(iter(parts.values())).scale
    blocks = [
        F.pad(factors.b * (factors.scale / scale), (0, 0, rows.start, height - rows.stop))
        for factors, rows in zip(parts.values(), map(projection.columns, parts), strict=True)
    ]
    a = torch.cat([factors.a for factors in parts.values()], dim=1)
    return Factors(a, torch.cat(blocks, dim=2), scale * a.shape[1])


def _equal_parts(projection: Projection, parts: dict[str, Factors]) -> dict[str, Factors]:
    """A pair for every part, all of one rank and scale, as PEFT needs to fuse them."""
    if whole := parts.get(WHOLE):
        return {part: Factors(whole.a, whole.b[:, projection.columns(part)], whole.alpha) for part in projection.parts}
    widest = max(parts.values(), key=lambda factors: factors.rank)
    equal = {}
    for part in projection.parts:
        factors = parts.get(part) or _zeros(projection, part, widest)
        extra, b = widest.rank - factors.rank, factors.b * (factors.scale / widest.scale)
        equal[part] = Factors(F.pad(factors.a, (0, 0, 0, extra)), F.pad(b, (0, extra)), widest.alpha)
    return equal


def _pattern(values: dict[_Size, float], default: float) -> dict[str, float]:
    """The values that differ from `default`: under one key where all layers agree, else under a key a layer."""
    by_kind: dict[str, dict[_Size, float]] = defaultdict(dict)
    for size, value in values.items():
        by_kind[re.sub(r"^model\\\.layers\\\.\d+\\\.", "", size.pattern)][size] = _tidy(value)
    pattern = {}
    for kind, layers in by_kind.items():
        for size, value in layers.items():
            if value != _tidy(default):
                pattern[kind if len(set(layers.values())) == 1 else size.pattern] = value * size.parts
    return pattern


def _tidy(value: float) -> float:
    """Whole numbers are written as integers, which some readers require."""
    return round(value) if abs(value - round(value)) <= 1e-12 * abs(value) else value
