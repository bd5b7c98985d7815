"""The trainer scores what the sampler sampled: its distribution and its expert choices."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from harness.checks import assert_close
from harness.engines import all_samples, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.files import edit_tensors
from harness.oracles import load_oracle, oracle_logprobs
from harness.rows import random_prompts
from harness.sizes import EXPERTS, MANY_STOPS, TOP_K

from graftwork import Example
from graftwork.batch.example import Replay


@pytest.mark.parametrize("targets", ["all-linear", "*"])  # a frozen head and an adapted one are two kernels
@pytest.mark.parametrize(("temperature", "top_p", "top_k"), list(itertools.product([0.6, 1], [0.8, 1], [5, 0])))
def test_the_ratio_is_one_before_any_step(model, targets, temperature, top_p, top_k):
    engine = randomized(make_engine(model("qwen3_moe"), lora={"targets": targets}))
    options = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    assert logprob_gap(engine, all_samples(engine.sample(random_prompts(), n=2, max_new_tokens=6, **options))) < 2e-5


@pytest.mark.parametrize("targets", ["all-linear", "*"])
def test_the_gradient_under_top_k_is_that_of_the_renormalized_distribution(model, tmp_path, targets):
    engine = randomized(make_engine(model("llama"), lora={"targets": targets}))
    engine.export(tmp_path)
    reference = load_oracle(model("llama"), tmp_path)
    samples = all_samples(engine.sample(random_prompts(), n=3, max_new_tokens=5, top_k=4, temperature=0.6))
    for sample in samples:
        logits = reference(torch.tensor([sample.prompt_ids + sample.completion_ids])).logits[0] / 0.6
        logits = logits[len(sample.prompt_ids) - 1 : -1]
        (logits.topk(4).values.logsumexp(1) - logits[range(len(logits)), sample.completion_ids]).sum().backward()
    engine.forward_backward([sample.example() for sample in samples], normalizer=1)
    expected = {name: parameter.grad for name, parameter in reference.named_parameters() if parameter.requires_grad}
    found = {
        f"base_model.model.{name}.default.weight": parameter.grad
        for name, parameter in engine.trainable_parameters().items()
    }
    assert_close(found, expected)


def test_near_ties_flip_in_bfloat16_unless_routes_are_replayed(model, tmp_path):
    folder = shutil.copytree(model("qwen3_moe", norm_topk_prob=True), tmp_path / "model")
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {
            name: tensor[0] + 0.004 * tensor if name.endswith("mlp.gate.weight") else tensor
            for name, tensor in tensors.items()
        },
    )
    engine = make_engine(folder, dtype="bfloat16", kernels="torch")  # the compiled kernels never flip a choice
    samples = all_samples(engine.sample(random_prompts(), seed=0, n=4, max_new_tokens=30))

    def flips(sample, replayed):
        example, routes = sample.example(), sample.replay.routes[:, 0]
        example = example if replayed else Example(example.tokens, example.weights)
        load = engine.forward_backward([example]).expert_load[0].numpy()
        return int(abs(load - np.bincount(routes.flatten(), minlength=EXPERTS)).sum())

    assert sum(flips(sample, replayed=False) for sample in samples) > 0
    assert sum(flips(sample, replayed=True) for sample in samples) == 0
    unrecorded = [replace(sample, replay=Replay()) for sample in samples]
    assert logprob_gap(engine, samples) < logprob_gap(engine, unrecorded) / 2


def with_routes(reference, routes):
    """Makes transformers' routers choose `routes` [tokens, layers, top-k], with gates from their current logits."""

    def hook(layer):
        def choose(module, inputs, output):
            choices = torch.from_numpy(routes[:, layer]).long()
            return output[0], (inputs[0] @ module.weight.T).softmax(-1).gather(1, choices), choices

        return choose

    return [block.mlp.gate.register_forward_hook(hook(layer)) for layer, block in enumerate(reference.model.layers)]


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize("budget", [12, 2048])
def test_each_token_takes_its_recorded_route_with_current_gates(model, recompute, budget):
    folder, rng, batch = model("qwen3_moe"), np.random.default_rng(0), []
    reference, losses = load_oracle(folder), []
    # The last two have their tokens in common but not their routes, so they must not share them.
    for tokens in [*random_prompts((12, 3, 7)), *random_prompts((2, 3), prefix=30)]:
        routes = rng.random((len(tokens), 2, EXPERTS)).argsort()[..., :TOP_K].astype(np.int16)
        batch.append(Example(tokens, replay=Replay(routes=routes[:-1])))
        hooks = with_routes(reference, routes)
        losses.append(-oracle_logprobs(reference, batch[-1]).sum())
        for hook in hooks:
            hook.remove()
    sum(losses).backward()
    engine = make_engine(folder, tuning="full", train={"recompute": recompute, "micro_batch_tokens": budget})
    found = loss_and_gradients(engine, batch, normalizer=1)
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()} | {
        "loss": sum(losses).detach()
    }
    assert_close({name: found.get(name, found.get(f"{name}.weight")) for name in expected}, expected)
    assert found["model.layers.0.mlp.gate.weight"].any()


def test_a_group_trains_as_a_tree_with_the_gradient_of_its_samples_alone(model):
    tree, apart = (randomized(make_engine(model("granitemoe", eos_token_id=MANY_STOPS))) for _ in range(2))
    (samples,) = tree.sample(random_prompts([60]), n=6, max_new_tokens=12)
    batch = [sample.example() for sample in samples]
    computed = tree.forward_backward(batch, normalizer=1).expert_load[0].sum() // TOP_K
    assert computed == 60 + sum(len(sample.completion_ids) - 1 for sample in samples)
    for example in batch:
        apart.forward_backward([example], normalizer=1)
    assert_close(
        *(
            {name: parameter.grad for name, parameter in engine.trainable_parameters().items()}
            for engine in (tree, apart)
        )
    )
