"""KTO's rows: their labels as people save them, and which turns a label judges."""

import pytest
from harness.marked_rows import marked

from graftwork import UserError

ROW, SEEN = {"prompt": "Q", "completion": "A"}, "<user>Q<end><assistant>⟦A<end>⟧"
Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
LABELS = [(True, False), (1, 0), (1.0, 0.0), ("+1", "-1"), ("1,0", "0,0"), (" TRUE", "False "), ("Yes", "no")]


@pytest.mark.parametrize(("good", "bad"), [*LABELS, ("WAHR", "FALSCH"), ("thumbs up", "👎")])
def test_labels_are_read_as_people_save_them(good, bad):
    assert [marked(ROW | {"Label": label}, "kto") for label in (good, bad)] == [SEEN, f"-{SEEN}"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROW | {"label": 4}, "should be true or 1"),
        (ROW | {"label": 0.5}, "should be true or 1"),
        (ROW | {"label": "neutral"}, "should be true or 1"),
        (ROW | {"label": ""}, "label is empty"),
        (ROW | {"label": None}, "label is empty"),
        (ROW | {"label": float("nan")}, "label is empty"),
        (ROW | {"liked": True}, "data.label"),
        ({"text": "A", "label": True}, "needs a prompt and an answer"),
        ({"prompt": "Q", "chosen": "A", "rejected": ""}, "rejected is empty"),
    ],
)
def test_a_row_without_a_clear_label_is_refused(row, cause):
    with pytest.raises(UserError, match=cause):
        marked(row, "kto")


def test_the_columns_can_be_named():
    row = {"ask": "Q", "reply": "A", "liked": False, "label": "biology"}
    assert marked(row, "kto", prompt="ask", completion="reply", label="liked") == f"-{SEEN}"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, A, Q, A]},
        {"instruction": "Q", "output": "A", "history": [["Q", "A"]]},
        {"prompt": [Q, A, Q], "completion": [A]},
        {"prompt": "Q", "completion": [Q, A, Q, A]},
    ],
)
def test_a_label_judges_the_last_answer(row):
    assert marked(row | {"kto_tag": False}, "kto") == f"-<user>Q<end><assistant>A<end>{SEEN}"


def test_a_label_judges_every_step_of_a_completion():
    completion = [A, {"role": "tool", "content": "R"}, A]
    assert marked({"prompt": [Q], "completion": completion, "label": True}, "kto").count("⟦") == 2
