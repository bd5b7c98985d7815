"""Several sources: the order of their rows, and their metrics apart and together."""

import json
import math
from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest
from harness.chat import encoder, family
from harness.oracles import load_oracle, mean_loss
from harness.rows import random_examples, read_rows, write_rows
from harness.runs import RESUME, assert_same_run, column
from hypothesis import given
from hypothesis import strategies as st

from graftwork import UserError, load_settings
from graftwork.data.dataset import ExampleDataset, PromptDataset
from graftwork.trainers.mixing import Interleaving, holdout_counts, shares_of
from graftwork.trainers.rewards.answers import AnswerFinder
from graftwork.trainers.splits import DataSplit, Mixture

SHORT, LONG = random_examples((6, 3, 9)), random_examples((40, 21, 33, 17, 25), seed=1)


@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=5), st.integers(0, 150))
def test_every_stretch_of_a_mix_has_its_shares_and_any_position_resumes_it(weights, position):
    shares = shares_of(weights)
    order = [Interleaving(shares)[index] for index in range(position + 20)]
    due = sorted(((2 * row + 1) / share, source, row) for source, share in enumerate(shares) for row in range(170))
    assert order == [(source, row) for _, source, row in due[: len(order)]]
    for source, weight in enumerate(weights):
        taken = [number for own, number in order if own == source]
        assert taken == list(range(len(taken)))
        share = weight / sum(weights)
        assert abs(len(taken) - len(order) * share) <= (1 + len(weights) * share) / 2


def test_every_source_has_rows_held_out_and_rows_to_train():
    assert holdout_counts(11, [100, 10]) == [10, 1]
    assert holdout_counts(4, [1000, 2, 1]) == [3, 1, 0]
    assert holdout_counts(0.1, [100, 3, 1]) == [10, 1, 0]
    with pytest.raises(UserError, match="leaves nothing to train in one of the sources"):
        holdout_counts(4, [3, 2])


@pytest.fixture
def split_of(tmp_path, monkeypatch):
    """Opens data settings over a.jsonl, with the rows 0 to 4, b.jsonl with 100 to 139, and ab.jsonl with both."""
    monkeypatch.chdir(tmp_path)
    for name, numbers in {"a": range(5), "b": range(100, 140), "ab": [*range(5), *range(100, 140)]}.items():
        write_rows(tmp_path / f"{name}.jsonl", [{"input_ids": [number, 0]} for number in numbers])
    with ExitStack() as stack:
        yield lambda **data: DataSplit.open(
            load_settings(model="m", data=data),
            lambda source: stack.enter_context(ExampleDataset.build(source, encoder(tmp_path))),
        )


def numbers(rows, count, seed=0, position=0):
    return [int(example.tokens[0]) for (example,) in map(rows.reader(seed), range(position, position + count))]


def test_sources_without_weights_are_one_file(split_of):
    joined, whole = split_of(train=["a.jsonl", "b.jsonl"]), split_of(train="ab.jsonl")
    assert numbers(joined.train, 100, position=7) == numbers(whole.train, 100, position=7)
    assert split_of(train=[{"path": "ab.jsonl", "weight": 2}]).fingerprints == whole.fingerprints
    limited = split_of(train=["a.jsonl", {"path": "b.jsonl", "max_rows": 3}], max_rows=2)
    assert numbers(limited.train, 6, seed=None) == [0, 1, 100, 101, 102, 0]


def test_a_source_repeats_only_once_all_of_it_is_taken(split_of):
    def mix(first, second):
        return split_of(train=[{"path": "a.jsonl", "weight": first}, {"path": "b.jsonl", "weight": second}])

    rows = mix(3, 1).train
    order = numbers(rows, 160)
    small, large = [number for number in order if number < 100], [number for number in order if number >= 100]
    passes = [tuple(small[start : start + 5]) for start in range(0, 120, 5)]
    assert all(sorted(taken) == list(range(5)) for taken in passes) and len(set(passes)) > 10
    assert sorted(large) == list(range(100, 140)) != large
    assert len(rows) == 45 and numbers(rows, 60, position=77) == order[77:137]
    assert "every 45 rows hold: a 75% (6.75 times over), b 25% (0.281 times over)" in rows.summary()
    assert mix(0.3, 0.1).fingerprints == mix(3, None).fingerprints != mix(2, 1).fingerprints


def test_a_row_that_is_held_out_of_a_mix_is_never_trained(split_of):
    split = split_of(train=[{"path": "a.jsonl", "weight": 3}, "b.jsonl"], holdout=9)
    held_out, trained = set(numbers(Mixture(split.held_out.parts), 9)), set(numbers(split.train, 200))
    assert Counter(number < 100 for number in held_out) == {True: 1, False: 8}
    assert len(trained) == 36 and not trained & held_out
    assert split.facts["Validation"] == "9 of those rows, held out: 1 of a, 8 of b"
    assert split.held_out.repeats == pytest.approx([9 * 3 / 4, 9 / 4 / 8])  # validation is weighed as training is


def test_a_held_out_row_that_another_source_trains_on_is_warned_of(split_of, caplog):
    split_of(train=["a.jsonl", "b.jsonl"], holdout=9)
    assert not caplog.text
    split = split_of(train=["ab.jsonl", "b.jsonl"], holdout=9)
    leaked = set(numbers(split.held_out, 9)) & set(numbers(split.train, 76))
    assert leaked and f"also holds {len(leaked)} of the" in caplog.text


@pytest.fixture
def recipe(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "short.jsonl", SHORT)
    write_rows(tmp_path / "long.jsonl", LONG)
    return {"model": model("qwen3"), "dtype": "float32", "data.eval": "[short.jsonl, {path: long.jsonl, name: big}]"}


