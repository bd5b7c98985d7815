"""Requests join and leave a running batch without changing one another's samples."""

import pytest
from harness.engines import make_engine, randomized
from harness.rows import random_examples, random_prompts

from graftwork import UserError
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.sampling.request import Request

PROMPTS = random_prompts((40, 5, 21), prefix=18)


@pytest.fixture
def engine(model):
    return randomized(make_engine(model("qwen3_moe"), train={"micro_batch_tokens": 16}))


def request(number, adapter="default"):
    return Request(PROMPTS[number], SamplingSettings(n=2, max_new_tokens=9), frozenset(), number, adapter)


def test_requests_that_join_and_abort_leave_the_others_as_they_were(engine):
    sampler, tokens = engine.sampler, {}
    sampler.add_request(0, request(0))
    outputs = sampler.step()  # the first chunk of a prefill that request 1 shares
    sampler.add_request(1, request(1))
    outputs += sampler.step()
    sampler.abort(0)
    outputs += sampler.step(max_steps=4)
    sampler.add_request(2, request(2))
    sampler.add_request(3, request(0))
    sampler.abort(3)
    while sampler.busy:
        outputs += sampler.step()
    for output in outputs:
        tokens.setdefault((output.request_id, output.sample_index), []).append(output.token.token)

    alone = engine.sample(PROMPTS[1:], seed=[1, 2], n=2, max_new_tokens=9)
    assert tokens == {(number, at): alone[number - 1][at].completion_ids for number in (1, 2) for at in (0, 1)}
    assert sum(output.sample is not None for output in outputs) == 4 and sampler.num_cached_tokens == 0


def test_an_update_ends_requests_on_the_trained_adapter_and_not_on_a_snapshot(engine):
    def update():
        engine.sampler.step(max_steps=5)
        engine.forward_backward(random_examples())
        engine.optim_step(0.1)

    (expected,) = engine.sample(PROMPTS[1:2], seed=[1], n=2, max_new_tokens=9)
    engine.snapshot("old")
    engine.sampler.add_request(0, request(1, "old"))
    update()
    finished = [output.sample.completion_ids for output in engine.sampler.drain() if output.sample]
    assert finished == [sample.completion_ids for sample in expected]

    engine.sampler.add_request(1, request(1))
    update()
    with pytest.raises(UserError, match="weights changed"):
        engine.sampler.step()
    assert not engine.sampler.busy
