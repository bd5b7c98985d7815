"""An engine with offloaded weights computes what a resident one does, bit for bit."""

import shutil
from functools import partial

import pytest
import torch
from harness.checks import assert_close, assert_identical
from harness.engines import all_samples
from harness.files import edit_json, edit_tensors
from harness.marks import slow_except
from harness.offloading import TIGHT, engine_with, settings_of, steps_on_ranks, two_steps
from harness.rows import random_examples, random_prompts
from harness.sizes import DISTINCT_FAMILIES, VARIED_FAMILIES

from graftwork import Example, Loss, launch
from graftwork.engine import MixedExample

BATCH = random_examples((6, 40, 2, 21, 33)) + random_examples((9, 5), prefix=17, seed=1)
PROMPTS = random_prompts((30, 3))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    for module in ("checkpoint.weight_source", "offload.parking"):
        monkeypatch.setattr(f"graftwork.{module}.cache_folder", lambda: tmp_path)


def everything(engine):
    samples = all_samples(engine.sample(PROMPTS, n=2, max_new_tokens=3, seed=0))
    logprobs = torch.tensor([logprob for sample in samples for logprob in sample.sampled_logprobs])
    return two_steps(engine, BATCH) | {"samples": logprobs}


@pytest.mark.parametrize("family", slow_except(DISTINCT_FAMILIES, *VARIED_FAMILIES))
def test_every_family_with_two_experts_at_a_time(model, family):
    # PyTorch rounds the last few elements of gpt-oss's activation otherwise, unless they fill a vector as real ones do.
    targets = {"lora.targets": ["*"]} if family.startswith("qwen4") else {}  # some lie after the last layer
    settings = settings_of(model(family, **{"intermediate_size": 32} if family == "gpt_oss" else {}), **targets)
    offloaded, resident = engine_with(settings, TIGHT), engine_with(settings)
    assert offloaded.fingerprint == resident.fingerprint and resident.weight_reads is None
    assert_identical(everything(offloaded), everything(resident))
    assert offloaded.weight_reads.bytes > 0


@pytest.mark.parametrize(
    ("settings", "plan"),
    [
        ({"lora.dropout": 0.2}, TIGHT),
        ({"kernels": "torch", "dtype": "bfloat16"}, TIGHT),
        ({"quantize": "nf4"}, TIGHT),
        ({"quantize": "mxfp4", "lora.experts": "shared_outer"}, {"expert_slots": 5}),
        ({"moe.experts": "loop", "lora.targets": ["attn", "mlp", "unembed"]}, {}),
        ({"lora.targets": ["unembed"]}, TIGHT),
        ({"lora.targets": ["attn"]}, TIGHT | {"streamed_layers": frozenset({0, 2, 3})}),
    ],
    ids=str,
)
def test_other_settings_on_more_layers_than_buffers(model, settings, plan):
    settings = settings_of(model("qwen3_moe", num_hidden_layers=5, moe_intermediate_size=32), **settings)
    assert_identical(everything(engine_with(settings, plan)), everything(engine_with(settings)))


def test_an_fp8_checkpoint_whose_blocks_end_inside_its_matrices(model, tmp_path):
    block = 16, 12

    def quantized(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            shape = [-(-size // unit) for size, unit in zip(tensors[name].shape, block, strict=True)]
            tensors[f"{name}_scale_inv"] = 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(len(name)))
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        return tensors

    folder = shutil.copytree(model("qwen3_moe", num_hidden_layers=3), tmp_path / "model")
    edit_tensors(folder / "model.safetensors", quantized)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    offloaded = everything(engine_with(settings_of(folder), TIGHT))
    assert_identical(offloaded, everything(engine_with(settings_of(folder))))
    assert not (tmp_path / "quantized").exists()


@pytest.mark.parametrize("settings", [{"moe.experts": "torch_mm"}, {"lora.experts": "shared_outer"}], ids=str)
def test_blocks_change_only_the_rounding_where_they_reorder_a_sum(model, settings):
    settings = settings_of(model("qwen3_moe"), **settings)
    found, expected = (everything(engine_with(settings, plan)) for plan in (TIGHT, None))
    assert_close(*({name: tensor.float() for name, tensor in part.items()} for part in (found, expected)))


@pytest.mark.parametrize(("plan", "compare"), [({}, assert_identical), (TIGHT, assert_close)])
def test_a_batch_of_several_adapters(model, plan, compare):
    results = []
    for engine in (engine_with(settings_of(model("kimi_k3")), chosen) for chosen in (plan, None)):
        engine.add_adapter("other", rank=2)
        rows = [Example(example.tokens[:-1], targets=example.tokens[1:]) for example in BATCH]
        batch = [MixedExample(row, Loss("cross_entropy"), ("default", "other")[i % 2]) for i, row in enumerate(rows)]
        logprobs = torch.cat([result.logprobs for result in engine.run_mixed_batch(batch, backward=True)])
        other = {f"other {name}": gradient for name, gradient in engine.gradients("other").items()}
        results.append(engine.gradients() | other | {"logprobs": logprobs})
    compare(*results)


@pytest.mark.parametrize("parallel", [{"dp": 2, "ep": 2}, pytest.param({"tp": 2}, marks=pytest.mark.slow)], ids=str)
def test_parallel_layouts(model, parallel):
    settings = settings_of(model("deepseek_v3", num_hidden_layers=3), parallel=parallel)
    run = partial(steps_on_ranks, batch=BATCH, prompts=PROMPTS, plans=(None, {"expert_slots": 8}, TIGHT))
    resident, *offloaded = launch(run, settings)
    fingerprint = resident.pop("model")
    for found in offloaded:
        assert found.pop("model") == fingerprint
        assert_identical(found, resident)
