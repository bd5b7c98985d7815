"""Named adapters on one base: against PEFT, and in a shared batch against each adapter alone."""

from itertools import cycle

import numpy as np
import pytest
import torch
from harness.checks import assert_close, assert_identical
from harness.engines import decoder_of, loss_and_gradients, make_engine, randomized
from harness.oracles import load_oracle, oracle_logprobs, save_peft_adapter
from harness.rows import random_examples, random_prompts

from graftwork import Example, Loss, UserError
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.engine import AdapterConfig, MixedExample, Request

ROWS = random_prompts((3, 40, 17), prefix=20)
ADAM = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.5, "weight_decay": 0.1}


def items(adapter):
    return [MixedExample(Example(row[:-1], targets=row[1:]), Loss("cross_entropy"), adapter) for row in ROWS]


def scores(engine, batch):
    return torch.cat([result.logprobs for result in engine.run_mixed_batch(batch, backward=False)])


def request(adapter, prompt):
    return Request(prompt, SamplingSettings(n=2, max_new_tokens=12), frozenset(), seed=1, adapter=adapter)


def run_requests(engine, requests):
    for request_id, queued in enumerate(requests):
        engine.sampler.add_request(request_id, queued)
    finished = {(out.request_id, out.sample_index): out.sample for out in engine.sampler.drain() if out.sample}
    return [finished[key] for key in sorted(finished)]


def weights(engine, adapter):
    return {name: tensor.detach().clone() for name, tensor in engine.trainable_parameters(adapter).items()}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"kernels": "torch"}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"kernels": "torch", "moe": {"experts": "loop"}}),
        ("qwen3_moe", {"kernels": "torch", "train": {"recompute": "full"}}),
    ],
    ids=str,
)
def test_two_steps_in_shared_passes_are_those_of_peft(model, tmp_path, family, settings):
    engine, references = make_engine(folder := model(family), **settings), {}
    for name, rank in (("one", 1), ("five", 5)):
        engine.add_adapter(name, adapter := save_peft_adapter(tmp_path / name, folder, r=rank))
        references[name] = load_oracle(folder, adapter)
    optimizers = {name: torch.optim.AdamW(reference.parameters(), **ADAM) for name, reference in references.items()}

    def expected(name):
        return torch.cat([oracle_logprobs(references[name], Example(row)) for row in ROWS])

    for _ in range(2):
        engine.run_mixed_batch(items("one") + items("five"), backward=True)
        for name, reference in references.items():
            (-expected(name).sum()).backward()
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 50)
            assert engine.optim_step(adapter=name, clip=50, **ADAM) == pytest.approx(norm.item(), rel=1e-4)
            optimizers[name].step()
            optimizers[name].zero_grad()
    found = scores(engine, items("one") + items("five"))
    torch.testing.assert_close(found, torch.cat([expected("one"), expected("five")]), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoe", {}),
        ("granitemoe", {"kernels": "torch"}),
        ("kimi_linear", {}),
        pytest.param("kimi_k3", {}, marks=pytest.mark.slow),
        ("kimi_k3", {"quantize": "nf4"}),
        *((family, {}) for family in ("gpt_oss", "qwen3_next", "glm_moe_dsa", "inkling_text")),
    ],
    ids=str,
)
def test_a_mixed_batch_gives_what_each_adapter_does_alone(model, tmp_path, family, settings):
    engine = make_engine(folder := model(family), lora={"targets": "attn,mlp,unembed"}, **settings)
    kinds = {"a": {"rank": 2, "targets": "attn"}, "b": {"rank": 7, "targets": "mlp,unembed", "experts": "shared_outer"}}
    for name, lora in (kinds | {"c": {"rank": 3}}).items():
        randomized(make_engine(folder, lora=lora)).export(tmp_path / name)
        source = engine.settings.model_copy(update={"adapter": str(tmp_path / name)})
        for adapter in (name, f"{name}-alone"):
            engine.add_adapter(
                adapter, AdapterConfig.from_peft(source, engine.config.schema, True).with_missing_targets()
            )
    together = [item for name in "abc" for item in items(name)]
    engine.run_mixed_batch(together, backward=True)
    for name in "abc":
        engine.forward_backward(map(Example, ROWS), normalizer=1, adapter=f"{name}-alone")
        mixed, alone = (engine.optim_step(adapter=adapter, **ADAM) for adapter in (name, f"{name}-alone"))
        assert mixed == pytest.approx(alone, rel=1e-4)
    alone = torch.cat([row for name in "abc" for row in engine.score(map(Example, ROWS), adapter=f"{name}-alone")])
    torch.testing.assert_close(scores(engine, together), alone, atol=2e-4, rtol=0)

    requests = [request(name, prompt) for prompt in ROWS[:2] for name in ("base", *"abc")]
    mixed = run_requests(engine, requests)
    apart = [sample for alone in requests for sample in run_requests(engine, [alone])]
    for found, expected in zip(mixed, apart, strict=True):
        assert found.completion_ids == expected.completion_ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert len({sample.logprobs[0] for sample in mixed[::2]}) == len(requests)


