"""Every row format, and every way for a row to be malformed."""

import json
import subprocess
import sys

import pytest
from harness.chat import (
    ORIGIN,
    WEATHER,
    assistant,
    byte_model,
    call,
    encode,
    encoder,
    family,
    oracle,
    result,
    sentencepiece_model,
    system,
    trained_texts,
    turns,
    user,
)

from graftwork import UserError
from graftwork.data.readers import Row

SIMPLE = [user("Q"), assistant("A")]
UNTRAINED = assistant("A0", weight=0)
LOOKUP = {"messages": [user("Q"), assistant(tool_calls=[call("Köln")]), result('{"mm": 3}'), assistant("A")]}
LOOKUP["tools"] = [WEATHER]
BARE_CALL = call("Köln")["function"]


def as_lists(examples):
    return [(example.tokens.tolist(), example.weights.tolist()) for example in examples]


def sharegpt_turn(speaker, value):
    return {"from": speaker, "value": value}


def with_call_turn(**fields):
    return LOOKUP | {"messages": [user("Q"), {"role": "assistant", **fields}, *LOOKUP["messages"][2:]]}


@pytest.mark.parametrize(
    ("fields", "settings", "messages"),
    [
        ({"prompt": "Q", "completion": "A", "text": "ignored", "messages": None}, {}, SIMPLE),
        ({"Prompt": "Q", "COMPLETION": "A", "tools": "", "system": ""}, {}, SIMPLE),
        ({"question": "Q", "answer": "A"}, {}, SIMPLE),
        ({"prompt": "Q", "response": "A"}, {}, SIMPLE),
        ({"input": "Q", "output": "A"}, {}, SIMPLE),
        ({"instruction": "Q", "input": "", "output": "A", "text": "ignored"}, {}, SIMPLE),
        ({"instruction": "Q", "context": "C", "response": "A"}, {}, [user("Q\n\nC"), assistant("A")]),
        (
            {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["Q0", "A0"]]},
            {"completion": "output"},
            [system("S"), user("Q0"), UNTRAINED, user("Q\n\nI"), assistant("A")],
        ),
        ({"prompt": 7, "completion": 0.5}, {}, [user("7"), assistant("0.5")]),
        ({"Ask": "Q", "Say": "A", "prompt": "no"}, {"prompt": "ask", "completion": "Say"}, SIMPLE),
        ({"ask": "Q", "answer": "A"}, {"prompt": "ask"}, SIMPLE),
        ({"prompt": "Q", "chosen": SIMPLE, "rejected": "B"}, {"completion": "chosen"}, SIMPLE),
        (
            {"conversations": [sharegpt_turn("human", "Q")], "chosen": sharegpt_turn("gpt", "A")},
            {"completion": "chosen"},
            SIMPLE,
        ),
        (
            {"prompt": [user("Q0"), assistant("A0"), user("Q")], "completion": [assistant("A")]},
            {},
            [user("Q0"), UNTRAINED, *SIMPLE],
        ),
        ({"prompt": [user("Q")], "completion": "A"}, {}, SIMPLE),
        ({"Messages": json.dumps(SIMPLE), "tools": "[]"}, {}, SIMPLE),
        (
            {"conversations": [sharegpt_turn("human", "Q"), sharegpt_turn("gpt", "A")], "system": "S"},
            {},
            [system("S"), *SIMPLE],
        ),
        ({"messages": [system("S"), *SIMPLE], "system": "S"}, {}, [system("S"), *SIMPLE]),
        ({"messages": [{"role": "developer", "content": "S"}, *SIMPLE]}, {}, [system("S"), *SIMPLE]),
        ({"messages": [user([{"type": "text", "text": "Q"}]), assistant("A", tool_calls=None)]}, {}, SIMPLE),
        ({"messages": [user("Q"), assistant("A", reasoning="R")]}, {}, [user("Q"), assistant("A", thinking="R")]),
    ],
)
def test_a_row_format_equals_its_messages(fields, settings, messages):
    folder = family("qwen3")
    (example,) = encode(folder, fields, **settings)
    whole = oracle(folder).apply_chat_template(messages, tokenize=False)
    assert oracle(folder).decode(example.tokens) + "\n" == whole
    assert trained_texts(folder, [example]) == [whole.rpartition("<|im_start|>assistant\n")[2].strip()]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "glm4moe", "gptoss"])
