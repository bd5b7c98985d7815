"""The features that every family supports. docs/families.md lists these checks."""

import json
import shutil
from functools import partial

import pytest
import torch
from harness import on_ranks
from harness.checks import assert_close
from harness.engines import all_samples, decoder_of, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.files import edit_tensors
from harness.marks import slow_except
from harness.oracles import assert_same_scores, completion_logprobs, load_oracle, mean_loss, save_peft_adapter
from harness.rows import random_examples, random_prompts, write_rows
from harness.runs import column
from harness.sizes import DENSE_FAMILIES, DISTINCT_FAMILIES, FRONTIER_FAMILIES, GEMMA4_MOE, VARIED_FAMILIES
from safetensors.torch import load_file

import graftwork
from graftwork import Example, UserError, load_settings
from graftwork.models.registry import FAMILIES

IN_TRANSFORMERS = [family for family in FAMILIES if family != "kimi_k3"]  # test_kimi_k3.py has its own oracle
# A linear attention head's output can be near zero, where its norm magnifies rounding.
STABLE_NORM = {"rms_norm_eps": 0.01}
VARIANTS = [
    *((family, {}) for family in IN_TRANSFORMERS),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "rms_norm_eps": 0.01}),
    ("llama", {"tie_word_embeddings": True, "num_key_value_heads": None, "hidden_act": "gelu"}),
    ("llama", {"hidden_act": "gelu_pytorch_tanh", "pad_token_id": int(random_examples()[1].tokens[3])}),
    ("mistral", {"sliding_window": 5, "head_dim": 10}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    ("qwen2", {"use_sliding_window": False, "sliding_window": 7, "max_window_layers": 0}),
    (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
    ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "hidden_act": "relu"}),
    ("granitemoe", {"attention_bias": True, "tie_word_embeddings": True}),
    ("kimi_linear", {"q_lora_rank": 7, "attention_bias": True, "v_head_dim": 14}),
    ("kimi_linear", {"num_experts": 8, "n_group": 4, "topk_group": 2, "norm_topk_prob": False, "n_shared_experts": 2}),
    ("kimi_linear", {"linear_conv_kernel_dim": 2, "layer_types": ["linear_attention"] * 2, "first_k_dense_replace": 0}),
    ("gpt_oss", {"attention_bias": False, "swiglu_alpha": 1.2, "layer_types": ["full_attention", "sliding_attention"]}),
    (
        "qwen3_next",
        {"norm_topk_prob": False, "mlp_only_layers": [1], "attention_bias": True, "linear_num_key_heads": 4},
    ),
    ("qwen3_5_text", {"tie_word_embeddings": True, "partial_rotary_factor": 0.5, "linear_conv_kernel_dim": 2}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "attention_bias": True}),
    ("glm4_moe", {"attention_bias": False, "use_qk_norm": False, "partial_rotary_factor": 0.25, "n_shared_experts": 2}),
    ("inkling_text", {"n_shared_experts": 1, "dense_mlp_idx": 0, "log_scaling_n_floor": None, "conv_kernel_size": 2}),
    ("gemma2", {"tie_word_embeddings": True, "attention_bias": True, "attn_logit_softcapping": None}),
    (
        "gemma4_text",
        GEMMA4_MOE | {"hidden_size_per_layer_input": 6, "tie_word_embeddings": True, "attention_bias": True},
    ),
    (
        "phi3",
        {"original_max_position_embeddings": 39, "sliding_window": 11},
    ),  # two rows are longer, and one is that long
    ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 5, "qkv_bias": False, "mlp_only_layers": [1]}),
    ("olmoe", {"clip_qkv": None, "attention_bias": True, "norm_topk_prob": True}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 5, "no_rope_layers": [0, 1], "mlp_bias": True}),
]

every_family = pytest.mark.parametrize("family", DISTINCT_FAMILIES)
varied_families = pytest.mark.parametrize("family", slow_except(DISTINCT_FAMILIES, *VARIED_FAMILIES))


