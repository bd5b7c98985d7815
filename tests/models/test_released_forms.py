"""Configs and checkpoints as vendors released them, which differ from what today's transformers writes."""

import json
import shutil

import pytest
import torch
from harness.engines import make_engine
from harness.files import edit_json, edit_tensors
from harness.oracles import assert_same_scores, load_oracle
from harness.sizes import LONGROPE

from graftwork.models.registry import has_native_family, read_family

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "attention_factor": 1.2}
SU = {"type": "su", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [*LONGROPE["long_factor"], 12.0]}
MINIMAX = {"use_qk_norm": True, "qk_norm_type": "per_layer", "scoring_func": "sigmoid", "shared_intermediate_size": 0}


@pytest.mark.parametrize(
    ("family", "removed", "added"),
    [
        ("gemma2", "rope_parameters layer_types", {"rope_theta": 300.0, "hidden_act": "gelu"}),
        (
            "gemma3_text",
            "rope_parameters layer_types _sliding_window_pattern",
            {"rope_theta": 900.0, "rope_local_base_freq": 40.0, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("gemma4_text", "per_layer_config", {"global_head_dim": 16, "num_global_key_value_heads": None}),
        ("olmo3", "rope_parameters", {"rope_theta": 500_000, "rope_scaling": YARN}),
        ("phi3", "rope_parameters partial_rotary_factor", {"rope_scaling": SU, "original_max_position_embeddings": 30}),
        ("minimax_m2", "rope_parameters partial_rotary_factor", {"rope_theta": 70, "rotary_dim": 4} | MINIMAX),
        ("qwen2_moe", "layer_types qkv_bias", {"sliding_window": 5, "max_window_layers": 1}),
        ("glm4_moe_lite", "mlp_layer_types", {"first_k_dense_replace": 1, "partial_rotary_factor": 1.0}),
        ("deepseek_v32", "rope_parameters mlp_layer_types layer_types", {"rope_scaling": YARN | {"mscale_all_dim": 1}}),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_config_is_read_in_its_released_spelling(model, tmp_path, family, removed, added):
    folder = shutil.copytree(model(family), tmp_path / "model")
    edit_json(folder / "config.json", removed.split(), **added)
    assert_same_scores(make_engine(folder, backend="native"), load_oracle(folder))


def test_gemma_3s_text_section_may_leave_out_its_sizes(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024}
    spec = read_family({"model_type": "gemma3", "text_config": text}, tmp_path).decoder_spec()
    attention = spec.layers[0].mixer
    assert (spec.vocab_size, attention.heads, attention.kv_heads, attention.head_dim) == (262_208, 8, 4, 256)
    assert spec.tie_word_embeddings and [layer.mixer.window for layer in spec.layers[4:7]] == [1024, None, 1024]


def test_gemma_3s_config_may_have_unset_fields_beside_those_that_replace_them(model, tmp_path):
    config = json.loads((model("gemma3_text") / "config.json").read_text())
    rope = config["rope_parameters"] | {"rope_type": "default", "rope_theta": None}
    resaved = config | {"rope_parameters": rope, "sliding_window_pattern": None}
    assert read_family(resaved, tmp_path).decoder_spec() == read_family(config, tmp_path).decoder_spec()


def test_gemma_4s_unused_keys_and_values_are_skipped_and_kept(model, tmp_path):
    folder, unused = shutil.copytree(model("gemma4_text"), tmp_path / "model"), "model.layers.4.self_attn.k_proj.weight"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {unused: torch.ones(32, 32)})
    assert_same_scores(engine := make_engine(folder, tuning="full"), load_oracle(folder))
    engine.export(tmp_path / "tuned")
    assert unused.encode() in (tmp_path / "tuned/model.safetensors").read_bytes()


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "mixtral", "minimax_m2"])
def test_tensors_may_have_the_names_of_transformers_modules(model, family):
    folder = model(family, save={"save_original_format": False})
    assert_same_scores(make_engine(folder, backend="native"), load_oracle(folder))


def test_kinds_that_a_family_lacks_are_left_to_transformers():
    assert has_native_family({"model_type": "qwen4_moe", "text_config": {"ple_layer_ids": []}})
    assert not has_native_family({"model_type": "qwen4_moe", "text_config": {"ple_layer_ids": [2]}})
    assert not has_native_family({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}})


def test_a_mistral3_checkpoint_may_hold_mistral(model):
    folder = model("mistral3", model_type="mistral", rope_parameters=None, sliding_window=7)
    assert json.loads((folder / "config.json").read_text())["text_config"]["model_type"] == "mistral"
    assert_same_scores(make_engine(folder, backend="native"), load_oracle(folder))
