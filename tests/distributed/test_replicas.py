"""Data replicas that each read only their own rows train, validate and log as one process does."""

from functools import partial

import pytest
from harness import replica_ranks
from harness.rows import random_examples, read_rows, write_rows
from harness.runs import column, contents, untimed

from graftwork import launch, load_settings
from graftwork.cli import commands

ROWS = 48


@pytest.mark.parametrize(
    "layout", [{"parallel.dp": 3}, pytest.param({"parallel.dp": 2, "parallel.pp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_runs_equal_those_of_one_process(chat_model, rl_recipe, tmp_path, layout):
    plain = write_rows(tmp_path / "plain.jsonl", random_examples(range(4, 4 + ROWS), prefix=2))
    bad = write_rows(tmp_path / "bad.jsonl", [{"input_ids": [1, 2]}] * 6 + [{"input_ids": []}])
    rows = [{"prompt": f"{number % 4}?", "chosen": "Yes" * number, "rejected": "No"} for number in range(1, 8)]
    pairs = write_rows(tmp_path / "pairs.jsonl", rows)
    common = {"model": chat_model, "dtype": "float32", "train.steps": 2, "optim.lr": 0.003, "optim.eps": 1e-4}
    small = common | {"data.train": pairs, "data.holdout": 2, "train.batch_size": 4}  # so replicas are often idle
    recipes = [
        common | {"data.train": plain, "train.batch_size": ROWS // 2},
        small | {"algorithm": "dpo", "dpo.sft_coef": 0.5},
        small | {"algorithm": "kto", "kto.undesirable_weight": 0.01, "train.steps": 3},
        rl_recipe | {"optim.eps": 1e-4, "rl.kl_coef": 0.1, "rl.minibatches": 2},
        common | {"data.train": bad},
    ]
    cases = [load_settings(**one | layout | {"output": tmp_path / f"many{n}"}) for n, one in enumerate(recipes)]
    (sft, *_, refused), refusals, by_node = launch(partial(replica_ranks.train_each, cases=cases), cases[0])

    for number, recipe in enumerate(recipes[:-1]):
        one, many = tmp_path / f"one{number}", tmp_path / f"many{number}"
        commands.train(load_settings(**recipe | {"output": one}))
        for line, expected in zip(*(read_rows(run / "metrics.jsonl") for run in (many, one)), strict=True):
            ignored = {"dead_expert_share": 0}  # it goes by the tokens computed, and each replica computes a prefix
            assert untimed(line) | ignored == pytest.approx(untimed(expected) | ignored, rel=1e-3, abs=1e-5)
        texts = [
            {k: v for k, v in contents(run / "adapter").items() if k.startswith("tokenizer")} for run in (one, many)
        ]
        assert texts[0] == texts[1]
    logged = [[line | {"logprobs": None} for line in read_rows(run / "rollouts.jsonl")] for run in (one, many)]
    assert logged[0] == logged[1]

    assert column(tmp_path / "many2", "kl_baseline")[-1] > 0
    tokenized, read, _ = zip(*sft, strict=True)
    assert tokenized[0] == sum(tokenized) == ROWS
    assert max(read) <= 2 * ROWS / layout["parallel.dp"] + 4
    assert all(error.startswith(f"{bad}, line 7: input_ids is empty") for *_, error in refused)
    assert {error[:21] for error in refusals} == {"Example 7 has token 1"}
    assert all(count == ROWS and "other rows on the node of rank 1" in error for count, error in by_node)


@pytest.mark.slow
def test_eval_with_fewer_rows_than_replicas_equals_that_of_one_process(chat_model, tmp_path):
    choices = write_rows(tmp_path / "choices.jsonl", [{"question": "Q?", "choices": ["a b", "c"], "answer": 1}])
    sources = [
        {"path": str(write_rows(tmp_path / f"{name}.jsonl", random_examples(lengths))), "name": name, "weight": 1}
        for name, lengths in {"several": (4, 9, 6), "single": (7,)}.items()
    ]
    one, many = (
        [
            load_settings(model=chat_model, data={"eval": rows}, parallel={"dp": dp}, dtype="float32")
            for rows in (choices, sources)
        ]
        for dp in (1, 2)
    )
    found = launch(partial(replica_ranks.evaluate_each, cases=many), many[0])
    assert found == [pytest.approx(metrics, rel=1e-4) for metrics in replica_ranks.evaluate_each(None, one)]
