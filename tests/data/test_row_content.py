"""Prompts and preference pairs against TRL, text that is rendered already, and warnings of content that is left out."""

import json
import random
import re

import numpy as np
import pytest
from harness.chat import ORIGIN, assistant, byte_model, call, encoder, family, oracle, result, system, turns, user
from harness.marked_rows import marked, short_model
from trl.data_utils import extract_prompt, maybe_apply_chat_template, maybe_extract_prompt

from graftwork import UserError
from graftwork.data.dataset import PromptDataset
from graftwork.data.messages import Message
from graftwork.data.readers import Row

Q, A, B = user("Q"), assistant("A"), assistant("B")
CONTEXT = [system("S"), user("Q0"), assistant("A0"), Q]


@pytest.mark.parametrize("prompt", [None, "Q", "Q0", "Q ", "Other"])
def test_whole_chats_are_split_as_in_trl(prompt):
    folder = family("llama3")
    row = {"chosen": [*CONTEXT, A], "rejected": [*CONTEXT, B]} | ({"prompt": prompt} if prompt else {})
    texts = maybe_apply_chat_template(maybe_extract_prompt(row), oracle(folder))
    expected = [f"{texts['prompt']}⟦{texts[side]}⟧" for side in ("chosen", "rejected")]
    assert marked(row, "dpo", folder) == " | ".join(expected)


@pytest.mark.parametrize("prompt", [CONTEXT, CONTEXT[:2], CONTEXT[1:], [Q]])
def test_messages_that_repeat_the_prompt_hold_it_once(prompt):
    row = {"prompt": prompt, "chosen": [*CONTEXT, A], "rejected": [*CONTEXT, B]}
    assert marked(row, "dpo") == marked({"prompt": CONTEXT, "chosen": [A], "rejected": [B]}, "dpo")
    assert marked(row | {"prompt": [system("S"), Q], "chosen": [Q, A], "rejected": [Q, B]}, "dpo").count("Q") == 2


def test_whole_texts_keep_their_tokens_and_share_one_context():
    """Tokens that both sides share cancel in DPO's loss, so a context that is no longer than TRL's gives its loss."""
    folder, rng = family("llama3"), random.Random(0)  # the tokenizer merges two newlines, and a space with a 4
    rows, tokenizer = encoder(folder), oracle(folder)

    def text(length):
        return "".join(rng.choices(["a", "b", "4", " ", "\n", "é", "ê", "四"], k=length))

    for _ in range(200):
        start = "Ask:" + text(rng.randrange(4))
        pair = {side: start + text(rng.randrange(4)) for side in ("chosen", "rejected")}
        examples = rows.encode_preference(Row(pair, ORIGIN)).examples
        if pair["chosen"] == pair["rejected"]:
            assert not examples[0].trained_tokens
            continue
        (context, chosen), (other_context, rejected) = turns(examples)
        assert context == other_context
        assert [context + chosen, context + rejected] == [
            tokenizer.encode(x + tokenizer.eos_token) for x in pair.values()
        ]
        assert tokenizer.decode(context).startswith("<|begin_of_text|>Ask:")
        if not any(first.startswith(second) for first, second in (pair.values(), [*pair.values()][::-1])):
            assert len(context) <= len(tokenizer.encode(extract_prompt(pair)["prompt"]))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"ask": "Q", "chosen": "A", "rejected": "B"}, "do not start with the same text.*data.prompt"),
        ({"chosen": [A], "rejected": [B]}, "do not start with the same messages.*data.prompt"),
        ({"chosen": [Q, A], "rejected": [user("Other"), B]}, "do not start with the same messages"),
        ({"prompt": "Other", "chosen": [Q, A], "rejected": "B"}, "do not start with the same messages"),
        ({"prompt": "Q", "chosen": "A", "rejected": ""}, "chosen or rejected is empty"),
        ({"messages": [Q], "rejected_response": "B"}, "should end in the chosen answer"),
    ],
)
def test_a_bad_pair_is_named(row, cause):
    with pytest.raises(UserError, match=f"^{ORIGIN}: .*{cause}"):
        marked(row, "dpo")


