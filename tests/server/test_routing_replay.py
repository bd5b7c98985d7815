"""Training on a Tinker sample sends each token to the experts that the sampler chose for it."""

import gc
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from harness.files import edit_tensors
from harness.rows import random_prompts
from harness.servers import WAIT, datum, serving, step
from tinker import types

from graftwork import Sample
from graftwork.engine import Replay
from graftwork.server.tinker.route_cache import RouteCache

PROMPTS, NEW_TOKENS = random_prompts((5, 16, 37, 50)), 30


@pytest.fixture(scope="module")
def near_ties(model, tmp_path_factory):
    """Settings for a model whose router rows are so alike that rounding to bf16 changes which experts win."""
    folder = shutil.copytree(model("qwen3_moe", norm_topk_prob=True), tmp_path_factory.mktemp("ties") / "model")

    def edit(tensors):
        routers = {name: weight for name, weight in tensors.items() if name.endswith("mlp.gate.weight")}
        return tensors | {name: weight[0] + 0.004 * weight for name, weight in routers.items()}

    edit_tensors(folder / "model.safetensors", edit)
    return {"model": folder, "dtype": "bfloat16", "kernels": "torch"}  # the compiled kernels never change a choice


@pytest.fixture(scope="module")
def server(near_ties, tmp_path_factory):
    with serving(near_ties, {"output": tmp_path_factory.mktemp("state"), "serve.route_cache_mib": 1}) as running:
        yield running


def new_client(server, service, seed=0):
    return service.create_lora_training_client(server.model, 4, seed).result(WAIT)


def sample(client, prompt, n=1, max_tokens=NEW_TOKENS, seed=0):
    sampler = client.save_weights_and_get_sampling_client().result(WAIT)
    params = types.SamplingParams(max_tokens=max_tokens, seed=seed, stop=[])
    return sampler.sample(types.ModelInput.from_ints(prompt), n, params).result(WAIT).sequences


def rl_datum(*parts):
    """Joins lists of tokens that the model was shown, and sequences that it sampled."""
    tokens, logprobs = [], []
    for part in parts:
        tokens += part if isinstance(part, list) else part.tokens
        logprobs += [0.0] * len(part) if isinstance(part, list) else part.logprobs
    return datum(tokens, logprobs=logprobs[1:], advantages=[float(value != 0) for value in logprobs[1:]])


def rollout(client):
    return [rl_datum(prompt, sequence) for prompt in PROMPTS for sequence in sample(client, prompt, n=4)]


def train(server, client, data):
    """The tokens that were replayed, and how far each sampled token's log-probability is from the sampler's."""
    before = server.metric("tokens_total", kind="replayed")
    outputs = client.forward_backward(data, "importance_sampling").result(WAIT).loss_fn_outputs
    trained = torch.cat([output["logprobs"].to_torch() for output in outputs])
    sampled = torch.cat([item.loss_fn_inputs["logprobs"].to_torch() for item in data])
    return server.metric("tokens_total", kind="replayed") - before, (trained - sampled)[sampled != 0].abs()


def length(data):
    return sum(item.model_input.length for item in data)


def test_replay_narrows_the_gap_between_sampler_and_trainer(server, service, near_ties, tmp_path):
    client = new_client(server, service)
    replayed, gaps = train(server, client, data := rollout(client))
    assert replayed == length(data)
    with serving(near_ties, {"output": tmp_path, "rl.routing_replay": False}) as plain, plain.session() as other:
        client = new_client(plain, other)
        replayed, plain_gaps = train(plain, client, rollout(client))
    assert replayed == 0
    print(f"mean gap {gaps.mean():.4f} and {plain_gaps.mean():.4f}; max {gaps.max():.4f} and {plain_gaps.max():.4f}")
    assert gaps.mean() < plain_gaps.mean() / 2 and gaps.max() < plain_gaps.max() / 2


def test_every_turn_of_an_episode_is_replayed_even_after_a_step(server, service):
    client, (prompt, observation) = new_client(server, service), PROMPTS[:2]
    (first,) = sample(client, prompt, seed=1)
    (second,) = sample(client, prompt + first.tokens + observation, seed=2)
    episode = rl_datum(prompt, first, observation, second)
    assert train(server, client, [episode])[0] == length([episode])
    client.optim_step(types.AdamParams()).result(WAIT)
    assert train(server, client, [rl_datum(prompt, first, observation, second, observation)])[0] == length([episode])


