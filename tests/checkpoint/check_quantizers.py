"""Checks every format against bitsandbytes and compressed-tensors themselves. `make test-quantizers` runs this.

With WRITE_FIXTURES=1, it also writes the checkpoints in tests/golden/quantized again.
"""

import json
import os
import shutil
from functools import partial

import compressed_tensors
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from harness.engines import decoder_of, make_engine
from harness.oracles import assert_same_scores
from harness.quantized_fixtures import DIGESTS, FIXTURES, assert_trains_as_dequantized, digests, stored_weights
from harness.quantizers import write_compressed, write_nf4
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

# Later releases cannot write activation ordering, and this one lacks some of their formats.
IS_OLD = compressed_tensors.__version__.startswith("0.12.")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "head_dim": 64}
SIZES |= {"mlp_only_layers": [0], "initializer_range": 0.05}
UNALIGNED = {"hidden_size": 48, "intermediate_size": 75, "moe_intermediate_size": 24, "head_dim": 10}
UNALIGNED |= {"mlp_only_layers": [0]}
STACKED = {"save": {"save_original_format": False}}


def compressed(scheme, **options):
    return partial(write_compressed, schemes={"Linear": scheme}, **options)


def integers(bits, group_size, **fields):
    return {"num_bits": bits, "group_size": group_size, **fields}


PRESETS = ["W4A16", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "NVFP4", "NVFP4A16"]
CASES = {preset: (compressed(preset), SIZES) for preset in PRESETS}
if IS_OLD:
    CASES["actorder"] = compressed(integers(4, 32, actorder="group")), SIZES
else:
    CASES |= {preset: (compressed(preset), SIZES) for preset in ("W4A16_ASYM", "W4AFP8", "FP8_BLOCK", "MXFP4", "MXFP8")}
    CASES |= {
        "fp16": (compressed("W4A16", dtype=torch.float16), SIZES),
        "fp16 asymmetric": (compressed("W4A16_ASYM", dtype=torch.float16), SIZES),
        "fp32 asymmetric": (compressed("W4A16_ASYM", dtype=torch.float32), SIZES),
        "actorder by weight": (compressed(integers(4, 64, actorder="weight")), SIZES),
        "ignored": (compressed("W4A16", ignore=["re:.*self_attn.*", "model.layers.1.mlp.experts.2.up_proj"]), SIZES),
        "int4 rows": (compressed(integers(4, -1, symmetric=False)), UNALIGNED),
        "int8 matrix": (compressed(integers(8, None, symmetric=False)), UNALIGNED),
        "fp8 blocks": (compressed({"type": "float", "strategy": "block", "block_structure": [16, 32]}), UNALIGNED),
        "nf4": (write_nf4, SIZES),
        "nf4 single": (partial(write_nf4, double=False, dtype=torch.float16, storage=torch.float32), SIZES),
        "nf4 unaligned": (partial(write_nf4, dtype=torch.float32), UNALIGNED),
        "nf4 blocks of 128": (partial(write_nf4, blocksize=128, skip=["model.layers.1.self_attn"]), SIZES),
        "nf4 stacked": (write_nf4, UNALIGNED | STACKED),
    }


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_has_its_quantizers_values_and_trains(model, command, tmp_path, case):
    write, sizes = CASES[case]
    expected = write(model("qwen3_moe", **sizes), folder := tmp_path / "model")
    weights = stored_weights(folder)
    found = {name: weight.read().to(expected[name].dtype) for name, weight in weights.items()}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    make_engine(folder, tuning="full").export(tmp_path / "plain")
    assert_trains_as_dequantized(folder, tmp_path / "plain", command, tmp_path)


@pytest.mark.skipif(IS_OLD, reason="it does not use compressed-tensors")
def test_nf4_that_transformers_saved_is_held_in_4_bits_and_scores_alike(model, tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    source = model("llama", hidden_size=64, intermediate_size=96)
    reference = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    reference.save_pretrained(tmp_path)
    engine = make_engine(tmp_path)
    assert all(module.codec for name, module in decoder_of(engine).projections().items() if name != "lm_head")
    assert_same_scores(engine, reference.dequantize(torch.float32), atol=2e-4)


@pytest.mark.skipif(not os.environ.get("WRITE_FIXTURES"), reason="WRITE_FIXTURES is not set")
def test_write_fixtures(model):
    small = {"hidden_size": 32, "head_dim": 16, "mlp_only_layers": [0], "tie_word_embeddings": True}
    first, second = "model.layers.0", "model.layers.1"
    schemes = {
        "re:.*experts": integers(4, 16, symmetric=False),
        f"{first}.mlp.down_proj": "W4A16",
        f"re:{first}.mlp.(gate|up)_proj": "NVFP4",
        f"{first}.self_attn.q_proj": "FP8",
        f"{first}.self_attn.k_proj": "W8A8",
        f"{first}.self_attn.v_proj": {"type": "float", "strategy": "block", "block_structure": [12, 16]},
        f"{first}.self_attn.o_proj": "MXFP8",
        f"{second}.self_attn.q_proj": "MXFP4",
        f"{second}.self_attn.k_proj": integers(8, -1, symmetric=False),
        "Linear": "FP8_DYNAMIC",
    }
    mixed = partial(write_compressed, schemes=schemes, ignore=[f"{second}.self_attn.o_proj"])
    nf4 = partial(write_nf4, storage=torch.bfloat16, skip=[f"{second}.self_attn.o_proj"])
    fixtures = {
        "compressed": (mixed, small | {"intermediate_size": 128, "moe_intermediate_size": 16}),
        "nf4": (nf4, small | {"intermediate_size": 531, "moe_intermediate_size": 24}),
        "nf4-stacked": (partial(write_nf4, double=False), small | STACKED | {"moe_intermediate_size": 8}),
    }
    if IS_OLD:
        ordered = compressed(integers(4, 8, actorder="group"))
        fixtures = {"actorder": (ordered, small | {"intermediate_size": 32, "moe_intermediate_size": 16})}
    for name, (write, sizes) in fixtures.items():
        shutil.rmtree(folder := FIXTURES / name, ignore_errors=True)
        expected = write(model("qwen3_moe", **sizes), folder)
        (folder / DIGESTS).write_text(json.dumps(digests(expected, torch.bfloat16), indent=0) + "\n")


@pytest.mark.skipif(IS_OLD or not os.environ.get("WRITE_FIXTURES"), reason="WRITE_FIXTURES is not set")
def test_write_the_gpt2_fixture(tmp_path):
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 128, "vocab_size": 272, "initializer_range": 0.1}
    config = AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu")
    quantized.save_pretrained(folder := FIXTURES / "gpt2-nf4")
    expected = load_file(tmp_path / "model.safetensors")
    for name, weight in quantized.named_parameters():
        if hasattr(weight, "quant_state"):
            expected[name] = dequantize_4bit(weight.data, weight.quant_state).T
    (folder / DIGESTS).write_text(json.dumps(digests(expected, torch.bfloat16), indent=0) + "\n")
