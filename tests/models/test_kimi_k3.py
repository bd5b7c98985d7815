"""Kimi K3, against the logits and gradients that Moonshot's code gives for the golden checkpoint."""

import json
import shutil

import pytest
import torch
from harness import kimi_k3
from harness.checks import assert_close
from harness.engines import all_samples, decoder_of, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.files import edit_tensors
from harness.kimi_k3 import GOLDEN, TRUNK
from harness.rows import random_prompts
from harness.sizes import MANY_STOPS
from safetensors.torch import load_file

from graftwork import Example, UserError

EXPECTED = load_file(GOLDEN / "expected.safetensors")
ROWS = [Example(ids) for ids in EXPECTED["input_ids"].tolist()]
SCORES = EXPECTED["logits"][:, :-1].log_softmax(-1).gather(2, EXPECTED["input_ids"][:, 1:, None])[..., 0]
KERNELS = ("streamed", "torch_mm", "loop")
EVERYWHERE = {"targets": "*", "rank": 4}


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "model")


@pytest.mark.parametrize("quantize", ["auto", "none"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_fresh_adapter_gives_the_reference_scores(kernel, quantize):
    engine = make_engine(GOLDEN, lora=EVERYWHERE, moe={"experts": kernel}, quantize=quantize)
    torch.testing.assert_close(torch.stack(engine.score(ROWS)), SCORES, atol=1e-4, rtol=0)


def test_bfloat16_stays_near_and_rounds_no_fp32_weight():
    engine = make_engine(GOLDEN, dtype="bfloat16")
    assert (torch.stack(engine.score(ROWS)) - SCORES).abs().median() < 0.05
    stored, loaded = load_file(GOLDEN / "model.safetensors"), decoder_of(engine).base_parameters()
    for name in (
        f"{TRUNK}.layers.1.{leaf}" for leaf in ("self_attn.dt_bias", "block_sparse_moe.gate.e_score_correction_bias")
    ):
        assert torch.equal(loaded[name], stored[name])


@pytest.mark.parametrize(("kernel", "recompute"), list(zip(KERNELS, ("none", "selective", "full"), strict=True)))
def test_full_tuning_gives_the_reference_gradients_and_writes_the_released_layout(tmp_path, kernel, recompute):
    settings = {"optim": {"name": "sgd", "clip": 0}, "moe": {"experts": kernel}, "train": {"recompute": recompute}}
    engine = make_engine(GOLDEN, tuning="full", **settings)
    engine.export(tmp_path / "before")
    assert engine.forward_backward(ROWS).loss == pytest.approx(float(EXPECTED["loss"]), abs=1e-5)
    engine.optim_step(1)
    engine.export(tmp_path / "after")
    source, before, after = (
        load_file(folder / "model.safetensors") for folder in (GOLDEN, tmp_path / "before", tmp_path / "after")
    )
    wanted = {key.removeprefix("grad."): tensor for key, tensor in EXPECTED.items() if key.startswith("grad.")}
    for name, gradient in wanted.items():
        found = (before[name] - after[name])[: len(gradient)]
        assert (found - gradient).abs().max() <= 5e-4 * gradient.abs().max() + 1e-6, name

    assert after.keys() == {name.removesuffix("_packed") for name in source if not name.endswith("_scale")}
    assert all(torch.equal(before[name], tensor.to(before[name])) for name, tensor in source.items() if name in before)
    untouched = [name for name in after if name.startswith(("vision_tower", "mm_projector")) or "e_score" in name]
    assert len(wanted) > 10 and untouched and all(torch.equal(after[name], source[name]) for name in untouched)
    torch.testing.assert_close(make_engine(tmp_path / "after").score(ROWS), engine.score(ROWS))


def test_experts_stay_quantized_under_lora_through_the_backward_pass():
    stored = sum(
        tensor.nbytes for name, tensor in load_file(GOLDEN / "model.safetensors").items() if ".experts." in name
    )
    for kernel in KERNELS:
        engine, saved = make_engine(GOLDEN, moe={"experts": kernel}), []
        loaded = decoder_of(engine).base_parameters()
        assert sum(tensor.nbytes for name, tensor in loaded.items() if ".experts." in name) == stored
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x.shape) or x, lambda x: x):
            engine.forward_backward([Example(range(12))])
        assert saved and not [shape for shape in saved if sorted(shape[-2:]) in ([64, 64], [32, 64])]


@pytest.mark.parametrize("kernel", KERNELS[1:])
def test_kernels_agree_on_quantized_experts(kernel):
    found, expected = (
        loss_and_gradients(
            randomized(
                make_engine(GOLDEN, lora=EVERYWHERE | {"dropout": 0.1}, moe={"experts": experts}, quantize=quantize)
            ),
            ROWS,
        )
        for experts, quantize in ((kernel, "auto"), ("streamed", "none"))
    )
    assert_close(found, expected)


