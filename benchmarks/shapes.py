"""Released models' sizes, and checkpoints of random weights that have those sizes."""

import json
import math
import shutil
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from graftwork import load_settings
from graftwork.checkpoint.hf_checkpoint import write_index
from graftwork.checkpoint.tensor_files import write_tensors
from graftwork.checkpoint.weight_mapping import _slices
from graftwork.engine.model_config import ModelConfig
from graftwork.kernels.quantization import MXFP4
from graftwork.layers.linear import GroupedLinear

_QWEN = {"dtype": "bfloat16", "rope_theta": 1e6, "max_position_embeddings": 32768, "tie_word_embeddings": False}
_QWEN3 = _QWEN | {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
QWEN25_7B = _QWEN | {"model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
QWEN25_7B |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
QWEN3_8B = _QWEN3 | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_30B = _QWEN3 | {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
QWEN3_30B |= {"num_hidden_layers": 48, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
QWEN3_30B |= {"moe_intermediate_size": 768, "norm_topk_prob": True}
GPT_OSS_20B = {"model_type": "gpt_oss", "dtype": "bfloat16", "tie_word_embeddings": False, "vocab_size": 201088}
GPT_OSS_20B |= {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24, "num_experts": 32}
GPT_OSS_20B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_experts_per_tok": 4}
# The first four of 93 layers, with the 28 of 896 experts that a rank holds in the LoRA recipe.
K3_LAYERS = {
    "model_type": "kimi_k3",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "kimi_linear",
        "vocab_size": 163840,
        "max_position_embeddings": 32768,
        "hidden_size": 7168,
        "num_hidden_layers": 4,
        "attn_res_block_size": 12,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "intermediate_size": 33792,
        "first_k_dense_replace": 1,
        "num_experts": 28,
        "num_experts_per_token": 16,
        "num_shared_experts": 2,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "latent_moe_use_norm": True,
        "num_attention_heads": 96,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_output_gate": True,
        "linear_attn_config": {
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "num_heads": 96,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
        "quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
    },
}
_TOY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 16}
_TOY |= {"routed_expert_hidden_size": 32, "num_hidden_layers": 4, "num_experts": 16, "q_lora_rank": 32}
_TOY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_heads": 4, "kv_lora_rank": 32}
_CUT_DOWN = {"num_hidden_layers": 2, "num_experts": 32, "vocab_size": 32768}
_SHARD_BYTES = 2**32


def toy(config: dict[str, Any]) -> dict[str, Any]:
    return {key: toy(value) if isinstance(value, dict) else _TOY.get(key, value) for key, value in config.items()}


def cut_down(config: dict[str, Any]) -> dict[str, Any]:
    """Two layers at the real widths, with fewer experts and tokens: small enough to compute on a CPU too."""
    if "text_config" in config:
        return config | {"text_config": cut_down(config["text_config"])}
    changes = {key: min(config[key], limit) for key, limit in _CUT_DOWN.items() if key in config}
    if linear := config.get("linear_attn_config"):
        changes["linear_attn_config"] = linear | {"kda_layers": [1], "full_attn_layers": [2]}
    return config | changes


def random_config(config: dict[str, Any], folder: Path, **settings: Any) -> ModelConfig:
    """A model that has no weights, which is enough for the meta device."""
    (folder / "config.json").write_text(json.dumps(config))
    return ModelConfig(load_settings(model=folder, **settings))


def write_random_checkpoint(config: dict[str, Any], folder: Path, mxfp4: bool = False, std: float = 0.02) -> None:
    """Writes bf16 safetensors shards and their index, with the names and shapes of a released checkpoint.

    With `mxfp4`, the experts are in that format, as compressed-tensors stores it.
    """
    if mxfp4:
        config = config | {
            "quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
        }
    folder.mkdir(exist_ok=True)
    shapes = _stored_shapes(random_config(config, folder, device="cpu", kernels="torch"))
    packed = {name for name in shapes if mxfp4 and ".experts." in name}
    shard_of, total = {}, 0
    for name, shape in shapes.items():
        shard_of[name] = f"model-{total // _SHARD_BYTES:05}.safetensors"
        total += math.prod(shape) * 17 // 32 if name in packed else 2 * math.prod(shape)
    if total > (free := shutil.disk_usage(folder).free):
        raise OSError(f"The weights need {total / 1e9:.0f} GB, and {free / 1e9:.0f} are free. Give another --scratch.")

    # Drawing every value would take minutes, so each tensor is a window at a random place in one long draw.
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2 * max(map(math.prod, shapes.values())), generator=generator, dtype=torch.bfloat16)

    def draw(name: str) -> torch.Tensor:
        if name.endswith("norm.weight"):
            return values.new_ones(shapes[name])
        start = int(torch.randint(len(values) // 2, (), generator=generator))
        window = values[start : start + math.prod(shapes[name])].view(shapes[name])
        # A large embedding keeps tokens apart through the layers, so that routing stays spread.
        return window * (1 if "embed_tokens" in name else std)

    def draw_packed(name: str) -> dict[str, torch.Tensor]:
        """Quantizing every expert would take minutes too, so each has random groups of one quantized draw."""
        height, groups = shapes[name][0], shapes[name][1] // MXFP4.group_size
        chosen = torch.randint(len(codes), (height * groups,), generator=generator)
        return {f"{name}_packed": codes[chosen].view(height, -1), f"{name}_scale": scales[chosen].view(height, -1)}

    codes, scales = MXFP4.quantize(std * torch.randn(2**12, MXFP4.group_size, generator=generator))
    weight_map: dict[str, str] = {}
    for shard, names in groupby(shard_of, shard_of.get):
        tensors: dict[str, torch.Tensor] = {}
        for name in names:
            tensors |= draw_packed(name) if name in packed else {name: draw(name)}
        write_tensors(folder / shard, tensors)
        weight_map |= dict.fromkeys(tensors, shard)
    write_index(folder, weight_map, total)


def _stored_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    stacked = {name for name, module in config.decoder.projections().items() if isinstance(module, GroupedLinear)}
    shapes = {}
    for name, parameter in config.decoder.base_parameters().items():
        module, is_weight = name.removesuffix(".weight"), name.endswith(".weight")
        usual = config.schema.checkpoint_tensors(module, is_bare=module in stacked or not is_weight)[0]
        is_stacked = module in stacked if is_weight else usual.is_interleaved
        shapes |= {piece.tensor: piece.tensor_shape for piece in _slices(usual, name, parameter.shape, is_stacked)}
    return shapes
