"""Compares the Kimi families on every kind of layout with a single process."""

import json
import os
import re
from functools import partial

import pytest
import torch
from harness import on_ranks
from harness.checks import assert_close
from harness.engines import make_engine, randomized
from harness.marks import slow_except
from harness.rows import random_examples, write_rows
from safetensors.torch import load_file

from graftwork import Engine, launch, load_settings

LAYOUTS = {
    "tp4-splitting-quantization-groups": {"tp": 4},
    "pp4": {"pp": 4},
    "pp2-tp2-fsdp2-ep4": {"pp": 2, "tp": 2, "dp": 2, "ep": 4, "fsdp": True},
}
if os.environ.get("LAYOUTS") == "all":  # FSDP is the same code in every family, and test_gradients runs it
    LAYOUTS |= {"ep2-fsdp4": {"dp": 4, "ep": 2, "fsdp": True}, "fsdp3": {"dp": 3, "fsdp": True}}
BATCH = [*random_examples((6, 47, 2)), *random_examples((4, 2, 30), prefix=25, seed=1)]


@pytest.fixture(scope="module")
def cases(model, tmp_path_factory):
    k3, linear = model("kimi_k3"), model("kimi_linear", num_hidden_layers=4)
    adapters = tmp_path_factory.mktemp("adapters")

    def lora(folder, name, **shape):
        randomized(make_engine(folder, lora={"rank": 3, "targets": "*"} | shape)).export(adapters / name)
        return {"model": folder, "adapter": adapters / name}

    variants = [
        lora(k3, "all") | {"train.recompute": "selective", "lora.dropout": 0.1, "moe.experts": "torch_mm"},
        lora(k3, "shared", experts="shared_outer", targets="attn,mlp"),
        {"model": k3, "tuning": "full", "train.recompute": "full", "moe.aux_loss_coef": 0.5},
        {"model": linear, "tuning": "full"},
    ]
    common = {"dtype": "float32", "optim": {"name": "sgd", "lr": 0.02, "clip": 0.5}}

    def make(out, **more):
        runs = (load_settings(**common | variant | more) for variant in variants)
        return [(settings, BATCH, out / str(index)) for index, settings in enumerate(runs)]

    return make


@pytest.fixture(scope="module")
def single_process(cases, tmp_path_factory):
    runs = cases(tmp_path_factory.mktemp("alone"))
    return runs, on_ranks.steps(None, runs)


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "pp4", "tp4-splitting-quantization-groups"))
def test_a_layout_changes_no_score_gradient_norm_or_export(cases, single_process, tmp_path, layout):
    runs = cases(tmp_path, parallel=LAYOUTS[layout], **{"train.micro_batch_tokens": 70})
    results = launch(partial(on_ranks.steps, cases=runs), runs[0][0])
    for (*_, folder), found, (settings, _, expected_folder), expected in zip(
        runs, results, *single_process, strict=True
    ):
        # Later scores are checked on the layout's own export, as two steps of rounding can flip a near-tied router.
        trained = make_engine(folder) if settings.tuning == "full" else make_engine(settings.model, adapter=folder)
        later = {f"later scores {index}": row for index, row in enumerate(trained.score(BATCH))}
        assert_close(found, expected | later, tolerance=3e-4)
        exports = (load_file(next(export.glob("*.safetensors"))) for export in (folder, expected_folder))
        torch.testing.assert_close(*exports, atol=1e-5, rtol=0)


def test_bfloat16_under_fsdp_rounds_no_fp32_weight(model):
    settings = {"model": model("kimi_k3"), "dtype": "bfloat16", "tuning": "full", "train": {"micro_batch_tokens": 1}}
    measure = partial(on_ranks.scores, batch=BATCH)
    found, expected = (
        launch(measure, load_settings(**settings, parallel=dims)) for dims in ({"dp": 2, "fsdp": True}, {})
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_verify_covers_k3s_layers_and_attention_residuals(command, model, tuning):
    layout = {"parallel.dp": 2, "parallel.pp": 2, "parallel.ep": 2, "parallel.fsdp": True}
    out = command("verify", {"model": model("kimi_k3"), "tuning": tuning}, layout).out
    assert "6 layers" in out and ("mlp_res_proj.weight" if tuning == "full" else "q_a_proj.lora_B") in out


def test_in_a_large_export_each_rank_writes_the_experts_that_it_stores(model, tmp_path):
    settings = {"model": model("kimi_k3"), "dtype": "bfloat16", "tuning": "full"}
    layout = {"pp": 2, "dp": 2, "ep": 2, "fsdp": True}
    launch(
        partial(on_ranks.export_in_small_shards, folder=tmp_path / "sharded"),
        load_settings(**settings, parallel=layout),
    )
    Engine(load_settings(**settings)).export(tmp_path / "alone")
    files = {path.name: load_file(path) for path in (tmp_path / "sharded").glob("*.safetensors")}
    found = {name: tensor for tensors in files.values() for name, tensor in tensors.items()}
    torch.testing.assert_close(found, load_file(tmp_path / "alone/model.safetensors"), atol=0, rtol=0)
    weight_map = json.loads((tmp_path / "sharded/model.safetensors.index.json").read_text())["weight_map"]
    assert weight_map == {name: file for file, tensors in files.items() for name in tensors}
    halves = (
        {file for name, file in weight_map.items() if re.search(rf"experts\.[{ids}]", name)} for ids in ("0-3", "4-7")
    )
    assert set.isdisjoint(*halves)


def test_a_run_on_quantized_experts_resumes_on_dequantized_shards_of_them(command, model, tmp_path):
    recipe = {
        "model": model("kimi_k3"),
        "data.train": write_rows(tmp_path / "rows.jsonl", BATCH),
        "dtype": "float32",
    }
    recipe |= {"train.batch_size": 3, "optim.name": "sgd", "optim.lr": 0.02, "optim.schedule": "constant"}
    command("train", recipe, {"output": tmp_path / "whole"})
    command("train", recipe, {"output": tmp_path / "cut", "train.steps": 1})
    command("train", recipe, {"output": tmp_path / "cut", "resume": True, "quantize": "none", "parallel.tp": 4})
    assert_close(*(load_file(tmp_path / run / "adapter/adapter_model.safetensors") for run in ("cut", "whole")), 1e-3)
