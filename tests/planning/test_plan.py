import json
import runpy
from functools import partial
from pathlib import Path

import pytest
from harness import kimi_k3, on_ranks
from harness.engines import decoder_of, make_engine
from harness.rows import random_examples, random_prompts
from harness.sizes import CORE_FAMILIES
from safetensors.torch import load_file

from graftwork import Example, launch, load_settings
from graftwork.planning.layout_search import WORLD_SIZES
from graftwork.planning.plan import make_plan


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return {"model": kimi_k3.save_config(tmp_path_factory.mktemp("k3"), **kimi_k3.RELEASED)}


@pytest.mark.parametrize("settings", [{}, {"tuning": "full"}, {"quantize": "nf4", "dtype": "float32"}], ids=str)
@pytest.mark.parametrize("family", [*CORE_FAMILIES, "kimi_k3"])
def test_weights_gradients_and_optimizer_state_are_an_engines(model, tmp_path, family, settings):
    folder = model(family, tie_word_embeddings=family == "llama")
    engine = make_engine(folder, **{"dtype": "bfloat16", "train.batch_size": 1} | settings)
    plan, trained = make_plan(engine.settings, row_tokens=4), engine.trainable_parameters().values()
    memory = plan.layout.stages[0].memory
    engine.forward_backward(random_examples([5]))
    assert memory.gradients == sum(weight.grad.nbytes for weight in trained)
    engine.optim_step()
    engine.save(tmp_path / "checkpoint")
    saved = load_file(tmp_path / "checkpoint/tensors.safetensors")
    moments = [tensor for name, tensor in saved.items() if name.startswith("exp_avg")]
    assert memory.weights == sum(weight.nbytes for weight in decoder_of(engine).parameters())
    assert memory.optimizer == sum(moment.nbytes for moment in moments)
    assert plan.model.config.trainable_parameters == sum(weight.numel() for weight in trained)


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        ({"tp": 2}, {"train.recompute": "full"}),
        ({"dp": 2, "ep": 2}, {"lora.targets": "*", "lora.rank": 2}),
        ({"dp": 2, "fsdp": True}, {"tuning": "full"}),
        ({"pp": 2}, {}),
        ({"cp": 2, "ep": 2}, {"train.recompute": "full", "train.micro_batch_tokens": 50}),
        pytest.param({"tp": 2, "pp": 2, "sequence": True}, {}, marks=pytest.mark.slow),
        pytest.param({"cp": 2, "tp": 2, "sequence": True, "fsdp": True}, {"tuning": "full"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_traffic_is_within_a_percent_of_what_the_ranks_send(model, layout, more):
    sizes = {"train.batch_size": 4, "train.micro_batch_tokens": 100}
    settings = load_settings(model=model("kimi_k3"), dtype="float32", parallel=layout, **sizes | more)
    batch = [Example(row) for row in random_prompts([101] * 4)]
    counted = launch(partial(on_ranks.bytes_sent, batch=batch), settings)
    stages = make_plan(settings, row_tokens=100).layout.stages
    assert [sum(stage.sent) for stage in stages] == pytest.approx(counted[:: len(counted) // len(stages)], rel=0.01)


def test_the_kv_cache_is_what_a_rollout_takes(model):
    settings = {"algorithm": "grpo", "train.batch_size": 3, "sampling": {"n": 4, "max_new_tokens": 33}}
    engine = make_engine(model("llama", eos_token_id=None), kernels="torch", **settings)  # a replay calls no hook
    caches = []
    decoder_of(engine).register_forward_pre_hook(lambda _, arguments: caches.append(arguments[1].context))
    engine.sample(random_prompts([48] * 3), keep_cache=True)
    pages = {slot // 16 for cache in caches for slot in cache.slot_mapping.tolist()}
    page_bytes = sum(tensor[:, :16].nbytes for tensors in caches[-1].layers.values() for tensor in tensors)
    memory = make_plan(engine.settings, row_tokens=48).layout.stages[0].memory
    assert memory.cache == len(pages) * page_bytes


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"kernels": "torch", "lora.dropout": 0.1, "moe.experts": "loop"}),
        ("inkling_text", {"dtype": "float32", "tuning": "full", "moe.experts": "streamed"}),
        ("qwen3_next", {"quantize": "nf4", "train.recompute": "selective", "moe.dispatcher": "all_to_all"}),
    ],
    ids=str,
)
def test_other_kernels_plan_for_a_gpu_without_one(model, family, settings):
    recipe = load_settings(model=model(family), parallel={"dp": 2, "tp": 2, "ep": 4}, **settings)
    (stage,) = make_plan(recipe, "h100", row_tokens=32).layout.stages
    assert stage.memory.activations and stage.sent.experts and stage.sent.tensor


def test_a_layout_that_does_not_fit_is_answered_with_the_smallest_that_does(command, released):
    recipe = released | {"lora.moe_rank_scaling": True, "train.batch_size": 64, "train.recompute": "full"}
    recipe |= {"offload": "none"}
    *_, verdict, overrides = command("plan --card h100", recipe).out.splitlines()
    followed = json.loads(command(f"plan --json --card 79 {overrides}", recipe).out)
    assert followed["fits"] and followed["smallest_layout"] is None
    assert verdict.startswith("It does not fit")
    assert f"on {followed['world_size']}, with {followed['peak_bytes'] / 2**30:.1f} GiB" in verdict
    fewer = WORLD_SIZES[WORLD_SIZES.index(followed["world_size"]) - 1]
    assert fewer * followed["card_bytes"] < followed["parameters"] / 2  # at four bits a weight


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "grpo"},
        {"moe.dispatcher": "hybridep", "parallel.dp": 2, "parallel.ep": 2},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_suggested_layout_suits_the_other_settings(command, released, settings):
    plan = json.loads(command("plan --json --card h200", released, settings, {"offload": "none"}).out)
    smallest = plan["smallest_layout"]
    assert plan["fits"] is False and smallest["peak_bytes"] <= plan["card_bytes"] < plan["peak_bytes"]
    layout = {f"parallel.{key}": value for key, value in smallest["mesh"].items()}
    followed = json.loads(command("plan --json --card h200", released, settings, layout).out)
    assert (followed["mesh"], followed["stages"]) == (smallest["mesh"], smallest["stages"])


