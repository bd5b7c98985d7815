"""The transformers backend, against plain transformers and PEFT."""

import json
import warnings
from functools import cache, partial

import pytest
import torch
from harness import on_ranks
from harness.checks import assert_close
from harness.engines import all_samples, decoder_of, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.files import edit_json, edit_tensors
from harness.models import with_tokenizer
from harness.oracles import assert_same_scores, mean_loss
from harness.rows import random_examples, random_prompts, write_rows
from harness.runs import column
from harness.sizes import MANY_STOPS
from harness.wrapped import FORCED, INDEX_AS_POSITION, WRAPPED, auto_class, save_wrapped
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from graftwork import UserError, launch, load_settings
from graftwork.engine import MixedExample
from graftwork.engine.losses import CROSS_ENTROPY

MODES = {name: mode for name, (mode, _) in WRAPPED.items()} | FORCED
BATCH = random_examples((6, 27, 2, 13), prefix=18)
SGD = {"name": "sgd", "lr": 0.01, "clip": 0}

wrap = partial(make_engine, backend="transformers")
every_model = pytest.mark.parametrize("kind", MODES)


@pytest.fixture(scope="session")
def tiny(model, tmp_path_factory):
    return cache(lambda kind: model(kind) if kind in FORCED else save_wrapped(tmp_path_factory.mktemp(kind), kind))


