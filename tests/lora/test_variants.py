"""DoRA, `modules_to_save`, token rows and LoRA on the embedding, against PEFT."""

import json

import pytest
import torch
from harness.checks import assert_close, assert_identical
from harness.engines import all_samples, logprob_gap, make_engine
from harness.invariance import assert_invariant
from harness.offloading import TIGHT, engine_with, settings_of, two_steps
from harness.oracles import assert_same_scores, load_oracle, mean_loss, save_peft_adapter
from harness.rows import random_examples, random_prompts
from harness.sizes import VOCABULARY
from harness.wrapped import save_wrapped
from peft import LoraConfig, get_peft_model

from graftwork import Example, Loss, UserError
from graftwork.engine import MixedExample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BATCH = random_examples()
TOKENS = [int(token) for token in BATCH[1].tokens[-4:]]  # each is an input or a target
TIED = {"tie_word_embeddings": True, "pad_token_id": TOKENS[0]}
DENSE = {"target_modules": ["q_proj", "o_proj", "down_proj"], "target_parameters": None}
NORMS = ["input_layernorm", "post_attention_layernorm", "model.norm"]
CASES = {  # a family or wrapped model, changes to its config, and PEFT's options
    "DoRA": ("qwen2", {}, {"use_dora": True}),
    "DoRA on the head and in latent attention": (
        "deepseek_v3",
        {},
        {"use_dora": True, "target_modules": ["kv_b_proj", "o_proj", "lm_head"], "target_parameters": None},
    ),
    "copies of the tables, which untie them": ("llama", TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "a tied copy": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "copies of norms and biased projections": ("qwen2", {}, DENSE | {"modules_to_save": [*NORMS, "k_proj", "up_proj"]}),
    "a copy of the router": ("qwen3_moe", {}, DENSE | {"modules_to_save": ["gate"]}),
    "tied rows under a scale and a cap": ("gemma2", TIED, {"trainable_token_indices": TOKENS}),
    "rows of each table": (
        "granitemoe",
        {},
        {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[1:]}},
    ),
    "a padded head": (
        "inkling_text",
        {},
        {"target_modules": ["q_proj"], "target_parameters": None, "modules_to_save": ["lm_head"]},
    ),
    "LoRA on the embedding": ("gemma2", TIED, {"target_modules": ["embed_tokens", "v_proj"]}),
    "wrapped DoRA and norms": (
        "gpt2",
        {},
        {"use_dora": True, "target_modules": ["c_attn"], "modules_to_save": ["ln_1"]},
    ),
    "wrapped tied rows": ("vaultgemma", {}, {"trainable_token_indices": TOKENS}),
    "wrapped embedding and head": ("phi", {}, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
}
EVERYTHING = {"dora": True, "targets": "attn", "modules_to_save": "down_proj,input_layernorm,norm,lm_head"}


def trained_tensors(base, adapter):
    """Every tensor that PEFT trains in an adapter, by PEFT's name for it."""
    return {
        name: value.detach() for name, value in load_oracle(base, adapter).named_parameters() if value.requires_grad
    }


@pytest.mark.parametrize("case", CASES)
def test_a_variant_scores_samples_steps_exports_and_merges_as_in_peft(model, command, tmp_path, case):
    family, changes, options = CASES[case]
    is_wrapped = case.startswith("wrapped")
    base = save_wrapped(tmp_path / "base", family) if is_wrapped else model(family, **changes)
    start = save_peft_adapter(tmp_path / "start", base, **options)
    engine, oracle = make_engine(base, adapter=start, optim={"name": "sgd", "clip": 0}), load_oracle(base, start)
    assert_same_scores(engine, oracle, atol=1e-4)

    before = trained_tensors(base, start)
    mean_loss(oracle, BATCH).backward()
    torch.optim.SGD(oracle.parameters(), lr=0.1).step()
    engine.forward_backward(BATCH)
    engine.optim_step(0.1)
    engine.export(tmp_path / "adapter")
    after, stepped = trained_tensors(base, tmp_path / "adapter"), dict(oracle.named_parameters())
    changed = [name for name in before if "experts" not in name]  # an export has another layout for those
    assert_close(*({name: side[name].detach() - before[name] for name in changed} for side in (after, stepped)), 2e-3)
    assert_same_scores(engine, oracle, atol=2e-4)
    assert logprob_gap(engine, all_samples(engine.sample(random_prompts((3, 9)), max_new_tokens=6, seed=0))) < 1e-4

    engine.save(tmp_path / "checkpoint")
    settings = {"model": base, "adapter": tmp_path / "checkpoint", "output": tmp_path / "merged", "dtype": "float32"}
    command("adapter merge", settings)
    readers = json.loads(command("adapter inspect --json", {"model": base, "adapter": tmp_path / "adapter"}).out)[
        "readers"
    ]
    is_plain_lora = not options.keys() & {"use_dora", "modules_to_save", "trainable_token_indices"}
    assert readers["PEFT"]["loads"] and (is_plain_lora or "adapter merge" in readers["vLLM"]["mend"])
    assert_same_scores(engine, load_oracle(tmp_path / "merged"), atol=2e-4)


@pytest.mark.parametrize("lora", [EVERYTHING, {"targets": "embed_tokens,lm_head"}], ids=["copies", "embedding"])
def test_a_fresh_variant_starts_as_the_base_and_trains_every_tensor(model, tmp_path, lora):
    engine = make_engine(base := model("qwen3", **TIED), lora=lora)
    assert_same_scores(engine, load_oracle(base))
    assert sum(map(torch.numel, engine.trainable_parameters().values())) == engine.config.trainable_parameters
    for _ in range(2):  # A, or the embedding's B, has a gradient only from the second on
        engine.forward_backward(BATCH)
        gradients = engine.gradients()
        engine.optim_step(0.01)
    assert all(gradient.any() for gradient in gradients.values())
    engine.export(tmp_path)
    assert_same_scores(engine, load_oracle(base, tmp_path))
    assert_identical(engine.score(BATCH, adapter="base"), make_engine(base).score(BATCH))


def test_under_dora_dropout_leaves_the_base_path_as_peft_does(model, tmp_path):
    """With nearly every input dropped, the layer is the base's, whatever its magnitudes and B are."""
    base = model("llama")
    start = save_peft_adapter(tmp_path, base, use_dora=True, lora_dropout=0.99999)
    examples = BATCH[2:3]  # so few inputs that none is kept
    expected = mean_loss(load_oracle(base, start).train(), examples).item()
    assert expected == pytest.approx(mean_loss(load_oracle(base), examples).item(), abs=1e-5)
    assert make_engine(base, adapter=start).forward_backward(examples).loss == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kernels", ["compiled", "torch"])
def test_variants_share_a_batch_and_keep_their_snapshots(model, tmp_path, kernels):
    base = model("qwen2", **TIED)
    engine = make_engine(base, kernels=kernels)
    kinds = {
        "dora": {"use_dora": True},
        "copies": DENSE | {"modules_to_save": [*NORMS, "k_proj", "embed_tokens", "lm_head"]},
        "rows": {"trainable_token_indices": TOKENS},
        "embedding": {"target_modules": ["embed_tokens"]},
    }
    for name, options in kinds.items():
        engine.add_adapter(name, save_peft_adapter(tmp_path / name, base, **options))
        engine.snapshot(f"{name} before", name)
    mixed = [
        MixedExample(example, Loss("cross_entropy"), name) for example in BATCH[:2] for name in (*kinds, "default")
    ]
    engine.run_mixed_batch(mixed, backward=True)
    for name in kinds:
        together, scores = engine.gradients(name), engine.score(BATCH, adapter=name)
        engine.zero_grad(name)
        engine.forward_backward(BATCH[:2], normalizer=1, adapter=name)
        assert_close(together, engine.gradients(name))
        engine.optim_step(0.01, adapter=name)
        assert not torch.equal(engine.score(BATCH, adapter=name)[1], scores[1])
        assert_identical(engine.score(BATCH, adapter=f"{name} before"), scores)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_variants_are_batch_invariant(model, tmp_path, dtype):
    base, saved = model("qwen3", **TIED), ["down_proj", "input_layernorm"]
    variants = [{"use_dora": True, "modules_to_save": saved, "trainable_token_indices": list(range(0, VOCABULARY, 3))}]
    for number, options in enumerate([*variants, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}]):
        adapter = save_peft_adapter(tmp_path / str(number), base, **options)
        engine = make_engine(base, adapter=adapter, batch_invariant=True, dtype=dtype)
        assert_invariant(engine)
        engine.optim_step(0.01)
        assert_invariant(engine)


