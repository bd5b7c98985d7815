"""Finds a checkpoint's quantized weights among its tensors, by their names, dtypes and shapes.

compressed-tensors has `weight_scale`, with codes in `weight_packed` or `weight`. The method `fp8` has
`weight_scale_inv`, or from AutoFP8 `weight_scale`. Both multiply the codes. gpt-oss's MXFP4 experts have `NAME_blocks`
and `NAME_scales`, and bitsandbytes has `NAME.quant_state.*`.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import replace

import torch

from graftwork.checkpoint import bitsandbytes_nf4
from graftwork.checkpoint.quantized import StoredBlockScaled, StoredTransposed, StoredWeight
from graftwork.checkpoint.tensor_files import FLOAT_DTYPES, StoredTensor
from graftwork.errors import UserError
from graftwork.kernels.quantization import MXFP4, fp8
from graftwork.models.compressed_tensors import CompressedTensorsConfig, WeightScheme
from graftwork.models.quantization import DEFAULT_FP8_BLOCK, Fp8Config, QuantizationConfig

_WEIGHT_PARTS = "scale", "shape", "zero_point", "global_scale", "g_idx"
# These calibrate the rounding of activations, which graftwork does not round.
_ACTIVATION_PARTS = [
    f"{side}_{part}" for side in ("input", "output", "activation") for part in ("scale", "zero_point", "global_scale")
]
_ATTENTION_PARTS = tuple(f".{side}_{part}" for side in ("q", "k", "v", "kv") for part in ("scale", "zero_point"))


def pair_codes_with_scales(
    tensors: Mapping[str, StoredTensor], config: QuantizationConfig | None
) -> dict[str, StoredWeight]:
    """Replaces the tensors of each quantized weight by one weight. `config` gives only what they cannot show."""
    weights: dict[str, StoredWeight] = {}
    consumed: set[str] = set()
    compressed = config if isinstance(config, CompressedTensorsConfig) else None
    fp8_block = config.weight_block_size if isinstance(config, Fp8Config) else None
    for name, stored in tensors.items():
        module, _, leaf = name.rpartition(".")
        is_8bit = leaf == "weight" and stored.dtype_name in ("I8", "F8_E4M3")
        if leaf == "weight_packed" or (compressed and is_8bit and f"{name}_scale" in tensors):
            if leaf != "weight" and f"{module}.weight" in tensors:
                raise UserError(f"{stored.path}: {module} is stored both packed and as a weight.")
            consumed |= {f"{module}.weight_{part}" for part in _WEIGHT_PARTS}
            consumed |= {f"{module}.{part}" for part in _ACTIVATION_PARTS}
            weights[f"{module}.weight"] = _pair_compressed(name, tensors, compressed)
        elif name + bitsandbytes_nf4.STATE_SUFFIX in tensors:
            consumed |= {name + suffix for suffix in bitsandbytes_nf4.SUFFIXES}
            weights[name] = bitsandbytes_nf4.pair_nf4(name, tensors)
        elif name.endswith("_blocks") and (scales := f"{name.removesuffix('_blocks')}_scales") in tensors:
            consumed.add(scales)
            weights[name.removesuffix("_blocks")] = _pair_experts(name, stored, tensors[scales])
        elif stored.dtype_name == "F8_E4M3" and (scales := _fp8_scales_name(name, config, tensors)) in tensors:
            consumed |= {scales, f"{name}_activation_scale"}  # that of a stack of experts, which is no module
            consumed |= {f"{module}.{part}" for part in _ACTIVATION_PARTS}
            weights[name] = _pair_fp8(name, stored, tensors[scales], fp8_block)
        elif not (config and config.rounds_activations and name.endswith(_ATTENTION_PARTS)):
            weights[name] = stored
    return {name: weight for name, weight in weights.items() if name not in consumed}


def _fp8_scales_name(name: str, config: QuantizationConfig | None, tensors: Container[str]) -> str:
    """Other methods have a `weight_scale` too, so it counts only if the config says `fp8`."""
    return f"{name}_scale" if isinstance(config, Fp8Config) and f"{name}_scale" in tensors else f"{name}_scale_inv"


def _pair_fp8(name: str, codes: StoredTensor, scales: StoredTensor, given: tuple[int, int] | None) -> StoredBlockScaled:
    block = given or DEFAULT_FP8_BLOCK
    codec = fp8(block[1])
    stack, matrix = codes.shape[:-2], codes.shape[-2:]
    if not given and len(matrix) == 2 and math.prod(scales.shape) == math.prod(stack):  # one scale for each matrix
        block, scales = (matrix[0], matrix[1]), scales._replace(shape=(*stack, 1, 1))
    has_shapes = len(codes.shape) in (2, 3) and all(matrix) and scales.shape == (*stack, *_grid(matrix, block))
    if not has_shapes or scales.dtype_name not in FLOAT_DTYPES:
        raise UserError(f"{codes.path}: {name} is not fp8 with a scale for each {block[0]} x {block[1]} block.")
    return StoredBlockScaled(
        shape=codes.shape, codes=codes.as_bytes(), codec=codec, levels=codec, block=block, scales=scales
    )


def _pair_experts(name: str, blocks: StoredTensor, scales: StoredTensor) -> StoredTransposed:
    has_shapes = len(scales.shape) == 3 and blocks.shape == (*scales.shape, MXFP4.bytes_per_group)
    if not (has_shapes and blocks.dtype_name == scales.dtype_name == "U8"):
        raise UserError(f"{blocks.path}: {name} is not mxfp4 with a scale for each block of {MXFP4.group_size}.")
    *rows, groups = scales.shape
    codes = blocks.as_bytes()._replace(shape=(*rows, groups * MXFP4.bytes_per_group))
    shape, block = (*rows, groups * MXFP4.group_size), (1, MXFP4.group_size)
    return StoredTransposed(
        StoredBlockScaled(shape=shape, codes=codes, codec=MXFP4, levels=MXFP4, block=block, scales=scales)
    )


def _pair_compressed(
    name: str, tensors: Mapping[str, StoredTensor], config: CompressedTensorsConfig | None
) -> StoredBlockScaled:
    """A config names modules as its writer's transformers did. So the first scheme that fits the tensors is taken."""
    codes, module = tensors[name], name.rpartition(".")[0]
    parts = {part: stored for part in _WEIGHT_PARTS if (stored := tensors.get(f"{module}.weight_{part}"))}
    if "scale" not in parts:
        raise UserError(f"{codes.path}: {name} has no weight_scale beside it.")
    schemes = config.schemes_for(module) if config else []
    if not schemes:  # Kimi's formats are known without a config
        kind = "int" if codes.dtype_name == "I32" else "float"
        schemes = [WeightScheme(num_bits=4, type=kind, group_size=32, symmetric="zero_point" not in parts)]
    for scheme in schemes:
        if weight := _fit(scheme, codes, parts, is_packed=name.endswith("_packed")):
            return weight
    raise UserError(f"{codes.path}: {name} is not {schemes[0]}, which config.json calls for.")


