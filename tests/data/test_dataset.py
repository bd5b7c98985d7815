"""A whole data set: the order of rows, its statistics, fingerprint and memory, and its preview."""

import gc
import io
import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from harness.chat import assistant, encoder, family, sentencepiece_model, user
from rich.console import Console

from graftwork import UserError
from graftwork.data.dataset import ExampleDataset
from graftwork.data.preview import print_examples

ROWS = [
    {"input_ids": [1, 2, 3]},
    {"input_ids": [4]},
    {"input_ids": [5, 6, 7, 8, 9, 10], "labels": [-100, -100, 7, -100, 9, 10]},
    {"input_ids": [1, 2, 3, 4, 5, 6], "labels": [-100] * 5 + [6]},
    {"input_ids": [70_000, 0]},
]
TWO_TURNS = {"messages": [user("Q"), assistant("A"), user("Q"), assistant("B")]}


def write(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "rows.jsonl")


def build(folder, rows, model=None, **options):
    return ExampleDataset.build(write(folder, rows), encoder(model or folder, vocab_size=100_000, **options))


def test_rows_keep_their_order_and_are_counted_after_truncation(tmp_path):
    with build(tmp_path, ROWS, max_length=5) as dataset:
        assert [example.tokens.tolist() for (example,) in dataset] == [row["input_ids"][:5] for row in ROWS]
        assert [example.weights.tolist() for (example,) in dataset] == [[1, 1], [], [0, 1, 0, 1], [0, 0, 0, 0], [1]]
        assert (len(dataset), dataset.trainable.tolist()) == (5, [0, 2, 4])
        assert dataset[dataset.trainable[-1]][0].tokens.tolist() == [70_000, 0]
        assert [dataset.length_percentile(percent) for percent in (0, 50, 90, 99, 100)] == [1, 3, 5, 5, 5]
        assert dataset.summary() == (
            "5 rows, 16 tokens (5 trained), median length 3, longest 6 before the cut; "
            "2 cut at data.max_length=5 (11% of tokens lost), 2 with nothing to train"
        )
        dataset.require_trainable()


def test_a_row_gives_all_its_branches(tmp_path):
    with build(tmp_path, [TWO_TURNS, ROWS[0], TWO_TURNS], family("qwen3")) as dataset:
        assert [len(branches) for branches in dataset] == [2, 1, 2]
        assert dataset[1][0].tokens.tolist() == [1, 2, 3]
        assert dataset.summary().startswith("3 rows in 5 branches")


def test_the_fingerprint_follows_tokens_loss_masks_and_row_bounds(tmp_path):
    def fingerprint(*rows):
        with build(tmp_path, rows) as dataset:
            return dataset.fingerprint

    same = fingerprint({"input_ids": [1, 2, 3], "labels": [1, 2, -100]})
    assert fingerprint({"id": 9, "input_ids": "[1, 2, 3]", "labels": [-100, 2, -100]}) == same
    assert fingerprint({"input_ids": [1, 2, 4], "labels": [1, 2, -100]}) != same
    assert fingerprint({"input_ids": [1, 2, 3]}) != same
    assert fingerprint({"input_ids": [1, 2]}, {"input_ids": [3]}) != same


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "x" * 200, "completion": "A"}, r"data.max_length=64 cuts every row.*above 219"),
        ({"messages": [user("Q")]}, "no row has an assistant turn"),
        ({"messages": [user("x" * 200), assistant("A", weight=0)]}, "no row has an assistant turn"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "a label other than -100"),
    ],
)
def test_nothing_left_to_train_names_its_cause(row, cause, tmp_path):
    with build(tmp_path, [row], family("qwen3"), max_length=64) as dataset:
        assert (len(dataset), len(dataset.trainable)) == (1, 0)
        with pytest.raises(UserError, match=f"nothing left to train in .*rows.jsonl.*{cause}"):
            dataset.require_trainable()


def test_a_bad_row_stops_the_build_at_its_line(tmp_path):
    with pytest.raises(UserError, match=r"rows.jsonl, line 6: input_ids\[1\] is -1"):
        build(tmp_path, [*ROWS, {"input_ids": [1, -1]}])


