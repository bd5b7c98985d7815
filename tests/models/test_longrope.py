"""LongRoPE gives every token of a sequence other frequencies once the sequence is longer than the short context."""

import pytest
import torch
from harness.engines import all_samples, logprob_gap, make_engine
from harness.oracles import assert_same_scores, completion_logprobs, load_oracle
from harness.sizes import LONGROPE

from graftwork import Example
from graftwork.engine import model_config

SHORT = 40
TOKENS = list(range(100, 160))


@pytest.fixture
def folder(model):
    return model("phi3", original_max_position_embeddings=SHORT)


def test_rows_with_a_common_prefix_score_as_they_do_alone(folder):
    batch = [Example(TOKENS[:length]) for length in (SHORT + 1, SHORT - 1, 60, SHORT)]
    engine = make_engine(folder)
    assert_same_scores(engine, load_oracle(folder), batch)
    long, short = engine.score([batch[0], batch[3]])
    assert (long[: SHORT - 1] - short).abs().max() > 0.1


def test_a_sample_stays_on_its_prompts_side(folder, caplog):
    model_config._warn_of_short_context.cache_clear()
    engine, reference = make_engine(folder, train={"micro_batch_tokens": 32}), load_oracle(folder)
    prompts = [TOKENS[: SHORT - 4], TOKENS[: SHORT + 1], TOKENS[:20]]  # the prefix cache must keep the two sides apart
    samples = all_samples(engine.sample(prompts, seed=0, n=1, max_new_tokens=9))
    assert [len(sample.completion_ids) for sample in samples] == [4, 9, 9] and samples[0].finish == "length"
    assert "short_factor" in caplog.text and logprob_gap(engine, samples) < 1e-4
    for sample in samples:
        expected = completion_logprobs(reference, sample.prompt_ids, sample.completion_ids)
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected.detach(), atol=1e-4, rtol=0)


def test_with_one_set_of_factors_a_sample_goes_past_the_short_context(model):
    rope = LONGROPE | {"short_factor": LONGROPE["long_factor"], "partial_rotary_factor": 0.75}
    engine = make_engine(model("phi3", original_max_position_embeddings=SHORT, rope_parameters=rope))
    samples = all_samples(engine.sample([TOKENS[: SHORT - 4]], seed=0, n=1, max_new_tokens=9))
    assert len(samples[0].completion_ids) == 9 and logprob_gap(engine, samples) < 1e-4
