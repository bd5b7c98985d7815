"""The row formats of other trainers: one case for each line of the table in docs/data.md."""

import csv
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow.parquet
import pytest
from harness.chat import assistant, result, system, user
from harness.marked_rows import marked

from graftwork import UserError
from graftwork.data.readers import read_rows


@dataclass(frozen=True)
class Case:
    row: dict
    seen: str  # what the model sees; for a row that is refused, after the way on is taken
    use: str = "sft"
    settings: dict = field(default_factory=dict)
    warning: str | None = None
    refusal: str | None = None  # matches the error, including the way on that it names
    way_on: dict = field(default_factory=dict)  # the fields of the case that change


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def parts(role, loss_weight, **values):
    content = [{"type": kind, "value": value} for kind, value in values.items()]
    return {"role": role, "content": content, "loss_weight": loss_weight}


def segments(*pieces):
    return {"segments": [{"label": bool(index % 2), "text": text} for index, text in enumerate(pieces)]}


def with_media(row, column, plain):
    return Case(
        row | {column: ["a.bin"]}, plain, refusal=f"only text is supported.*remove the {column}", way_on={"row": row}
    )


def unpaired(row, column):
    return [
        Case(row | {column: True}, ANSWERED),
        Case(row | {column: False}, "<user>Q<end><assistant>A<end>", warning=f"{column} is false.*not trained"),
        Case(row | {column: True}, ANSWERED, "dpo", refusal="set algorithm=kto", way_on={"use": "kto"}),
        Case(row | {column: False}, f"-{ANSWERED}", "kto"),
    ]


def preference(row, chosen, seen=None):
    """DPO and KTO train on the row. SFT refuses it, and each of its two ways on works."""
    seen = seen or PAIR
    refusal = f"algorithm=dpo.*data.completion={chosen}\\."
    return [
        Case(row, seen, refusal=refusal, way_on={"use": "dpo"}),
        Case(row, seen.replace(" | ", " | -"), "kto"),
        Case(row, seen.partition(" | ")[0], refusal=refusal, way_on={"settings": {"completion": chosen}}),
    ]


Q, A, B = user("Q"), assistant("A"), assistant("B")
ASKED = "<user>Q<end><assistant>"
ANSWERED = f"{ASKED}⟦A<end>⟧"
PAIR = f"{ANSWERED} | {ASKED}⟦B<end>⟧"
SYSTEM = "<system>S<end>"
EARLIER = [user("Q0"), assistant("A0")]
AS_CONTEXT, AS_TRAINED = "<user>Q0<end><assistant>A0<end>", "<user>Q0<end><assistant>⟦A0<end>⟧"
LATER_PAIR = " | ".join(AS_CONTEXT + side for side in PAIR.split(" | "))
SCHEMA = {"name": "f", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "f", "arguments": {"x": 1}}
TEXT_CALL = {"name": "f", "arguments": '{"x": 1}'}
CALLED = '[f {"x": 1}]'
AGENT = f"<system>tools: f<end>{ASKED}⟦{CALLED}<end>⟧<tool>R<end><assistant>⟦A<end>⟧"
NO_TEMPLATE = {"template": "none"}
VERL_ROW = {
    "data_source": "sums",
    "prompt": [Q],
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "A"},
    "extra_info": {"index": 0, "question": "Q", "answer": "A"},
}
LEGACY_ROW = {"prompt": "Q ->", "completion": " A\n"}
SPANS = [{"begin_offset": 0, "end_offset": 0, "train": False}, {"begin_offset": 1, "end_offset": 1, "train": True}]
IN_SEGMENTS = {"row": segments(f"{ASKED}W", "A<end>")}

