import gc
import math

import pytest
import torch
from harness.checks import assert_identical
from harness.engines import make_engine, randomized
from harness.files import edit_json
from harness.oracles import assert_same_scores, load_oracle, mean_loss
from harness.rows import random_examples
from harness.sizes import CORE_MOE_FAMILIES, VOCABULARY

import graftwork
from graftwork import Example, RunError, UserError
from graftwork.engine.optimizer import Optimizer


def snapshot(engine):
    return {name: parameter.detach().clone() for name, parameter in engine.trainable_parameters().items()}


def step(engine, lr=None):
    engine.forward_backward(random_examples(seed=engine.steps))
    return engine.optim_step(lr)


def test_the_public_names_exist():
    assert all(getattr(graftwork, name).__name__ == name for name in graftwork.__all__)


@pytest.mark.parametrize("family", CORE_MOE_FAMILIES)
def test_a_fresh_adapter_changes_nothing_and_training_leaves_the_base(model, family):
    engine, batch = make_engine(model(family), lora={"targets": "*"}, optim={"lr": 0.01}), random_examples()
    assert_same_scores(engine, load_oracle(model(family)))
    base, start = engine.score(batch, policy="base"), snapshot(engine)
    step(engine), step(engine)
    assert_identical(engine.score(batch, policy="base"), base)
    assert all(".lora_" in name and not torch.equal(tensor, start[name]) for name, tensor in snapshot(engine).items())