def test_the_export_has_the_checkpoints_names_at_true_ranks_and_loads_back(tmp_path):
    engine = randomized(make_engine(GOLDEN, lora={"rank": 8, "moe_rank_scaling": True, "exclude": "w2"}))
    engine.export(tmp_path)
    tensors, config = (
        load_file(tmp_path / "adapter_model.safetensors"),
        json.loads((tmp_path / "adapter_config.json").read_text()),
    )
    modules = {name.rpartition(".")[0] for name in load_file(GOLDEN / "model.safetensors")}
    ranks = {
        name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"): len(tensor)
        for name, tensor in tensors.items()
        if "lora_A" in name
    }
    assert ranks.keys() < modules and all(rank == (4 if ".experts." in name else 8) for name, rank in ranks.items())
    assert all(tensor.any() != (".w2." in name) for name, tensor in tensors.items() if "lora_B" in name)
    assert config["r"] == 8 and set(config["rank_pattern"].values()) == {4}
    torch.testing.assert_close(make_engine(GOLDEN, adapter=tmp_path).score(ROWS), engine.score(ROWS), atol=1e-5, rtol=0)


def test_shared_prefixes_fork_state_and_change_no_gradient(forward_passes):
    """A tree three deep, with branches shorter than the convolution."""
    ids = EXPECTED["input_ids"].tolist()
    rows = [
        ids[0],
        ids[0][:21] + ids[1][:2],
        ids[0][:21] + ids[1][:40],
        ids[0][:21] + ids[1][:30] + [5, 6],
        ids[0][:50] + ids[1][:2],
    ]
    batch = [Example(row) for row in rows]
    together, alone = (make_engine(GOLDEN, tuning="full", train={"micro_batch_tokens": tokens}) for tokens in (999, 1))
    gradients = loss_and_gradients(together, batch)
    ((_, packed_tokens),) = forward_passes
    assert len(packed_tokens) < sum(map(len, rows)) / 1.7
    assert_close(gradients, loss_and_gradients(alone, batch))


def test_the_sampler_records_the_reference_routes():
    ((sample,),) = make_engine(GOLDEN).sample([EXPECTED["input_ids"][0].tolist()], max_new_tokens=1)
    for layer in (1, 2):  # the last layer routes the last token alone
        assert torch.equal(torch.tensor(sample.replay.routes[:, layer]).sort().values, EXPECTED[f"topk.{layer}"][0])


@pytest.mark.parametrize("chunk", [2, 23, 500])
def test_cached_decoding_equals_the_full_forward(model, chunk):
    folder = model("kimi_k3", eos_token_id=MANY_STOPS[:8])
    engine = randomized(
        make_engine(folder, lora=EVERYWHERE, train={"micro_batch_tokens": chunk}, rl={"routing_replay": False})
    )
    samples = all_samples(engine.sample(random_prompts(prefix=17), n=3, max_new_tokens=30))
    assert len({len(sample.completion_ids) for sample in samples}) > 2 and logprob_gap(engine, samples) < 1e-4


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda name, tensor: None if name.endswith("3.w2.weight_scale") else tensor, r"experts\.3\.w2\.weight_"),
        (lambda name, tensor: tensor[:, 1:] if name.endswith("w1.weight_packed") else tensor, r"w1\.weight_packed"),
        (lambda name, tensor: tensor.float() if name.endswith("w3.weight_scale") else tensor, r"w3\.weight_"),
        (lambda name, tensor: tensor[:16] if name.endswith("A_log") else tensor, r"A_log has shape \(16,\)"),
        (lambda name, tensor: None if "k_conv1d" in name else tensor, "lack.*k_conv1d"),
    ],
)
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_a_damaged_checkpoint_is_refused_by_tensor(copied, edit, named, tuning):
    edit_tensors(
        copied / "model.safetensors",
        lambda tensors: {name: new for name, tensor in tensors.items() if (new := edit(name, tensor)) is not None},
    )
    with pytest.raises(UserError, match=named):
        make_engine(copied, tuning=tuning)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "quantization_config"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"mla_use_nope": False}, "mla_use_nope"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ({"num_expert_group": 3}, "num_expert_group"),
        ({"linear_attn_config": {"kda_layers": [1, 2]}}, "layer 3"),
    ],
    ids=str,
)
def test_an_unsupported_field_is_refused_by_name(copied, changes, named):
    with pytest.raises(UserError, match=named):
        make_engine(kimi_k3.save_config(copied, **changes))


def test_quantized_tensors_are_recognized_by_name_whatever_the_config_says(copied, tmp_path):
    make_engine(kimi_k3.save_config(copied, quantization_config=None), tuning="full").export(tmp_path / "decoded")
    for folder, is_quantized in ((copied, True), (kimi_k3.save_config(tmp_path / "decoded"), False)):
        engine = make_engine(folder)
        assert any(name.endswith(".codes") for name in decoder_of(engine).base_parameters()) == is_quantized
        torch.testing.assert_close(torch.stack(engine.score(ROWS)), SCORES, atol=1e-4, rtol=0)


def test_a_merge_to_bfloat16_leaves_the_fp32_tensors_and_servers_get_true_advice(command, tmp_path):
    randomized(make_engine(GOLDEN)).export(tmp_path / "adapter")
    keys = {"model": GOLDEN, "adapter": tmp_path / "adapter"}
    command("adapter merge", keys, {"output": tmp_path / "merged", "dtype": "bfloat16"})
    source, merged = (load_file(folder / "model.safetensors") for folder in (GOLDEN, tmp_path / "merged"))
    exact = [
        {name: tensor for name, tensor in side.items() if tensor.dtype == torch.float32} for side in (merged, source)
    ]
    torch.testing.assert_close(*exact, atol=0, rtol=0)
    readers = json.loads(command("adapter inspect --json", keys).out)["readers"]
    assert exact[0] and all("adapter merge" in reader["mend"] for reader in readers.values())