def test_every_form_of_a_tool_call_gives_the_same_tokens(name):
    as_text = BARE_CALL | {"arguments": json.dumps(BARE_CALL["arguments"])}
    sharegpt = [sharegpt_turn("function_call", json.dumps(BARE_CALL)), sharegpt_turn("observation", {"mm": 3})]
    forms = [
        with_call_turn(content=None, tool_calls=[{"type": "function", "function": as_text}]),
        with_call_turn(tool_calls=[BARE_CALL]),
        with_call_turn(function_call=as_text),
        {name: json.dumps(value) for name, value in LOOKUP.items()},
        {
            "conversations": [sharegpt_turn("human", "Q"), *sharegpt, sharegpt_turn("gpt", "A")],
            "tools": json.dumps([WEATHER["function"]]),
        },
    ]
    expected = encode(family(name), LOOKUP)
    assert "Köln" in trained_texts(family(name), expected)[0]
    for fields in forms:
        assert as_lists(encode(family(name), fields)) == as_lists(expected)


@pytest.mark.parametrize(("name", "template"), [(None, "auto"), ("llama3", "none")])
def test_without_a_template_prompt_and_completion_are_joined(name, template):
    folder = family(name) if name else byte_model(None, bos="<s>")
    ((context, trained),) = turns(encode(folder, {"prompt": "2+2= ", "completion": "4"}, template=template))
    tokenizer = oracle(folder)
    assert context == tokenizer.encode("2+2= ")
    assert trained == [tokenizer.convert_tokens_to_ids("4"), tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("chatml", "Hi", "Hi<|im_end|>"),
        ("llama3", "Hi", "<|begin_of_text|>Hi<|end_of_text|>"),
        ("llama3", "<|begin_of_text|>Hi<|end_of_text|>", "<|begin_of_text|>Hi<|end_of_text|>"),
    ],
)
def test_text_is_trained_whole_with_one_bos_and_one_eos(name, text, expected):
    (example,) = encode(family(name), {"text": text})
    assert oracle(family(name)).decode(example.tokens) == expected
    assert example.weights.all()


def test_empty_text_trains_nothing():
    assert encode(family("llama3"), {"text": ""})[0].trained_tokens == 0


@pytest.mark.parametrize(("endings", "label"), [(["no", "4 cats"], 1), ('["no", "4 cats"]', "1")])
def test_hellaswag_is_tokenized_separately_with_nothing_added(endings, label):
    for folder in (family("llama3"), sentencepiece_model(None)):
        apart = tuple(oracle(folder).encode(text, add_special_tokens=False) for text in ("I see ", "4 cats"))
        assert turns(encode(folder, {"ctx": "I see ", "endings": endings, "label": label})) == [apart]


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({"input_ids": [5, 6, 7]}, [1, 1]),
        ({"input_ids": [5, 6, 7], "labels": [5, -100, 7], "text": "ignored"}, [0, 1]),
        ({"Input_IDs": "[5, 6, 7]", "labels": "[-100, 6, -100]"}, [1, 0]),
        ({"input_ids": "[5, 6, 7]", "labels": ""}, [1, 1]),
    ],
)
def test_token_rows_need_no_tokenizer(fields, weights, tmp_path):
    assert as_lists(encode(tmp_path, fields)) == [([5, 6, 7], weights)]


