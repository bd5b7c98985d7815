"""Joined weights and the adapters' persistent copies, against an engine on the reference kernels that has neither."""

import pytest
import torch
from harness.checks import assert_close
from harness.engines import decoder_of, make_engine, randomized
from harness.internals import base_tensors
from harness.rows import random_examples

from graftwork.kernels.base import Kernels
from graftwork.kernels.cuda.dense import CudaDense
from graftwork.models import base

BATCH = random_examples((9, 5))


@pytest.fixture
def engines(model, monkeypatch):
    """The dense fast paths need no Triton but for logprobs, so without that one they run on a CPU anywhere."""

    class Dense(CudaDense):
        target_logprobs = Kernels.target_logprobs

    def make(family, self_check=False, **settings):
        settings |= {"device": "cpu", "kernels": "torch", "optim.name": "sgd"}
        reference = make_engine(model(family), **settings)
        monkeypatch.setattr(base, "get_kernels", lambda _: Dense(self_check))
        return make_engine(model(family), **settings), reference

    return make


def assert_same_scores(engines, **options):
    assert_close(*(dict(enumerate(engine.score(BATCH, **options))) for engine in engines), 1e-4)


def test_the_copies_follow_updates_loads_and_edits_in_place(engines, tmp_path):
    pair = fast, _ = engines("qwen3_moe", lora={"rank": 3, "rank_pattern": {"v_proj": 2}, "exclude": ["k_proj"]})
    copies = decoder_of(fast).lora_copy_tensors()
    addresses = [tensor.data_ptr() for tensor in copies]
    for engine in pair:  # B leaves zero without the caller's seeing the parameters, which would force every refresh
        engine.forward_backward(BATCH)
        engine.optim_step(1.0)
    for name in ("first", "second"):
        for engine in pair:
            engine.forward_backward(BATCH[:1])
            engine.forward_backward(BATCH[1:])
        assert_close(*(engine.gradients() for engine in pair), 1e-4)
        for engine in pair:
            engine.optim_step(1.0)
        fast.save(tmp_path / name)
        assert_same_scores(pair)
    for name in ("first", "second"):  # without the optimizer, both leave the step count at 0
        for engine in pair:
            engine.load(tmp_path / name, optimizer=False)
        assert_same_scores(pair)
    for engine in pair:
        engine.snapshot("before")
    parameters = [parameter for engine in pair for parameter in engine.trainable_parameters().values()]
    assert_same_scores(pair)
    for parameter in parameters:
        parameter.data.mul_(2)
    assert_same_scores(pair)
    assert_same_scores(pair, adapter="before")
    assert (
        addresses and [tensor.data_ptr() for tensor in decoder_of(fast).lora_copy_tensors()][: len(copies)] == addresses
    )


def test_an_engine_trains_after_its_first_pass_ran_in_inference_mode(engines, caplog):
    pair = engines("qwen3", self_check=True)
    for engine in pair:
        with torch.inference_mode():
            engine.score(BATCH)
        engine.forward_backward(BATCH)
        engine.optim_step(1.0)
    assert_same_scores(pair)
    assert not caplog.messages


def test_a_callers_gradient_hook_sees_every_pass(engines):
    pair = [randomized(engine) for engine in engines("llama")]
    for engine in pair:
        for parameter in engine.trainable_parameters().values():
            parameter.register_hook(lambda gradient: gradient.clamp(min=0))
        engine.forward_backward(BATCH[:1])
        engine.forward_backward(BATCH[1:])
    assert_close(*(engine.gradients() for engine in pair), 1e-4)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_joined_weights_keep_their_names_and_are_stored_once(engines, quantize):
    pair = [randomized(engine) for engine in engines("qwen2", quantize=quantize)]
    found, expected = map(base_tensors, pair)
    assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    parts = [found[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qkv"]
    assert len({part.untyped_storage().data_ptr() for part in parts}) == 1
    assert parts[0].untyped_storage().nbytes() == sum(part.nbytes for part in parts)
    for engine in pair:
        engine.forward_backward(BATCH)
    assert_close(*(engine.gradients() for engine in pair), 1e-4)


def test_recomputing_attention_gives_the_same_gradient_and_stops_inside_the_output_projection(engines):
    fast, reference = map(randomized, engines("qwen3_moe", train={"recompute": "attention"}))
    expected = randomized(engines("qwen3_moe", train={"recompute": "none"})[0])
    finished = []
    for layer in decoder_of(fast).model.layers.values():
        for module in (layer.self_attn.rotary, layer.self_attn.o_proj):
            module.register_forward_hook(lambda module, *_: finished.append(module))
    fast.forward_backward(BATCH)
    assert finished.count(layer.self_attn.rotary) == 4  # queries and keys, twice
    assert finished.count(layer.self_attn.o_proj) == 1
    for engine in (reference, expected):
        engine.forward_backward(BATCH)
        assert_close(fast.gradients(), engine.gradients(), 1e-4)
