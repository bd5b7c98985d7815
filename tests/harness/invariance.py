"""Checks that an engine gives a token the same bits everywhere. Ranks import this file too."""

import torch

from graftwork import Engine
from harness.engines import all_samples
from harness.rows import random_examples, random_prompts


def assert_trainer_agrees(engine, samples):
    """`score` and the forward pass of training must both give exactly the sampler's log-probabilities."""
    examples, sampled = [sample.example() for sample in samples], [sample.sampled_logprobs for sample in samples]
    assert [row.tolist() for row in engine.score(examples, weighted_only=True)] == sampled

    def exact_loss(logprobs, _, index):
        assert logprobs.tolist() == sampled[index]
        return -logprobs.sum()

    assert engine.forward_backward(examples, exact_loss).loss > 0


def assert_invariant(engine, new_tokens=5, **sampling):
    """Compares samples that were drawn in company with the trainer, and with the same ones drawn alone."""
    prompts, seeds = [*random_prompts((1, 30)), *random_prompts((2, 5), prefix=18, seed=1)], [0, 1, 2, 3]
    sampling = {"max_new_tokens": new_tokens, "temperature": 0.7} | sampling
    groups = engine.sample(prompts, seed=seeds, n=3, **sampling)
    for index in (0, 3):
        assert engine.sample([prompts[index]], seed=[seeds[index]], n=1, **sampling) == [groups[index][:1]]
    assert_trainer_agrees(engine, all_samples(groups))
    return groups


def checked_results(_, cases):
    """For `graftwork.launch`: checks each of the settings before and after a step, and returns its first results."""
    results = []
    for settings in cases:
        engine, examples = Engine(settings), random_examples()
        found = {"scores": torch.cat(engine.score(examples)).tolist()}
        assert found["scores"] == torch.cat([engine.score([example])[0] for example in examples]).tolist()
        found["samples"] = assert_invariant(engine)
        engine.optim_step(0.01)
        assert_invariant(engine)
        results.append(found)
    return results
