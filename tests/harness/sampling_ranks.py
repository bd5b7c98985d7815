"""Functions that drive the sampler on every rank. Every rank imports this file, so it avoids slow imports."""

import string
from collections import defaultdict
from itertools import count

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from graftwork import UserError
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.distributed.parallel_state import get_world_group
from graftwork.errors import NotFiniteError
from graftwork.layers.linear import Linear
from graftwork.models.decoder import Decoder
from graftwork.sampling.request import Request
from harness import hybridep_stand_in
from harness.engines import all_samples, logprob_gap, rank_engine
from harness.rows import random_examples, random_prompts


def run_all(_, jobs):
    """For `graftwork.launch`. Each job is a function of this module, and its settings."""
    return {name: function(settings) for name, (function, settings) in jobs.items()}


def _request(prompt, adapter="default", sampling=None, stop_ids=frozenset(), **options):
    sampling = SamplingSettings(**{"n": 2, "max_new_tokens": 6} | (sampling or {}))
    return Request(prompt, sampling, stop_ids, len(prompt), adapter, record_routes=True, **options)


def scripted_outputs(settings, trains=True, other="base"):
    """Requests that use all that the sampler can do come and go. Two of them are for the adapter `other`.

    Returns the outputs of each request and sample, and whether each rank decoded with graphs.
    """
    engine, outputs = rank_engine(settings), []
    sampler, prompts = engine.sampler, random_prompts((50, 3, 9, 1, 21, 4), prefix=17)
    kept = {"keep_cache": True, "keep_prompt_state": True}
    penalties = {"frequency_penalty": 1, "repetition_penalty": 1.3, "logit_bias": {70: 3}, "n": 3}
    requests = [
        _request(prompts[0], sampling={"top_p": 0.8}, record_kept_tokens=True, extra_draws=2, **kept),
        _request(prompts[1], other, penalties, top_logprobs=3),
        _request(prompts[2], prompt_logprobs=2, prompt_targets=[[4, 5], []], prefill_tokens=7),
        _request(prompts[3], sampling={"max_new_tokens": 60}),
        _request(prompts[4], other, {"stop": list(string.ascii_letters), "max_new_tokens": 12, "n": 3}),
        _request(prompts[5], stop_ids=engine.processor().stop_ids, grammar="start: /[a-f]{2,4}/"),
    ]
    for number, request in enumerate(requests):
        sampler.add_request(number, request)
        outputs += sampler.step()
    while not any(output.request_id == 3 for output in outputs):
        outputs += sampler.step()
    if trains:  # with samples in flight
        engine.forward_backward(random_examples((5, 9)))
    sampler.abort(3)
    outputs = [output for output in outputs if output.request_id != 3] + sampler.drain()

    # One next turn continues a sample, and one parts from its prompt shortly before the end.
    reply = next(out.sample.completion_ids for out in outputs if out.sample and out[:2] == (0, 0))
    for number, prompt in enumerate([[*prompts[0], *reply, 9], [*prompts[0][:-3], 9]], len(requests)):
        sampler.add_request(number, _request(prompt, sampling={"n": 1}, **kept))
        outputs += sampler.step(3) + sampler.drain()
    by_sample = defaultdict(list)
    for output in outputs:
        by_sample[output[:2]].append(output)
    assert sampler.num_cached_tokens == 0
    return dict(by_sample), get_world_group().all_gather_object(sampler.scheduler.runner.uses_graphs)


def errors_and_recovery(settings):
    """The adapter is on the last stage alone. Returns a sample that was drawn after both errors."""
    engine, (prompt,) = rank_engine(settings), random_prompts([40])
    sampler, parameters = engine.sampler, engine.trainable_parameters().values()

    def sample_after_filling(value):
        with torch.no_grad():
            for parameter in parameters:
                parameter.fill_(value)
        sampler.add_request(1, _request(prompt, keep_cache=True))
        return [output for output in sampler.drain() if output.sample]

    sampler.add_request(0, _request(prompt))
    sampler.step(2)
    with pytest.raises(UserError, match="weights changed"):
        sample_after_filling(0.1)
    with pytest.raises(NotFiniteError):
        sample_after_filling(torch.nan)
    sample_after_filling(0.1)
    return [(output.sample.completion_ids, output.num_cached_tokens) for output in sample_after_filling(0.05)]


def cached_after_loading(settings):
    """The adapter is on the last stage alone. Returns a prompt's cached tokens, twice before a load and after."""
    engine, (prompt,) = rank_engine(settings), random_prompts([40])

    def cached_tokens():
        engine.sampler.add_request(0, _request(prompt, keep_cache=True))
        return engine.sampler.drain()[0].num_cached_tokens

    engine.save(settings.output)
    before = [cached_tokens(), cached_tokens()]
    engine.load(settings.output)
    return [*before, cached_tokens()]


def passes_that_meet(settings):
    """Each stage's number of tokens in passes that wait for one another, which they can only if they overlap."""
    engine, world, passes, met = rank_engine(settings), get_world_group(), count(), []
    engine.sampler.add_request(0, _request([3, 4, 5], sampling={"n": 3, "max_new_tokens": 5}))

    def meet(module, arguments):
        # After the prefill come eight decode passes. The first stage is one ahead.
        if isinstance(module, Decoder) and 1 <= next(passes) - 1 + engine.rank <= 7:
            met.append(world.all_gather_object(len(arguments[0])))

    with register_module_forward_pre_hook(meet):
        tokens_by_call = [len(engine.sampler.step()) for _ in range(6)]
    assert not engine.sampler.busy
    return met, tokens_by_call


def most_gathered(settings):
    """The samples, and the most bytes of projections' gathered weights that a rank has held while it drew them."""
    engine, weights, held = rank_engine(settings), set(), [0]

    def measure(module, _):
        # A shard is a DTensor. FSDP frees a gathered parameter's storage, and later gathers into the same one again.
        found = (child.weight for child in module.modules() if isinstance(child, Linear))
        weights.update(weight for weight in found if type(weight) is torch.nn.Parameter)
        held.append(sum(weight.untyped_storage().nbytes() for weight in weights))

    with register_module_forward_pre_hook(measure):
        # Of two replicas, one is idle in the first call. In the second, it has more prompts, of different lengths.
        calls = [engine.sample(random_prompts(lengths), seed=0, max_new_tokens=3) for lengths in ([7], [9, 2, 30])]
    samples = [sample.completion_ids for groups in calls for sample in all_samples(groups)]
    return samples, max(get_world_group().all_gather_object(max(held)))


def hybridep_decoding(settings):
    """For one sample alone and then for two adapters: DeepEP's dispatches, and the gap to the trainer's logprobs."""
    hybridep_stand_in.install()
    engine, found = rank_engine(settings), []
    engine.snapshot("old")
    for adapters in (["default"], ["default", "old", "default"]):
        before = hybridep_stand_in.calls["dispatch"]
        for number, (adapter, prompt) in enumerate(zip(adapters, random_prompts((5, 9, 2)), strict=False)):
            engine.sampler.add_request(number, _request(prompt, adapter, {"n": 1}))
        samples = [output.sample for output in engine.sampler.drain() if output.sample]
        found.append((hybridep_stand_in.calls["dispatch"] - before, logprob_gap(engine, samples)))
    return found
