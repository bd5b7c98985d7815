"""Compares a quantized base model with an unquantized checkpoint that has the same values."""

import json
import shutil
from functools import partial

import pytest
import torch
from harness import on_ranks
from harness.checks import assert_close
from harness.engines import all_samples, decoder_of, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.files import edit_json, edit_tensors
from harness.oracles import assert_same_scores, load_oracle
from harness.rows import random_examples, random_prompts, write_rows
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from graftwork import UserError, launch, load_settings
from graftwork.kernels.quantization import MXFP4, NF4

BATCH, EVERYWHERE = random_examples(prefix=18), {"targets": "*", "rank": 3}
SIZES = {"hidden_size": 80, "intermediate_size": 72, "moe_intermediate_size": 40, "mlp_only_layers": [0]}
BLOCK = 16, 32


def is_projection(name, tensor):
    return tensor.ndim > 1 and not any(
        part in name for part in ("embed", "lm_head", ".gate.", "router", "conv1d", "A_log")
    )


def edited(source, folder, edit, **config):
    shutil.copytree(source, folder)
    edit_tensors(
        folder / "model.safetensors", lambda tensors: dict(pair for item in tensors.items() for pair in edit(*item))
    )
    edit_json(folder / "config.json", **config)
    return folder


def rounded_copy(source, folder, quantize):
    def rounded(name, tensor):
        if is_projection(name, tensor) and quantize != "bfloat16":
            return [(name, {"nf4": NF4, "mxfp4": MXFP4}[quantize].fake_quantize(tensor))]
        is_rounded = is_projection(name, tensor) or "embed" in name or "lm_head" in name
        return [(name, tensor.bfloat16().float() if is_rounded else tensor)]

    return edited(source, folder, rounded)


def fp8_copies(source, folder, block=BLOCK):
    """Returns an FP8 checkpoint, and an unquantized one with its dequantized values."""

    def spread(scales, like):
        return torch.kron(scales, torch.ones(block))[: len(like), : like.shape[1]]

    def quantized(name, tensor, dequantized):
        if not is_projection(name, tensor):
            return [(name, tensor)]
        scales = torch.nn.functional.max_pool2d(tensor.abs()[None], block, ceil_mode=True)[0] / 448
        codes = (tensor / spread(scales, tensor)).to(torch.float8_e4m3fn)
        return (
            [(name, codes.float() * spread(scales, tensor))]
            if dequantized
            else [(name, codes), (f"{name}_scale_inv", scales)]
        )

    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    stored = edited(source, folder / "fp8", partial(quantized, dequantized=False), quantization_config=scheme)
    return stored, edited(source, folder / "plain", partial(quantized, dequantized=True))


def assert_acts_as(folder, plain, tmp_path, command, **settings):
    """Checks that `folder` gives what `plain` gives in training, in sampling and after merging."""
    engine, reference = (
        randomized(make_engine(folder, lora=EVERYWHERE, **settings)),
        randomized(make_engine(plain, lora=EVERYWHERE)),
    )
    assert_close(loss_and_gradients(engine, BATCH), loss_and_gradients(reference, BATCH))
    assert logprob_gap(reference, all_samples(engine.sample(random_prompts(), max_new_tokens=6))) < 2e-4
    engine.export(tmp_path / "adapter")
    keys = {"model": folder, "adapter": tmp_path / "adapter", "output": tmp_path / "merged", "dtype": "float32"}
    command("adapter merge", keys, {"quantize": settings.get("quantize")})
    assert_same_scores(engine, load_oracle(tmp_path / "merged"), atol=3e-4)
    return engine


