import pytest

from graftwork import UserError, load_settings
from graftwork.config.training import for_training

REWARD = {"rl.reward": "number"}


@pytest.mark.parametrize(
    ("algorithm", "key", "value"),
    [
        ("sft", "sampling.n", 4),
        ("sft", "rl.routing_replay", False),
        ("sft", "dpo.beta", 0.5),
        ("sft", "serve.port", 1),
        ("sft", "prompt", "Q"),
        ("dpo", "data.completion", "answer"),
        ("grpo", "dpo.beta", 0.5),
        ("ipo", "dpo.beta", 0.5),
        ("simpo", "dpo.beta", 0.1),
        ("dpo", "simpo.gamma", 0.5),
        ("orpo", "data.label", "liked"),
    ],
)
def test_a_key_that_the_algorithm_does_not_read_is_refused(algorithm, key, value):
    needed = {"model": "m", "algorithm": algorithm} | (REWARD if algorithm == "grpo" else {})
    for_training(load_settings(**needed))
    with pytest.raises(UserError, match=f"{key} has no effect"):
        for_training(load_settings(**needed, **{key: value}))


def test_kto_refuses_a_batch_of_one_row():
    with pytest.raises(UserError, match="from the other rows"):
        for_training(load_settings(model="m", algorithm="kto", train={"batch_size": 1}))


def test_an_algorithms_defaults_fill_in_only_what_is_unset():
    rl = for_training(load_settings(model="m", algorithm="dapo", **REWARD, rl={"resample": 0})).rl
    assert (rl.resample, rl.clip_high, rl.overlong_tokens) == (0, 0.28, 256 // 5)