def test_an_opening_is_continued_as_in_trl_and_an_answer_is_left_out():
    folder, chat = family("llama3"), [*CONTEXT, assistant("So")]
    assert (
        marked({"prompt": chat}, "rl", folder) == maybe_apply_chat_template({"prompt": chat}, oracle(folder))["prompt"]
    )
    asked = maybe_apply_chat_template({"prompt": CONTEXT}, oracle(folder))["prompt"]
    assert marked({"messages": chat}, "rl", folder) == asked
    assert marked({"dialog": chat}, "rl", folder, prompt="dialog") == asked


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"messages": [*CONTEXT, A]}, "A"),
        ({"messages": [Q], "solution": "A"}, "A"),
        ({"prompt": [Q], "completion": [A]}, "A"),
        ({"prompt": "Q", "chosen": A, "rejected": B}, "A"),
        ({"prompt": [Q, assistant("So")]}, None),
        ({"prompt": "Q", "answer": ["A", "B"]}, None),
        ({"text": "Q"}, None),
    ],
)
def test_a_prompt_keeps_the_answer_that_it_leaves_out(row, answer):
    assert encoder(short_model()).encode_prompt(Row(row, ORIGIN)).answer == answer


def test_stored_prompts_keep_whole_messages_and_their_fingerprint(tmp_path):
    chat = [Q, assistant(tool_calls=[call("Köln")], reasoning_content="T"), result("R") | {"tool_call_id": "1"}]
    source = tmp_path / "rows.jsonl"
    source.write_text(json.dumps({"messages": [*chat, A]}))
    with PromptDataset.build(str(source), encoder(short_model()), None, max_length=None, check=lambda *_: None) as rows:
        assert (rows[0].content, rows[0].answer, rows[0].origin) == (chat, "A", f"{source}, line 1")
        # Saved runs hold this hash, and resume only if it stays the same.
        assert rows.fingerprint == "edbd7b15aaa188dc774cd3d07480144e93b4b04e85b209bc294147ab2420ab26"


@pytest.mark.parametrize(
    "name", ["qwen3", "nemotron_3_nano", "llama3_1", "glm4moe", "gptoss", "deepseek_r1_distill", "phi3"]
)
def test_a_rendered_prompt_is_not_rendered_again(name, caplog):
    folder = family(name)
    text = oracle(folder).apply_chat_template(CONTEXT, tokenize=False, add_generation_prompt=True)
    assert marked({"prompt": text}, "rl", folder) == text
    assert marked({"prompt": text, "completion": "A"}, folder=folder) == f"{text}⟦A{oracle(folder).eos_token}⟧"
    marked({"prompt": "Is <think>\n a tag?"}, "rl", folder)
    assert not caplog.messages


def test_turn_markers_of_plain_text_are_recognized_too():
    template = "{% for m in messages %}### {{ m.role }}\n{{ m.content }}\n{% endfor %}"
    folder = byte_model(template + "{% if add_generation_prompt %}### assistant{{ '\\n' }}{% endif %}")
    for prompt in ("Q", "### user\nQ\n### assistant\n"):
        assert marked({"prompt": prompt}, "rl", folder) == "### user\nQ\n### assistant\n"


LONG = "What is the answer to this?"