@pytest.mark.parametrize("lora", [EVERYTHING | {"modules_to_save": "embed_tokens,gate"}, {"targets": "embed_tokens"}])
def test_offloading_changes_no_bit_of_a_variant(model, tmp_path, monkeypatch, lora):
    for module in ("checkpoint.weight_source", "offload.parking"):
        monkeypatch.setattr(f"graftwork.{module}.cache_folder", lambda: tmp_path)
    settings = settings_of(model("qwen3_moe", num_hidden_layers=3, moe_intermediate_size=32), lora=lora, quantize="nf4")
    assert_identical(*(two_steps(engine_with(settings, plan), BATCH) for plan in (TIGHT, None)))


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"trainable_token_indices": [VOCABULARY]}),
        (False, {}),
    ],
    ids=["copies", "some rows", "resized alone"],
)
def test_an_adapter_that_peft_trained_on_a_resized_model_grows_the_base(model, command, tmp_path, tied, options):
    base = model("llama", tie_word_embeddings=tied)
    resized = load_oracle(base)
    resized.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    oracle = get_peft_model(resized, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options))
    oracle.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    batch = [Example([5, VOCABULARY, 7, VOCABULARY + 1, 9])]
    engine = make_engine(base, adapter=tmp_path / "adapter")
    assert_same_scores(engine, oracle, batch)
    command("adapter merge", {"model": base, "adapter": tmp_path / "adapter", "output": tmp_path / "merged"})
    assert_same_scores(engine, load_oracle(tmp_path / "merged"), batch)
    with pytest.raises(UserError, match="adds tokens"):
        make_engine(base).add_adapter("grown", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("lora", "named"),
    [
        ({"dora": True}, r"DoRA for experts.*lora.exclude='\*.experts.\*'"),
        ({"dora": True, "targets": "embed_tokens"}, "the embedding"),
        ({"modules_to_save": "norm", "export": "gguf"}, "gguf holds only plain LoRA"),
        ({"targets": "embed_tokens", "export": "gguf"}, "LoRA on the embedding in GGUF"),
        ({"modules_to_save": "experts"}, "experts is not a module that an adapter can train in full"),
        ({"modules_to_save": "lm_haed"}, "Did you mean lm_head"),
        ({"modules_to_save": "q_proj", "targets": "q_proj"}, "leaves nothing for LoRA"),
    ],
    ids=str,
)
def test_what_cannot_be_trained_is_refused_by_name(model, lora, named):
    with pytest.raises(UserError, match=named):
        make_engine(model("qwen3_moe"), lora=lora)


def test_a_warm_start_keeps_its_variant_and_what_cannot_be_held_is_refused(model, tmp_path):
    base = model("qwen3")
    save_peft_adapter(tmp_path / "plain", base)
    for lora in ({"dora": True}, {"modules_to_save": "lm_head"}):
        with pytest.raises(UserError, match=f"Remove lora.{next(iter(lora))}"):
            make_engine(base, adapter=tmp_path / "plain", lora=lora)
    tied, both = model("qwen3", **TIED), {"target_modules": ["lm_head"], "trainable_token_indices": TOKENS}
    with pytest.raises(UserError, match="lm_head has both LoRA and trained rows"):
        make_engine(tied, adapter=save_peft_adapter(tmp_path / "both", tied, **both))
    with pytest.raises(UserError, match=r"q_norm.weight is in modules_to_save"):
        make_engine(base, adapter=save_peft_adapter(tmp_path / "norm", base, modules_to_save=["q_norm"]))
