"""Every shipped recipe loads and plans at its model's released sizes, and the large ones run on a tiny model."""

import json
import re
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from harness import kimi_k3
from harness.engines import make_engine
from harness.kimi_tokenizer import save_kimi_tokenizer
from harness.marks import slow_except
from harness.models import CHATML, auto_class, with_tokenizer
from harness.rows import random_examples, write_rows
from harness.runs import column
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from graftwork import load_settings
from graftwork.config.reward_specs import is_reward_model, split_label
from graftwork.config.training import for_training
from graftwork.data.readers.arrow_rows import HUB_SOURCE

ROOT = Path(__file__).parent.parent
RECIPES = sorted(str(path.relative_to(ROOT / "recipes")) for path in ROOT.glob("recipes/**/*.yaml"))
K3_RECIPES, QWEN_RECIPES, FRONTIER_RECIPES, OFFLOAD_RECIPES = (
    [recipe for recipe in RECIPES if recipe.startswith(folder)]
    for folder in ("kimi_k3/hellaswag", "qwen3", "frontier", "offload")
)
K3_SMOKE = "kimi_k3/grpo_smoke.yaml"

_SIZES = "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def _config(*sizes, **more):
    return dict(zip(_SIZES.split(), sizes, strict=True)) | more


# Each model's config, and its published number of parameters.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        _config("llama", 49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True),
        134_515_008,
    ),
    "HuggingFaceTB/SmolLM2-360M-Instruct": (
        _config("llama", 49152, 960, 2560, 32, 15, 5, tie_word_embeddings=True),
        361_821_120,
    ),
    "Qwen/Qwen3-8B": (_config("qwen3", 151936, 4096, 12288, 36, 32, 8), 8_190_735_360),
    "Qwen/Qwen3-30B-A3B": (_config("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, head_dim=128), 30_532_122_624),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": (
        _config("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, head_dim=128, max_position_embeddings=262144),
        30_532_122_624,
    ),
    "Qwen/Qwen3-235B-A22B-FP8": (
        _config("qwen3_moe", 151936, 4096, 12288, 94, 64, 4, head_dim=128, moe_intermediate_size=1536)
        | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
        235_093_634_560,
    ),
    "moonshotai/Kimi-K3": (kimi_k3.config(**kimi_k3.RELEASED), 2_779_484_476_000),
    "runs/kimi-k3-four-layers": (kimi_k3.config(**kimi_k3.RELEASED | {"num_hidden_layers": 4}), 93_993_894_688),
}
# Where a model differs from the defaults of its config in transformers, which is then the judge of its size.
_INT4 = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
_K2 = {"vocab_size": 163840, "n_routed_experts": 384, "num_attention_heads": 64, "num_key_value_heads": 64}
_K2 |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "quantization_config": _INT4}
FRONTIER = {
    "openai/gpt-oss-20b": (
        "gpt_oss",
        {"num_hidden_layers": 24, "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    ),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": ("qwen3_next", {}),
    "Qwen/Qwen3.5-9B": ("qwen3_5", {}),
    "Qwen/Qwen3.5-35B-A3B": ("qwen3_5_moe", {}),
    "deepseek-ai/DeepSeek-V3": (
        "deepseek_v3",
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    ),
    "moonshotai/Kimi-K2.5": ("kimi_k25", {"text_config": _K2, "tie_word_embeddings": False}),
    "zai-org/GLM-4.5-Air": ("glm4_moe", {"head_dim": 128, "attention_bias": True}),
    "zai-org/GLM-5": ("glm_moe_dsa", {}),
    "thinkingmachines/Inkling": ("inkling_mm_model", {"text_config": {"dense_mlp_idx": 2}}),
}


@cache
def released(name):
    if name in MODELS:
        return MODELS[name]
    config = AutoConfig.for_model(FRONTIER[name][0], **FRONTIER[name][1])
    with torch.device("meta"):
        built = auto_class(config.model_type).from_config(config)
    text = (tensor for key, tensor in built.state_dict().items() if not re.search("visual|tower|projector", key))
    return json.loads(config.to_json_string(use_diff=False)), sum(tensor.numel() for tensor in text)


@pytest.fixture
def planned(command, chat_model, tmp_path):
    def local_reward(spec):
        """A reward model on the hub gives way to the config of DistilBERT, which is that of the recipes' only one."""
        if not is_reward_model(spec):
            return spec
        config = AutoConfig.for_model("distilbert", id2label={0: "NEGATIVE", 1: "POSITIVE"})
        config.save_pretrained(judge := tmp_path / "judge")
        AutoTokenizer.from_pretrained(chat_model).save_pretrained(judge)
        return f"{judge}:{split_label(spec)[1]}"

    def plan(recipe, card="h100"):
        settings, teacher = load_settings(ROOT / "recipes" / recipe), None
        (tmp_path / "config.json").write_text(json.dumps(released(settings.model)[0]))
        if settings.distill.teacher:
            (teacher := tmp_path / "teacher").mkdir()
            (teacher / "config.json").write_text(json.dumps(released(settings.distill.teacher)[0]))
        local = {"model": tmp_path, "distill.teacher": teacher}
        if any(map(is_reward_model, settings.rl.reward)):
            local["rl.reward"] = list(map(local_reward, settings.rl.reward))
        return json.loads(command(f"plan --json --card {card} {ROOT}/recipes/{recipe}", local).out)

    return plan


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_loads_names_its_data_and_fits_its_cards(planned, recipe):
    settings = for_training(load_settings(ROOT / "recipes" / recipe))
    for source in filter(None, (settings.data.train, settings.data.eval)):
        assert HUB_SOURCE.fullmatch(source) if "@" in source else (ROOT / source).is_file()
    plan = planned(recipe, "gb200" if "full" in recipe else 15 if "16gb" in recipe else "h100")
    assert bool(plan["offload"]) == recipe.startswith("offload")
    assert plan["fits"] and plan["parameters"] == released(settings.model)[1]


@pytest.mark.parametrize(
    ("recipe", "ranks", "trained"),
    [
        pytest.param(K3_RECIPES[0], 256, 2_779_484_476_000 - 82_432, marks=pytest.mark.slow),
        (K3_RECIPES[1], 128, 3_242_892_288),
    ],
)
def test_a_rank_of_each_k3_stage_builds_with_the_planned_bytes(planned, tmp_path, recipe, ranks, trained):
    plan = planned(recipe, "gb200")
    assert (plan["world_size"], plan["trainable_parameters"], plan["experts_per_rank"]) == (ranks, trained, 28)
    script = [sys.executable, ROOT / "tests/harness/meta_ranks.py", ROOT / "recipes" / recipe, tmp_path]
    built = json.loads(subprocess.run(script, stdout=subprocess.PIPE, check=True).stdout)
    assert built == [[stage["layers"], stage["memory_bytes"]["weights"]] for stage in plan["stages"]]


@pytest.mark.parametrize("recipe", slow_except(K3_RECIPES, "kimi_k3/hellaswag_lora.yaml"))
def test_a_k3_recipe_runs_on_four_ranks(command, tmp_path, recipe):
    tokens = save_kimi_tokenizer(folder := tmp_path / "model").config
    kimi_k3.save_model(folder, num_experts=32, num_experts_per_token=16, **tokens)
    endings = ["sits down.", "opens the door.", "flies off.", "reads a book."]
    rows = [{"ctx": f"Person {row} walks in and ", "endings": endings, "label": str(row % 4)} for row in range(20)]
    data = {
        f"data.{key}": write_rows(tmp_path / f"{key}.jsonl", split)
        for key, split in (("train", rows[:16]), ("eval", rows[16:]))
    }
    sizes = {"parallel.pp": 2, "parallel.dp": 2, "parallel.ep": 2, "train.steps": 2, "train.batch_size": 8}
    out = tmp_path / "out"
    command(
        f"train {ROOT}/recipes/{recipe}", data, sizes, {"model": folder, "moe.dispatcher": "all_to_all", "output": out}
    )
    assert column(out, "step") == [1, 2] and column(out, "eval_loss")[1] > 0
    if "full" in recipe:
        before, after = (load_file(path / "model.safetensors") for path in (folder, out / "model"))
        assert after.keys() == {name.removesuffix("_packed") for name in before if not name.endswith("_scale")}
        assert not after[name := f"{kimi_k3.TRUNK}.layers.0.self_attn.A_log"].equal(before[name])
        assert command("generate", {"model": out / "model", "prompt": "Hi", "sampling.max_new_tokens": 3}).out
        return
    adapter = load_file(out / "adapter/adapter_model.safetensors")
    for name in (
        f"{layer}.block_sparse_moe.experts.{expert}.w{leaf}"
        for layer in (1, 2, 3)
        for expert in range(32)
        for leaf in "123"
    ):
        a, b = (adapter[f"base_model.model.{kimi_k3.TRUNK}.layers.{name}.lora_{side}.weight"] for side in "AB")
        assert len(a) == b.shape[1] == 2
    assert len(adapter["base_model.model.language_model.lm_head.lora_A.weight"]) == 32
    assert column(out, "eval_loss")[1] < column(out, "initial_eval_loss")[0]


@pytest.fixture
def four_layers(monkeypatch):
    """The script that writes the smoke run's model."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda *arguments: runpy.run_path(ROOT / "benchmarks/k3_four_layers.py")["main"](list(map(str, arguments)))


def test_k3_cut_to_four_layers_computes_what_the_first_four_do(four_layers, tmp_path):
    kinds = {"num_heads": 4, "head_dim": 6, "kda_layers": [1, 2, 3, 5], "full_attn_layers": [4, 6]}
    whole = kimi_k3.save_model(tmp_path / "whole", num_hidden_layers=6, linear_attn_config=kinds)
    # As released, a layer has a shard of its own. Here two more share one with the embedding and the head.
    tensors = load_file(whole / "model.safetensors")
    (whole / "model.safetensors").unlink()
    shard_of = {name: f"{''.join(re.findall(r'layers[.]([0-24])[.]', name)) or 'rest'}.safetensors" for name in tensors}
    for shard in set(shard_of.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}, whole / shard)
    (whole / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))

    four_layers(cut := tmp_path / "cut", "--model", whole)
    linked = {path.stem: path.is_symlink() for path in cut.glob("*.safetensors")}
    assert linked == {"0": True, "1": True, "2": True, "rest": False}
    expected = kimi_k3.save_model(tmp_path / "expected")  # it draws its tensors in order, so it has the same four
    scores = (make_engine(folder).score(random_examples([20])) for folder in (cut, expected))
    torch.testing.assert_close(*scores, atol=0, rtol=0)
    with pytest.raises(SystemExit, match="is not empty"):
        four_layers(cut, "--random")


@pytest.mark.slow
def test_the_k3_smoke_run_samples_what_it_trains_on_eight_ranks(command, four_layers, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    four_layers(folder := tmp_path / "model", "--random")
    common = {"model": folder, "device": "cpu", "dtype": "float32"}
    one_rank = {f"parallel.{kind}": 1 for kind in ("pp", "dp", "cp", "ep")}
    command(f"train recipes/{K3_SMOKE}", common, {"output": (many := tmp_path / "many")})
    command(f"train recipes/{K3_SMOKE}", common, one_rank, {"train.steps": 1, "output": (one := tmp_path / "one")})
    assert column(many, "step") == [1, 2, 3] and max(column(many, "logprob_gap")) < 1e-4
    # Later steps part from one process's, since Adam magnifies rounding until it flips a near-tied router.
    for metric in ("reward", "grad_norm"):
        assert column(many, metric)[0] == pytest.approx(column(one, metric)[0], rel=1e-4)
    found = load_file(many / "adapter/adapter_model.safetensors")
    assert all(tensor.any() for name, tensor in found.items() if "lora_B" in name and ".experts." not in name)
    assert any(tensor.any() for name, tensor in found.items() if "lora_B" in name and ".experts." in name)


@pytest.mark.slow
def test_the_full_k3_grpo_recipe_trains_a_tiny_model(command, four_layers, tmp_path):
    four_layers(folder := tmp_path / "model", "--random")
    rows = [{"prompt": f"What is {row} less {row - 1}?", "solution": "1"} for row in range(6)]
    sizes = {"parallel.pp": 2, "parallel.dp": 1, "parallel.ep": 2, "train.steps": 1, "train.batch_size": 4}
    sizes |= {"sampling.max_new_tokens": 8, "data.holdout": 2, "data.train": write_rows(tmp_path / "rows.jsonl", rows)}
    command(f"train {ROOT}/recipes/kimi_k3/math_grpo.yaml", sizes, {"model": folder, "output": tmp_path / "out"})
    assert column(tmp_path / "out", "step") == [1] and column(tmp_path / "out", "length")[0] > 1


@pytest.mark.parametrize("recipe", slow_except(QWEN_RECIPES, "qwen3/30b_a3b_gspo.yaml"))
def test_a_qwen_recipe_runs_on_four_ranks(command, model, tmp_path, recipe):
    template = "{{ '' if enable_thinking }}" + CHATML
    folder = with_tokenizer(model("qwen3_moe" if "a3b" in recipe else "qwen3"), tmp_path / "model", template)
    rows = [{"question": f"What is {row} less {row - 1}?", "answer": "It is one.\n#### 1"} for row in range(10)]
    data = {
        f"data.{key}": write_rows(tmp_path / f"{key}.jsonl", split)
        for key, split in (("train", rows[:8]), ("eval", rows[8:]))
    }
    sizes = {"train.batch_size": 4} | ({"train.steps": 2, "sampling.max_new_tokens": 20} if "gspo" in recipe else {})
    if "128k" in recipe:
        sizes |= {"parallel.cp": 4, "parallel.ep": 4, "data.max_length": 128}
    command(f"train {ROOT}/recipes/{recipe}", data, sizes, {"model": folder, "output": tmp_path / "out"})
    assert any(
        tensor.any()
        for name, tensor in load_file(tmp_path / "out/adapter/adapter_model.safetensors").items()
        if "lora_B" in name
    )


@pytest.mark.parametrize("recipe", FRONTIER_RECIPES)
def test_a_frontier_recipe_trains_a_tiny_model_of_its_family(command, model, tmp_path, recipe):
    template, family = (
        "{{ '' if enable_thinking }}" + CHATML,
        FRONTIER[load_settings(ROOT / "recipes" / recipe).model][0],
    )
    folder = with_tokenizer(model(family), tmp_path / "model", template)
    data = write_rows(
        tmp_path / "rows.jsonl", [{"question": f"Half of {2 * row}?", "answer": f"#### {row}"} for row in range(8)]
    )
    sizes = {"train.batch_size": 4, "parallel.dp": 1, "parallel.ep": 1, "parallel.pp": 1}
    command(
        f"train {ROOT}/recipes/{recipe}",
        sizes,
        {"model": folder, "data.train": data, "data.eval": data, "output": (out := tmp_path / "out")},
    )
    assert column(out, "eval_loss")[-1] < column(out, "initial_eval_loss")[0]
    assert command(
        "generate", {"model": folder, "adapter": out / "adapter", "prompt": "Hi", "sampling.max_new_tokens": 3}
    ).out


@pytest.mark.parametrize("recipe", OFFLOAD_RECIPES)
def test_an_offloading_recipe_trains_a_tiny_model_of_its_family(command, model, tmp_path, recipe):
    folder, out = tmp_path / "model", tmp_path / "out"
    sizes = {"train.batch_size": 4, "offload": "disk"}  # a tiny model fits, so `auto` would not offload it
    if "k3" in recipe:
        kimi_k3.save_model(folder, **save_kimi_tokenizer(folder).config)
        endings = ["sits down.", "opens the door.", "flies off.", "reads a book."]
        rows = [{"ctx": f"Person {row} walks in and ", "endings": endings, "label": str(row)} for row in range(4)]
        sizes |= {"parallel.tp": 2, "parallel.ep": 2, "train.steps": 1}
    else:
        with_tokenizer(model("qwen3_moe"), folder, "{{ '' if enable_thinking }}" + CHATML)
        rows = [{"question": f"Half of {2 * row}?", "answer": f"#### {row}"} for row in range(8)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    paths = {"model": folder, "data.train": data, "data.eval": data, "output": out}
    command(f"train {ROOT}/recipes/{recipe}", sizes, paths)
    assert column(out, "weights_read_gib")[0] > 0
    assert column(out, "eval_loss")[-1] < column(out, "initial_eval_loss")[0]