def as_in_transformers(family, name, gradient):
    if "experts." not in name or gradient.ndim + name.endswith("_bias") < 3 or "score" in name:
        return name, gradient
    if family == "gpt_oss" and "gate_up" in name:
        gradient = torch.stack(gradient.chunk(2, dim=1), dim=2).flatten(1, 2)
    return name.removesuffix(".weight"), gradient.mT if family == "gpt_oss" and gradient.ndim == 3 else gradient


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_scores_and_every_gradient_equal_transformers(model, family, config):
    folder, batch = model(family, **config), random_examples(prefix=18)
    engine, reference = make_engine(folder, tuning="full"), load_oracle(folder)
    assert_same_scores(engine, reference, batch)
    loss = mean_loss(reference, batch)
    loss.backward()
    expected = {
        name: parameter.grad.flatten() if name.endswith("A_log") else parameter.grad
        for name, parameter in reference.named_parameters()
        if parameter.grad is not None  # towers and indexers
    }
    found = dict(as_in_transformers(family, *item) for item in loss_and_gradients(engine, batch).items())
    assert_close(found, expected | {"loss": loss.detach()})


@pytest.mark.parametrize("family", ["gpt_oss", "glm_moe_dsa", "inkling_text", "qwen3_next", "gemma2", "qwen4_text"])
def test_sequences_of_several_attention_blocks_equal_transformers(model, family):
    assert_same_scores(
        make_engine(model(family)), load_oracle(model(family)), random_examples((150, 290), prefix=40), 2e-4
    )


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_a_lora_step_equals_pefts_and_the_merge_equals_both(model, command, tmp_path, family):
    folder, batch = model(family, **STABLE_NORM), random_examples(prefix=18)
    optim = {"name": "sgd", "lr": 0.01, "clip": 0}
    engine = randomized(make_engine(folder, lora={"targets": "*", "rank": 3, "export": "fused"}, optim=optim))
    engine.export(tmp_path / "before")
    reference = load_oracle(folder, tmp_path / "before")
    (loss := mean_loss(reference, batch)).backward()
    torch.optim.SGD([parameter for parameter in reference.parameters() if parameter.requires_grad], lr=0.01).step()
    assert engine.forward_backward(batch).loss == pytest.approx(loss.item(), abs=1e-5)
    engine.optim_step()
    assert_same_scores(engine, reference, batch, atol=2e-4)
    assert mean_loss(reference, batch) < loss - 0.005

    engine.export(tmp_path / "after")
    command("adapter merge", {"model": folder, "adapter": tmp_path / "after", "output": tmp_path / "merged"})
    assert_same_scores(engine, load_oracle(tmp_path / "merged"), batch, atol=2e-4)


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_full_tuning_writes_what_transformers_loads(model, tmp_path, family):
    engine = make_engine(folder := model(family), tuning="full", optim={"lr": 0.01})
    engine.forward_backward(random_examples())
    engine.optim_step()
    engine.export(tmp_path / "tuned")
    before, after = (load_file(side / "model.safetensors") for side in (folder, tmp_path / "tuned"))
    assert {name: tensor.shape for name, tensor in after.items()} == {
        name: tensor.shape for name, tensor in before.items()
    }
    assert_same_scores(engine, load_oracle(tmp_path / "tuned"), atol=2e-4)


@every_family
def test_packed_examples_do_not_leak(model, family):
    engine = make_engine(model(family), tuning="full")
    first, *others = (Example(range(start, start + length)) for start, length in ((0, 15), (50, 2), (100, 19)))
    for alone, packed in zip(others, engine.score([first, *others])[1:], strict=True):
        torch.testing.assert_close(packed, engine.score([alone])[0], atol=2e-5, rtol=0)

    engine.forward_backward([first, *others], loss=lambda logprobs, _, index: logprobs.sum() * (index > 0))
    embedding = next(
        parameter.grad for name, parameter in engine.trainable_parameters().items() if "embed_tokens" in name
    )
    assert embedding.any(1).nonzero().flatten().tolist() == [50, *range(100, 118)]


@pytest.mark.parametrize(
    "settings",
    [{"train": {"recompute": "selective"}}, {"kernels": "torch", "train": {"recompute": "full"}}],
    ids=["selective", "full_on_torch_kernels"],
)
@varied_families
def test_a_shared_prefix_gives_the_gradients_of_separate_examples(model, family, settings):
    batch, lora = random_examples(prefix=18), {"targets": "*", "rank": 3, "dropout": 0.1 * ("kernels" in settings)}
    experts = {} if family in DENSE_FAMILIES else {"moe": {"experts": "torch_mm"}}
    apart = randomized(make_engine(model(family, **STABLE_NORM), lora=lora, train={"micro_batch_tokens": 1}, **experts))
    shared = randomized(make_engine(model(family, **STABLE_NORM), lora=lora, **settings))
    assert_close(loss_and_gradients(shared, batch), loss_and_gradients(apart, batch))