CASES = {
    ("TRL", "Language modeling"): [Case({"text": "Hi"}, "H⟦i<end>⟧"), Case({"messages": [Q, A]}, ANSWERED)],
    ("TRL", "Prompt-completion"): [
        Case({"prompt": [*EARLIER, Q], "completion": [A]}, AS_CONTEXT + ANSWERED),
        Case({"prompt": "Q", "completion": "A"}, ANSWERED),
        Case({"prompt": "Q", "completion": "A"}, "Q⟦A<end>⟧", settings=NO_TEMPLATE),
        Case({"prompt": ASKED, "completion": "A<end>"}, ANSWERED),
    ],
    ("TRL", "Prompt-only"): [
        Case({"prompt": [Q]}, ASKED, refusal="algorithm=grpo", way_on={"use": "rl"}),
        Case({"prompt": [Q, assistant("So")], "answer": "A"}, f"{ASKED}So", "rl"),
    ],
    ("TRL", "Preference"): [
        *preference({"prompt": [Q], "chosen": [A], "rejected": [B]}, "chosen"),
        *preference({"prompt": "Q", "chosen": "A", "rejected": "B"}, "chosen"),
    ],
    ("TRL", "Preference with an implicit prompt"): [
        *preference({"chosen": [Q, A], "rejected": [Q, B]}, "chosen"),
        *preference(
            {"chosen": "It is blue", "rejected": "It is black"}, "chosen", "It is⟦ blue<end>⟧ | It is⟦ black<end>⟧"
        ),
        Case({"prompt": "Q", "chosen": [*EARLIER, Q, A], "rejected": [*EARLIER, Q, B]}, LATER_PAIR, "dpo"),
        Case({"prompt": "Q0", "chosen": [*EARLIER, Q, A], "rejected": [*EARLIER, Q, B]}, LATER_PAIR, "dpo"),
        Case({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A], "score": 8}, PAIR, "dpo"),
    ],
    ("TRL", "Unpaired preference"): unpaired({"prompt": [Q], "completion": [A]}, "label"),
    ("TRL", "Stepwise supervision"): [
        Case(
            {"prompt": "Q", "completions": ["A"], "labels": [True]},
            ANSWERED,
            refusal="process reward model.*in a completion column",
            way_on={"row": {"prompt": "Q", "completion": "A"}},
        )
    ],
    ("TRL", "Tool calling"): [
        Case({"messages": [Q, assistant(tool_calls=[{"function": CALL}]), result("R"), A], "tools": TOOLS}, AGENT)
    ],
    ("TRL", "Template variables"): [
        Case(
            {"messages": [Q, A], "chat_template_kwargs": {"enable_thinking": False}},
            f"<system>no thinking<end>{ANSWERED}",
        )
    ],
    ("TRL", "Tokenized"): [Case({"input_ids": [32, 33, 34], "completion_mask": [0, 0, 1]}, "AB⟦C⟧")],
    ("TRL", "Vision"): [
        Case(
            {"messages": [user([{"type": "image"}, {"type": "text", "text": "Q"}]), A], "images": ["a.png"]},
            ANSWERED,
            refusal="part of type 'image'.*remove it",
            way_on={"row": {"messages": [user([{"type": "text", "text": "Q"}]), A]}},
        )
    ],
    ("Axolotl", "Chat"): [
        Case({"conversations": sharegpt(("human", "Q"), ("gpt", "A")), "system": "S"}, SYSTEM + ANSWERED),
        Case({"conversations": [{"role": "human", "value": "Q"}, {"role": "bot", "value": "A"}]}, ANSWERED),
    ],
    ("Axolotl", "Turn flags"): [
        *(
            Case({"messages": [user("Q0"), assistant("A0", **{key: False}), Q, A | {key: True}]}, AS_CONTEXT + ANSWERED)
            for key in ("train", "training")
        ),
        Case(
            {"messages": [Q | {"train": True}, A]},
            "<user>⟦Q<end>⟧<assistant>⟦A<end>⟧",
            refusal="user message that sets train.*segments",
            way_on={"row": segments("<user>", "Q<end>", "<assistant>", "A<end>")},
        ),
    ],
    ("Axolotl", "Flags within a turn"): [
        Case(
            {"messages": [Q, assistant("WA", train_detail=SPANS)]},
            f"{ASKED}W⟦A<end>⟧",
            refusal="only some of its text, by train_detail.*segments",
            way_on=IN_SEGMENTS,
        ),
        Case(
            {"messages": [Q, assistant([{"type": "text", "text": "W", "train": False}, {"text": "A"}])]},
            f"{ASKED}W⟦A<end>⟧",
            refusal="flags of its content parts.*segments",
            way_on=IN_SEGMENTS,
        ),
        Case({"messages": [user("Q0"), assistant([{"text": "A0", "weight": 0}]), Q, A]}, AS_CONTEXT + ANSWERED),
    ],
    ("Axolotl", "Template-free"): [Case(segments("Q", "A", " and ", "B<end>"), "Q⟦A⟧ and ⟦B<end>⟧")],
    ("Axolotl", "Instructions"): [
        Case({"INSTRUCTION": "Q", "RESPONSE": "A"}, ANSWERED),
        Case({"question": "Q", "category": "C", "answer": "A"}, ANSWERED, warning="category.*name it input"),
        Case({"question": "Q", "input": "C", "answer": "A"}, "<user>Q\n\nC<end><assistant>⟦A<end>⟧"),
        Case({"system_prompt": "S", "question": "Q", "response": "A"}, SYSTEM + ANSWERED),
        Case({"article": "C", "question": "Q", "answer": "A"}, "<user>Q\n\nC<end><assistant>⟦A<end>⟧"),
    ],
    ("Axolotl", "Instructions with more answers"): [
        Case(
            {"instruction": "Q", "output": "A", "reflection": "R", "corrected": "C"},
            ANSWERED,
            warning="and not reflection, corrected",
        )
    ],
    ("Axolotl", "Other names"): [
        Case(
            {prompt: "Q", completion: "A"},
            ANSWERED,
            refusal="data.prompt and data.completion",
            way_on={"settings": {"prompt": prompt, "completion": completion}},
        )
        for prompt, completion in (("article", "summary"), ("message_1", "message_2"), ("prompt", "generation"))
    ],
    ("Axolotl", "Preference"): [
        *preference({"instruction": "Q", "chosen_response": "A", "rejected_response": "B"}, "chosen_response"),
        *preference({"messages": [Q], "chosen": A, "rejected": B}, "chosen"),
        Case(
            {"system": "S", "input": "Q", "chosen": "A", "rejected": "B"},
            SYSTEM + PAIR.replace("| ", "| " + SYSTEM),
            "dpo",
        ),
    ],
    ("Axolotl", "Ranked answers"): [
        Case(
            {"prompt": "Q", "answers": [{"answer": "A", "rank": 1}, {"answer": "B", "rank": 2}]},
            PAIR,
            "dpo",
            refusal="better answer in chosen",
            way_on={"row": {"prompt": "Q", "chosen": "A", "rejected": "B"}},
        )
    ],
    ("LLaMA-Factory", "Alpaca"): [
        Case(
            {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["Q0", "A0"]]},
            f"{SYSTEM}{AS_TRAINED}<user>Q\n\nI<end><assistant>⟦A<end>⟧",
        ),
        Case(
            {"instruction": "Q", "output": "A", "history": [["Q0", "A0"]]},
            AS_CONTEXT + ANSWERED,
            settings={"completion": "output"},
        ),
    ],
    ("LLaMA-Factory", "ShareGPT"): [
        Case(
            {
                "conversations": sharegpt(
                    ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "R"), ("gpt", "A")
                ),
                "tools": json.dumps([SCHEMA]),
            },
            AGENT,
        ),
        Case({"messages": [system("S"), Q, A], "system": "T"}, SYSTEM + ANSWERED, warning="not see the system column"),
    ],
    ("LLaMA-Factory", "Preference"): [
        *preference(
            {"instruction": "Q", "history": [["Q0", "A0"]], "chosen": "A", "rejected": "B"}, "chosen", LATER_PAIR
        ),
        Case(
            {"conversations": sharegpt(("human", "Q"))}
            | dict(zip(("chosen", "rejected"), sharegpt(("gpt", "A"), ("gpt", "B")), strict=True)),
            PAIR,
            "dpo",
        ),
    ],
    ("LLaMA-Factory", "KTO"): [
        *unpaired({"instruction": "Q", "output": "A"}, "kto_tag"),
        *unpaired({"messages": [Q, A]}, "label"),
    ],
    ("LLaMA-Factory", "Typed parts (v1)"): [
        Case(
            {
                "messages": [
                    parts("user", 0.0, text="Q"),
                    parts("assistant", 0.0, tool_call=json.dumps(CALL)),
                    parts("tool", 0.0, text="R"),
                    parts("assistant", 1.0, reasoning="T", text="A"),
                ]
            },
            f"{ASKED}{CALLED}<end><tool>R<end><assistant>⟦(T)A<end>⟧",
        ),
        *preference({"chosen_messages": [Q, A], "rejected_messages": [Q, B]}, "chosen_messages"),
    ],
    ("LLaMA-Factory", "Multimodal"): [
        with_media({"messages": [user(f"<{kind}>"), A]}, f"{kind}s", f"<user><{kind}><end><assistant>⟦A<end>⟧")
        for kind in ("image", "video", "audio")
    ],
    ("ms-swift", "Messages"): [
        *(
            Case({"messages": [user("Q0"), assistant("A0", **flag), Q, A | {"loss": True}]}, AS_CONTEXT + ANSWERED)
            for flag in ({"loss": False}, {"loss_scale": 0.0})
        ),
        Case(
            {"messages": [Q, A | {"loss_scale": 2.0}]},
            ANSWERED,
            refusal="loss_scale 2.0. Give 1",
            way_on={"row": {"messages": [Q, A | {"loss_scale": 1}]}},
        ),
    ],
    ("ms-swift", "Exchanges"): [
        Case(
            {"system": "S", "conversation": [{"human": "Q0", "assistant": "A0"}, {"assistant": "A", "human": "Q"}]},
            SYSTEM + AS_TRAINED + ANSWERED,
        )
    ],
    ("ms-swift", "Query-response"): [
        Case({"system": "S", "query": "Q", "response": "A", "history": [["Q0", "A0"]]}, SYSTEM + AS_TRAINED + ANSWERED),
        Case({"query": "Q", "response": "A"}, ASKED, "rl"),
    ],
    ("ms-swift", "Agent"): [
        Case(
            {
                "tools": json.dumps(TOOLS),
                "messages": [
                    Q,
                    assistant("So"),
                    *2 * [{"role": "tool_call", "content": json.dumps(CALL)}],
                    *2 * [{"role": "tool_response", "content": "R"}],
                    A,
                ],
            },
            f"<system>tools: f<end>{ASKED}⟦So{2 * CALLED}<end>⟧{2 * '<tool>R<end>'}<assistant>⟦A<end>⟧",
        )
    ],
    ("ms-swift", "Preference"): [
        Case({"messages": [*EARLIER, Q, A], "rejected_response": "B"}, LATER_PAIR, "dpo"),
        Case({"messages": [Q, A], "rejected_response": [B]}, PAIR, "dpo"),
        Case({"messages": [*EARLIER, Q, A], "rejected_messages": [*EARLIER, Q, B]}, LATER_PAIR, "dpo"),
        Case({"query": "Q", "response": "A", "rejected_response": "B"}, PAIR, "dpo"),
        Case({"messages": [Q, A], "rejected_response": "B"}, ANSWERED, warning="and not rejected_response"),
    ],
    ("ms-swift", "KTO"): unpaired({"messages": [Q, A]}, "label"),
    ("ms-swift", "GRPO"): [Case({"messages": [*EARLIER, Q], "solution": "A"}, AS_CONTEXT + ASKED, "rl")],
    ("ms-swift", "Pretraining"): [
        Case({"messages": [assistant("Hi")]}, "<assistant>⟦Hi<end>⟧", warning="plain document, set data.template=none"),
        Case({"messages": [assistant("Hi")]}, "H⟦i<end>⟧", settings=NO_TEMPLATE),
    ],
    ("ms-swift", "Classification"): [
        Case(
            {"messages": [Q], "label": 0},
            f"{ASKED}⟦0<end>⟧",
            refusal="classifier.*data.completion=label",
            way_on={"settings": {"completion": "label"}},
        )
    ],
    ("verl", "RL"): [Case(VERL_ROW, ASKED, "rl")],
    ("verl", "Single-turn SFT"): [
        Case(
            VERL_ROW,
            ANSWERED,
            refusal="data.prompt and data.completion",
            way_on={"settings": {"prompt": "extra_info.question", "completion": "extra_info.answer"}},
        ),
        Case(
            {"Info": json.dumps(VERL_ROW["extra_info"])},  # as a CSV cell holds it
            ANSWERED,
            settings={"prompt": "info.question", "completion": "info.answer"},
        ),
    ],
    ("verl", "Multi-turn SFT"): [
        Case({"messages": [Q, A], "enable_thinking": False}, f"<system>no thinking<end>{ANSWERED}"),
        Case(
            {"messages": [Q, A], "enable_thinking": True},
            ANSWERED,
            settings={"template_args": {"enable_thinking": False}},
        ),
    ],
    ("OpenAI", "Legacy completions"): [
        Case(LEGACY_ROW, "<user>Q -><end><assistant>⟦ A\n<end>⟧", warning="separator.*data.template=none"),
        Case(LEGACY_ROW, "Q ->⟦ A\n<end>⟧", settings=NO_TEMPLATE),
    ],
    ("OpenAI", "Chat"): [
        Case({"messages": [user("Q0"), assistant("A0", weight=0), Q, A | {"weight": 1}]}, AS_CONTEXT + ANSWERED),
        Case({"messages": [Q, assistant(None, refusal="A")]}, ANSWERED),
        Case({"messages": [Q, assistant([{"type": "refusal", "refusal": "A"}])]}, ANSWERED),
        Case({"messages": [Q | {"name": "Ann"}, A]}, ANSWERED, warning="no place for the name field of user"),
    ],
    ("OpenAI", "Tools"): [
        Case(
            {
                "messages": [
                    Q,
                    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": TEXT_CALL}]},
                    result("R") | {"tool_call_id": "1"},
                    A,
                ],
                "tools": TOOLS,
                "parallel_tool_calls": False,
            },
            AGENT,
        )
    ],
    ("OpenAI", "Legacy functions"): [
        Case(
            {
                "messages": [
                    Q,
                    {"role": "assistant", "function_call": TEXT_CALL},
                    {"role": "function", "name": "f", "content": "R"},
                    A,
                ],
                "functions": [SCHEMA],
            },
            AGENT,
        )
    ],
    ("OpenAI", "DPO"): preference(
        {"input": {"messages": [Q], "tools": TOOLS}, "preferred_output": [A], "non_preferred_output": [B]},
        "preferred_output",
        " | ".join(f"<system>tools: f<end>{side}" for side in PAIR.split(" | ")),
    ),
    ("OpenAI", "Reinforcement fine-tuning"): [Case({"messages": [Q], "reference_answer": {"x": 1}}, ASKED, "rl")],
}


