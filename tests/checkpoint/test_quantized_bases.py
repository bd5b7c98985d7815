"""Checkpoints that bitsandbytes and compressed-tensors wrote, and the refusal of other quantizations."""

import json
import logging
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import on_ranks
from harness.checks import assert_close, assert_identical
from harness.engines import decoder_of, loss_and_gradients, make_engine, randomized
from harness.files import edit_json, edit_tensors
from harness.offloading import TIGHT, engine_with, settings_of
from harness.oracles import assert_same_scores
from harness.quantized_fixtures import DIGESTS, FIXTURES, assert_trains_as_dequantized, digests, stored_weights
from harness.rows import random_examples
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from graftwork import UserError, launch, load_settings
from graftwork.planning.plan import make_plan

# The formats that each checkpoint's projections are held in, and those that are not quantized in memory.
HELD = {
    "compressed": ({"int4", "int8", "fp8", "nvfp4", "mxfp4"}, ["1.self_attn.o_proj"]),
    "nf4": ({"bnb-nf4"}, ["0.mlp.down_proj", "1.self_attn.o_proj"]),
    "nf4-stacked": ({"bnb-nf4"}, ["0.mlp.down_proj"]),
    "actorder": (set(), None),
}


@pytest.mark.parametrize("name", HELD)
def test_a_checkpoint_has_its_quantizers_values_and_stays_quantized(command, tmp_path, caplog, name):
    folder, (formats, dense) = FIXTURES / name, HELD[name]
    with caplog.at_level(logging.INFO, "graftwork"):
        make_engine(folder, tuning="full").export(plain := tmp_path / "plain")
    assert caplog.text.count("No kernel reads") == (name != "compressed")
    assert caplog.text.count("Only the weights are quantized") == (name == "compressed")
    assert digests(load_file(plain / "model.safetensors"), torch.bfloat16) == json.loads((folder / DIGESTS).read_text())

    engine = assert_trains_as_dequantized(folder, plain, command, tmp_path)
    codecs = {key: module.codec for key, module in decoder_of(engine).projections().items() if key.endswith("_proj")}
    assert {codec.name for codec in codecs.values() if codec} == formats
    assert not dense or [key.removeprefix("model.layers.") for key in codecs if not codecs[key]] == dense