@pytest.mark.parametrize("family", FAMILIES)
def test_cached_decoding_equals_the_forward_pass(model, family):
    engine = randomized(make_engine(model(family), lora={"targets": "*"}, train={"micro_batch_tokens": 32}))
    samples = all_samples(engine.sample([*random_prompts(prefix=20), [7]], seed=0, n=2, max_new_tokens=14))
    assert max(len(sample.logprobs) for sample in samples) == 14 and logprob_gap(engine, samples) < 1e-4


@pytest.mark.parametrize("family", [family for family in FRONTIER_FAMILIES if family in DISTINCT_FAMILIES])
def test_bfloat16_trains_and_samples_near_float32(model, family):
    folder = model(family, **STABLE_NORM)
    fp32, bf16 = (randomized(make_engine(folder, dtype=dtype)) for dtype in ("float32", "bfloat16"))
    batch = random_examples(prefix=18)
    assert bf16.forward_backward(batch).loss == pytest.approx(fp32.forward_backward(batch).loss, abs=0.05)
    assert bf16.optim_step() == pytest.approx(fp32.optim_step(), rel=0.25)
    samples = all_samples(bf16.sample(random_prompts(), seed=0, max_new_tokens=8))
    scores = torch.cat(bf16.score([sample.example() for sample in samples], weighted_only=True))
    assert (scores - torch.tensor([x for sample in samples for x in sample.logprobs])).abs().median() < 0.02


@varied_families
def test_an_rl_step_has_no_logprob_gap(command, rl_recipe, model, family):
    command("train", rl_recipe, {"model": model(family), "sampling.top_k": 50})
    assert max(column(rl_recipe["output"], "logprob_gap")) < 1e-4 and min(column(rl_recipe["output"], "grad_norm")) > 0


@varied_families
def test_the_plan_counts_what_is_loaded(command, model, family):
    for settings, keys in (
        ({"tuning": "full"}, {"tuning": "full"}),
        ({"lora": {"targets": "*"}, "quantize": "none"}, {"lora.targets": "*", "quantize": "none"}),
    ):
        engine = make_engine(model(family), **settings)
        plan = command("plan --json --row-tokens 64", {"model": model(family), "dtype": "float32"}, keys)
        memory = json.loads(plan.out)["stages"][0]["memory_bytes"]
        assert memory["weights"] == sum(parameter.nbytes for parameter in decoder_of(engine).parameters())
        assert memory["gradients"] == sum(parameter.nbytes for parameter in engine.trainable_parameters().values())


@pytest.mark.parametrize("layout", [pytest.param({"tp": 2}, marks=pytest.mark.slow), {"dp": 2, "ep": 2}], ids=str)
def test_several_ranks_sample_and_export_as_one_does(model, tmp_path, layout):
    families = "gpt_oss", "qwen3_5_moe", "glm_moe_dsa", "inkling_mm_model", "gemma4", "minimax_m2"
    cases = [load_settings(model=model(family), dtype="float32", tuning="full", parallel=layout) for family in families]
    found = graftwork.launch(
        partial(on_ranks.samples_and_exports, cases=cases, prompts=random_prompts(), folder=tmp_path), cases[0]
    )
    for number, (family, samples) in enumerate(zip(families, found, strict=True)):
        assert logprob_gap(make_engine(model(family)), samples) < 1e-4
        written = {
            name: tensor
            for path in (tmp_path / str(number)).glob("*.safetensors")
            for name, tensor in load_file(path).items()
        }
        torch.testing.assert_close(written, load_file(model(family) / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "tensor"),
    [
        ("qwen3_next", "mtp.fc.weight"),
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("glm4_moe", "model.layers.2.shared_head.head.weight"),
        ("glm_moe_dsa", "model.layers.3.enorm.weight"),
        ("inkling_mm_model", "model.mtp.layers.0.input_proj.weight"),
    ],
)
def test_skipped_parts_are_reported_and_kept(model, command, tmp_path, family, tensor):
    folder = shutil.copytree(model(family), tmp_path / "model")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {tensor: torch.arange(6.0).view(2, 3)})
    run = {"model": folder, "dtype": "float32", "data.train": write_rows(tmp_path / "rows.jsonl", random_examples())}
    report = " ".join(command("train", run, {"output": tmp_path / "lora"}).err.split())
    assert "multi-token prediction (1 tensor" in report and ("vision tower" in report) == (
        family in ("qwen3_5", "inkling_mm_model")
    )
    command("adapter merge", {"model": folder, "adapter": tmp_path / "lora/adapter", "output": tmp_path / "merged"})
    command("train", run, {"output": tmp_path / "full", "tuning": "full"})
    source = load_file(folder / "model.safetensors")
    for written in (load_file(tmp_path / output / "model.safetensors") for output in ("merged", "full/model")):
        assert written.keys() == source.keys()
        assert all(written[name].equal(source[name]) for name in source if name == tensor or "visual" in name)


