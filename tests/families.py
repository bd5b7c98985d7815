"""A tiny transformers model of every family that has names, and adapters for them that are written by hand."""

import json
import warnings
from functools import cache
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

EXPERTS, RANK, ALPHA = 4, 3, 5
TOKENS = torch.randint(3, 90, (1, 24), generator=torch.Generator().manual_seed(0))

_TEXT = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_TEXT |= {"initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "intermediate_size": 28}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 10}
_LOCAL = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
_ROUTED = _MOE | {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
}
_GDN = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_GDN |= {"linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 6}
_GDN |= {"rms_norm_eps": 1e-3}  # so narrow a head's output can be near zero, where its norm would magnify rounding
_SHARED = _MOE | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 12}
_INKLING = _MOE | {
    "n_routed_experts": EXPERTS,
    "head_dim": 8,
    "swa_head_dim": 6,
    "swa_num_attention_heads": 2,
    "d_rel": 3,
}
_INKLING |= {"swa_num_key_value_heads": 1, "local_layer_ids": [0], "dense_mlp_idx": 1, "unpadded_vocab_size": 96}
_INKLING |= {"logits_mup_width_multiplier": 2.0}
TEXT_MODELS = {
    "llama": {},
    "qwen3": {"head_dim": 12},
    "qwen3_moe": _MOE | {"head_dim": 12, "num_experts": EXPERTS, "mlp_only_layers": [0]},
    "granitemoe": _LOCAL,
    "gpt_oss": _LOCAL | {"head_dim": 12},
    "qwen3_next": _GDN | _SHARED,
    "qwen3_5_text": _GDN,
    "qwen3_5_moe_text": _GDN | _SHARED,
    "deepseek_v3": _ROUTED | _MLA,
    "glm4_moe": _ROUTED | {"head_dim": 12},
    "glm_moe_dsa": _ROUTED | _MLA | {"index_topk": 32, "index_n_heads": 2, "index_head_dim": 8},
    "kimi_linear": _MLA
    | {"q_lora_rank": None, "num_experts": EXPERTS, "num_experts_per_token": 2, "moe_intermediate_size": 10}
    | {"linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 6}},
    "inkling_text": _INKLING,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
}
_KIMI_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "patch_size": 2,
}
MULTIMODAL = {
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_VISION}),
    "kimi_k25": (
        "deepseek_v3",
        {"vision_config": _KIMI_VISION, "projection_hidden_size": 16, "tie_word_embeddings": False},
    ),
    "inkling_mm_model": ("inkling_text", {"vision_config": {"n_layers": 2, "patch_size": 2, "hidden_size": 16}}),
}
ALL = [*TEXT_MODELS, *MULTIMODAL]
WITH_EXPERTS = [each for each in ALL if each not in ("llama", "qwen3", "qwen3_5", "qwen3_5_text")]


def auto_class(family):
    return AutoModelForMultimodalLM if family in MULTIMODAL else AutoModelForCausalLM


def save_model(folder, family, save=None, **changes):
    if family in MULTIMODAL:
        text, outer = MULTIMODAL[family]
        config = AutoConfig.for_model(family, text_config=_TEXT | TEXT_MODELS[text] | changes, **outer)
    else:
        config = AutoConfig.for_model(family, **_TEXT | TEXT_MODELS[family] | {"tie_word_embeddings": False} | changes)
    torch.manual_seed(0)
    unsettled(auto_class(family).from_config(config)).save_pretrained(folder, **save or {})
    return folder


@torch.no_grad()
def unsettled(model):
    """Norms and scales start at 1 and biases at 0, which would hide faults."""
    for name, each in model.named_parameters():
        if each.ndim == 1 or name.endswith("_bias"):
            each.add_(torch.randn_like(each), alpha=0.3)
        if name.endswith("linear_attn.A_log"):  # as it starts, a state is forgotten within a token
            each.sub_(3)
    for bias in (each for name, each in model.named_buffers() if name.endswith("e_score_correction_bias")):
        bias.normal_(std=0.1)
    return model


def load(folder, adapter=None):
    family = json.loads(Path(folder, "config.json").read_text())["model_type"]
    base = auto_class(family).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PeftModel.from_pretrained(base, adapter).eval() if adapter else base


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


@cache
def random_update(folder, shared, head=True):
    """Factors by module, with a stack's gate and up apart, and the logits of the model with them merged by hand."""
    model, generator, factors = load(folder), torch.Generator().manual_seed(1), {}
    is_gpt_oss = model.config.model_type == "gpt_oss"
    for name, parameter in model.named_parameters():
        module, weight = name.removesuffix(".weight"), parameter.detach()
        block, _, leaf = module.rpartition(".")
        is_text = ".layers." in name and "vis" not in name and "indexer" not in name and not leaf.endswith("bias")
        if not ((is_text and "_proj" in leaf and weight.ndim > 1) or (module == "lm_head" and head)):
            continue
        weight = weight.mT if is_gpt_oss and weight.ndim == 3 else weight
        parts = {module: weight}
        if leaf == "gate_up_proj":
            halves = (weight[:, 0::2], weight[:, 1::2]) if is_gpt_oss else weight.chunk(2, dim=1)
            parts = dict(zip((f"{block}.gate_proj", f"{block}.up_proj"), halves, strict=True))
        for part, view in parts.items():
            *experts, outputs, inputs = view.shape
            one = [1] if shared and experts else experts
            a = torch.randn(*(experts if leaf == "down_proj" else one), RANK, inputs, generator=generator) * 0.2
            b = torch.randn(*(one if leaf == "down_proj" else experts), outputs, RANK, generator=generator) * 0.1
            factors[part] = a, b
            view += ALPHA / RANK * b @ a
    return factors, logits(model)


def stacks_of(factors):
    return {module: pair for module, pair in factors.items() if pair[0].ndim == 3}


def as_per_expert(factors):
    pairs = {module: pair for module, pair in factors.items() if pair[0].ndim == 2}
    for module, (a, b) in stacks_of(factors).items():
        block, _, leaf = module.rpartition(".")
        pairs |= {f"{block}.{e}.{leaf}": (a[e % len(a)], b[e % len(b)]) for e in range(max(len(a), len(b)))}
    return pairs, {"target_modules": list(factors)}


def as_shared_outer(factors):
    def renamed(module):
        block, _, leaf = module.rpartition(".")
        return f"{block}.{ {'gate_proj': 'w1', 'up_proj': 'w3', 'down_proj': 'w2'}[leaf] }"

    pairs = {renamed(module) if pair[0].ndim == 3 else module: pair for module, pair in factors.items()}
    return pairs, {"target_modules": list(pairs)}


def write(folder, pairs, config, prefix="base_model.model."):
    folder.mkdir(exist_ok=True)
    tensors = {
        f"{prefix}{module}.lora_{side}.weight": each.contiguous().clone()
        for module, pair in pairs.items()
        for side, each in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    common = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": ALPHA}
    (folder / "adapter_config.json").write_text(json.dumps(common | config))
    return folder