def test_each_source_is_validated_apart_and_a_mix_resumes(command, recipe, tmp_path):
    mix = "[{path: short.jsonl, weight: 2}, {path: long.jsonl, weight: 1}]"
    recipe |= {"data.train": mix, "train.batch_size": 3, "train.eval_every": 2, "optim.schedule": "constant"}
    shown = command("train", recipe, {"train.steps": 4, "output": "whole"}).err
    first, reference = read_rows(tmp_path / "whole/metrics.jsonl")[0], load_oracle(recipe["model"])
    for suffix, rows in {"": SHORT + LONG, "/short": SHORT, "/big": LONG}.items():
        assert first[f"initial_eval_loss{suffix}"] == pytest.approx(mean_loss(reference, rows).item(), abs=1e-4)
    assert f"before training (short {first['initial_eval_loss/short']:.4f}, big " in shown

    command("train", recipe, {"train.steps": 2, "output": "parts"})
    changed = {"data.train": mix.replace("2", "3"), "output": "parts"}
    assert "the sources' weights" in command("train", recipe, RESUME, changed, expect=2).err
    command("train parts/recipe.yaml", RESUME, {"train.steps": 4})
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_weights_on_validation_sources_count_as_repeats(command, recipe):
    weighted = {"data.eval": "[{path: short.jsonl, weight: 9}, {path: long.jsonl, weight: 5}]"}
    result = json.loads(command("eval --json", recipe, weighted).out)["base"]
    expected = mean_loss(load_oracle(recipe["model"]), 3 * SHORT + LONG).item()
    assert (result["loss"], math.log(result["perplexity"])) == pytest.approx((expected, expected), abs=1e-4)
    table = [line.split()[:2] for line in command("eval", recipe).out.splitlines()]
    assert table[2:] == [["short", f"{result['loss/short']:.4f}"], ["big", f"{result['loss/long']:.4f}"]]


def test_lines_name_their_source_and_its_row(command, recipe):
    dropping = {"data.max_length": 30, "data.overflow": "drop"}
    scored = map(json.loads, command("score", recipe, dropping).out.splitlines())
    kept = [("short", 0), ("short", 1), ("short", 2), ("big", 1), ("big", 3), ("big", 4)]
    assert [(line["source"], line["row"]) for line in scored] == kept

    def sampled(more):
        outcome = command("generate", recipe, more, {"sampling.max_new_tokens": 3})
        return list(map(json.loads, outcome.out.splitlines()))

    assert sampled({})[3:] == [{"source": "big"} | line for line in sampled({"data.eval": "long.jsonl"})]


def test_pairs_are_validated_by_source(command, chat_model, tmp_path):
    pairs = [{"prompt": f"{number}?", "chosen": "yes" * number, "rejected": "no"} for number in range(1, 6)]
    parts = [str(write_rows(tmp_path / f"{name}.jsonl", rows)) for name, rows in (("a", pairs[:1]), ("b", pairs[1:]))]
    whole = write_rows(tmp_path / "whole.jsonl", pairs)
    recipe = {"model": chat_model, "algorithm": "dpo", "dtype": "float32"}
    command("train", recipe, {"data.train": whole, "data.eval": parts, "optim.lr": 0.01, "output": tmp_path / "out"})
    (line,) = read_rows(tmp_path / "out/metrics.jsonl")
    tuned = json.loads(command("eval --json", recipe, {"data.eval": whole, "adapter": tmp_path / "out"}).out)["adapter"]
    assert {key: line[f"eval_{key}"] for key in tuned} == pytest.approx(tuned, abs=1e-4)
    assert line["eval_margin/a"] != line["eval_margin/b"]
    splitting = {"data.train": whole, "data.overflow": "split", "output": tmp_path / "other"}
    assert "split is for documents" in command("train", recipe, splitting, expect=2).err
    naming = {"data.train": [{"path": str(whole), "completion": "chosen"}], "output": tmp_path / "other"}
    assert "completion has no effect" in command("train", recipe, naming, expect=2).err


def test_a_row_is_graded_by_the_answer_column_of_its_own_source(tmp_path):
    row = {"prompt": "Q", "answer": "1", "gold": "2"}
    sources = [{"path": write_rows(tmp_path / "rows.jsonl", [row]), "completion": name} for name in (None, "gold")]
    settings = load_settings(model="m", data={"train": sources}, rl={"reward": "number"})
    with ExitStack() as stack:
        build = partial(PromptDataset.build, encoder=encoder(family("chatml")), on_progress=None, max_length=None)
        datasets = [stack.enter_context(build(source, check=lambda *_: None)) for source in settings.data.train_sources]
        finder = AnswerFinder("number", settings, datasets)
        assert [finder.answers(dataset[0]) for dataset in datasets] == [["1"], ["2"]]


def test_each_source_of_prompts_has_its_own_columns(command, chat_model, tmp_path):
    """Any sample matches the pattern of the first source, and none that of the second."""
    write_rows(tmp_path / "a.jsonl", [{"ask": "Q", "pattern": "^"}] * 2)
    write_rows(tmp_path / "b.jsonl", [{"prompt": "Q", "ask": "", "pattern": "never said"}] * 4)
    sources = [{"path": str(tmp_path / "a.jsonl"), "prompt": "ask"}, str(tmp_path / "b.jsonl")]
    recipe = {"model": chat_model, "algorithm": "grpo", "rl.reward": "regex", "sampling.max_new_tokens": 2}
    data = {"data.train": sources, "data.holdout": 3, "train.batch_size": 3, "output": tmp_path / "out"}
    command("train", recipe, data, {"sampling.n": 2})
    rewards = [column(tmp_path / "out", f"eval_reward{suffix}")[-1] for suffix in ("", "/a", "/b")]
    assert rewards == pytest.approx([1 / 3, 1, 0])