@pytest.mark.parametrize("targets", ["attn", "attn,unembed"])
def test_a_temperature_applies_after_the_soft_cap(model, tmp_path, targets):
    engine = randomized(
        make_engine(model("gemma2"), lora={"targets": targets}, optim={"name": "sgd", "lr": 0.1, "clip": 0})
    )
    engine.export(tmp_path / "adapter")
    reference = load_oracle(model("gemma2"), tmp_path / "adapter")
    ((sample,),) = engine.sample(random_prompts((9,)), seed=0, n=1, max_new_tokens=8, temperature=0.6)

    def expected():
        return completion_logprobs(reference, sample.prompt_ids, sample.completion_ids, temperature=0.6)

    torch.testing.assert_close(torch.tensor(sample.logprobs), expected().detach(), atol=1e-4, rtol=0)
    (-expected().mean()).backward()
    torch.optim.SGD([parameter for parameter in reference.parameters() if parameter.requires_grad], lr=0.1).step()
    engine.forward_backward([sample.example()])
    engine.optim_step()
    torch.testing.assert_close(
        engine.score([sample.example()], weighted_only=True)[0], expected().detach(), atol=2e-4, rtol=0
    )


def test_an_indexer_is_never_trained(command, model, tmp_path):
    folder = model("glm_moe_dsa")
    assert not any("indexer" in name for name in make_engine(folder, tuning="full").trainable_parameters())
    with pytest.raises(UserError, match="no gradient"):
        make_engine(folder, lora={"targets": "attn,wq_b"})
    assert "2 layers with an indexer" in command("plan", {"model": folder, "parallel.pp": 3}, expect=2).err

    adapter = save_peft_adapter(
        tmp_path / "adapter", folder, target_modules=["q_b_proj", "wq_b"], target_parameters=None
    )
    with pytest.raises(UserError, match="no gradient"):
        make_engine(folder, adapter=adapter)
    edit_tensors(
        adapter / "adapter_model.safetensors",
        lambda tensors: {name: tensor * ("wq_b.lora_B" not in name) for name, tensor in tensors.items()},
    )
    assert_same_scores(make_engine(folder, adapter=adapter), load_oracle(folder, adapter))


@pytest.mark.parametrize("family", ["inkling_text", "inkling_mm_model"])
def test_inkling_trains_into_its_native_adapter(model, tmp_path, family):
    with pytest.raises(UserError, match="shared_outer"):
        make_engine(model(family), lora={"export": "inkling"})
    engine = randomized(make_engine(model(family), lora={"export": "inkling", "experts": "shared_outer", "rank": 2}))
    engine.forward_backward(random_examples())
    engine.optim_step()
    with torch.no_grad():  # as the format will round them
        for parameter in engine.trainable_parameters().values():
            parameter.copy_(parameter.bfloat16())
    engine.export(tmp_path / "native")
    assert "language_model.layers.1.mlp.shared_experts.w2.lora_A.weight" in load_file(
        tmp_path / "native/adapter_model.safetensors"
    )
    again = make_engine(model(family), adapter=tmp_path / "native")
    torch.testing.assert_close(again.score(random_examples()), engine.score(random_examples()), atol=1e-4, rtol=0)
    shapes = [
        {name: parameter.shape for name, parameter in side.trainable_parameters().items()} for side in (again, engine)
    ]
    assert shapes[0] == shapes[1]
