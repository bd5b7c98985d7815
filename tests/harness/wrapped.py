"""Tiny random models that run through transformers, chosen so that each takes another path of that backend."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from harness.sizes import VOCABULARY

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2} | _TOKENS
_GATED = _SIZES | {"intermediate_size": 28, "num_key_value_heads": 2}
_WINDOWED = _GATED | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

# model_type -> how it must run ("packed", or the use of its own cache), and its config
WRAPPED = {
    "gpt2": ("packed", _SIZES),  # Conv1D, and a tied head
    "cohere2": ("packed", _WINDOWED | {"logit_scale": 0.5}),
    "phi": ("packed", _GATED),  # a head with a bias
    "falcon": ("packed", _SIZES),  # a subclass of Linear
    "hrm_text": (
        "packed",
        _SIZES | {"intermediate_size": 28, "head_dim": 8},
    ),  # fused tensors; layers that run repeatedly
    "vaultgemma": ("batched", _WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "lfm2": ("batched", _GATED | {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False}),  # a convolution
    "mamba": ("batched", _SIZES | {"state_size": 4}),
    "nemotron_h": (  # experts without a gate, and a stored buffer
        "batched",
        _GATED
        | _EXPERTS
        | {"layers_block_type": ["mamba", "moe", "attention"], "head_dim": 8, "moe_shared_expert_intermediate_size": 12}
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2, "chunk_size": 32},
    ),
    "trocr": ("by_prompt", _SIZES | {"decoder_ffn_dim": 28, "init_std": 0.2, "pad_token_id": 0}),  # takes no positions
    "openai-gpt": ("uncached", _SIZES),
    "llava": (
        "packed",
        {"text_config": _GATED | {"model_type": "llama"}, "image_token_index": VOCABULARY}
        | {"vision_config": _VISION | {"model_type": "clip_vision_model", "patch_size": 2, "image_size": 4}},
    ),
}
# These have native families, whose tiny models serve here too.
FORCED = {"qwen3_moe": "packed", "gpt_oss": "packed", "deepseek_v3": "packed"}
# model_type -> a config under which its attention takes a token's index in the batch for its position
INDEX_AS_POSITION = {
    "llama4_text": _GATED
    | {"head_dim": 8, "no_rope_layers": [1, 0], "floor_scale": 20, "moe_layers": []}
    | {"intermediate_size_mlp": 28},
    "minimax_m3_vl_text": _GATED
    | {"head_dim": 8, "rotary_dim": 4, "layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2}
    | {"index_n_heads": 2, "index_head_dim": 8, "index_block_size": 8, "index_topk_blocks": 3}
    | {"dense_intermediate_size": 28},
}


def auto_class(model_type):
    return AutoModelForMultimodalLM if model_type == "llava" else AutoModelForCausalLM


@torch.no_grad()
def save_wrapped(folder, model_type, **changes):
    fields = (INDEX_AS_POSITION.get(model_type) or WRAPPED[model_type][1]) | changes
    if "layers_block_type" in fields:
        del fields["num_hidden_layers"]
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(AutoConfig.for_model(model_type, **fields))
    for tensor in model.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    model.save_pretrained(folder)
    return folder