def test_token_rows_import_neither_transformers_nor_torch(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 2]}')
    script = """
import pathlib, sys
from graftwork.config.sections.data import DataSettings
from graftwork.data.dataset import ExampleDataset, RowEncoder
from graftwork.data.processor import TextProcessor
processor = TextProcessor(pathlib.Path(sys.argv[2]), DataSettings())
ExampleDataset.build(sys.argv[1], RowEncoder(processor, DataSettings(), vocab_size=9, max_length=9))
print({"transformers", "torch"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, tmp_path / "rows.jsonl", family("chatml")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"


def test_truncation_keeps_the_start_and_drops_branches_left_with_nothing():
    row = Row({"messages": [*SIMPLE, user("Q" * 99), assistant("A")]}, ORIGIN)
    whole = encoder(family("qwen3")).encode(row)
    length = whole.examples[0].tokens.size
    assert (len(whole.examples), whole.truncated) == (2, False)
    assert not encoder(family("qwen3"), max_length=whole.examples[1].tokens.size).encode(row).truncated
    short = encoder(family("qwen3"), max_length=length - 1).encode(row)
    assert short.truncated
    assert as_lists(short.examples) == [(tokens[:-1], weights[:-1]) for tokens, weights in as_lists(whole.examples[:1])]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ask": "Q", "say": None}, r"columns 'ask', 'say' \(null\).*data.prompt and data.completion"),
        ({}, r"columns \(none\)"),
        ({"conversations": [sharegpt_turn("human", "Q")], "chosen": "A", "rejected": "B"}, "preference row"),
        ({"prompt": True, "completion": "A"}, "prompt should be text, but is True"),
        ({"prompt": "Q", "completion": float("nan")}, "completion should be text, but is nan"),
        ({"prompt": "Q", "completion": ["A"]}, r"completion\[0\] should be an object"),
        ({"prompt": "Q\ud83d", "completion": "A"}, r"lone surrogate.*Q\\ud83d"),
        ({"text": "\udc00"}, "lone surrogate"),
        ({"text": ["a"]}, "text should be text"),
        ({"instruction": "Q", "output": "A", "history": [["Q0"]]}, r"history\[0\] should be an"),
        ({"ctx": "C", "endings": ["a", "b"], "label": ""}, "label should pick one of the 2 endings"),
        ({"ctx": "C", "endings": ["a", "b"], "label": -1}, "label should pick one of the 2 endings"),
        ({"ctx": "", "endings": [""], "label": 0}, "no tokens"),
        ({"messages": []}, "messages holds no message"),
        ({"messages": "hello"}, "messages is text that is not JSON"),
        ({"messages": user("Q")}, "messages should be a list"),
        ({"messages": [{"role": "asistant", "content": "A"}]}, "unknown role 'asistant'.*Did you mean assistant"),
        ({"messages": [{"content": "A"}]}, r"messages\[0\] has no role"),
        ({"messages": [{"role": "user", "text": "Q"}]}, "has no content"),
        ({"messages": [user({"text": "Q"})]}, "content should be text"),
        ({"messages": [user([{"type": "image_url", "image_url": "a.png"}])]}, "part of type 'image_url'"),
        ({"messages": [result([{"type": "image"}])]}, "part of type 'image'"),
        ({"messages": [user("Q") | {"thinking": "R"}]}, "belong to the assistant"),
        ({"messages": [assistant("A", thinking="R", reasoning="S")]}, "different texts"),
        ({"messages": [assistant("A", weight=0.5)]}, "weight 0.5"),
        (with_call_turn(tool_calls=[{"arguments": {}}]), "names no function"),
        (with_call_turn(tool_calls=[{"name": "f", "arguments": "{city"}]), "arguments.*not JSON"),
        (with_call_turn(tool_calls=[{"name": "f", "arguments": json.dumps('{"a": 1}')}]), "should be a JSON object"),
        ({"conversations": [sharegpt_turn("function_call", "")]}, "names no function"),
        ({"messages": SIMPLE, "tools": [{"description": "D"}]}, r"tools\[0\] names no function"),
        ({"input_ids": []}, "input_ids is empty"),
        ({"input_ids": [1, 2.0]}, r"input_ids\[1\] should be an integer"),
        ({"input_ids": [1, True]}, r"input_ids\[1\] should be an integer"),
        ({"input_ids": [1, -100]}, r"input_ids\[1\] is -100, outside the model's vocabulary"),
        ({"input_ids": [1, 400]}, r"input_ids\[1\] is 400, outside the model's vocabulary \(vocab_size is 400\)"),
        ({"input_ids": [1, 2**70]}, "outside the model's vocabulary"),
        ({"input_ids": [1, 2], "labels": [2]}, "labels has 1 entries and input_ids has 2"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, r"labels\[0\] is 2, but input_ids\[0\] is 1.*not shifted"),
    ],
)
def test_a_bad_row_is_named(fields, cause):
    with pytest.raises(UserError, match=f"^{ORIGIN}: .*{cause}"):
        encode(family("chatml"), fields)


def test_a_named_column_must_be_there():
    with pytest.raises(UserError, match=r"data.prompt=qestion names no column.*Did you mean question"):
        encode(family("chatml"), {"question": "Q", "answer": "A"}, prompt="qestion")
    with pytest.raises(UserError, match=r"no column holds the completion.*Set data.completion"):
        encode(family("chatml"), {"answer": "Q"}, prompt="answer")


def test_a_tokenizer_larger_than_the_model_is_refused():
    with pytest.raises(UserError, match=r"tokenizer gives token id 259 \('<\|im_end\|>'\).*vocab_size is 259"):
        encode(family("chatml"), {"text": "Hi"}, vocab_size=259)


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"attention_mask": [0, 1, 1, 1, 0]}, ([2, 3, 4], [1, 1])),
        ({"completion_mask": [0, 0, 0, 1, 1]}, ([1, 2, 3, 4, 5], [0, 0, 1, 1])),
        ({"assistant_masks": [0, 1, 0, 1, 1], "labels": [1, 2, 3, 4, -100]}, ([1, 2, 3, 4, 5], [1, 0, 1, 0])),
    ],
)
def test_masks_beside_token_ids_set_the_loss_weights(masks, expected):
    assert as_lists(encode(family("chatml"), {"input_ids": [1, 2, 3, 4, 5]} | masks)) == [expected]


def test_content_that_the_row_format_does_not_read_is_reported_once(caplog):
    rows = encoder(family("chatml"))
    rows.encode(Row({"instruction": "Q", "input": "I", "output": "A", "id": 3}, ORIGIN))
    assert not caplog.messages
    for more in ({}, {"id": 3}):
        rows.encode(Row({"messages": SIMPLE, "documents": ["D"], "Answer": "B"} | more, ORIGIN))
    assert caplog.messages == [f"{ORIGIN}: the model sees messages, and not documents, Answer."]
