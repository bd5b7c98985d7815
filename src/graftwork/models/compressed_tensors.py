"""The `quantization_config` of compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, PositiveInt, field_validator, model_validator

from graftwork.kernels.quantization import INT4, MXFP4, NVFP4, QuantCodec, fp8
from graftwork.lora.projections import strip_prefixes

# A scale that covers whole rows is repeated for every so many columns, so that a rank keeps only its own columns.
_GROUP_SIZE_OF_ROW_SCALES = 128
_PACKED_FORMATS = ("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized")
_BYTE_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_STACKED_EXPERTS = re.compile(r"\.experts\.(?:(gate)_)?(up|down)_proj$")


class WeightScheme(BaseModel):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    dynamic: Literal[False] = False
    actorder: bool | str | None = None  # "group" scatters each group over the columns, and "weight" does not

    @field_validator("block_structure", mode="before")
    @classmethod
    def _read_block(cls, block: Any) -> Any:
        return block.split("x") if isinstance(block, str) else block

    @model_validator(mode="after")
    def _check(self) -> Self:
        size = self.group_size or 0
        self.strategy = self.strategy or ("group" if size > 0 else "channel" if size else "tensor")
        if (self.is_grouped and size <= 0) or (self.strategy == "block" and not self.block_structure):
            raise ValueError(f"the strategy {self.strategy} has no size")
        if self.type == "float" and not self.symmetric:
            raise ValueError("floating-point weights have zero points")
        is_fp4 = self.type == "float" and self.num_bits == 4
        if is_fp4 and (self.strategy, size) not in (("group", 32), ("tensor_group", 16)):
            raise ValueError("the 4-bit floats are neither MXFP4 nor NVFP4")
        if self.strategy == "tensor_group" and not is_fp4:
            raise ValueError("the strategy tensor_group is used outside NVFP4")
        return self

    def __str__(self) -> str:
        rows, columns = self.block(0, 0)
        unit = f"{rows} x {columns} block" if columns else "row" if rows else "matrix"
        scale = "a scale" if self.symmetric else "a scale and a zero point"
        return f"{self.codec(is_packed=True).name} with {scale} for each {unit}"

    @property
    def is_grouped(self) -> bool:
        return self.strategy in ("group", "tensor_group")

    def block(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns that share a scale, in a matrix of this shape."""
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.is_grouped and self.group_size:
            return 1, self.group_size
        return height if self.strategy == "tensor" else 1, width

    def codec(self, is_packed: bool) -> QuantCodec:
        """For scales in bf16. Integers that are not packed take a byte each, whatever their bits."""
        group_size = self.block(0, _GROUP_SIZE_OF_ROW_SCALES)[1]
        if self.type == "float":
            return fp8(group_size) if self.num_bits == 8 else MXFP4 if self.strategy == "group" else NVFP4
        scale_dtype = torch.bfloat16 if self.symmetric else torch.int32
        if is_packed and self.num_bits == 4:
            return QuantCodec("int4", 4, group_size, scale_dtype)
        return QuantCodec("int8", 8, group_size, scale_dtype)


class _ConfigGroup(BaseModel):
    targets: list[str]
    weights: WeightScheme | None = None
    input_activations: Any = None
    output_activations: Any = None
    format: str | None = None

    @field_validator("targets")
    @classmethod
    def _check_targets(cls, targets: list[str]) -> list[str]:
        return _checked_patterns(targets)


class CompressedTensorsConfig(BaseModel):
    quant_method: Literal["compressed-tensors"]
    format: str
    config_groups: dict[str, _ConfigGroup] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: Any = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        _checked_patterns(self.ignore or [])
        stored = [self._format_of(group) for group in self._groups] if self.config_groups else [self.format]
        for name in stored:
            if name == "dense" and self._groups:
                raise ValueError("the weights were saved before they were rounded, without save_compressed=True")
            if name not in (*_PACKED_FORMATS, *_BYTE_FORMATS, "mixed-precision", "dense"):
                raise ValueError(f"the format is {name}")
        if (sparsity := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise ValueError(f"the weights are stored as {sparsity}")
        if not set(_locations(self.transform_config)) <= {"weight_input", "weight_output"}:
            raise ValueError("transform_config rotates activations while the model runs")
        return self

    @property
    def rounds_activations(self) -> bool:
        groups = (self.config_groups or {}).values()
        return bool(self.kv_cache_scheme) or any(each.input_activations or each.output_activations for each in groups)

    @property
    def has_shapes_in_headers(self) -> bool:
        """Without groups, only the contents of `weight_shape` tell a packed row's width."""
        return all(group.weights and group.weights.is_grouped for group in self._groups if self._is_packed(group))

    def schemes_for(self, module: str) -> list[WeightScheme]:
        """Every scheme, from the one that targets the module most closely."""
        groups = sorted(self._groups, key=lambda group: -_closeness(module, group.targets))
        return [group.weights for group in groups if group.weights]

    def expected_format(self, projection: str) -> QuantCodec | None:
        """The format that the config implies for a projection. `plan` uses this, since it reads no tensors."""
        if not self.config_groups:
            codec = {"pack-quantized": INT4, "mxfp4-pack-quantized": MXFP4}.get(self.format)
            return codec if ".experts." in projection else None
        if not ((group := self._group_of(projection)) and group.weights):
            return None
        codec = group.weights.codec(self._is_packed(group))
        return codec if codec.has_whole_words and group.weights.actorder not in (True, "group", "dynamic") else None

    def quantizes(self, projection: str) -> bool:
        """If so and there is no `expected_format`, the weight is held in the compute dtype."""
        return self._group_of(projection) is not None

    def _group_of(self, projection: str) -> _ConfigGroup | None:
        module, groups = as_expert_module(projection), (self.config_groups or {}).values()
        group = max(groups, key=lambda group: _closeness(module, group.targets), default=None)
        is_target = group and group.weights and _closeness(module, group.targets)
        return group if is_target and not _closeness(module, self.ignore or []) else None

    @property
    def _groups(self) -> list[_ConfigGroup]:
        return [group for group in (self.config_groups or {}).values() if group.weights]

    def _format_of(self, group: _ConfigGroup) -> str:
        return group.format or self.format

    def _is_packed(self, group: _ConfigGroup) -> bool:
        return self._format_of(group) not in _BYTE_FORMATS


def as_expert_module(projection: str) -> str:
    """Quantizers see each expert as modules of its own. For a stack of experts, returns the name of the first."""
    return _STACKED_EXPERTS.sub(lambda match: f".experts.0.{match[1] or match[2]}_proj", projection)


def _closeness(module: str, targets: list[str]) -> int:
    """3 if a target is the module's name, 2 if one is a pattern that matches it, 1 if one is its class, and else 0."""
    if module in targets or strip_prefixes(module) in _stripped(tuple(targets)):
        return 3
    if any(target.startswith("re:") and re.match(target[3:], module) for target in targets):
        return 2
    return int("Linear" in targets)


@cache
def _stripped(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(strip_prefixes, names))


def _checked_patterns(targets: list[str]) -> list[str]:
    for target in targets:
        try:
            re.compile(target[3:] if target.startswith("re:") else "")
        except re.error as error:
            raise ValueError(f"{target} is not a regular expression ({error})") from None
    return targets


def _locations(transforms: Any) -> Iterator[str]:
    """Where the rotations of a `transform_config` apply. Those at a weight are already part of it."""
    if isinstance(transforms, dict) and "location" in transforms:
        yield str(transforms["location"])
    elif isinstance(transforms, dict | list):
        for entry in transforms.values() if isinstance(transforms, dict) else transforms:
            yield from _locations(entry)