def test_supervised_data_and_custom_losses_are_not_replayed(server, service):
    client, before = new_client(server, service), server.metric("tokens_total", kind="replayed")
    (sequence,) = sample(client, PROMPTS[0])
    client.forward_backward([datum(PROMPTS[0] + sequence.tokens)], "cross_entropy").result(WAIT)
    data = [rl_datum(PROMPTS[0], sequence)]
    client.forward_backward_custom(data, lambda _, logprobs: (-logprobs[0].sum(), {})).result(WAIT)
    assert server.metric("tokens_total", kind="replayed") == before


def test_a_client_does_not_get_the_routes_of_another_with_the_same_tokens(server, service):
    first, second = new_client(server, service), new_client(server, service, seed=1)
    step(second, [datum(PROMPTS[3])])
    (sequence,) = sample(first, PROMPTS[1], seed=3)
    tokens = PROMPTS[1] + sequence.tokens
    own = second.forward([datum(tokens)], "cross_entropy").result(WAIT).loss_fn_outputs[0]["logprobs"].tolist()
    # As happens with a nearly certain stop token, the two policies agree on the last log-probability.
    logprobs = [0.0] * (len(PROMPTS[1]) - 1) + own[-NEW_TOKENS:-1] + sequence.logprobs[-1:]
    assert train(server, second, [datum(tokens, logprobs=logprobs, advantages=[1.0] * len(own))])[0] == 0
    assert train(server, first, [rl_datum(PROMPTS[1], sequence)])[0] == len(own)


def test_the_oldest_samples_are_evicted_and_still_train(server, service):
    client, (long,) = new_client(server, service), random_prompts([1000])
    old = [rl_datum(PROMPTS[0], *sample(client, PROMPTS[0], seed=4))]
    assert train(server, client, old)[0] == length(old)
    *_, newest = sample(client, long, n=64, max_tokens=2)  # at 16 bytes or more a token, these fill the 1 MiB
    assert train(server, client, old)[0] == 0
    assert train(server, client, [rl_datum(long, newest)])[0] == len(long) + 1


def fake_sample(prompt, completion, logprobs, expert):
    routes = np.full((len(prompt) + len(completion) - 1, 2, 2), expert, np.int16)
    return Sample(prompt, completion, logprobs, "", "stop", 0.0, [True] * len(completion), Replay(routes=routes))


def find(cache, inputs, logprobs):
    routes = cache.find(np.array(inputs, np.int64), np.array(logprobs, np.float32))
    return None if routes is None else routes[:, 0, 0].tolist()


def test_samples_with_the_same_tokens_keep_their_own_routes():
    cache = RouteCache(2**20)
    cache.add(fake_sample([1, 2], [3, 4], [-0.5, -1e-7], expert=1))
    cache.add(fake_sample([1, 2], [3, 4], [-0.7, -1e-7], expert=2))
    assert find(cache, [1, 2, 3], [0, -0.5, -1e-7]) == [1, 1, 1]
    assert find(cache, [1, 2, 3], [0, -0.7, -1e-7]) == [2, 2, 2]
    assert find(cache, [1, 9, 3], [0, -0.7, -1e-7]) is None


def test_each_turn_keeps_its_own_routes_even_with_certain_tokens():
    cache = RouteCache(2**20)
    cache.add(fake_sample([1, 2], [3, 4, 5, 6], [-0.5, 0.0, -0.2, 0.0], expert=1))
    cache.add(fake_sample([1, 2, 3, 4, 5, 6, 7], [8, 9], [0.0, -0.3], expert=2))
    cache.add(fake_sample([1], [2], [0.0], expert=3))  # nothing identifies it
    found = find(cache, [1, 2, 3, 4, 5, 6, 7, 8, 9], [0, -0.5, 0, -0.2, 0, 0, 0, -0.3, 0])
    assert found == [1, 1, 1, 1, 1, 2, 2, 2, -1]


@pytest.mark.parametrize("prompt_length", [1, 500])
def test_the_cache_stays_within_its_memory(prompt_length):
    cache, limit = RouteCache(2**18), 2**18
    cache.add(fake_sample([0], [1], [-1.0], expert=1))  # so that what NumPy sets up once is not counted
    tracemalloc.start()
    try:
        for token in range(1000):
            cache.add(fake_sample([token] * prompt_length, [1], [-1.0], expert=1))
        cache.add(fake_sample([0] * limit, [1], [-1.0], expert=1))  # too large to keep, and evicts nothing
        gc.collect()
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert limit / 3 < used <= limit
    assert find(cache, [999] * prompt_length, [0] * (prompt_length - 1) + [-1]) == [1] * prompt_length
