"""Rows past data.max_length: truncated, dropped or split, and what is said about it."""

from itertools import pairwise

import pytest
from harness.chat import assistant, encode, encoder, family, oracle, sentencepiece_model, user
from harness.rows import write_rows
from hypothesis import given, settings
from hypothesis import strategies as st

from graftwork import UserError
from graftwork.data.dataset import ExampleDataset, PromptDataset
from graftwork.data.documents import encode_in_parts
from graftwork.data.encoder import RowEncoder

DOCUMENTS = [{"text": "x" * 99}, {"text": "y" * 9}, {"text": "z" * 89}]  # with their EOS, 200 tokens


def build(folder, rows, encode=RowEncoder.encode, **options):
    path = str(write_rows(folder / "rows.jsonl", rows))
    return ExampleDataset.build(path, encoder(family("chatml"), **options), encode=encode)


@settings(max_examples=30)
@given(st.sampled_from(["chatml", "llama3"]), st.text("abcdefgh", min_size=1, max_size=60), st.integers(2, 20))
def test_the_pieces_of_a_document_train_each_token_once_after_the_one_before(name, text, max_length):
    tokenizer = oracle(family(name))
    ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
    pieces = encode(family(name), {"text": text}, max_length=max_length, overflow="split")
    trained = [tuple(piece.tokens[at : at + 2]) for piece in pieces for at in piece.scored_indices()]
    assert trained == list(pairwise(ids))
    lengths = [piece.tokens.size for piece in pieces]
    assert max(lengths) <= min(max_length, min(lengths) + 1)
    if name == "llama3" and max_length > 2:
        assert {piece.tokens[0] for piece in pieces} == {tokenizer.bos_token_id}


@pytest.mark.parametrize("folder", [family("chatml"), sentencepiece_model(None)], ids=["bytes", "sentencepiece"])
def test_a_long_text_is_tokenized_in_parts_to_the_same_tokens(folder):
    text, sizes = "Yes:Y 4\n\n\n  4 Y<|im_end|>\n" * 150, []

    def measured(part):
        sizes.append(len(part))
        return oracle(folder).encode(part, add_special_tokens=False)

    assert encode_in_parts(measured, text, 97) == oracle(folder).encode(text, add_special_tokens=False)
    assert max(sizes) < len(text) / 4


@pytest.mark.parametrize(
    ("overflow", "source_rows", "summary", "warning"),
    [
        ("truncate", [0, 1, 2], "3 rows, 90 tokens (87 trained)", "cut at data.max_length=40, so 55% of the tokens"),
        ("drop", [1], "3 rows, 1 kept, 10 tokens (9 trained)", "dropped at data.max_length=40, so 95% of the tokens"),
        ("split", [0, 0, 0, 1, 2, 2, 2], "3 rows made into 7, 204 tokens (197 trained)", ""),
    ],
)
def test_long_documents_are_counted_before_the_cut(overflow, source_rows, summary, warning, tmp_path, caplog):
    with build(tmp_path, DOCUMENTS, max_length=40, overflow=overflow) as dataset:
        assert [dataset.source_row(row) for row in dataset.trainable] == source_rows
        assert dataset.summary().startswith(f"{summary}, median length 90, longest 100 before the cut")
    assert (warning in caplog.text and "Set data.overflow=split" in caplog.text) if warning else not caplog.text


@pytest.mark.parametrize(
    "row",
    [{"messages": [user("Q"), assistant("A" * 50)]}, {"input_ids": [1] * 50, "labels": [-100] * 9 + [1] * 41}],
    ids=["chat", "labels"],
)
def test_an_answer_is_never_split_from_its_prompt(row, tmp_path, caplog):
    with (
        build(tmp_path, [row], max_length=40) as truncated,
        build(tmp_path, [row], max_length=40, overflow="split") as split,
    ):
        assert split.fingerprint == truncated.fingerprint
    assert "of those to train. Only plain documents are split." in caplog.text


def test_a_pair_is_dropped_whole(tmp_path):
    pairs = [{"prompt": "Q", "chosen": "A", "rejected": "B" * size} for size in (50, 5)]
    with build(tmp_path, pairs, RowEncoder.encode_preference, max_length=40, overflow="drop") as dataset:
        assert [len(row) for row in dataset] == [2] and dataset.source_row(0) == 1


def test_dropping_every_row_is_refused_with_their_length(tmp_path):
    refusal = pytest.raises(UserError, match=r"drop leaves out the rows past data.max_length=5, .* is 90")
    with build(tmp_path, DOCUMENTS, max_length=5, overflow="drop") as dataset, refusal:
        dataset.require_trainable()


def test_prompts_that_are_left_out_are_warned_of(tmp_path, caplog):
    path = str(write_rows(tmp_path / "rows.jsonl", DOCUMENTS))
    PromptDataset.build(path, encoder(family("chatml")), None, max_length=90, check=lambda *_: None).close()
    assert "1 of 3 prompts (33%) are left out at data.max_length=90" in caplog.text