@pytest.mark.parametrize(
    ("row", "use", "warning"),
    [
        ({"messages": [user("<user>Q<end><assistant>"), A]}, "sft", "holds <.*a turn marker"),
        ({"prompt": "What does <end><assistant> mean?", "completion": "A"}, "sft", "a turn marker"),
        ({"prompt": "Q", "completion": "A<end>"}, "sft", "holds <end>, a turn marker"),
        ({"prompt": json.dumps([Q]), "completion": "A"}, "sft", "prompt is text that looks like a list of messages"),
        ({"messages": [Q, A], "label": 0}, "sft", "label is false or 0"),
        ({"messages": [Q, A], "train": False}, "sft", "and not train"),
        ({"prompt": "Total", "completion": ""}, "sft", "the answer is empty"),
        ({"prompt": "", "completion": "kg"}, "sft", "the prompt is empty"),
        ({"prompt": "[INST] Q [/INST]"}, "rl", "another model's turn markers.*data.template=none"),
        ({"prompt": "The sky is", "chosen": " blue", "rejected": " red"}, "dpo", "starts with a space"),
        ({"prompt": "def f():", "completion": "    pass"}, "sft", None),
        ({"prompt": [Q, assistant("So")], "completion": [A]}, "sft", "follows as a second one"),
        ({"ask": "Q", "chosen": "It is 4", "rejected": "It is 5"}, "dpo", "in ask, name that column with data.prompt"),
        ({"question": "Q", "choices": ["A", "B"]}, "rl", "and not choices"),
        ({"messages": [Q, A], "label": "FALSE"}, "sft", "label is false"),
        ({"messages": [Q, A], "kto_tag": 0}, "sft", "kto_tag is false"),
        ({"messages": [Q, A], "weight": 0}, "sft", "and not weight"),
        ({"messages": [Q, A], "chosen": "B"}, "sft", "and not chosen"),
        ({"messages": [Q, A], "image": "cover.png"}, "sft", "and not image"),
        ({"messages": [Q, A], "chat_template_kwargs": {"style": "x"}}, "sft", "style is ignored.*enable_thinking"),
        ({"text": "Q", "enable_thinking": False}, "sft", "and not enable_thinking"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "context": "C"}, "dpo", "and not context"),
        ({"prompt": "Other", "chosen": [Q, A], "rejected": [Q, B]}, "dpo", "not see the prompt column"),
        ({"prompt": LONG, "chosen": f"{LONG} A", "rejected": f"{LONG} B"}, "dpo", "sees it twice"),
        ({"prompt": "Q", "documents": ["D"]}, "rl", "and not documents"),
        ({"messages": [Q, A], "prompt": "Q", "id": 7, "source": "web", "images": []}, "sft", None),
        ({"messages": [Q | {"id": "m1", "weight": 1}, A | {"refusal": None}], "label": True}, "sft", None),
        ({"messages": [system("S"), Q, A], "system": "S"}, "sft", None),
        ({"prompt": "Q", "input": "for the reward", "answer": np.ones(2), "label": False}, "rl", None),
    ],
)
def test_content_that_is_left_out_gets_one_warning_and_metadata_none(row, use, warning, caplog):
    rows = encoder(short_model())
    for _ in range(2):
        {"sft": rows.encode, "dpo": rows.encode_preference, "rl": rows.encode_prompt}[use](Row(row, ORIGIN))
    assert len(caplog.messages) == bool(warning)
    assert not warning or re.match(f"{ORIGIN}: .*{warning}", caplog.messages[0])


def test_a_name_that_the_template_writes_gets_no_warning(caplog):
    folder = byte_model(
        "{% for m in messages %}<|im_start|>{{ m.name or m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    )
    assert "Ann" in marked({"prompt": [Q | {"name": "Ann"}]}, "rl", folder)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("row", "is_trained"),
    [
        ({"prompt": "Q", "completion": "A", "label": "0", "source": "the web"}, False),
        ({"messages": [Q, A], "label": 0.0}, False),
        ({"messages": [Q, A], "label": "1"}, True),
        ({"instruction": "Q", "output": "A", "kto_tag": "0.0"}, False),
        ({"instruction": "Q", "output": "A", "label": 0}, True),
        ({"messages": [user("Rate: so dull"), A], "sentence": "so dull", "label": 0}, True),
    ],
)
def test_a_label_of_0_is_feedback_unless_it_is_a_class(row, is_trained):
    assert ("⟦A<end>⟧" in marked(row)) == is_trained