def test_a_table_with_named_columns_equals_the_same_json_rows(tmp_path):
    (tmp_path / "rows.csv").write_text("Ask,Say\nQ,007\n")
    rows = encoder(family("chatml"), prompt="ask", completion="say")
    with (
        ExampleDataset.build(str(tmp_path / "rows.csv"), rows) as table,
        build(tmp_path, [{"prompt": "Q", "completion": "007"}], family("chatml")) as lines,
    ):
        assert table.fingerprint == lines.fingerprint


def test_progress_rises_to_the_number_of_rows(tmp_path):
    seen = []
    ExampleDataset.build(write(tmp_path, ROWS[:1] * 250), encoder(tmp_path), seen.append).close()
    assert seen == [100, 200, 250]


def test_memory_grows_by_an_index_alone(tmp_path):
    def peak(count):
        source = write(tmp_path, [{"input_ids": list(range(100))}] * count)
        # A full collection empties CPython's free lists, and 100 kB of tuples are traced as they fill again. So
        # every measurement starts from empty ones.
        gc.collect()
        tracemalloc.start()
        try:
            ExampleDataset.build(source, encoder(tmp_path)).close()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # the first data set also pays for imports and caches
    assert peak(6_000) - peak(3_000) < 3_000 * 64


@pytest.mark.parametrize("count", [10, 2_000], ids=["at the last flush", "on a write"])
def test_a_full_disk_names_tmpdir_and_leaves_nothing(count, tmp_path):
    script = """
import pathlib, resource, sys
from graftwork.config.sections.data import DataSettings
from graftwork.data.dataset import ExampleDataset, RowEncoder
from graftwork.data.processor import TextProcessor
from graftwork import RunError
resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
try:
    processor = TextProcessor(pathlib.Path(), DataSettings())
    ExampleDataset.build(sys.argv[1], RowEncoder(processor, DataSettings(), vocab_size=9, max_length=9))
except RunError as error:
    print(error)
"""
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-B", "-c", script, write(tmp_path, ROWS[:1] * count)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(scratch)})
    assert (done.returncode, done.stderr) == (0, "")
    assert "set TMPDIR" in done.stdout
    assert str(scratch) in done.stdout
    assert not list(scratch.iterdir())


def preview(folder, rows, model, shown=5, encoding="utf-8", **console):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    with build(folder, rows, model) as dataset:
        print_examples(dataset, encoder(model), shown, Console(file=file, width=30, _environ={}, **console))
    file.seek(0)
    return file.read()


def test_the_preview_marks_trained_tokens_through_a_pipe(tmp_path):
    text = preview(tmp_path, [TWO_TURNS, {"text": "hidden"}], family("qwen3"), shown=1)
    assert "Row 1, branch 2 of 2" in text
    assert (
        "A<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦<think>\n\n</think>\n\nB<|im_end|>⟧"
        in text
    )
    assert "hidden" not in text
    assert "\x1b" not in text
    assert "2 rows in 3 branches" in text
    assert "Lengths: shortest 7, median" in text


def test_the_preview_keeps_users_text_as_text(tmp_path):
    rows = [{"prompt": "[/red] :smile: \x1b[2J\r\x9b\u202e", "completion": "[bold]四"}]
    text = preview(tmp_path, rows, family("chatml"), force_terminal=True, color_system="standard")
    assert r"[/red] :smile: \x1b[2J\r\x9b\u202e" in text
    assert "\x1b[32m⟦[bold]四<|im_end|>⟧\x1b[0m" in text
    assert r"[[[bold]\u56db<|im_end|>]]" in preview(tmp_path, rows, family("chatml"), encoding="ascii")


def test_the_preview_keeps_spaces_and_characters_at_the_edge_of_a_span(tmp_path):
    assert "Up?⟦ Yes</s>⟧" in preview(tmp_path, [{"prompt": "Up?", "completion": " Yes"}], sentencepiece_model(None))
    assert "\n⟦四<|im_end|>⟧" in preview(tmp_path, [{"text": "四"}], family("chatml"))


def test_the_preview_shows_ids_that_the_tokenizer_lacks(tmp_path):
    assert "5 6 ⟦7⟧ 8 ⟦9 10⟧" in preview(tmp_path, ROWS, tmp_path)
    assert "70000 ⟦0⟧" in preview(tmp_path, ROWS, family("chatml"))
