"""Finds each projection's LoRA among the tensors of a PEFT adapter, in whichever layout its experts are stored."""

import logging
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from graftwork.checkpoint.lora_transforms import LoraParts, deinterleave_rows, with_vocab_size
from graftwork.checkpoint.peft_files import (
    AUTOMODEL_FILE,
    CONFIG_FILE,
    MERGE_ELSEWHERE,
    NUMBERED_NAME,
    AdapterTensors,
    AutomodelConfig,
    PeftConfig,
)
from graftwork.lora.projections import ProjectionInfo, strip_prefixes
from graftwork.lora.weights import WHOLE, LoraTarget, LoraWeights
from graftwork.models.schema import ModelSchema
from graftwork.models.tensor_names import AdapterLayout

log = logging.getLogger(__name__)

StoredLayout = AdapterLayout | Literal["automodel", "checkpoint"]  # the last two are read but never exported

# For these families NeMo Automodel saves its experts' parameters under its own names, and converts nothing.
_AUTOMODEL_FAMILIES = ("gpt_oss", "qwen3_5_moe", "qwen3_5_moe_text")
_AUTOMODEL_NAMES = {"gate_up_proj": "lora_gate_and_up", "down_proj": "lora_down"}


def is_interleaved_in_hf(schema: ModelSchema, weight: ProjectionInfo) -> bool:
    """Whether the parameter in transformers alternates the rows of gate and up. A fused B then does so too."""
    return schema.checkpoint_tensors(weight.name, weight.is_stacked)[-1].is_interleaved


def checkpoint_module_name(schema: ModelSchema, module: str) -> str:
    return schema.names.to_checkpoint_name(f"{module}.")[:-1]  # some renames include the dot after a module's name