@pytest.mark.parametrize(
    "others",
    [
        {"functions": ["main"]},
        {"functions": [{"name": "main", "lines": 3}]},
        {"article": 12},
        {"article": {"title": "T"}},
        {"enable_thinking": "1"},
        {"enable_thinking": float("nan"), "chat_template_kwargs": float("nan")},
        {"prompt": "", "completion": ""},
    ],
)
def test_columns_that_only_share_a_name_with_content_change_no_token(others):
    assert marked({"question": "Q", "answer": "A"} | others) == "<user>Q<end><assistant>⟦A<end>⟧"


def test_a_cell_holds_messages_unless_it_is_a_dialogue_to_write():
    def from_cells(**cells):
        return marked(Row(cells, ORIGIN, is_all_text=True))

    assert from_cells(prompt=repr([Q]), completion=repr([A])) == marked({"messages": [Q, A]})
    assert f"⟦{json.dumps([Q, A])}<end>⟧" in from_cells(prompt="Write a chat", completion=json.dumps([Q, A]))


def test_a_chat_that_ends_in_the_chosen_answer_does_not_show_it_in_the_prompt():
    sides = {"chosen": "A", "rejected": "B"}
    assert marked({"messages": [Q, A]} | sides, "dpo") == marked({"messages": [Q]} | sides, "dpo")


@pytest.mark.parametrize(("name", "warnings"), [("gptoss", 1), ("qwen3", 0), ("llama3", 0)])
def test_think_tags_get_a_warning_if_the_template_marks_reasoning_otherwise(name, warnings, caplog):
    marked({"prompt": "Q", "completion": "<think>T</think>A"}, folder=family(name))
    marked({"messages": [Q, assistant("A", reasoning_content="T")]}, folder=family(name))
    assert ["move it to the reasoning_content field" in text for text in caplog.messages] == [True] * warnings


def test_a_label_beside_plain_text_is_only_its_class():
    assert marked({"text": "Hi", "label": False}) == "H⟦i<end>⟧"


def test_flags_are_not_checked_where_nothing_is_trained():
    assert marked({"messages": [Q | {"train": True}, A | {"loss": 0.3}, Q]}, "rl").endswith("<assistant>")
    with pytest.raises(UserError, match=r"has weight 0\.5"):
        marked({"messages": [Q, A | {"weight": 0.5}, Q]}, "rl")


def test_calls_take_the_flag_of_their_turn():
    first, second = ({"role": "tool_call", "content": json.dumps({"name": name})} for name in "fg")
    chat = [first | {"loss": False}, second, result("R"), A]
    assert marked({"messages": [Q, *chat]}).endswith("<assistant>[f {}][g {}]<end><tool>R<end><assistant>⟦A<end>⟧")
    with pytest.raises(UserError, match=r"messages\[2\] is part of one turn.*give both the same flag"):
        marked({"messages": [Q, B, *chat]})


def test_template_variables_belong_to_their_row_alone():
    rows = encoder(family("qwen3"))
    for thinking in (False, None, "true", "False"):
        variables = {} if thinking is None else {"enable_thinking": thinking == "true"}
        expected = oracle(family("qwen3")).apply_chat_template([Q], add_generation_prompt=True, **variables)
        assert (
            rows.encode_prompt(Row({"prompt": "Q", "enable_thinking": thinking}, ORIGIN)).ids == expected["input_ids"]
        )
    prompt = rows.encode_prompt(Row({"prompt": "Q", "enable_thinking": False}, ORIGIN))
    between = rows.encode_continuation(prompt, [0], Message("assistant"), [Message("user", "More")], ())
    assert rows.tokenizer.decode(between).endswith("</think>\n\n")