@pytest.mark.parametrize("quantize", ["bfloat16", "nf4", "mxfp4"])
@pytest.mark.parametrize(
    ("family", "config", "kernel"),
    [
        ("qwen3_moe", SIZES, "streamed"),
        ("granitemoe", {"tie_word_embeddings": True, "attention_bias": True}, "torch_mm"),
        ("kimi_linear", {}, "loop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_base_quantized_on_load_acts_as_its_rounded_weights(
    command, model, tmp_path, family, config, kernel, quantize
):
    folder = model(family, **config)
    plain = rounded_copy(folder, tmp_path / "plain", quantize)
    assert_acts_as(folder, plain, tmp_path, command, quantize=quantize, moe={"experts": kernel})


@pytest.mark.parametrize("quantize", ["nf4", "mxfp4"])
def test_a_quantized_base_trains_and_samples_in_bf16(model, tmp_path, quantize):
    folder = model("llama", initializer_range=0.05)
    engine = randomized(make_engine(folder, quantize=quantize, dtype="bfloat16"))
    reference = randomized(make_engine(rounded_copy(folder, tmp_path / "plain", quantize)))
    assert_close(loss_and_gradients(engine, BATCH), loss_and_gradients(reference, BATCH), tolerance=0.1)
    assert logprob_gap(reference, all_samples(engine.sample(random_prompts(), max_new_tokens=6))) < 0.05


def test_an_adapter_remembers_its_quantized_base(command, model, tmp_path):
    randomized(make_engine(model("llama"), quantize="nf4")).export(tmp_path / "trained")
    command("adapter convert", {"model": model("llama"), "adapter": tmp_path / "trained", "output": tmp_path / "again"})
    keys = {"model": model("llama"), "adapter": tmp_path / "again"}
    assert "quantize=nf4" in command("adapter merge", keys, {"output": tmp_path / "plain"}).err
    said = command("adapter merge", keys, {"output": tmp_path / "rounded", "quantize": "nf4"}).err
    assert "quantize" not in said.partition("Run it in")[0]  # the commands from there on hold this test's name
    rows = write_rows(tmp_path / "rows.jsonl", BATCH)
    assert "quantize=nf4" in command("score", keys, {"data.eval": rows}).err


def test_a_bf16_checkpoint_stored_in_bf16_gives_the_same_bits(model, tmp_path):
    folder = edited(model("granitemoe"), tmp_path / "bf16", lambda name, tensor: [(name, tensor.bfloat16())])
    found, expected = (
        loss_and_gradients(randomized(make_engine(folder, quantize=quantize)), BATCH)
        for quantize in ("bfloat16", "none")
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(("quantize", "bits"), [("bfloat16", 16), ("nf4", 4.25), ("mxfp4", 4.25)])
def test_no_dequantized_copy_is_stored_or_saved_for_the_backward_pass(model, quantize, bits):
    engine, kept = make_engine(model("llama", hidden_size=64, intermediate_size=128), quantize=quantize), []
    assert (
        sum(weight.nbytes for name, weight in decoder_of(engine).base_parameters().items() if ".mlp." in name)
        == 6 * 64 * 128 * bits / 8
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(sorted(x.shape)) or x, lambda x: x):
        engine.forward_backward(random_examples([12]))
    assert kept and [64, 128] not in kept


@pytest.mark.parametrize("quantize", ["auto", "none"])
def test_an_fp8_checkpoint_acts_as_its_dequantized_weights(command, model, tmp_path, quantize):
    engine = assert_acts_as(*fp8_copies(model("qwen3_moe", **SIZES), tmp_path), tmp_path, command, quantize=quantize)
    assert any(name.endswith("q_proj.codes") for name in decoder_of(engine).base_parameters()) == (quantize == "auto")


def test_an_fp8_checkpoint_may_be_stored_in_nf4(command, model, tmp_path):
    stored, plain = fp8_copies(model("qwen3_moe", **SIZES), tmp_path)
    assert_acts_as(stored, rounded_copy(plain, tmp_path / "rounded", "nf4"), tmp_path, command, quantize="nf4")


def test_fp8_is_read_as_transformers_reads_it_and_full_tuning_writes_it_dequantized(model, tmp_path):
    stored, plain = fp8_copies(model("llama", intermediate_size=64), tmp_path)
    config = FineGrainedFP8Config(dequantize=True, weight_block_size=BLOCK)
    reference = AutoModelForCausalLM.from_pretrained(stored, dtype=torch.float32, quantization_config=config)
    assert_same_scores(engine := make_engine(stored, tuning="full"), reference)
    engine.export(tmp_path / "out")
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in (tmp_path / "out", plain)), atol=0, rtol=0
    )
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


@pytest.mark.parametrize(
    ("scale", "unused", "scheme"),
    [("weight_scale_inv", "activation_scale", {"weight_block_size": None}), ("weight_scale", "input_scale", {})],
    ids=["Ministral 3", "AutoFP8"],
)
def test_fp8_may_have_one_scale_for_a_matrix_and_static_activations(command, model, tmp_path, scale, unused, scheme):
    def quantized(name, tensor, dequantized):
        if not is_projection(name, tensor):
            return [(name, tensor)]
        factor, module = (tensor.abs().max() / 440).bfloat16(), name.removesuffix("weight")
        codes = (tensor / factor).to(torch.float8_e4m3fn)
        parts = [(name, codes), (module + scale, factor), (module + unused, torch.tensor(0.5))]
        return [(name, codes.float() * factor.float())] if dequantized else parts

    source = model("ministral3", intermediate_size=136)  # wider than one group of the codec
    scheme = scheme | {"quant_method": "fp8", "activation_scheme": "static"}
    stored = edited(source, tmp_path / "fp8", partial(quantized, dequantized=False), quantization_config=scheme)
    plain = edited(source, tmp_path / "plain", partial(quantized, dequantized=True))
    assert_acts_as(stored, plain, tmp_path, command)
    if scale == "weight_scale_inv":  # transformers does not read AutoFP8
        config = FineGrainedFP8Config(dequantize=True)
        reference = AutoModelForCausalLM.from_pretrained(stored, dtype=torch.float32, quantization_config=config)
        assert_same_scores(make_engine(stored), reference)


def test_fp8_experts_may_be_stacked(command, model, tmp_path):
    def quantized(name, tensor, dequantized):
        if tensor.ndim < 3:
            return [(name, tensor)]
        factors = tensor.abs().amax((1, 2), keepdim=True) / 440
        codes = (tensor / factors).to(torch.float8_e4m3fn)
        parts = [(name, codes), (f"{name}_scale_inv", factors), (f"{name}_activation_scale", factors.flatten())]
        return [(name, codes.float() * factors)] if dequantized else parts

    source, scheme = model("mixtral", save={"save_original_format": False}), {"quant_method": "fp8"}
    stored = edited(source, tmp_path / "fp8", partial(quantized, dequantized=False), quantization_config=scheme)
    assert b"down_proj_scale_inv" in (stored / "model.safetensors").read_bytes()
    assert_acts_as(stored, edited(source, tmp_path / "plain", partial(quantized, dequantized=True)), tmp_path, command)


@pytest.mark.parametrize(
    "layout", [pytest.param({"tp": 4, "ep": 2}, marks=pytest.mark.slow), {"dp": 3, "fsdp": True}], ids=str
)
def test_no_layout_changes_a_quantized_value_or_the_fingerprint(model, tmp_path, layout):
    folder = model("qwen3_moe", **SIZES)
    randomized(make_engine(folder, lora=EVERYWHERE)).export(tmp_path / "adapter")
    in_fp8 = fp8_copies(folder, tmp_path, block=(16, 48))[0]
    bases = [(folder, "nf4"), (folder, "bfloat16"), (in_fp8, "auto"), (in_fp8, "mxfp4")]

    def cases(**more):
        common = {"dtype": "float32", "adapter": tmp_path / "adapter"} | more
        return [load_settings(model=base, quantize=quantize, **common) for base, quantize in bases]

    found = launch(
        partial(on_ranks.fingerprints_and_gradients, cases=cases(parallel=layout), batch=BATCH),
        cases(parallel=layout)[0],
    )
    expected = on_ranks.fingerprints_and_gradients(None, cases(), BATCH)
    assert [result[0] for result in found] == [result[0] for result in expected] and found[0][0] == found[1][0]
    for (_, gradients), (_, wanted) in zip(found, expected, strict=True):
        assert_close(gradients, wanted)


def test_mistakes_are_named(model, tmp_path):
    stored, _ = fp8_copies(model("llama"), tmp_path)
    with pytest.raises(UserError, match="tuning=full trains it"):
        make_engine(stored, tuning="full", quantize="nf4")
    for scheme, named in (({"weight_block_size": [8, 8]}, "each 8 x 8 block"), ({}, "each 128 x 128 block")):
        edit_json(stored / "config.json", quantization_config={"quant_method": "fp8"} | scheme)
        with pytest.raises(UserError, match=named):
            make_engine(stored)


def test_quantized_experts_of_an_unaligned_width_train_on_the_grouped_kernel(model):
    folder = model("qwen3_moe", moe_intermediate_size=11)
    grouped, looped = (
        randomized(make_engine(folder, quantize="nf4", moe={"experts": kernel})) for kernel in ("torch_mm", "loop")
    )
    assert_close(loss_and_gradients(grouped, random_examples()), loss_and_gradients(looped, random_examples()))