class LoraReader:
    """Reads 2-D projections, and stacked experts in the fused, per-expert, shared-outer or Automodel layout."""

    def __init__(
        self,
        tensors: AdapterTensors,
        config: PeftConfig,
        automodel: AutomodelConfig,
        schema: ModelSchema,
        by_expert: bool,
    ) -> None:
        self._tensors, self._config, self._schema, self._by_expert = tensors, config, schema, by_expert
        self._automodel = automodel
        self._weights = [weight for weight in schema.projections.values() if weight.kind != "tower"]
        self._fused = dict(self._find_fused_modules())  # a weight's name -> its module in the file
        self._swapped_by_shape = {name: self._is_swapped_by_shape(schema.projections[name]) for name in self._fused}
        self.layouts: set[StoredLayout] = set()
        self.quirks: set[str] = set()  # conventions of the trainer that wrote the file, which other tools misread

    def read_all(self) -> dict[str, LoraParts]:
        stored = {}
        for weight in self._weights:
            if parts := self._read_experts(weight) if weight.is_stacked else self._read_linear(weight):
                if self._config.use_dora and not weight.takes_dora:
                    self._tensors.fail(
                        f"use_dora is set, and DoRA on {weight.name} is not supported. {MERGE_ELSEWHERE}"
                    )
                stored[weight.name] = parts
        return stored

    def check_targets(self, stored: dict[str, LoraParts]) -> None:
        """Fails if the config targets a projection for which the file has no tensors."""
        config, schema = self._config, self._schema
        # A bare target such as `down_proj` may mean only the dense layers, unless the adapter shows signs of experts.
        expects_experts = "experts" in str(config.target_modules)
        expects_experts |= any(schema.projections[name].is_stacked for name in stored)
        lacks_experts = False
        for weight in self._weights:
            parts, missing = stored.get(weight.name, {}), []
            if not parts and config.targets_parameter(weight.name if weight.is_stacked else f"{weight.name}.weight"):
                missing.append(weight.name)
            for target in weight.part_targets:
                if WHOLE in parts or target.part in parts or not self._is_targeted_as_module(weight, target):
                    continue
                if weight.is_stacked and not expects_experts:
                    lacks_experts = True
                else:
                    missing.append(target.name)
            if missing:
                self._tensors.fail(f"{CONFIG_FILE} targets {missing[0]}, but the file has no tensors for it")
        if lacks_experts:
            path = self._tensors.path
            log.warning("%s has no tensors for routed experts, although its targets name their projections.", path)

    def _is_targeted_as_module(self, weight: ProjectionInfo, target: LoraTarget) -> bool:
        if not weight.is_stacked:
            return self._config.targets_module(target.name)
        names = product(("", "0."), {target.name.rpartition(".")[2], self._schema.expert_name(target)})
        return any(self._config.targets_module(f"{weight.block}.{expert}{leaf}") for expert, leaf in names)

    def _read_linear(self, weight: ProjectionInfo) -> LoraParts:
        """The file may use the module's name in transformers, or its name in the model's checkpoint."""
        for module in (weight.name, checkpoint_module_name(self._schema, weight.name)):
            if self._tensors.has_module(module):
                suffix = ".weight" if self._config.targets_parameter(f"{module}.weight") else ""
                rank, alpha = self._config.rank_and_alpha([name + suffix for name in self._tensors.aliases(module)])
                as_stored = self._schema.as_stored(weight)
                a_shapes, b_shapes = zip(*(form.lora_shapes(WHOLE, rank) for form in (as_stored, weight)), strict=True)
                a, b = self._tensors.take(module, "A", *a_shapes), self._tensors.take(module, "B", *b_shapes)
                lora = LoraWeights(a, b, alpha, self._read_magnitude(module, len(b)))
                return {WHOLE: lora if as_stored is weight else with_vocab_size(weight, lora, self._schema.vocab_size)}
        return {}

    def _read_magnitude(self, module: str, rows: int) -> Tensor | None:
        if not self._config.use_dora:
            return None
        return self._tensors.take_named(f"{module}.lora_magnitude_vector", (rows,), option="use_dora")

    def _read_experts(self, weight: ProjectionInfo) -> LoraParts:
        if weight.name in self._fused:
            self.layouts.add("fused")
            return {WHOLE: self._read_fused(weight)}
        if self._schema.model_type in _AUTOMODEL_FAMILIES and (lora := self._read_automodel(weight)):
            return {WHOLE: lora}
        targets = weight.part_targets
        # Tensors for the whole gate_up_proj are accepted only where its rows are known to be gate's and then up's.
        if weight.parts and not is_interleaved_in_hf(self._schema, weight):
            targets = [*targets, LoraTarget(weight.name)]
        parts = {target.part: lora for target in targets if (lora := self._read_unfused(weight, target))}
        if WHOLE in parts and len(parts) > 1:
            self._tensors.fail(f"{weight.name} has tensors both fused and for gate and up separately")
        return parts

    def _read_unfused(self, weight: ProjectionInfo, target: LoraTarget) -> LoraWeights | None:
        """A and B are each either one 2-D tensor per expert, or a 3-D tensor, whose first axis is 1 if it is shared."""
        tensors, num_experts, leaf = self._tensors, weight.shape[0], target.name.rpartition(".")[2]
        blocks = dict.fromkeys([weight.block, self._schema.names.to_checkpoint_name(weight.block)])
        for block, name in product(blocks, dict.fromkeys([leaf, NUMBERED_NAME.get(leaf, leaf)])):
            stacked, per_expert = f"{block}.{name}", [f"{block}.{expert}.{name}" for expert in range(num_experts)]
            is_3d = [tensors.peek(stacked, side) is not None for side in "AB"]
            if not (any(is_3d) or any(map(tensors.has_module, per_expert))):
                continue
            num_parts = 1 if target.part == WHOLE else len(weight.parts)
            aliases = map(tensors.aliases, [stacked] if all(is_3d) else per_expert)
            # Automodel scales the rank of its own grouped experts, and not of experts that are plain linear modules.
            first_a = tensors.peek(per_expert[0], "A")
            is_unscaled = first_a is not None and first_a.shape[:1] == (self._config.r,)
            default = None if is_unscaled else self._expert_rank(weight)
            sizes = {
                self._config.rank_and_alpha(names, _fused_aliases(names, weight), num_parts, default)
                for names in aliases
            }
            if len(sizes) > 1:
                tensors.fail(f"the experts of {block} differ in rank or alpha, and graftwork needs them equal")
            rank, alpha = sizes.pop()
            matrices = []
            for side, shape, side_is_3d in zip("AB", weight.lora_shapes(target.part, rank), is_3d, strict=True):
                if side_is_3d:
                    matrix = tensors.take(stacked, side, shape, (1, *shape[1:]))
                else:
                    matrix = torch.stack([tensors.take(module, side, shape[1:]) for module in per_expert])
                # Only the matrix on the hidden state's side may stay shared.
                matrices.append(matrix if side == weight.outer_matrix else matrix.expand(num_experts, -1, -1))
            self.layouts.add("shared_outer" if any(is_3d) else "per_expert")
            return LoraWeights(matrices[0], matrices[1], alpha)
        return None

    def _read_automodel(self, weight: ProjectionInfo) -> LoraWeights | None:
        """A is [experts, in, rank] and B is [experts, rank, out], with the outputs ordered as in transformers."""
        a_name, b_name = (f"{weight.block}.{_AUTOMODEL_NAMES[weight.leaf]}_{side}" for side in "AB")
        if not {strip_prefixes(a_name), strip_prefixes(b_name)} & self._tensors.unread.keys():
            return None
        experts, outputs, inputs = weight.shape
        rank, alpha = self._config.rank_and_alpha([weight.name], default_rank=self._expert_rank(weight))
        a = self._tensors.take_named(a_name, (experts, inputs, rank)).mT
        b = self._tensors.take_named(b_name, (experts, rank, outputs)).mT
        self.layouts.add("automodel")
        self.quirks.add("its experts have NeMo Automodel's own names and shapes")
        return LoraWeights(a, deinterleave_rows(b) if is_interleaved_in_hf(self._schema, weight) else b, alpha)

    def _find_fused_modules(self) -> Iterator[tuple[str, str]]:
        """PEFT wraps the experts' module once per targeted parameter, the first innermost, and each adds `.base_layer`.

        So a key does not name its parameter. Unless all parameters have tensors, only the config can tell.
        """
        by_block: dict[str, list[ProjectionInfo]] = {}
        for weight in self._weights:
            if weight.is_stacked:
                by_block.setdefault(weight.block, []).append(weight)
        for block, weights in by_block.items():
            modules = [block + ".base_layer" * depth for depth in range(len(weights))]
            present = [module for module in modules if self._tensors.has_module(module)]
            if present != modules:
                weights = [weight for weight in weights if self._config.targets_parameter(weight.name)]
            if present and not weights:
                self._tensors.fail(
                    f"{CONFIG_FILE} has no target_parameters to say which weight {present[0]}.lora_A.weight adapts"
                )
            for weight, module in zip(reversed(weights), modules, strict=False):
                if module in present:
                    yield weight.name, module

    def _read_fused(self, weight: ProjectionInfo) -> LoraWeights:
        config, module = self._config, self._fused[weight.name]
        experts, outputs, inputs = weight.shape
        is_swapped = self._is_swapped(weight)
        names = _fused_aliases(self._tensors.aliases(module), weight)
        rank, alpha = config.rank_and_alpha(names, default_rank=self._expert_rank(weight))
        a = self._tensors.peek(module, "A")
        if weight.parts and config.targets_gate_and_up and a is not None and a.shape[:1] == (2 * experts * rank,):
            rank, alpha = 2 * rank, alpha * (2**0.5 * 2 if config.use_rslora else 2)  # PEFT doubles both
        a = self._tensors.take(module, "A", (experts * rank, outputs if is_swapped else inputs))
        b = self._tensors.take(module, "B", (inputs if is_swapped else outputs, rank * experts))
        # The rows of A are expert-major, but PEFT makes the columns of B rank-major.
        a = a.unflatten(0, (experts, rank))
        if self._by_expert or config.column_order(weight.leaf) == "grouped_by_expert":
            b = b.unflatten(1, (experts, rank)).transpose(0, 1)
            self.quirks.add("its fused B's are ordered by expert")
        else:
            b = b.unflatten(1, (rank, experts)).permute(2, 0, 1)
        if is_swapped:
            a, b = b.mT, a.mT
            self.quirks.add("its fused experts are oriented as before PEFT 0.19.1")
        return LoraWeights(a, deinterleave_rows(b) if is_interleaved_in_hf(self._schema, weight) else b, alpha)

    def _expert_rank(self, weight: ProjectionInfo) -> int:
        """The rank of a stacked weight for which `rank_pattern` has no entry."""
        if not (self._automodel.moe_rank_scaling and weight.is_routed):
            return self._config.r
        if not self._config.rank_pattern:
            self.quirks.add(f"its experts' rank is only in {AUTOMODEL_FILE}")
        return self._config.r // self._schema.top_k

    def _is_swapped(self, weight: ProjectionInfo) -> bool:
        by_shape, recorded = self._swapped_by_shape[weight.name], self._automodel.paramwrapper_layout
        if not recorded:
            return self._are_square_weights_swapped if by_shape is None else by_shape
        is_swapped = recorded == "peft-0.18"
        if by_shape not in (None, is_swapped):
            self._tensors.fail(
                f"the shapes of {weight.name} contradict paramwrapper_layout={recorded} in {AUTOMODEL_FILE}. Check "
                "that model= is the adapter's base, and that both files are from one save"
            )
        return is_swapped

    def _is_swapped_by_shape(self, weight: ProjectionInfo) -> bool | None:
        """Whether A has the width of the outputs, as before PEFT 0.19.1. None if the shapes cannot tell."""
        a = self._tensors.peek(self._fused[weight.name], "A")
        return None if a is None or weight.shape[1] == weight.shape[2] else a.shape[-1:] == (weight.shape[1],)

    @cached_property
    def _are_square_weights_swapped(self) -> bool:
        """Goes by the file's other weights, or else by the version of PEFT that wrote it."""
        seen, version = set(self._swapped_by_shape.values()) - {None}, self._config.version
        if len(seen) == 1:
            return True in seen
        if seen or not version:
            self._tensors.fail(
                "its fused experts are square, so their orientation depends on the PEFT that wrote them. Add "
                f'"peft_version" to {CONFIG_FILE}: "0.18.1" if the adapter loads in that version, or else "0.19.1"'
            )
        is_transposed = any(stored.is_transposed for stored in self._schema.names.stored.values())
        return version == (0, 19, 0) or (version < (0, 19, 0) and not is_transposed)


def _fused_aliases(modules: list[str], weight: ProjectionInfo) -> list[str]:
    """The name of a stacked weight under the prefix of each of `modules`, and under its own prefix."""
    block = weight.block.rpartition(".")[2]
    return [f"{module.rpartition(f'.{block}')[0]}.{block}.{weight.leaf}" for module in modules] + [weight.name]