def test_adamw_with_clipping_and_decay_follows_torch_on_transformers(model):
    optim = {"lr": 0.01, "clip": 0.5, "weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-4}
    engine, reference = make_engine(model("qwen2"), tuning="full", optim=optim), load_oracle(model("qwen2"))
    groups = [
        {"params": [parameter for parameter in reference.parameters() if parameter.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.3), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-4)
    for index in range(3):
        mean_loss(reference, random_examples(seed=index)).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad()
        assert step(engine) == pytest.approx(norm.item(), rel=1e-4) and norm > 0.5
    torch.testing.assert_close(snapshot(engine), reference.state_dict(), atol=2e-5, rtol=0)


def test_a_targets_initial_weights_depend_only_on_the_seed_and_its_name(model):
    few, many, other = (
        snapshot(make_engine(model("llama"), seed=seed, lora={"targets": targets}))
        for seed, targets in ((4, "v_proj"), (4, "*"), (5, "v_proj"))
    )
    assert_identical(few, {name: many[name] for name in few})
    name = "model.layers.0.self_attn.v_proj.lora_A"
    assert not torch.equal(few[name], other[name]) and not torch.equal(few[name], few[name.replace("0", "1")])


@pytest.mark.parametrize(
    "settings", [{"lora": {"dropout": 0.2}}, {"tuning": "full"}, {"optim": {"name": "sgd"}}], ids=str
)
def test_a_loaded_engine_continues_bit_for_bit(model, tmp_path, settings):
    engine, loaded = (make_engine(model("qwen3_moe"), **settings) for _ in range(2))
    step(engine), step(engine)
    engine.save(tmp_path / "state", {"place": 2})
    assert loaded.load(tmp_path / "state") == {"place": 2}
    assert step(engine) == step(loaded)
    assert_identical(snapshot(loaded), snapshot(engine))


@pytest.mark.parametrize(
    ("config", "settings", "named"),
    [
        ({"initializer_range": 0.1}, {}, "another model"),
        ({}, {"lora": {"rank": 2}}, "lora_A is"),
        ({}, {"lora": {"alpha": 2}}, "alpha 32"),
        ({}, {"lora": {"targets": "attn"}}, "absent here"),
        ({}, {"optim": {"name": "sgd"}}, "exp_avg"),
    ],
)
def test_state_from_other_settings_is_refused_and_changes_nothing(model, tmp_path, config, settings, named):
    randomized(make_engine(model("llama"))).save(tmp_path / "state")
    other = make_engine(model("llama", **config), **settings)
    before = snapshot(other)
    with pytest.raises(UserError, match=named):
        other.load(tmp_path / "state")
    assert_identical(snapshot(other), before)


def test_state_of_a_later_format_is_refused(model, tmp_path):
    engine = make_engine(model("llama"))
    engine.save(tmp_path / "state")
    edit_json(tmp_path / "state/state.json", format_version=99)
    with pytest.raises(UserError, match="format 99"):
        engine.load(tmp_path / "state")


def test_an_lr_0_step_after_a_warm_start_changes_nothing(model, tmp_path):
    engine = randomized(make_engine(model("qwen3_moe")))
    engine.export(tmp_path / "adapter")
    warm = make_engine(model("qwen3_moe"), adapter=tmp_path / "adapter", optim={"weight_decay": 0.1})
    step(warm, lr=0)
    assert_identical(snapshot(warm), snapshot(engine))


@pytest.mark.parametrize("method", ["save", "export"])
def test_a_folder_is_replaced_only_on_request(model, tmp_path, method):
    write = getattr(make_engine(model("llama")), method)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="overwrite=True"):
        write(tmp_path)
    write(tmp_path / "out")
    write(tmp_path / "out", overwrite=True)
    with pytest.raises(UserError, match="plain file names"):
        write(tmp_path / "other", files={str(tmp_path / "notes.txt"): "replaced"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "out"]


@pytest.mark.parametrize("method", ["save", "export"])
def test_the_base_model_is_never_written_over(model, tmp_path, method):
    base = tmp_path / "models" / "tuned"
    make_engine(model("llama"), tuning="full").export(base)
    (tmp_path / "link").symlink_to(base)
    write, before = getattr(make_engine(base), method), {path: path.read_bytes() for path in base.iterdir()}
    for folder in (base, base.parent, tmp_path / "link"):
        with pytest.raises(UserError, match="holds the base model"):
            write(folder, overwrite=True)
    assert {path: path.read_bytes() for path in base.iterdir()} == before


def test_prompts_and_seeds_may_be_any_iterable(model):
    engine, prompts, seeds = make_engine(model("llama")), [[5, 6], [7, 8]], [3, 4]

    def completions(prompts, seeds):
        return [sample.completion_ids for (sample,) in engine.sample(prompts, seed=seeds, max_new_tokens=4)]

    expected = completions(prompts, seeds)
    assert len(expected) == 2 and completions(map(iter, prompts), iter(seeds)) == expected
    assert completions(torch.tensor(prompts), torch.tensor(seeds)) == expected
    for one_prompt in (iter([5, 6]), torch.tensor([5, 6])):
        with pytest.raises(UserError, match="Put this one in a list"):
            engine.sample(one_prompt)


@pytest.mark.parametrize(
    "loss",
    [lambda logprobs, *_: logprobs.sum() * math.inf, lambda logprobs, *_: (logprobs - logprobs.detach()).sum().sqrt()],
    ids=["loss", "gradient"],
)
def test_a_non_finite_loss_or_gradient_changes_no_weight_and_is_dropped(model, loss):
    engine = make_engine(model("llama"))
    before = snapshot(engine)
    with pytest.raises(RunError, match=r"nan|inf"):
        engine.forward_backward(random_examples(), loss)
        engine.optim_step()
    assert_identical(snapshot(engine), before)
    with pytest.raises(UserError, match="no gradient"):
        engine.optim_step()


def test_a_loss_without_a_gradient_is_refused(model):
    with pytest.raises(UserError, match="The loss has no gradient"):
        make_engine(model("llama")).forward_backward(random_examples(), lambda logprobs, *_: logprobs.detach().sum())


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        ([Example([1, VOCABULARY])], f"token {VOCABULARY}"),
        ([Example([1, 2]), Example([-1, 2])], "Example 1 has token -1"),
        ([Example([1] * 3000)], "context is 2048"),
        ([Example([1, 2], [0]), Example([3])], "nothing to train"),
        ([[1, 2]], "is a list"),
    ],
)
def test_bad_examples_are_named(model, batch, named):
    with pytest.raises(UserError, match=named):
        make_engine(model("llama")).forward_backward(batch)


def test_rows_are_encoded_as_in_files(model):
    (example,) = make_engine(model("llama")).encode({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]})
    assert (example.tokens.tolist(), example.weights.tolist()) == ([5, 6, 7], [0, 1])


def test_offloaded_moments_return_only_after_the_kv_cache_is_freed(model, monkeypatch):
    """On a GPU, both together may not fit. That is what the setting is for."""
    engine, move, caches = make_engine(model("llama"), rl={"offload_optimizer": True}), Optimizer.offload_moments, []

    def count_caches():
        return sum(type(found).__name__ == "KVCache" for found in gc.get_objects())

    def counting_move(optimizer, to_host):
        caches.append(count_caches())
        move(optimizer, to_host)

    monkeypatch.setattr(Optimizer, "offload_moments", counting_move)
    gc.collect()
    engine.sample([[3, 4]], max_new_tokens=20)
    assert len(caches) == 2 and caches[1] == caches[0]
