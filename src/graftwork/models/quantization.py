"""The supported kinds of `quantization_config`, and the choice of each frozen weight's format in memory."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from graftwork.config.settings import Quantize
from graftwork.kernels.quantization import BNB_NF4, MXFP4, NF4, QuantCodec, bnb_nf4, fp8
from graftwork.kernels.runtime import Runtime
from graftwork.layers.base import WeightFormat
from graftwork.lora.projections import ProjectionInfo, strip_prefixes
from graftwork.models.compressed_tensors import CompressedTensorsConfig, as_expert_module

WeightRole = Literal["projection", "router", "embedding"]  # the head counts as an embedding

DEFAULT_FP8_BLOCK = 128, 128
WAY_ON = (
    "Give the unquantized model that it was made from, with quantize=nf4 to hold it in 4 bits, or a checkpoint in "
    "bitsandbytes NF4, compressed-tensors, MXFP4 or FP8"
)
_METHODS = ("bitsandbytes", "compressed-tensors", "mxfp4", "fp8")


class BitsAndBytesConfig(BaseModel):
    """The tensors show the block size, double quantization and `quant_storage`."""

    has_shapes_in_headers: ClassVar[bool] = False
    rounds_activations: ClassVar[bool] = False

    quant_method: Literal["bitsandbytes"]
    llm_int8_skip_modules: list[str] | None = None  # despite its name, it applies to 4 bits too

    def expected_format(self, projection: str) -> QuantCodec | None:
        module = as_expert_module(projection)
        return None if any(_is_skipped(module, entry) for entry in self.llm_int8_skip_modules or ()) else BNB_NF4


class Mxfp4Config(BaseModel):
    has_shapes_in_headers: ClassVar[bool] = True
    rounds_activations: ClassVar[bool] = False

    quant_method: Literal["mxfp4"]

    def expected_format(self, projection: str) -> QuantCodec | None:
        return MXFP4 if ".experts." in projection else None


class Fp8Config(BaseModel):
    """Without `weight_block_size`, the tensors show whether a matrix has one scale, or one for each default block."""

    has_shapes_in_headers: ClassVar[bool] = True
    rounds_activations: ClassVar[bool] = True

    quant_method: Literal["fp8"]
    weight_block_size: tuple[PositiveInt, Annotated[PositiveInt, Field(multiple_of=2)]] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8"] | None = None
    activation_scheme: Literal["dynamic", "static"] = "dynamic"

    def expected_format(self, projection: str) -> QuantCodec | None:
        return fp8((self.weight_block_size or DEFAULT_FP8_BLOCK)[1])


def _refuse_others(config: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Whatever is wrong with a config, the error names the method and the way on."""
    if not isinstance(config, dict):
        return validate(config)
    if config.get("load_in_4bit") or config.get("load_in_8bit"):  # early configs name no method
        config = config | {"quant_method": "bitsandbytes"}
    method = config.get("quant_method") or ("MLX" if {"bits", "group_size"} <= config.keys() else "an unnamed method")
    if method == "bitsandbytes":
        kind = config.get("bnb_4bit_quant_type", "fp4") if config.get("load_in_4bit") else "int8"
        method = method if kind == "nf4" else f"bitsandbytes {kind}"
    if method not in _METHODS:
        raise ValueError(f"quantization_config is for {method}, which graftwork does not read. {WAY_ON}")
    try:
        return validate(config)
    except ValidationError as error:
        detail = error.errors()[0]
        key, reason = ".".join(map(str, detail["loc"][1:])), detail["msg"].removeprefix("Value error, ")
        if detail["type"] != "value_error":
            reason = f"{key} is {'missing' if detail['type'] == 'missing' else repr(detail['input'])}"
        raise ValueError(
            f"quantization_config is for a kind of {method} that graftwork does not read: {reason}. {WAY_ON}"
        ) from None


QuantizationConfig = Annotated[
    BitsAndBytesConfig | CompressedTensorsConfig | Mxfp4Config | Fp8Config,
    Field(discriminator="quant_method"),
    WrapValidator(_refuse_others),
]


def expected_projection_format(
    quantization: QuantizationConfig, projection: ProjectionInfo, config: Mapping[str, Any], plain: WeightFormat | None
) -> WeightFormat | None:
    """`expected_format`, with what the shape and the rest of `config` add. `plain` is that of unquantized weights."""
    codec = quantization.expected_format(projection.name)
    if isinstance(quantization, CompressedTensorsConfig) and quantization.quantizes(projection.name):
        return codec
    if codec == BNB_NF4:
        # Since version 5, transformers stacks an MoE's experts, and gives bitsandbytes only the other projections.
        is_stacking = not re.match(r"[1-4]\.", str(config.get("transformers_version", "4.")))
        return plain if projection.is_stacked and is_stacking else bnb_nf4(projection.shape[-1], BNB_NF4.group_size)
    return codec or plain


def usable_checkpoint_format(stored: WeightFormat | None, runtime: Runtime) -> WeightFormat | None:
    """Keep a bf16 weight in bf16 only for the compiled CPU matmuls. PyTorch's would cast a copy at every call."""
    return None if stored == "bfloat16" and not runtime.compiled_on_cpu else stored


def choose_weight_format(quantize: Quantize, role: WeightRole, stored: WeightFormat | None) -> WeightFormat | None:
    """Return None for the compute dtype. `stored` is the weight's format in the checkpoint."""
    if quantize == "none" or role == "router":
        return None
    if quantize == "auto":
        return stored if role == "projection" or stored == "bfloat16" else None
    if role == "embedding":
        return "bfloat16"
    requested = {"mxfp4": MXFP4, "nf4": NF4}.get(quantize)
    if isinstance(stored, QuantCodec) and (stored.bits == 4 or not requested):
        return stored  # quantizing it a second time would only add error
    return requested or "bfloat16"


def _is_skipped(module: str, entry: str) -> bool:
    """An entry is a run of whole parts of a module's name, or a pattern for its first parts."""
    with suppress(re.error):
        if re.match(rf"(?:{entry})(\.|$)", module):
            return True
    return f".{strip_prefixes(entry)}." in f".{module}."
