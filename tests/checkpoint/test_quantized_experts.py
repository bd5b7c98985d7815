"""Compares gpt-oss's MXFP4 experts and Kimi K2.5's INT4 experts with the same weights stored dequantized."""

import json
import shutil
from functools import partial

import pytest
import torch
from harness import on_ranks
from harness.checks import assert_close, assert_identical
from harness.engines import all_samples, decoder_of, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.files import edit_json, edit_tensors
from harness.offloading import TIGHT, engine_with, settings_of
from harness.oracles import assert_same_scores, load_oracle
from harness.rows import random_examples, random_prompts
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import graftwork
from graftwork import UserError, load_settings

SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 96}
CONFIGS = {
    "gpt_oss": {"quant_method": "mxfp4"},
    "kimi_k25": {"quant_method": "compressed-tensors", "format": "pack-quantized"},
}


def random(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def as_mxfp4(name, stack):
    experts, inputs, outputs = stack.shape
    blocks = random(0, 256, experts, outputs, inputs // 32, 16).to(torch.uint8)
    scales = random(120, 123, *blocks.shape[:3]).to(torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()


def as_int4(name, matrix):
    values = random(-8, 8, *matrix.shape).roll(len(name) + int(name.split(".")[-3]))
    scales = (random(1, 9, len(matrix), matrix.shape[1] // 32) / 256).bfloat16()
    words = ((values + 8).view(len(matrix), -1, 8) << 4 * torch.arange(8)).sum(2).int()
    packed = {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": torch.tensor(matrix.shape)}
    return packed, values * scales.float().repeat_interleave(32, dim=1)


@pytest.fixture(params=CONFIGS)
def checkpoints(request, model, tmp_path):
    """The folders of a quantized checkpoint and of its dequantized copy."""
    source, packed, plain = model(request.param, **SIZES), {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        is_expert = ".experts." in name and not name.endswith("_bias")
        quantize = as_mxfp4 if tensor.ndim == 3 else as_int4
        stored, plain[name] = quantize(name, tensor) if is_expert else ({name: tensor}, tensor)
        packed |= stored
    folders = [shutil.copytree(source, tmp_path / name) for name in ("packed", "plain")]
    for folder, tensors in zip(folders, (packed, plain), strict=True):
        edit_tensors(folder / "model.safetensors", lambda _, tensors=tensors: tensors)
    edit_json(folders[0] / "config.json", quantization_config=CONFIGS[request.param])
    return folders


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_experts_stay_quantized_through_training_sampling_and_merging(checkpoints, command, tmp_path, kernels):
    engine, reference = (randomized(make_engine(folder, kernels=kernels)) for folder in checkpoints)
    assert all(module.codec for name, module in decoder_of(engine).projections().items() if ".experts." in name)
    assert_close(loss_and_gradients(engine, random_examples()), loss_and_gradients(reference, random_examples()))
    assert logprob_gap(reference, all_samples(engine.sample(random_prompts(), max_new_tokens=4))) < 1e-4

    engine.export(adapter := tmp_path / "adapter")
    assert_same_scores(engine, load_oracle(checkpoints[1], adapter), atol=2e-4)
    command(
        "adapter merge",
        {"model": checkpoints[0], "adapter": adapter, "output": tmp_path / "merged", "dtype": "float32"},
    )
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert_same_scores(engine, load_oracle(tmp_path / "merged"), atol=2e-4)


def test_offloaded_experts_are_read_as_they_lie(checkpoints):
    resident, offloaded = (engine_with(settings_of(checkpoints[0]), plan) for plan in (None, TIGHT))
    assert offloaded.fingerprint == resident.fingerprint
    assert_identical(*(loss_and_gradients(engine, random_examples()) for engine in (offloaded, resident)))


def test_full_tuning_exports_dequantized_experts(checkpoints, tmp_path):
    make_engine(checkpoints[0], tuning="full").export(tmp_path / "out")
    written, plain = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", checkpoints[1]))
    torch.testing.assert_close(written, plain, atol=0, rtol=0)


def test_tensor_parallel_shards_that_split_a_quantization_group_change_nothing(checkpoints):
    cases = [load_settings(model=checkpoints[0], dtype="float32", parallel={"tp": tp}) for tp in (1, 2)]
    (single,), (sharded,) = (
        graftwork.launch(
            partial(on_ranks.fingerprints_and_gradients, cases=[settings], batch=random_examples()), settings
        )
        for settings in cases
    )
    assert sharded[0] == single[0]
    assert_close(*({name: grad for name, grad in run[1].items() if "lora_B" in name} for run in (sharded, single)))


def test_scales_of_another_size_are_refused(checkpoints):
    def truncate_scales(tensors):
        return tensors | {name: tensors[name][..., :1] for name in tensors if name.endswith(("_scale", "_scales"))}

    edit_tensors(checkpoints[0] / "model.safetensors", truncate_scales)
    with pytest.raises(UserError, match=r"is not (mxfp4|int4) with a scale for each"):
        make_engine(checkpoints[0])


@pytest.mark.parametrize("family", ["gpt_oss", "inkling_mm_model"])
def test_a_base_quantized_on_load_merges_as_it_trained(model, command, tmp_path, family):
    folder, settings = model(family, **SIZES), {"quantize": "nf4", "dtype": "float32"}
    engine = randomized(make_engine(folder, **settings))
    engine.export(tmp_path / "adapter")
    command(
        "adapter merge", {"model": folder, "adapter": tmp_path / "adapter", "output": tmp_path / "merged"}, settings
    )
    assert_same_scores(engine, load_oracle(tmp_path / "merged"), atol=2e-4)
