"""Quantizes a saved model with bitsandbytes and compressed-tensors, which only `make test-quantizers` installs.

Each writer saves a checkpoint, and returns every tensor as that package dequantizes it.
"""

import json
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from harness.files import edit_json


def _module_tree(tensors):
    """Modules with the checkpoint's names. Each expert has Linears of its own, as quantizers arrange it."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        parent = root
        for depth, part in enumerate(path, 1):
            if not hasattr(parent, part):
                weight = tensors.get(".".join([*path[:depth], "weight"]))
                is_linear = weight is not None and weight.ndim == 2 and "embed" not in part
                parent.add_module(part, nn.Linear(*weight.shape[::-1], bias=False) if is_linear else nn.Module())
            parent = getattr(parent, part)
        setattr(parent, leaf, nn.Parameter(tensor.clone(), requires_grad=False))
    return root


def _start(source, folder, dtype):
    shutil.copytree(source, folder)
    edit_json(folder / "config.json", dtype=str(dtype).removeprefix("torch."))
    return {name: tensor.to(dtype) for name, tensor in load_file(source / "model.safetensors").items()}


def _save(tree, folder):
    tensors = {name: tensor.contiguous().clone() for name, tensor in tree.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def write_nf4(source, folder, dtype=torch.bfloat16, double=True, storage=torch.uint8, skip=(), blocksize=64):
    import bitsandbytes as bnb
    from bitsandbytes.nn.parametrize import replace_parameter_4bit
    from transformers import BitsAndBytesConfig
    from transformers.quantizers.quantizers_utils import should_convert_module

    plain, skip = _start(source, folder, dtype), ["lm_head", "mlp.gate", "router", *skip]
    tree, options = _module_tree(plain), {"quant_type": "nf4", "compress_statistics": double}
    for name, module in list(tree.named_modules()):
        if isinstance(module, nn.Linear) and should_convert_module(name, skip):
            linear = bnb.nn.Linear4bit(module.in_features, module.out_features, False, quant_storage=storage, **options)
            weight = bnb.nn.Params4bit(module.weight.data, blocksize=blocksize, quant_storage=storage, **options)
            linear.weight, linear.bias = weight._quantize("cpu"), module.bias
            plain[f"{name}.weight"] = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
            tree.set_submodule(name, linear)
        for leaf, stack in list(module.named_parameters(recurse=False)):
            if stack.ndim == 3:
                replace_parameter_4bit(module, leaf, blocksize=blocksize, **options)
                plain[f"{name}.{leaf}"] = getattr(module, leaf)
    _save(tree, folder)
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
        llm_int8_skip_modules=skip,
    )
    edit_json(folder / "config.json", quantization_config=json.loads(config.to_json_string(use_diff=False)))
    return plain


def write_compressed(source, folder, schemes, dtype=torch.bfloat16, ignore=(), **config):
    """`schemes` maps a target to the name of a preset, or to the fields of a scheme's `weights`."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct

    plain = _start(source, folder, dtype)
    tree = _module_tree(plain)
    groups = {
        f"group_{index}": ct.preset_name_to_scheme(scheme, [target])
        if isinstance(scheme, str)
        else ct.QuantizationScheme(targets=[target], weights=ct.QuantizationArgs(**scheme))
        for index, (target, scheme) in enumerate(schemes.items())
    }
    ignore = ["lm_head", "re:.*mlp.gate$", *ignore]
    ct.apply_quantization_config(tree, ct.QuantizationConfig(config_groups=groups, ignore=ignore, **config))
    quantized = {name: module for name, module in tree.named_modules() if hasattr(module, "weight_scale")}
    for module in quantized.values():
        _calibrate(module, module.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    _save(tree, folder)
    compressor.update_config(folder)
    compressor.decompress_model(tree)
    return plain | {f"{name}.weight": module.weight.data for name, module in quantized.items()}


def _calibrate(module, scheme):
    """Sets the scales from each block's extremes, which is the job of llm-compressor's observers."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, global_scale = module.weight.data, None
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.data = torch.ones_like(parameter)
    if hasattr(module, "weight_g_idx"):
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        module.weight_g_idx.data = (order // scheme.group_size).int()
        weight = weight[:, order.argsort()]
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = global_scale = generate_gparam(weight.min(), weight.max())
    block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": scheme.block_structure}
    block = tuple(block.get(scheme.strategy, (1, scheme.group_size)))
    low, high = (sign * F.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1))
    scale, zero_point = calculate_qparams(low, high, scheme, global_scale)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape).to(module.weight_scale.dtype)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zero_point.reshape(module.weight_zero_point.shape)
