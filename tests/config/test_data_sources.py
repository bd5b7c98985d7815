from pathlib import Path

import pytest

from graftwork import UserError, load_settings
from graftwork.config.parse import flatten, parse_arguments, to_recipe


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[a.jsonl,*.md, o/n:c@test[:9]]", ["a.jsonl", "*.md", "o/n:c@test[:9]"]),
        ("[{path: 2024, weight: 1e-1}, '*.md']", [{"path": "2024", "weight": 0.1}, "*.md"]),
        ("{path: a, prompt: q, max_rows: 1_000}", [{"path": "a", "prompt": "q", "max_rows": 1000}]),
        ("[ab]*.json[l]", "[ab]*.json[l]"),
        ("[there]", "[there]"),
    ],
)
def test_brackets_make_a_list_unless_they_belong_to_a_path(text, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("[there]").mkdir()
    settings = parse_arguments(["model=m", f"data.train={text}"])
    assert flatten(settings)["data.train"] == expected
    Path("recipe.yaml").write_text(to_recipe(flatten(settings)))
    assert load_settings("recipe.yaml").data == settings.data


def test_sources_get_distinct_names_from_their_paths():
    given = [
        Path("x/train.jsonl.gz"),
        "y/train.csv",
        {"path": Path("z"), "name": "train"},
        "my docs/**/*.md",
        "o/n:c@t",
    ]
    sources = load_settings(model="m", data={"train": given}).data.train_sources
    assert [source.name for source in sources] == ["train-2", "train-3", "train", "my-docs", "n"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "data.eval: the list is empty"),
        ("[a,,b]", "entry 2 should be a source"),
        ("[a, {weight: 2}]", "entry 2 has no path"),
        ("{path: a, wieght: 2}", "data.eval: entry 1 has the key wieght.*Did you mean weight\\?$"),
        ("[{path:a}]", "Put a space after each colon"),
        ("[{path: *.md}]", "Put quotes around a path"),
        ("[{path: a, weight: 0}]", "the weight of entry 1 should be greater than 0"),
        ("[{path: a, weight: .nan}]", "the weight of entry 1 should be a finite number"),
        ("[{path: a, max_rows: true}]", "the max_rows of entry 1 should be a number"),
        ('[{path: a, name: "b\\nc"}]', "the name of entry 1 has a line break"),
        ("[{path: a, name: n}, {path: b, name: n}]", "two entries are named n"),
    ],
)
def test_a_bad_entry_is_named(text, message):
    with pytest.raises(UserError, match=message):
        parse_arguments(["model=m", f"data.eval={text}"])