def oracle(folder, adapter=None):
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    base, report = auto_class(kind).from_pretrained(folder, **options)
    assert not report["missing_keys"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return (PeftModel.from_pretrained(base, adapter, is_trainable=True) if adapter else base).eval()


def sgd_step(reference):
    (loss := mean_loss(reference, BATCH)).backward()
    torch.optim.SGD([weight for weight in reference.parameters() if weight.requires_grad], lr=SGD["lr"]).step()
    return loss.item()


@every_model
def test_a_lora_step_a_merge_and_sampling_equal_pefts(tiny, command, tmp_path, kind):
    folder = tiny(kind)
    engine = randomized(wrap(folder, lora={"rank": 3}, optim=SGD, train={"micro_batch_tokens": 70}))
    spec = engine.config.decoder.spec
    assert (spec.own_cache_use if spec.pads_rows else "packed") == MODES[kind]
    engine.export(tmp_path / "before")
    reference = oracle(folder, tmp_path / "before")
    loss = sgd_step(reference)
    assert engine.forward_backward(BATCH).loss == pytest.approx(loss, abs=1e-5)
    engine.optim_step()
    assert_same_scores(engine, reference, BATCH, atol=2e-4)
    assert mean_loss(reference, BATCH) < loss - 1e-4

    # Prompts of many lengths, one of them past the micro-batch, and more samples than run at once.
    prompts, options = random_prompts((1, 75, 16, 5, 16)), {"n": 2, "max_new_tokens": 9, "temperature": 0.7}
    engine = wrap(folder, adapter=tmp_path / "before", sampling={"max_batch": 7}, train={"micro_batch_tokens": 70})
    assert logprob_gap(engine, all_samples(engine.sample(prompts, seed=0, **options))) < 1e-4

    merged = {"model": folder, "backend": "transformers", "adapter": tmp_path / "before", "output": tmp_path / "merged"}
    command("adapter merge", merged)
    assert_same_scores(engine, oracle(tmp_path / "merged"), BATCH, atol=2e-4)


@every_model
def test_a_full_step_with_recomputation_equals_transformers_and_is_exported(tiny, tmp_path, kind):
    engine, reference = wrap(tiny(kind), tuning="full", optim=SGD, train={"recompute": "full"}), oracle(tiny(kind))
    loss = sgd_step(reference)
    assert engine.forward_backward(BATCH).loss == pytest.approx(loss, abs=1e-5)
    engine.optim_step()
    engine.export(tmp_path / "tuned")
    torch.testing.assert_close(oracle(tmp_path / "tuned").state_dict(), reference.state_dict(), atol=2e-6, rtol=0)
    assert load_file(tmp_path / "tuned/model.safetensors").keys() == load_file(tiny(kind) / "model.safetensors").keys()


@pytest.mark.parametrize("kind", ["gpt2", "nemotron_h"])
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_bfloat16_is_near_float32_and_the_plan_counts_what_is_loaded(tiny, command, kind, tuning):
    fp32, bf16 = (randomized(wrap(tiny(kind), dtype=dtype, tuning=tuning)) for dtype in ("float32", "bfloat16"))
    assert bf16.forward_backward(BATCH).loss == pytest.approx(fp32.forward_backward(BATCH).loss, abs=0.05)
    assert bf16.optim_step() == pytest.approx(fp32.optim_step(), rel=0.25)
    plan = command("plan --json --row-tokens 32", {"model": tiny(kind), "dtype": "bfloat16", "tuning": tuning})
    memory = json.loads(plan.out)["stages"][0]["memory_bytes"]
    assert memory["weights"] == sum(parameter.nbytes for parameter in decoder_of(bf16).parameters())
    assert memory["gradients"] == sum(parameter.nbytes for parameter in bf16.trainable_parameters().values())
    assert memory["activations"] > 0


def test_both_backends_share_checkpoints_quantization_and_dropout(tiny, tmp_path):
    settings = {"quantize": "mxfp4", "lora": {"rank": 3, "dropout": 0.2, "targets": "attn,mlp,unembed"}}
    native, wrapped = (make_engine(tiny("qwen3_moe"), backend=name, **settings) for name in ("native", "transformers"))
    randomized(native).save(tmp_path / "state")
    wrapped.load(tmp_path / "state")
    assert_close(loss_and_gradients(wrapped, BATCH), loss_and_gradients(native, BATCH), tolerance=0.02)


@pytest.mark.parametrize("kind", ["qwen3_moe", "lfm2"])
def test_several_adapters_share_a_batch(tiny, kind):
    engine = randomized(wrap(tiny(kind), lora={"rank": 3}))
    engine.add_adapter("fresh", rank=2)
    names = ["default", "fresh"] * 2
    mixed = [MixedExample(example, CROSS_ENTROPY, name) for example, name in zip(BATCH, names, strict=True)]
    for result, (example, _, name) in zip(engine.run_mixed_batch(mixed, backward=True), mixed, strict=True):
        torch.testing.assert_close(result.logprobs, engine.score([example], weighted_only=True, adapter=name)[0])
    together = engine.gradients()
    engine.zero_grad()
    engine.forward_backward(BATCH[::2], normalizer=1)
    assert_close(together, engine.gradients())


@pytest.mark.parametrize("layout", [pytest.param({"dp": 2}, marks=pytest.mark.slow), {"dp": 2, "fsdp": True}], ids=str)
def test_a_layout_changes_nothing(tiny, tmp_path, layout):
    def cases(out, **more):
        common = {"dtype": "float32", "optim": SGD, "train.micro_batch_tokens": 70} | more
        variants = [("gpt2", "full"), ("nemotron_h", "lora"), ("nemotron_h", "full")]
        runs = (load_settings(model=tiny(kind), tuning=tuning, **common) for kind, tuning in variants)
        return [(settings, BATCH, out / str(index)) for index, settings in enumerate(runs)]

    runs = cases(tmp_path / "ranks", parallel=layout)
    results = launch(partial(on_ranks.steps, cases=runs), runs[0][0])
    for found, expected in zip(results, on_ranks.steps(None, cases(tmp_path / "alone")), strict=True):
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["cohere2", "lfm2"])
def test_rl_says_once_what_is_slower_and_has_no_logprob_gap(command, rl_recipe, tmp_path, kind):
    folder = save_wrapped(tmp_path / "model", kind, eos_token_id=MANY_STOPS)
    report = " ".join(command("train", rl_recipe, {"model": folder, "sampling.top_k": 50}).err.split())
    assert report.count("runs through transformers") == 1 and ("rows are padded" in report) == (kind == "lfm2")
    assert max(column(rl_recipe["output"], "logprob_gap")) < 1e-4 and min(column(rl_recipe["output"], "grad_norm")) > 0


@pytest.mark.parametrize(
    "setting",
    [
        "parallel.tp=2",
        "parallel.pp=2",
        "offload=disk",
        "train.recompute=selective",
        "rl.routing_replay=true algorithm=grpo rl.reward=number",
        "moe.aux_loss_coef=0.1 tuning=full",
    ],
)
def test_what_needs_a_native_family_is_refused_by_name(tiny, command, tmp_path, setting):
    run = {"model": tiny("nemotron_h"), "data.train": write_rows(tmp_path / "rows.jsonl", BATCH)}
    error = command(f"train {setting}", run, {"output": tmp_path / "out"}, expect=2).err
    assert setting.split("=")[0] in error and "needs a native family" in " ".join(error.split())


