"""Reads an adapter in any layout.

Every tensor is consumed exactly once, and every target of the config has its tensors, or the load fails naming one.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from graftwork.checkpoint import inkling
from graftwork.checkpoint.adapter_tensors import AdapterTensors
from graftwork.checkpoint.expert_import import ExpertReader
from graftwork.checkpoint.factors import Parts, as_trained
from graftwork.checkpoint.peft_config import CONFIG_FILE, WEIGHTS_FILE, PeftConfig
from graftwork.checkpoint.stored_model import StoredModel
from graftwork.config.settings import Settings
from graftwork.errors import UserError
from graftwork.hub import locate, recorded_name
from graftwork.nn.adapter import WHOLE, Adapter, Factors
from graftwork.targets.families import Layout
from graftwork.targets.inventory import Inventory, unwrapped
from graftwork.targets.weight import Weight

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdapterFile:
    adapter: Adapter  # as it was trained: without zero pairs, and with shared factors held once
    stored: dict[str, Parts]  # by weight, as the file has them
    config: PeftConfig
    keys: list[str]
    layouts: set[Layout]  # of its experts; empty if it has none
    is_swapped: bool  # in the orientation of PEFT before 0.19.1
    is_by_expert: bool
    quantize: str | None  # of the base that it was trained on

    def warn_unless_quantised_alike(self, settings: Settings) -> None:
        if self.quantize and self.quantize != settings.quantize:
            log.warning(
                "adapter=%s was trained with quantize=%s. Give that too for the very model that was trained.",
                settings.adapter,
                self.quantize,
            )


def read_adapter(settings: Settings, inventory: Inventory) -> AdapterFile:
    assert settings.adapter
    folder, by_expert = _locate(settings.adapter), settings.lora.fused_columns == "by_expert"
    config, tensors = PeftConfig.read(folder), AdapterTensors(folder / WEIGHTS_FILE)
    experts = ExpertReader(tensors, config, inventory, by_expert)
    if is_native := inkling.is_native(tensors, inventory):
        stored = inkling.read_native(tensors, config, inventory)
    else:
        weights = (each for each in inventory.weights.values() if each.kind != "tower")
        found = {
            each.name: experts.read(each) if each.is_stack else _read_plain(tensors, config, inventory, each)
            for each in weights
        }
        stored = {name: parts for name, parts in found.items() if parts}
    _check_saved_embeddings(tensors, inventory, lambda name: StoredModel(settings.model, inventory).read(name))
    tensors.require_all_taken()
    if not is_native:
        _check_targets(tensors, config, inventory, stored)
    if by_expert and "fused" not in experts.layouts:
        tensors.fail("lora.fused_columns is for fused experts, and it has none")
    adapter = {
        site: each
        for name, parts in stored.items()
        for site, each in as_trained(inventory.weights[name], parts).items()
    }
    if not adapter:
        tensors.fail("it holds no trained or trainable tensor")
    for pattern in (config.alpha_pattern or {}).keys() - config.matched_patterns:
        log.warning("%s: alpha_pattern has %s, which matches none of its modules.", folder / CONFIG_FILE, pattern)
    _warn_of_another_base(config, settings)
    layouts: set[Layout] = {"inkling"} if is_native else experts.layouts
    return AdapterFile(adapter, stored, config, tensors.keys, layouts, experts.is_swapped, by_expert, tensors.quantize)


def _locate(source: str) -> Path:
    folder = locate(source, (CONFIG_FILE, WEIGHTS_FILE), setting="adapter")
    if not (folder / CONFIG_FILE).exists() and (folder / "adapter" / CONFIG_FILE).exists():
        raise UserError(f"adapter={source} is a run's folder. Give adapter={folder / 'adapter'}.")
    if not (folder / CONFIG_FILE).exists() and folder.resolve().parent.name == "checkpoints":
        raise UserError(f"adapter={source} is a checkpoint, for resume=true. Give the adapter folder of its run.")
    if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
        raise UserError(f"adapter={source} holds a pickle, adapter_model.bin. Load it in PEFT and save it again.")
    return folder


def _read_plain(tensors: AdapterTensors, config: PeftConfig, inventory: Inventory, weight: Weight) -> Parts:
    """Under its own name, or its checkpoint's."""
    for module in filter(tensors.holds, (weight.name, inventory.naming.renamed(f"{weight.name}.")[:-1])):
        suffix = ".weight" * config.targets_parameter(f"{module}.weight")
        rank, alpha = config.size([name + suffix for name in tensors.names(module)])
        a, b = (tensors.take(module, *pair) for pair in zip("AB", weight.factor_shapes(WHOLE, rank), strict=True))
        return {WHOLE: Factors(a, b, alpha)}
    return {}


def _check_targets(tensors: AdapterTensors, config: PeftConfig, inventory: Inventory, stored: dict[str, Parts]) -> None:
    # A bare `down_proj` may have meant dense layers alone, unless the adapter knows of routed experts.
    knows_experts = any(inventory.weights[name].is_stack for name in stored) or "experts" in str(config.target_modules)
    absent_experts = False
    for weight in (each for each in inventory.weights.values() if each.kind != "tower"):
        parts, absent = stored.get(weight.name, {}), []
        if config.targets_parameter(weight.name if weight.is_stack else f"{weight.name}.weight") and not parts:
            absent.append(weight.name)
        for piece in (piece for piece in weight.pieces if not parts.keys() & {WHOLE, piece.part}):
            if not weight.is_stack:
                absent += [piece.name] * config.targets_module(piece.name)
                continue
            leaves = {piece.name.rpartition(".")[2], inventory.expert_leaf(piece)}
            if any(config.targets_module(f"{weight.block}.{index}{leaf}") for leaf in leaves for index in ("", "0.")):
                absent, absent_experts = absent + [piece.name] * knows_experts, True
        if absent:
            tensors.fail(f"{CONFIG_FILE} targets {absent[0]}, but the file has no tensors for it")
    if absent_experts:
        log.warning("%s has no tensors for routed experts, although its targets name their projections.", tensors.path)


def _check_saved_embeddings(tensors: AdapterTensors, inventory: Inventory, read_base: Callable[[str], Tensor]) -> None:
    """With the head among its targets, PEFT also saves the base's head and embedding."""
    head, embedding = inventory.head, inventory.embedding
    for name, module in ((f"{head}.base_layer", head), (head, head), (embedding, embedding)):
        if found := tensors.unread.pop(f"{unwrapped(name)}.weight", None):
            key, saved = found
            if not torch.equal(saved, read_base(module).to(saved.dtype)):
                tensors.fail(f"{key} differs from the base's weight, and an adapter cannot replace it")


def _warn_of_another_base(config: PeftConfig, settings: Settings) -> None:
    """Models of one shape, such as a base and its instruct version, take each other's adapters without an error."""
    made_for, model = config.base_model_name_or_path, recorded_name(settings.model)
    if made_for and Path(made_for).name.lower() not in model.lower().replace("--", "/").split("/"):
        log.warning("adapter=%s was made for %s, and model= is %s.", settings.adapter, made_for, model)