def _fit(
    scheme: WeightScheme, codes: StoredTensor, parts: Mapping[str, StoredTensor], is_packed: bool
) -> StoredBlockScaled | None:
    """Returns the weight, if the tensors have the dtypes and shapes that the scheme gives them."""
    scales, levels = parts["scale"], scheme.codec(is_packed)
    packed_dtype, plain_dtype = ("I32", "I8") if scheme.type == "int" else ("U8", "F8_E4M3")
    if codes.dtype_name != (packed_dtype if is_packed else plain_dtype) or len(codes.shape) not in (2, 3):
        return None
    if scheme.type == "float" and is_packed != (scheme.num_bits == 4):
        return None
    scale_dtypes = {"mxfp4": ["U8"], "nvfp4": ["F8_E4M3"], "fp8": ["U8", *FLOAT_DTYPES]}.get(levels.name, FLOAT_DTYPES)
    if scales.dtype_name not in scale_dtypes or ("global_scale" in parts) != (scheme.strategy == "tensor_group"):
        return None

    packed = codes.as_bytes()  # int32 words are little-endian, so their codes are already in the codecs' order
    *stack, height, width = *packed.shape[:-1], packed.shape[-1] * 8 // levels.bits
    if codes.dtype_name == "I32":  # a row's last word may be padded
        unpadded = width
        if scheme.is_grouped:
            unpadded = math.prod(scales.shape[-1:]) * scheme.block(height, width)[1]
        elif "shape" in parts:
            unpadded = int(parts["shape"].read().flatten()[-1])
        if not 0 <= width - unpadded < 32 // levels.bits:
            return None
        width = unpadded
    block = scheme.block(height, width)
    if not (height and width) or (scheme.is_grouped and width % block[1]):
        return None
    grid = (*stack, *_grid((height, width), block))

    def on_grid(part: StoredTensor, shape: tuple[int, ...]) -> StoredTensor | None:
        """A scale for each row, or for the whole matrix, may be stored with fewer axes."""
        fits = [size for size in part.shape if size != 1] == [size for size in shape if size != 1]
        return part._replace(shape=shape) if fits else None

    shapes = {"scale": grid, "global_scale": (*stack, 1, 1), "g_idx": (*stack, width)}
    if not scheme.symmetric:
        if "zero_point" not in parts or parts["zero_point"].dtype_name not in ("I8", "I32"):
            return None
        per_entry = 32 // levels.bits if parts["zero_point"].dtype_name == "I32" else 1
        shapes["zero_point"] = (*stack, math.ceil(grid[-2] / per_entry), grid[-1])
    found = {part: on_grid(parts[part], shape) for part, shape in shapes.items() if part in parts}
    if not (all(found.values()) and (fitted_scales := found["scale"])):
        return None

    codec = levels
    if levels.scale_dtype == torch.bfloat16 and scales.dtype_name != "BF16":
        codec = replace(levels, scale_dtype=torch.float32)
    # A zero point is kept in the bits that a 16-bit scale leaves free in fp32.
    has_room = scheme.symmetric or scales.dtype_name in ("BF16", "F16")
    return StoredBlockScaled(
        shape=(*stack, height, width),
        codes=packed,
        codec=codec if codec.has_whole_words and has_room and "g_idx" not in found else None,
        dtype_name="F16" if scales.dtype_name == "F16" else "BF16",
        levels=levels,
        block=block,
        scales=fitted_scales,
        zero_points=found.get("zero_point"),
        global_scale=found.get("global_scale"),
        column_groups=found.get("g_idx"),
        has_signed_codes=codes.dtype_name == "I8",
    )


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return tuple(math.ceil(size / unit) for size, unit in zip(shape, block, strict=True))