def test_models_that_are_not_causal_or_not_known_are_refused(tiny, tmp_path):
    with pytest.raises(UserError, match="no native family"):
        make_engine(tiny("gpt2"), backend="native")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    AutoConfig.for_model("bert", **sizes).save_pretrained(tmp_path / "bert")
    AutoConfig.for_model("t5").save_pretrained(tmp_path / "t5")
    for name in ("bert", "t5"):
        with pytest.raises(UserError, match=r"not (a )?causal"):
            make_engine(tmp_path / name)
    edit_json(tmp_path / "t5/config.json", model_type="next_month")
    with pytest.raises(UserError, match="upgrade transformers"):
        make_engine(tmp_path / "t5")


def test_a_checkpoint_of_the_bare_backbone_with_old_buffers_loads(tiny, tmp_path):
    """GPT-2's own checkpoint is like this."""
    AutoModel.from_pretrained(tiny("gpt2")).save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    assert_same_scores(make_engine(tmp_path), oracle(tiny("gpt2")), BATCH)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: {k: v for k, v in tensors.items() if "ln_f" not in k})
    with pytest.raises(UserError, match=r"lack transformer\.ln_f"):
        make_engine(tmp_path)


def test_the_check_sees_a_leak_in_a_model_too_large_to_load(command, tmp_path):
    """The default configs have billions of weights, and only config.json exists."""
    for kind, sizes in {"lfm2": {"full_attn_idxs": [2]}, "cohere2": {}}.items():
        AutoConfig.for_model(kind, num_hidden_layers=4, **sizes).save_pretrained(tmp_path / kind)
        report = " ".join(command("plan --card h100 --row-tokens 64", {"model": tmp_path / kind}).err.split())
        assert ("packed rows would affect one another" in report) == (kind == "lfm2")


@pytest.mark.parametrize("kind", INDEX_AS_POSITION)
def test_a_longer_prompt_does_not_shift_the_positions_of_a_shorter_one(tmp_path, kind):
    """These models use a token's index only past the length of the start-up check's rows."""
    engine = wrap(save_wrapped(tmp_path, kind))
    assert engine.config.decoder.spec.own_cache_use == "by_prompt"
    assert logprob_gap(engine, all_samples(engine.sample(random_prompts((70, 37)), max_new_tokens=3, seed=0))) < 1e-4


def test_an_adapter_on_a_router_is_refused_for_that_reason_unless_it_has_no_effect(tiny, tmp_path):
    folder = tiny("qwen3_moe")
    for is_zero in (True, False):
        config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=is_zero)
        get_peft_model(oracle(folder), config).save_pretrained(tmp_path / str(is_zero))
    assert_same_scores(wrap(folder, adapter=tmp_path / "True"), oracle(folder), BATCH)
    with pytest.raises(UserError, match=r"mlp\.gate\.lora_B\.weight changes a router"):
        wrap(folder, adapter=tmp_path / "False")


OWN_CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel

Path({marker!r}).touch()

class HalvedConfig(GPT2Config):
    model_type = "halved"

class Halved(GPT2LMHeadModel):
    config_class = HalvedConfig

    def forward(self, *arguments, **keywords):
        output = super().forward(*arguments, **keywords)
        output.logits = output.logits.sinh() / 2
        return output
"""


def test_code_in_a_models_folder_runs_only_when_trusted(tiny, command, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = with_tokenizer(tiny("gpt2"), tmp_path / "model"), tmp_path / "ran"
    (folder / "halved.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "halved.HalvedConfig", "AutoModelForCausalLM": "halved.Halved"}
    edit_json(folder / "config.json", auto_map=classes)
    assert_same_scores(make_engine(folder), oracle(tiny("gpt2")), BATCH)  # transformers has a gpt2 of its own
    edit_json(folder / "config.json", model_type="halved")
    with pytest.raises(UserError, match="trust_remote_code=true"):
        make_engine(folder)
    assert not marker.exists()
    engine = make_engine(folder, trust_remote_code=True)
    assert engine.encode({"text": "Hello"})
    engine.save(tmp_path / "state")  # merging a checkpoint opens the model again, to check its fingerprint
    merge = {"model": folder, "adapter": tmp_path / "state", "output": tmp_path / "merged", "trust_remote_code": True}
    command("adapter merge", merge)
    assert (tmp_path / "merged/halved.py").exists()
    assert_same_scores(engine, AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).eval(), BATCH, 1e-3)