def test_the_table_in_the_docs_has_a_line_for_each_case():
    page = (Path(__file__).parents[2] / "docs/data.md").read_text()
    section = page.partition("## Formats of other trainers\n")[2].partition("\n## ")[0]
    assert re.findall(r"(?m)^\| (.+?) \| (.+?) \|", section)[1:] == list(CASES)


@pytest.mark.parametrize("name", CASES, ids=": ".join)
def test_a_format_gives_its_result_or_a_way_on_that_works(name, caplog):
    for case in CASES[name]:
        caplog.clear()
        if case.refusal:
            with pytest.raises(UserError, match=case.refusal):
                marked(case.row, case.use, **case.settings)
        taken = replace(case, **case.way_on)
        assert marked(taken.row, taken.use, **taken.settings) == case.seen
        # With data.completion, the side that is left out gets its warning.
        warnings = [text for text in caplog.messages if not (case.refusal and re.search("not (rej|non_pre)", text))]
        assert [bool(re.search(str(case.warning), text)) for text in warnings] == [True] * bool(case.warning), warnings


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
        writer.writeheader()
        for row in rows:
            writer.writerow({name: json.dumps(x) if isinstance(x, list | dict) else x for name, x in row.items()})


def write_parquet(path, rows):
    names = dict.fromkeys(name for row in rows for name in row)
    pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in names}), path)


@pytest.mark.parametrize(("suffix", "write"), [("csv", write_csv), ("parquet", write_parquet)])
def test_a_format_gives_the_same_result_in_a_table_with_blank_cells(suffix, write, tmp_path):
    path = tmp_path / f"rows.{suffix}"
    for case in (replace(case, **case.way_on) for cases in CASES.values() for case in cases):
        blank = dict.fromkeys(("system", "tools", "history", "label", "text", "enable_thinking"))
        with suppress(pyarrow.ArrowInvalid):  # no Parquet file has a message of text beside one of parts
            write(path, [blank | case.row])
            (row,) = read_rows(str(path))
            assert marked(row, case.use, **case.settings) == case.seen, row
