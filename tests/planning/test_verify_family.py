"""`graftwork verify` agrees with transformers on a config alone, and catches a family that has fallen behind it."""

import json
import os
import sys

import pytest
from transformers import AutoConfig

from graftwork import load_settings
from graftwork.layers.rotary import RotaryEmbedding
from graftwork.models.registry import FAMILIES
from graftwork.planning.toy_config import CONTEXT, shrink_config
from graftwork.planning.toy_model import NoToyError
from graftwork.planning.verify_family import DECODING, LOADING, LOGPROBS, TOLERANCE, verify_family

LLAMA = FAMILIES["llama"]
SIZES = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 8.0, "original_max_position_embeddings": 16_384}
exhaustive = pytest.mark.skipif("VERIFY_ALL" not in os.environ, reason="make test-verify runs it")


@pytest.fixture
def config(tmp_path):
    """config(model_type, **fields) -> the settings of a model that has a config.json and no weights."""

    def write(model_type, **fields):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | fields))
        return {"model": tmp_path}

    return write


def table(out):
    """The errors against transformers, by kind."""
    lines = out.partition("against transformers:\n")[2].splitlines()
    return {line.split("  ")[0]: line.endswith("FAILED") for line in lines if "  " in line}


def test_a_quantized_multimodal_moe_of_a_trillion_parameters_agrees_without_peft(command, config, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)  # importing it now raises
    text = SIZES | {"model_type": "deepseek_v3", "hidden_size": 65_536, "moe_intermediate_size": 16_384}
    text |= {"num_key_value_heads": 64, "n_routed_experts": 384, "first_k_dense_replace": 1, "rope_scaling": YARN}
    text |= {"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}
    out = command("verify", config("kimi_k25", text_config=text | {"seq_aux": True}, tie_word_embeddings=False)).out
    assert "against one process" in out and not any(table(out).values())
    assert {LOGPROBS, DECODING, "mlp.experts.down_proj", "self_attn.kv_a_layernorm.weight"} < table(out).keys()
    assert "does not read these fields of config.json: text_config.seq_aux." in out


@pytest.mark.parametrize(
    ("model_type", "fields", "culprit", "place"),
    [
        ("mistral", {"sliding_window": 4096}, "sliding_window", "0.self_attn, from position 16"),
        (
            "ministral3",
            {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
            None,  # transformers cannot run without it
            "0.self_attn, from position 64",
        ),
        ("granite", {"attention_multiplier": 32**-0.5, "logits_scaling": 8.0}, "logits_scaling", "Every layer agrees"),
    ],
    ids=["past a window", "at long positions", "in the logits"],
)
def test_a_field_that_only_transformers_obeys_is_found(
    command, config, monkeypatch, model_type, fields, culprit, place
):
    """Llama stands in for a family that was written before these fields were."""
    monkeypatch.setitem(FAMILIES, model_type, LLAMA)
    done = command("verify", config(model_type, **SIZES, **fields, rms_norm_eps=1e-5), expect=1)
    assert table(done.out) == {LOGPROBS: True} and place in done.out and "backend=transformers" in done.err
    assert f"obeys {culprit}," in done.out if culprit else "config.json: rope_parameters.llama_4" in done.out


def test_a_default_that_differs_is_found(config, monkeypatch):
    class Stale(LLAMA):
        rms_norm_eps: float = 1e-5

    monkeypatch.setitem(FAMILIES, "llama", Stale)
    assert verify_family(load_settings(**config("llama", **SIZES))).errors[LOGPROBS] > TOLERANCE


def failures(settings):
    return {kind for kind, error in verify_family(load_settings(**settings)).errors.items() if error > TOLERANCE}


def test_a_wrong_gradient_is_found_by_its_kind(config, monkeypatch):
    rotate = RotaryEmbedding.forward

    def halve_gradient(*arguments):
        rotated = rotate(*arguments)
        return (rotated + rotated.detach()) / 2

    monkeypatch.setattr(RotaryEmbedding, "forward", halve_gradient)
    failed = failures(config("llama", **SIZES))
    assert "self_attn.q_proj.weight" in failed and failed.isdisjoint({LOGPROBS, DECODING, "lm_head.weight"})


def test_a_mistake_in_decoding_alone_is_found(config, monkeypatch):
    rotate = RotaryEmbedding.forward

    def shrink_while_decoding(self, x, *arguments):
        return rotate(self, x, *arguments) * (0.9 if len(x) <= 2 else 1)  # one token for each of the two prompts

    monkeypatch.setattr(RotaryEmbedding, "forward", shrink_while_decoding)
    assert failures(config("llama", **SIZES)) == {DECODING}


def test_only_sizes_change_and_an_unread_integer_counts_as_a_length():
    kept = {"head_dim": 64, "rope_theta": 500_000, "max_window_layers": 70, "layer_types": ["a", "b"], "new_gain": 0.3}
    kept |= {"sliding_window": 2**18}  # no row of the real model is so long
    real = SIZES | kept | {"new_span": 8192, "rope_scaling": YARN}
    toy = shrink_config(real, real | {"new_default": True}, unread=["new_span", "new_gain"])
    assert toy.keys() == real.keys() and kept.items() < toy.items()
    assert toy["new_span"] < toy["rope_scaling"]["original_max_position_embeddings"] < CONTEXT
    assert toy["max_position_embeddings"] == 8 * toy["rope_scaling"]["original_max_position_embeddings"]
    assert toy["num_attention_heads"] > toy["num_key_value_heads"] > 1


def test_a_field_that_adds_a_weight_is_found(command, config, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", FAMILIES["mistral"])  # which does not know of biases
    out = command("verify", config("llama", **SIZES, mlp_bias=True), expect=1).out
    assert table(out) == {LOADING: True} and "proj.bias" in out and "obeys mlp_bias," in out


def test_kimi_k3_has_no_reference(model):
    with pytest.raises(NoToyError, match="has no kimi_k3"):
        verify_family(load_settings(model=model("kimi_k3")))


def test_without_a_reference_the_layout_alone_is_checked(command, config, monkeypatch):
    monkeypatch.setitem(FAMILIES, "unreleased", LLAMA)
    settings = config("unreleased", **SIZES)
    out = command("verify", settings).out
    assert "against one process" in out and "not compared with transformers" in out and "has no unreleased" in out
    assert "has no unreleased" in command("verify --transformers", settings, expect=2).err
    assert "transformers" not in command("verify --no-transformers", settings).out


@pytest.mark.parametrize("dp", [1, pytest.param(2, marks=exhaustive)])
def test_a_wrapped_model_is_compared_with_the_plain_one_and_with_one_process(command, config, dp):
    out = command("verify --transformers", config("gpt2", n_layer=2), {"parallel.dp": dp, "parallel.fsdp": dp > 1}).out
    assert ("FSDP" in out) == (dp > 1) and "attn.c_attn.lora_B" in out and "attn.c_attn.weight" in table(out)


@exhaustive
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "kimi_k3"])
def test_every_family_agrees_on_the_full_size_config_of_transformers(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert failures({"model": tmp_path, "backend": "native"}) == set()
