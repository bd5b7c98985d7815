"""How a config.json is read."""

import shutil

import pytest
from harness.engines import make_engine
from harness.files import edit_json
from harness.oracles import assert_same_scores, load_oracle
from harness.sizes import CORE_FAMILIES, EXPERTS, FRONTIER_FAMILIES, MULTIMODAL, VOCABULARY

from graftwork import Example, UserError
from graftwork.models.registry import FAMILIES

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 96,
}


def edited(source, folder, remove=(), **changes):
    shutil.copytree(source, folder)
    edit_json(folder / "config.json", remove, **changes)
    return folder


@pytest.mark.parametrize("spelling", ["new", "old", "oldest"])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 2.0},
        LLAMA3,
        YARN,
        YARN | {"original_max_position_embeddings": 700, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
        YARN | {"attention_factor": 0.8},
    ],
    ids=str,
)
def test_rope_is_read_in_every_spelling(model, tmp_path, rope, spelling):
    changes = {
        "new": {"rope_parameters": rope | {"rope_theta": 300.0}},
        "old": {"rope_theta": 300.0, "rope_scaling": rope},
        "oldest": {"rope_theta": 300.0, "rope_scaling": {k.replace("rope_type", "type"): v for k, v in rope.items()}},
    }[spelling]
    folder = edited(model("llama", head_dim=16), tmp_path / "model", ["rope_parameters"], **changes)
    assert_same_scores(make_engine(folder), load_oracle(folder))


@pytest.mark.parametrize("family", [*CORE_FAMILIES, *(name for name in FRONTIER_FAMILIES if name not in MULTIMODAL)])
def test_absent_fields_take_the_defaults_of_transformers(model, tmp_path, family):
    optional = (
        "rope_parameters rms_norm_eps hidden_act tie_word_embeddings attention_bias mlp_bias sliding_window "
        "use_sliding_window norm_topk_prob decoder_sparse_step mlp_only_layers max_position_embeddings "
        "embedding_multiplier attention_multiplier residual_multiplier logits_scaling"
    )
    optional += (
        " routed_scaling_factor n_shared_experts swiglu_limit swiglu_alpha partial_rotary_factor rope_interleave"
    )
    optional += " index_topk route_scale logits_mup_width_multiplier log_scaling_alpha conv_kernel_size"
    if family in CORE_FAMILIES:
        optional += " n_group topk_group mlp_layer_types" + " layer_types" * (family != "kimi_linear")
    elif family == "glm4_moe":  # its weights have biases
        optional = optional.replace("attention_bias", "")
    optional += " hidden_activation query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping clip_qkv"
    optional += " no_rope_layers no_rope_layer_interval qkv_bias indexer_budget indexer_compress_ratio output_gate_type"
    is_tied = family.startswith(("gemma", "smollm3"))
    source = model(family, **{"tie_word_embeddings": True} if is_tied else {})
    folder = edited(source, tmp_path / "model", optional.split())
    assert_same_scores(make_engine(folder), load_oracle(folder))


def test_the_released_spelling_of_the_expert_count_is_read(model, tmp_path):
    folder = edited(model("qwen3_moe"), tmp_path / "model", ["num_local_experts"], num_experts=EXPERTS)
    assert_same_scores(make_engine(folder), load_oracle(folder))


def test_kimi_linear_is_read_in_moonshots_spelling(model, tmp_path):
    delta = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 4, "head_dim": 6, "short_conv_kernel_size": 4}
    own = {"num_experts": EXPERTS, "num_experts_per_token": 3, "moe_renormalize": False, "num_shared_experts": 1}
    theirs = "num_local_experts num_experts_per_tok norm_topk_prob n_shared_experts"
    theirs += " layer_types linear_num_heads linear_head_dim"
    folder = edited(model("kimi_linear"), tmp_path / "model", theirs.split(), linear_attn_config=delta, **own)
    assert_same_scores(make_engine(folder), load_oracle(folder))


def test_mistral_may_have_sliding_windows_on_only_some_layers(model, tmp_path):
    layer_types = ["full_attention", "sliding_attention"]
    folder = edited(model("mistral", sliding_window=5, head_dim=10), tmp_path / "model", layer_types=layer_types)
    assert_same_scores(make_engine(folder), load_oracle(folder))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt9"}, "'gpt9' is not supported.*upgrade transformers"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope needs a short_factor"),
        ({"rope_scaling": {"rope_type": "axial"}}, "rope_type.*backend=transformers"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10.0}}}, "rope_parameters"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": None}, "hidden_size"),
    ],
    ids=str,
)
def test_an_unsupported_field_is_refused_by_name(model, tmp_path, changes, named):
    with pytest.raises(UserError, match=named):
        make_engine(edited(model("qwen3"), tmp_path / "model", **changes))


def test_inkling_is_read_in_its_vendors_spelling(model, tmp_path):
    theirs = "layer_types mlp_layer_types moe_intermediate_size conv_kernel_size max_position_embeddings"
    own = {"dense_mlp_idx": 1, "dense_intermediate_size": 28, "intermediate_size": 10, "model_max_length": 99}
    source = model("inkling_text", conv_kernel_size=3)
    engine = make_engine(edited(source, tmp_path / "model", theirs.split(), sconv_kernel_size=3, **own))
    assert_same_scores(engine, load_oracle(source))
    with pytest.raises(UserError, match=f"has {VOCABULARY} ids"):
        engine.score([Example([1, VOCABULARY])])


@pytest.mark.parametrize(
    "spelling", [{"index_topk_pattern": "FSF"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}], ids=str
)
def test_shared_indexers_are_read_in_every_spelling(model, tmp_path, spelling):
    folder = edited(model("glm_moe_dsa"), tmp_path / "model", ["indexer_types"], **spelling)
    assert_same_scores(make_engine(folder), load_oracle(folder))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 3}, "n_group"),
        ("glm4_moe", {"rope_parameters": {"partial_rotary_factor": 0.01}}, "even share of head_dim"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "first layer"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("inkling_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("inkling_text", {"gate_activation": "softmax"}, "gate_activation"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 10.0}}, "one object for each"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4_text", {"per_layer_config": {"2": {"sliding_window": 3}}}, "per_layer_config"),
        ("gemma4_text", {"enable_moe_block": True}, "top_k_experts"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise"),
        ("qwen4_text", {"indexer_budget": 10}, "indexer_budget"),
        ("qwen4_moe_text", {"ple_layer_ids": [1]}, "n-gram embeddings.*backend=transformers"),
    ],
    ids=str,
)
def test_an_unsupported_field_of_a_frontier_family_is_refused_by_name(model, tmp_path, family, changes, named):
    with pytest.raises(UserError, match=named):
        make_engine(edited(model(family), tmp_path / "model", **changes), backend="native")


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_text_section_has_its_familys_defaults(family):
    outer, text = (
        {name: repr(field) for name, field in FAMILIES[key].model_fields.items()}
        for key in (family, MULTIMODAL[family][0])
    )
    assert outer == text
