"""The sizes of every family's tiny model. The tests' tolerances were set on these values.

A family has two variants. Tests that train and sample use "training". Tests of tensor names and adapter files use
"names", which has a smaller vocabulary and needs no settings that only change the arithmetic.
"""

import os

VOCABULARY = 272
EXPERTS, TOP_K = 4, 2
MANY_STOPS = list(range(2, 26))  # as EOS ids, they give completions of many lengths

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 28,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_NAMES = _COMMON | _SPECIAL_TOKENS | {"vocab_size": 100, "initializer_range": 0.15}
_CORE = _COMMON | {"vocab_size": VOCABULARY, "initializer_range": 0.2}


def _family(sizes, **training):
    """`training` holds values at which short examples reach every window, clamp and selection."""
    names = _NAMES | sizes
    return {"names": names, "training": names | {"vocab_size": VOCABULARY, "pad_token_id": None} | training}


def _core_family(training, names=None):
    """The core families' variants are sized separately. Without `names`, one model serves as both."""
    return {"training": _CORE | training, "names": _CORE | training if names is None else _NAMES | names}


_MOE = {"num_experts_per_tok": TOP_K, "moe_intermediate_size": 10}
_LOCAL_EXPERTS = {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
_ROUTED_EXPERTS = _MOE | {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_GROUPED_ROUTING = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_SHARED_EXPERT = _MOE | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 12}
_QWEN3_MOE = _MOE | {"head_dim": 12, "num_experts": EXPERTS}
_KIMI_MOE = {"num_experts": EXPERTS, "num_experts_per_token": TOP_K, "moe_intermediate_size": 10}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
}
_GATED_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 6,
    "rms_norm_eps": 1e-3,  # so narrow a head's output can be near zero, where its norm would magnify rounding
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
_SLIDING = {"head_dim": 12, "layer_types": ["sliding_attention", "full_attention"]}
_INDEXER = {"index_topk": 32, "index_n_heads": 2, "index_head_dim": 8}
_QWEN4 = _GATED_DELTA_NET | {"hc_count": 3, "hc_lowrank": 7, "indexer_n_heads": 16, "indexer_head_dim": 16}
_QWEN4 |= {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 500.0}}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4 |= {"hidden_size_per_layer_input": 6, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_SHARED_KV = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SHARED_KV |= {"layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2]}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": TOP_K, "moe_intermediate_size": 10}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.6, "logits_scaling": 2.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 4.0, 9.0]}