@pytest.mark.parametrize("name", HELD)
def test_any_block_can_be_read(name):
    for weight in stored_weights(FIXTURES / name).values():
        if len(weight.shape) > 1:
            matrix, whole = (weight.at(1), weight.read()[1]) if len(weight.shape) == 3 else (weight, weight.read())
            for index in ((slice(3, 4), slice(1, 6)), tuple(slice(size // 2 + 1, size) for size in whole.shape)):
                assert torch.equal(matrix.read(index), whole[index])


@pytest.mark.parametrize("name", ["compressed", "nf4"])
def test_offloading_and_the_plain_kernels_change_nothing(name):
    resident, offloaded = (engine_with(settings_of(FIXTURES / name), plan) for plan in (None, TIGHT))
    plain = engine_with(settings_of(FIXTURES / name, kernels="torch"))
    found = [loss_and_gradients(engine, random_examples()) for engine in (resident, offloaded, plain)]
    assert offloaded.fingerprint == resident.fingerprint
    assert_identical(found[1], found[0])
    assert_close(found[2], found[0])


def test_sharding_changes_no_value_and_no_fingerprint(tmp_path):
    def settings(name, **parallel):
        return load_settings(model=FIXTURES / name, adapter=tmp_path / name, dtype="float32", parallel=parallel)

    names, batch = ("compressed", "nf4"), random_examples()
    for name in names:
        randomized(make_engine(FIXTURES / name)).export(tmp_path / name)
    sharded = [settings(name, **layout) for layout in ({"tp": 2}, {"dp": 2, "fsdp": True}) for name in names]
    found = launch(partial(on_ranks.fingerprints_and_gradients, cases=sharded, batch=batch), sharded[0])
    expected = on_ranks.fingerprints_and_gradients(None, list(map(settings, names)), batch)
    for (fingerprint, gradients), wanted in zip(found, 2 * expected, strict=True):
        assert fingerprint == wanted[0]
        assert_close(gradients, wanted[1])


def test_a_merge_that_touches_no_quantized_weight_casts_no_codes(command, tmp_path):
    folder = FIXTURES / "nf4"
    engine = randomized(make_engine(folder, lora={"targets": ["model.layers.1.self_attn.o_proj"]}))
    engine.export(tmp_path / "adapter")
    keys = {"model": folder, "adapter": tmp_path / "adapter", "output": tmp_path / "merged", "dtype": "float32"}
    command("adapter merge", keys)
    scores = (each.score(random_examples()) for each in (make_engine(tmp_path / "merged"), engine))
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)
    assert any(name.endswith(".absmax") for name in load_file(tmp_path / "merged/model.safetensors"))


def planned_bytes(folder):
    return make_plan(load_settings(model=folder, dtype="float32"), row_tokens=4).layout.stages[0].memory.weights


@pytest.mark.parametrize("name", ["compressed", "actorder", "nf4"])
def test_plan_counts_the_weights_from_the_config_alone(tmp_path, name):
    edit_json(shutil.copyfile(FIXTURES / name / "config.json", tmp_path / "config.json"), transformers_version="4.57.1")
    assert planned_bytes(tmp_path) == sum(part.nbytes for part in decoder_of(make_engine(FIXTURES / name)).parameters())


def test_plan_counts_the_layers_and_experts_that_bitsandbytes_skipped(model, tmp_path):
    def planned(skipped, version):
        sizes = {"hidden_size": 64, "moe_intermediate_size": 128, "num_hidden_layers": 6}
        quantization = NF4_CONFIG | {"llm_int8_skip_modules": skipped}
        config = json.loads((model("qwen3_moe") / "config.json").read_text()) | sizes
        config |= {"quantization_config": quantization, "transformers_version": version}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return planned_bytes(tmp_path)

    quantized, per_layer = planned([], "4.57.1"), 4 * 3 * 64 * 128 * (32 - 4.5) / 8
    assert planned(["model.layers.1.mlp", "model.layers.4.mlp"], "4.57.1") == quantized + 2 * per_layer
    assert planned([], "5.0.0") == quantized + 6 * per_layer


@pytest.mark.parametrize("name", ["compressed", "gpt2-nf4"])
def test_the_wrapped_backend_reads_them_too(tmp_path, name):
    """GPT-2 has its weights as [in, out], and bitsandbytes quantizes their transposes."""
    folder = FIXTURES / name
    make_engine(folder, backend="transformers", tuning="full").export(tmp_path / "plain")
    plain, engine = load_file(tmp_path / "plain/model.safetensors"), make_engine(folder, backend="transformers")
    assert digests(plain, torch.bfloat16) == json.loads((folder / DIGESTS).read_text())
    assert any(module.codec for module in decoder_of(engine).projections().values())
    assert_same_scores(engine, AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32))


def with_weights(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}


NF4_CONFIG = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
ROTATED = {"config_groups": {"u": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        ({"load_in_8bit": True}, "bitsandbytes int8"),
        (NF4_CONFIG | {"bnb_4bit_quant_type": "fp4"}, "bitsandbytes fp4"),
        (with_weights(num_bits=3), "num_bits is 3"),
        (with_weights(num_bits=4, type="float", group_size=64), "neither MXFP4 nor NVFP4"),
        (with_weights() | {"format": "marlin-24"}, "marlin-24"),
        (with_weights() | {"format": "dense"}, "save_compressed"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (with_weights() | {"transform_config": ROTATED}, "rotates activations"),
        (with_weights() | {"ignore": ["re:("]}, "not a regular expression"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_quantizations_are_refused_from_the_config_alone(tmp_path, config, named):
    shutil.copy(FIXTURES / "nf4/config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(UserError, match=f"{named}.*Give the unquantized model.*quantize=nf4") as refusal:
        make_engine(tmp_path)
    assert "backend=transformers" not in str(refusal.value)


def test_merging_into_another_quantization_is_refused_from_the_config_alone(model, command, tmp_path):
    make_engine(model("llama")).export(tmp_path / "trained")
    adapter = shutil.copytree(tmp_path / "trained", tmp_path / "adapter", ignore=shutil.ignore_patterns("graftwork_*"))
    edit_tensors(adapter / "adapter_model.safetensors", dict)  # without its base's fingerprint, as PEFT writes it
    edit_json(Path(shutil.copy(model("llama") / "config.json", tmp_path)), quantization_config={"quant_method": "gptq"})
    error = command("adapter merge", {"model": tmp_path, "adapter": adapter, "output": tmp_path / "out"}, expect=2).err
    assert "gptq" in error and "unquantized" in error


def test_gguf_and_modelopt_are_refused(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").touch()
    for source in (tmp_path / "model-Q4_K_M.gguf", tmp_path):
        with pytest.raises(UserError, match=r"GGUF.*quantize=nf4"):
            make_engine(source)
    edit_json(shutil.copyfile(FIXTURES / "nf4/config.json", tmp_path / "config.json"), ["quantization_config"])
    with pytest.raises(UserError, match=r"GGUF.*quantize=nf4"):
        make_engine(tmp_path)
    for name in ("model.safetensors", "hf_quant_config.json"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"ModelOpt.*quantize=nf4"):
        make_engine(tmp_path)


@pytest.mark.parametrize(
    ("name", "suffix", "edit", "named"),
    [
        ("nf4", ".nested_absmax", None, "has no nested_absmax"),
        ("nf4", ".absmax", lambda tensor: tensor[1:], "absmax is not"),
        ("nf4", "__nf4", lambda tensor: tensor[1:], "quant_state"),
        ("compressed", "_zero_point", None, "a scale and a zero point"),
        ("compressed", "weight_global_scale", None, "is not nvfp4"),
        ("actorder", "_g_idx", lambda tensor: tensor + 1, "group that has no scale"),
    ],
)
def test_a_missing_or_wrong_part_is_named(tmp_path, name, suffix, edit, named):
    def damage(tensors):
        others = {key: tensor for key, tensor in tensors.items() if not key.endswith(suffix)}
        return others | {key: edit(tensors[key]) for key in tensors.keys() - others.keys() if edit}

    edit_tensors(shutil.copytree(FIXTURES / name, tmp_path / "model") / "model.safetensors", damage)
    with pytest.raises(UserError, match=named):
        make_engine(tmp_path / "model")