def test_a_mixed_batch_in_bfloat16_sees_each_step(model):
    engine = make_engine(model("qwen3_moe"), dtype="bfloat16", lora={"targets": "attn,mlp,unembed"})
    for rank, name in enumerate("ab", 2):
        engine.add_adapter(name, rank=rank)
    batch = items("a") + items("b")
    before = scores(engine, batch).sum()
    engine.run_mixed_batch(batch, backward=True)
    for name in "ab":
        engine.optim_step(0.01, adapter=name)
    assert scores(engine, batch).sum() > before + 50


def test_an_adapter_that_overflows_harms_no_other(model):
    engine = make_engine(model("qwen3_moe"), lora={"rank": 2, "targets": "attn,mlp,unembed"})
    for name in ("good", "control", "bad"):
        engine.add_adapter(name)
    engine.run_mixed_batch(items("bad"), backward=True)
    engine.optim_step(1e30, adapter="bad")

    results = engine.run_mixed_batch(items("good") + items("bad"), backward=True)
    assert [result.is_finite for result in results] == [True] * 3 + [False] * 3
    engine.run_mixed_batch(items("control"), backward=True)
    assert engine.optim_step(adapter="good") == pytest.approx(engine.optim_step(adapter="control"))
    with pytest.raises(UserError, match="no gradient"):
        engine.optim_step(adapter="bad")


def test_an_added_adapter_trains_as_an_engine_of_its_own_would(model, tmp_path):
    """Its dropout, moments and step count are its own, whatever the default adapter does in between."""
    lora, folder = {"rank": 3, "dropout": 0.2, "targets": "mlp"}, model("qwen3_moe")
    shared, alone = make_engine(folder, lora={"rank": 5}), make_engine(folder, lora=lora)
    shared.add_adapter("my.adapter", **lora)
    for step in range(3):
        batch = random_examples(seed=step)
        shared.forward_backward(batch, adapter="my.adapter")
        for _ in range(2):
            shared.forward_backward(batch[:2])
            shared.optim_step(0.1)
        alone.forward_backward(batch)
        assert_identical(shared.gradients("my.adapter"), alone.gradients())
        assert shared.optim_step(0.01, adapter="my.adapter") == alone.optim_step(0.01)
        # A checkpoint moves between the two kinds of adapter.
        shared.save(tmp_path / "state", overwrite=True, adapter="my.adapter")
        alone.load(tmp_path / "state")
    assert (shared.steps, alone.steps) == (6, 3)
    assert_identical(weights(shared, "my.adapter"), weights(alone, "default"))


def test_weights_loaded_without_the_optimizer_step_as_a_warm_start_does(model, tmp_path):
    engine, batch = randomized(make_engine(model("llama"))), random_examples()
    engine.forward_backward(batch)
    engine.optim_step(0.01)
    engine.save(tmp_path / "state", files={"README.md": "Épée"})
    engine.export(tmp_path / "peft")
    engine.add_adapter("warm", tmp_path / "peft")
    engine.load(tmp_path / "state", optimizer=False)
    for name in ("default", "warm"):
        engine.forward_backward(batch, adapter=name)
        engine.optim_step(0.01, adapter=name)
    assert_identical(weights(engine, "default"), weights(engine, "warm"))
    assert engine.steps == 1 and (tmp_path / "state/README.md").read_text("utf-8") == "Épée"


