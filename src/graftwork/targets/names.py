"""A selection in each tool's names. Hugging Face's are the truth, and the others derive from them."""

import logging
from collections.abc import Iterator, Sequence

from graftwork.config.settings import LoraSettings
from graftwork.errors import UserError
from graftwork.hub import read_json
from graftwork.nn.adapter import WHOLE, Site
from graftwork.targets.inventory import Inventory, unwrapped
from graftwork.targets.megatron import megatron_names
from graftwork.targets.select import GROUPS, Catalogue

log = logging.getLogger(__name__)


def selection_names(inventory: Inventory, lora: LoraSettings, kind: str) -> list[str]:
    if kind == "tinker":
        return [f"{flag}={str(is_set).lower()}" for flag, is_set in tinker_flags(lora).items()]
    sites = Catalogue(inventory).select(lora.targets, lora.exclude)
    if kind.startswith("megatron"):
        if not inventory.naming.in_transformers and lora.experts != "shared_outer":
            log.warning("Megatron's Kimi K3 backend also needs lora.experts=shared_outer.")
        return megatron_names(inventory, sites, canonical=kind == "megatron-canonical")
    if kind == "hf" and inventory.naming.in_transformers:
        return [site.name for site in sites]
    return list(dict.fromkeys(_checkpoint_names(inventory, sites)))


def tinker_flags(lora: LoraSettings) -> dict[str, bool]:
    """The SDK's three flags. Omitted targets are all three groups."""
    targets = lora.targets if "targets" in lora.model_fields_set else GROUPS
    for entry in (each for each in targets if each not in GROUPS):
        raise UserError(f"lora.targets: Tinker takes the whole groups {', '.join(GROUPS)} alone, and not {entry}.")
    if lora.exclude or not targets:
        problem = f"lora.exclude={','.join(lora.exclude)}" if targets else "An empty lora.targets"
        raise UserError(f"{problem} is refused: Tinker trains one or more whole groups.")
    return {f"train_{group}": group in targets for group in GROUPS}


def _checkpoint_names(inventory: Inventory, sites: Sequence[Site]) -> Iterator[str]:
    """Where checkpoints differ, as Qwen3.5's do, the model's index decides if it has one."""
    index = inventory.path.with_name("model.safetensors.index.json")
    listed = {unwrapped(name) for name in read_json(index).get("weight_map", ())} if index.exists() else set()
    for site in sites:
        weight = inventory.weights[site.projection]
        if weight.kind == "tower":
            raise UserError(f"{site.name} is in a tower, whose checkpoint names are not known. Leave it out.")
        spellings = inventory.spellings(weight.name, weight.is_stack)
        stored = next(
            (each for each in spellings if unwrapped(each.tensors[0].format(expert=0)) in listed), spellings[0]
        )
        tensors = stored.tensors
        if site.part != WHOLE and len(tensors) > 1:
            tensors = (tensors[weight.parts.index(site.part)],)
        for expert in range(weight.shape[0] if "{expert}" in tensors[0] else 1):
            yield from (name.format(expert=expert).removesuffix(".weight") for name in tensors)
