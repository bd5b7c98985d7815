"""Reads a stack of experts in the fused, per-expert or shared-outer layout. Shapes: E experts, r rank."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from graftwork.checkpoint.adapter_tensors import AdapterTensors
from graftwork.checkpoint.factors import Parts, gather_rows
from graftwork.checkpoint.peft_config import CONFIG_FILE, PeftConfig
from graftwork.nn.adapter import WHOLE, Factors, Site
from graftwork.targets.families import HF_LEAVES, NUMBERED_LEAVES, Layout
from graftwork.targets.inventory import Inventory
from graftwork.targets.weight import Weight


class ExpertReader:
    def __init__(self, tensors: AdapterTensors, config: PeftConfig, inventory: Inventory, by_expert: bool) -> None:
        """With `by_expert`, a fused B's columns are expert-major."""
        self._tensors, self._config, self._inventory, self._by_expert = tensors, config, inventory, by_expert
        self._stacks: dict[str, list[Weight]] = {}
        for weight in (each for each in inventory.weights.values() if each.is_stack):
            self._stacks.setdefault(weight.block, []).append(weight)
        self._fused = dict(self._fused_modules())
        self._orientations = {name: self._swaps(inventory.weights[name]) for name in self._fused}
        self.layouts: set[Layout] = set()
        self.is_swapped = False  # some fused pair had inputs and outputs the other way round

    def read(self, weight: Weight) -> Parts:
        if weight.name in self._fused:
            self.layouts.add("fused")
            return {WHOLE: self._read_fused(weight)}
        # Only a stack's own rows are known to be gate's and then up's.
        packed = [Site(weight.name)] * (bool(weight.parts) and not self._is_interleaved(weight))
        found = {site.part: self._read_apart(weight, site) for site in (*weight.pieces, *packed)}
        if packed and found[WHOLE] and any(found[part] for part in weight.parts):
            self._tensors.fail(f"{weight.name} has tensors both as a whole and by halves")
        return {part: factors for part, factors in found.items() if factors}

    def _read_apart(self, weight: Weight, site: Site) -> Factors | None:
        """Each factor is a tensor an expert, or one 3-D tensor with an entry for each expert or one for all."""
        tensors, experts, leaf = self._tensors, range(weight.shape[0]), site.name.rpartition(".")[2]
        leaves = [leaf, NUMBERED_LEAVES[HF_LEAVES.index(leaf)]] if leaf in HF_LEAVES else [leaf]
        for block in dict.fromkeys([weight.block, self._inventory.naming.renamed(weight.block)]):
            for name in leaves:
                stacked, modules = f"{block}.{name}", [f"{block}.{expert}.{name}" for expert in experts]
                is_stacked = [tensors.peek(stacked, side) is not None for side in "AB"]
                if not (any(is_stacked) or any(map(tensors.holds, modules))):
                    continue
                shares = 1 if site.part == WHOLE else len(weight.parts)
                spellings = map(tensors.names, [stacked] if all(is_stacked) else modules)
                sizes = {self._config.size(names, _packed_names(names, weight), shares) for names in spellings}
                if len(sizes) > 1:
                    tensors.fail(f"the experts of {block} differ in rank or alpha, and graftwork takes one for all")
                ((rank, alpha),) = sizes
                a, b = (
                    tensors.take(stacked, side, shape, (1, *shape[1:]))
                    if is_one
                    else torch.stack([tensors.take(each, side, shape[1:]) for each in modules])
                    for side, shape, is_one in zip("AB", weight.factor_shapes(site.part, rank), is_stacked, strict=True)
                )
                self.layouts.add("shared_outer" if any(is_stacked) else "per_expert")
                inner = b if weight.outer_factor == "A" else a  # only the outer factor stays shared
                inner = inner.expand(len(experts), -1, -1)
                return Factors(a, inner, alpha) if weight.outer_factor == "A" else Factors(inner, b, alpha)
        return None

    def _fused_modules(self) -> Iterator[tuple[str, str]]:
        """PEFT wraps a block once for each targeted parameter, the first innermost, so the config tells them apart."""
        for block, weights in self._stacks.items():
            held = [
                module for depth in range(len(weights)) if self._tensors.holds(module := block + ".base_layer" * depth)
            ]
            targeted = [each for each in weights if self._config.targets_parameter(each.name)]
            if len(held) == len(weights):  # nothing is left for the config to settle
                targeted = weights
            elif held and not targeted:
                self._tensors.fail(
                    f"{CONFIG_FILE} has no target_parameters to say which weight {held[0]}.lora_A.weight adapts"
                )
            for depth, weight in enumerate(reversed(targeted)):
                if (module := block + ".base_layer" * depth) in held:
                    yield weight.name, module

    def _read_fused(self, weight: Weight) -> Factors:
        (experts, outputs, inputs), module = weight.shape, self._fused[weight.name]
        swaps = self._orientations[weight.name]
        if swaps is None:
            swaps = self._swaps_square
        rank, alpha = self._config.size(_packed_names(self._tensors.names(module), weight))
        a = self._tensors.peek(module, "A")
        if weight.parts and a is not None and a.shape[:1] == (2 * experts * rank,) and self._config.names_halves:
            rank, alpha = 2 * rank, alpha * (2**0.5 * 2 if self._config.use_rslora else 2)  # as PEFT reads such targets
        a = self._tensors.take(module, "A", (experts * rank, outputs if swaps else inputs))
        b = self._tensors.take(module, "B", (inputs if swaps else outputs, rank * experts))
        # A's rows are expert-major, but in PEFT B's columns are rank-major.
        a = a.unflatten(0, (experts, rank))
        b = (
            b.unflatten(1, (experts, rank)).transpose(0, 1)
            if self._by_expert
            else b.unflatten(1, (rank, experts)).permute(2, 0, 1)
        )
        if swaps:
            a, b, self.is_swapped = b.mT, a.mT, True
        return Factors(a, gather_rows(b) if self._is_interleaved(weight) else b, alpha)

    def _swaps(self, weight: Weight) -> bool | None:
        """Whether A reads the outputs, as before PEFT 0.19.1. None where the shapes cannot tell."""
        a: Tensor | None = self._tensors.peek(self._fused[weight.name], "A")
        return None if a is None or weight.shape[1] == weight.shape[2] else a.shape[-1:] == (weight.shape[1],)

    @cached_property
    def _swaps_square(self) -> bool:
        """By the file's other weights, or else by the version of PEFT that wrote it."""
        if len(seen := set(self._orientations.values()) - {None}) == 1:
            return True in seen
        if seen or not (version := self._config.version):
            self._tensors.fail(
                f"its fused experts are square, so their orientation depends on the PEFT that wrote them. Add "
                f'"peft_version" to {CONFIG_FILE}'
            )
        is_transposed = any(each.is_transposed for each in self._inventory.naming.stored.values())
        return version == (0, 19, 0) or (version < (0, 19, 0) and not is_transposed)

    def _is_interleaved(self, weight: Weight) -> bool:
        return has_interleaved_module(self._inventory, weight)


def _packed_names(modules: list[str], weight: Weight) -> list[str]:
    """The weight's name beside each of its modules' spellings."""
    block = weight.block.rpartition(".")[2]
    return [f"{module.rpartition(f'.{block}')[0]}.{block}.{weight.leaf}" for module in modules] + [weight.name]


def has_interleaved_module(inventory: Inventory, weight: Weight) -> bool:
    """Whether transformers' own parameter alternates gate and up, as a fused B then does."""
    return inventory.spellings(weight.name, weight.is_stack)[-1].is_interleaved