def test_a_snapshot_never_changes_and_exports(model, tmp_path):
    engine, batch = randomized(make_engine(model("qwen3_moe"))), random_examples()
    before, sampled = engine.score(batch), engine.sample(ROWS, seed=0, max_new_tokens=5)
    engine.snapshot("old")
    engine.forward_backward(batch)
    engine.optim_step(0.1)
    assert_identical(engine.score(batch, adapter="old"), before)
    assert engine.sample(ROWS, seed=0, max_new_tokens=5, adapter="old") == sampled
    assert engine.sample(ROWS, seed=0, max_new_tokens=5) != sampled
    engine.export(tmp_path, adapter="old")
    reference = load_oracle(model("qwen3_moe"), tmp_path)
    torch.testing.assert_close(before[1], oracle_logprobs(reference, batch[1]), atol=5e-5, rtol=0)
    assert_identical(engine.score(batch, adapter="base"), engine.score(batch, policy="base"))


def test_a_name_that_is_used_again_finds_nothing_of_its_first_adapter(model):
    engine, options = randomized(make_engine(model("llama"))), {"seed": 0, "max_new_tokens": 2, "adapter": "x"}
    decoder = decoder_of(engine)
    parameters = sum(1 for _ in decoder.parameters())
    engine.snapshot("x")
    first = engine.sample(ROWS, keep_cache=True, **options)
    engine.remove_adapter("x")
    assert sum(1 for _ in decoder.parameters()) == parameters
    engine.snapshot("x", adapter="base")
    assert engine.sample(ROWS, **options) == engine.sample(ROWS, **options | {"adapter": "base"}) != first


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda engine, _: engine.add_adapter("frozen"), "already named"),
        (lambda engine, _: engine.snapshot("base"), "already named"),
        (lambda engine, _: engine.add_adapter("x", rnak=2), "lora.rank"),
        (lambda engine, path: engine.add_adapter("x", path / "missing"), "missing"),
        (lambda engine, _: engine.score(random_examples(), adapter="frozn"), "Did you mean frozen"),
        (lambda engine, _: engine.score(random_examples(), policy="base", adapter="frozen"), "only one"),
        (lambda engine, _: engine.forward_backward(random_examples(), adapter="frozen"), "is frozen"),
        (lambda engine, path: engine.save(path / "out", adapter="start"), "is frozen"),
        (lambda engine, path: engine.export(path / "out", adapter="base"), "no weights"),
        (lambda engine, _: engine.remove_adapter("default"), "cannot be removed"),
    ],
)
def test_mistakes_with_adapters_are_named(model, tmp_path, call, cause):
    engine = make_engine(model("llama"))
    engine.snapshot("frozen")
    with pytest.raises(UserError, match=cause):
        call(engine, tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_peft_folder_keeps_its_shape_unless_a_keyword_contradicts_it(model, tmp_path):
    engine = make_engine(folder := model("llama"), lora={"rank": 8})
    engine.add_adapter("three", save_peft_adapter(tmp_path, folder, r=3))
    assert {len(tensor) for name, tensor in weights(engine, "three").items() if name.endswith("lora_A")} == {3}
    with pytest.raises(UserError, match="has rank 3"):
        engine.add_adapter("four", tmp_path, rank=4)


def test_full_tuning_refuses_further_adapters(model):
    with pytest.raises(UserError, match="tuning=full"):
        make_engine(model("llama"), tuning="full").snapshot("old")


def test_top_k_targets_are_scored_and_trained_as_in_transformers(model):
    engine, reference = make_engine(folder := model("llama"), tuning="full"), load_oracle(folder)
    rng, batch, total = np.random.default_rng(0), [], 0
    for row, k in zip(ROWS, cycle([3, 70, 1])):  # 70 targets take three rows of the head
        targets, shares = rng.integers(k + 1, size=(len(row), k)), rng.random((len(row), k)).round(1) / k
        batch.append(Example(row, shares, targets=targets))
        expected = reference(torch.tensor([row])).logits[0].log_softmax(1).gather(1, torch.tensor(targets))
        torch.testing.assert_close(engine.score(batch[-1:])[0], expected.detach(), atol=5e-5, rtol=0)
        total -= (expected * torch.tensor(shares).float()).sum()
    total.backward()
    gradients = {name: parameter.grad for name, parameter in reference.named_parameters()}
    assert_close(loss_and_gradients(engine, batch, normalizer=1), gradients | {"loss": total.detach()})


def test_weights_alone_load_under_another_optimizer(model, tmp_path):
    saved, other = randomized(make_engine(model("llama"))), make_engine(model("llama"), optim={"name": "sgd"})
    saved.save(tmp_path)
    other.load(tmp_path, optimizer=False)
    assert_identical(weights(other, "default"), weights(saved, "default"))