def test_recurrent_states_limit_the_samples_at_once(command, released):
    """4 GiB hold nine states of 429 MiB, and one is the prompt's."""
    recipe = released | {"algorithm": "grpo", "sampling.cache_gib": 4}
    assert "64 samples per replica, 8 at a time" in command("plan --card 9999", recipe).out


def test_a_stage_caches_only_its_own_layers_and_cp_ranks_sample_apart(model):
    settings = {"model": model("kimi_k3"), "algorithm": "grpo", "sampling.max_new_tokens": 16}
    whole, split = (
        make_plan(load_settings(**settings, parallel=layout), "h100", row_tokens=16).layout
        for layout in ({"dp": 2}, {"cp": 2, "pp": 4})
    )
    assert whole.rollout.samples == split.rollout.samples == 32
    *recurrent, attention = (stage.memory.cache for stage in split.stages)
    assert len(set(recurrent)) == 1 and recurrent[0] != attention
    assert sum(recurrent) + attention == pytest.approx(whole.stages[0].memory.cache, rel=0.1)


def test_rows_are_split_only_if_they_must_be(command, tmp_path):
    """Five heads can be split neither by tp on a power of two, nor evenly by cp."""
    sizes = {"hidden_size": 640, "num_attention_heads": 5, "num_hidden_layers": 2, "intermediate_size": 8192}
    config = {"model_type": "llama", "vocab_size": 1000, "max_position_embeddings": 2**18} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    recipe = {"model": tmp_path, "offload": "none", "data.max_length": 2**16, "train.recompute": "full"}
    *_, overrides = command("plan --card 5", recipe).out.splitlines()
    followed = command(f"plan --card 5 {overrides}", recipe).out
    assert "parallel.cp=4" in overrides and "It fits" in followed
    assert "computes 16,384 tokens at once" in followed and "2 of 5 heads, which is 60% more" in followed
    short = json.loads(command("plan --json --card 2.4 --row-tokens 256", recipe, {"tuning": "full"}).out)
    assert short["smallest_layout"]["mesh"]["cp"] == 1


def test_a_model_too_large_to_sample_on_one_card_is_given_stages_and_not_fsdp(command, tmp_path):
    sizes = {"hidden_size": 5120, "num_attention_heads": 5, "num_hidden_layers": 32, "intermediate_size": 8192}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1000} | sizes))
    recipe = {"model": tmp_path, "algorithm": "grpo", "offload": "none", "train.recompute": "full"}
    mesh = json.loads(command("plan --json --card 14", recipe).out)["smallest_layout"]["mesh"]
    assert (mesh["pp"], mesh["fsdp"]) == (2, False)
    sharded = json.loads(command("plan --json --card 14 parallel.dp=2 parallel.fsdp=true", recipe).out)
    assert sharded["fits"] and sharded["rollout_gathered_bytes"] >= 256 * sharded["parameters"] * 0.99


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
@pytest.mark.parametrize(
    ("card", "more"), [("h100", {}), ("22", {"quantize": "mxfp4", "lora.moe_rank_scaling": True})], ids=str
)
def test_qwen3_30b_fits_one_card_with_no_memory_setting(tmp_path, algorithm, card, more):
    """Of the cards that are sold as 24 GB, the L4 has least: 22 GiB."""
    sizes = runpy.run_path(Path(__file__).parents[2] / "benchmarks/shapes.py")["QWEN3_30B"]
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    plan = make_plan(load_settings(model=tmp_path, algorithm=algorithm, **more), card)
    assert plan.fits and plan.layout.work.micro_batch_tokens >= 1536
    assert algorithm == "sft" or plan.layout.rollout.concurrent_samples >= 8


def test_the_plan_says_when_no_layout_fits(command, released):
    assert "No layout of up to 4,096" in command("plan --card 0.5", released).out


@pytest.mark.parametrize(
    ("options", "settings", "named"),
    [
        ("--card h1000", {}, "h100, h200"),
        ("--card nan", {}, "GiB"),
        ("--card h100", {"device": "cpu"}, "device=auto"),
        ("", {"algorithm": "grpo", "sampling.cache_gib": 0.5}, "two recurrent states"),
        ("--row-tokens 5000", {}, "data.max_length"),
        ("", {"parallel.dp": 5, "parallel.ep": 5}, "896 experts"),
    ],
)
def test_mistakes_are_named(command, released, options, settings, named):
    assert named in command(f"plan {options}", released, settings, expect=2).err