# model_type -> variant -> the fields of its config. Kimi K3's sizes are in kimi_k3.py, beside its builder.
SIZES = {
    "llama": _core_family({}, names={}),
    "mistral": _core_family({}),
    "qwen2": _core_family({}),
    "qwen3": _core_family({"head_dim": 12}, names={"head_dim": 12}),
    "qwen3_moe": _core_family(_QWEN3_MOE, names=_QWEN3_MOE | {"mlp_only_layers": [0]}),
    "granitemoe": _core_family(
        _LOCAL_EXPERTS | _GRANITE,
        names=_LOCAL_EXPERTS,
    ),
    "kimi_linear": _core_family(
        _KIMI_MOE
        | {"num_key_value_heads": 4, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
        | {"linear_num_heads": 4, "linear_head_dim": 6, "pad_token_id": None, "use_cache": False},
        names=_KIMI_MOE
        | _LATENT_ATTENTION
        | {"q_lora_rank": None}
        | {"linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 6}},
    ),
    "gpt_oss": _family(_LOCAL_EXPERTS | {"head_dim": 12}, sliding_window=5, swiglu_limit=1.0),
    "qwen3_next": _family(_GATED_DELTA_NET | _SHARED_EXPERT, linear_value_head_dim=5),
    "qwen3_5_text": _family(_GATED_DELTA_NET, linear_value_head_dim=5),
    "qwen3_5_moe_text": _family(_GATED_DELTA_NET | _SHARED_EXPERT),
    "deepseek_v3": _family(
        _ROUTED_EXPERTS | _LATENT_ATTENTION,
        **_GROUPED_ROUTING,
        rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 0.8},
        max_position_embeddings=256,
    ),
    "glm4_moe": _family(_ROUTED_EXPERTS | {"head_dim": 12}, **_GROUPED_ROUTING, attention_bias=True, use_qk_norm=True),
    "glm_moe_dsa": _family(
        _ROUTED_EXPERTS | _LATENT_ATTENTION | _INDEXER,
        num_hidden_layers=3,
        indexer_types=["full", "shared", "full"],
        index_topk=9,
        index_n_heads=16,
    ),
    "inkling_text": _family(
        _MOE
        | {"n_routed_experts": EXPERTS, "dense_mlp_idx": 1, "head_dim": 8, "d_rel": 3, "local_layer_ids": [0]}
        | {"swa_head_dim": 6, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 1}
        | {"unpadded_vocab_size": 96, "logits_mup_width_multiplier": 2.0},
        vocab_size=VOCABULARY + 4,
        unpadded_vocab_size=VOCABULARY,
        sliding_window_size=5,
        rel_extent=12,
        log_scaling_n_floor=9,
        route_scale=2.0,
    ),
    "gemma2": _family(
        _SLIDING, sliding_window=5, query_pre_attn_scalar=7, attn_logit_softcapping=1.5, final_logit_softcapping=3.0
    ),
    "gemma3_text": _family(
        _SLIDING,
        sliding_window=5,
        query_pre_attn_scalar=20,
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    ),
    # The text model is of the small kind, and the multimodal one below of the kind with experts.
    "gemma4_text": _family(
        _GEMMA4 | GEMMA4_SHARED_KV, sliding_window=5, final_logit_softcapping=3.0, initializer_range=0.08
    ),
    "phi3": _family(
        {},
        rope_parameters=LONGROPE | {"partial_rotary_factor": 0.75},
        original_max_position_embeddings=64,
        max_position_embeddings=512,
    ),
    "mixtral": _family(_LOCAL_EXPERTS, sliding_window=9),
    "ministral3": _family(
        {"head_dim": 12},
        rope_parameters=_YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3},
        max_position_embeddings=512,
    ),
    "qwen2_moe": _family(_SHARED_EXPERT),
    "qwen4_text": _family(_QWEN4, indexer_budget=9, indexer_compress_ratio=3, output_gate_type="sigmoid"),
    "qwen4_moe_text": _family(_QWEN4 | _SHARED_EXPERT, indexer_budget=12),
    "olmo2": _family({}),
    "olmo3": _family(
        _SLIDING,
        sliding_window=5,
        rope_parameters={"full_attention": _YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 500.0}},
    ),
    "olmoe": _family({"num_experts": EXPERTS, "num_experts_per_tok": TOP_K}, clip_qkv=1.5),
    "smollm3": _family({"no_rope_layer_interval": 2}),
    "granite": _family({}, **_GRANITE),
    "minimax_m2": _family(_LOCAL_EXPERTS | {"head_dim": 12}, rotary_dim=6),
    "glm4_moe_lite": _family(_ROUTED_EXPERTS | _LATENT_ATTENTION),
    "deepseek_v32": _family(_ROUTED_EXPERTS | _LATENT_ATTENTION | _INDEXER, index_topk=9, index_n_heads=16),
}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
_KIMI_VISION = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4_VISION = _KIMI_VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
_GEMMA4_UNSHARED = {"num_hidden_layers": 2, "num_kv_shared_layers": 0, "layer_types": _GEMMA4["layer_types"]}
# model_type -> (the family of its text model, the other fields of its config)
MULTIMODAL = {
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_VISION}),
    "kimi_k25": (
        "deepseek_v3",
        {"vision_config": _KIMI_VISION, "projection_hidden_size": 16, "tie_word_embeddings": False},
    ),
    "inkling_mm_model": ("inkling_text", {"vision_config": {"n_layers": 2, "patch_size": 2, "hidden_size": 16}}),
    "gemma3": ("gemma3_text", {"vision_config": _KIMI_VISION | {"image_size": 8}, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", {"vision_config": _GEMMA4_VISION}),
    "mistral3": ("ministral3", {"vision_config": _KIMI_VISION | {"image_size": 8, "head_dim": 8}}),
    "qwen4": ("qwen4_text", {"vision_config": _QWEN_VISION}),
    "qwen4_moe": ("qwen4_moe_text", {"vision_config": _QWEN_VISION}),
}
# model_type -> the fields in which its text model differs from that family's own
TEXT_CHANGES = {"gemma4": GEMMA4_MOE | _GEMMA4_UNSHARED | {"pad_token_id": 0}, "mistral3": {"model_type": "ministral3"}}

ALL_FAMILIES = (*SIZES, *MULTIMODAL, "kimi_k3")
DENSE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text", "qwen4", "qwen4_text", "phi3")
DENSE_FAMILIES += ("gemma2", "gemma3", "gemma3_text", "gemma4_text", "ministral3", "mistral3", "olmo2", "olmo3")
DENSE_FAMILIES += ("smollm3", "granite")
# The tests of the engine and the trainers run on the core families. tests/models checks the others in the same ways.
CORE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "granitemoe", "kimi_linear")
CORE_MOE_FAMILIES = ("qwen3_moe", "granitemoe")
TIEABLE_FAMILIES = CORE_FAMILIES[:-1]  # transformers never ties the head of kimi_linear
FRONTIER_FAMILIES = tuple(family for family in (*SIZES, *MULTIMODAL) if family not in CORE_FAMILIES)

# Every family is compared with transformers and PEFT. The slower tests leave out those that only combine what others
# have, unless FAMILIES=all is set, as `make test-families` does.
_SAME_LAYERS = ("qwen3_5", "qwen3_5_moe", "kimi_k25", "gemma3", "gemma3_text", "mixtral", "mistral3", "qwen2_moe")
_SAME_LAYERS += ("qwen4", "qwen4_text", "qwen4_moe", "olmo2", "olmoe", "smollm3", "granite", "minimax_m2")
_SAME_LAYERS += ("glm4_moe_lite", "deepseek_v32", "ministral3", "inkling_text")
_SAME_NAMES = ("mistral", "qwen2", "gemma2", "gemma3_text", "ministral3", "mistral3", "qwen2_moe", "qwen4", "qwen4_moe")
_SAME_NAMES += ("qwen4_text", "qwen4_moe_text", "olmo2", "olmo3", "olmoe", "smollm3", "granite", "minimax_m2")
_SAME_NAMES += ("glm4_moe_lite", "deepseek_v32", "gemma4_text")


def _without(families, alike):
    return [family for family in families if os.environ.get("FAMILIES") == "all" or family not in alike]


DISTINCT_FAMILIES = _without(ALL_FAMILIES, _SAME_LAYERS)  # for tests of the arithmetic
# One for each kind of cache and of expert, for tests of code that otherwise treats all families alike.
VARIED_FAMILIES = (
    "llama",
    "qwen3_moe",
    "gpt_oss",
    "qwen3_next",
    "glm_moe_dsa",
    "inkling_mm_model",
    "gemma4",
    "kimi_k3",
)
NAMED_FAMILIES = _without((*SIZES, *MULTIMODAL), _SAME_NAMES)  # for tests of tensor names and adapter files
NAMED_MOE_FAMILIES = [family for family in NAMED_FAMILIES if family not in DENSE_FAMILIES]
