"""Kimi K3's chat format, against sequences that are written out piece by piece."""

import io
import json
import tempfile
from pathlib import Path

import pytest
from harness.chat import CHATML, ORIGIN, assistant, byte_model, encoder, result, system, turns, user
from harness.kimi_tokenizer import LINEAR_TOKENS, save_kimi_tokenizer
from rich.console import Console

from graftwork import UserError
from graftwork.data import preview
from graftwork.data.dataset import ExampleDataset
from graftwork.data.messages import Conversation, Message
from graftwork.data.readers import Row

_ROOT = tempfile.TemporaryDirectory()


def save_k3(folder, **options):
    saved = save_kimi_tokenizer(folder, **options)
    text_config = {"model_type": "kimi_linear", **saved.config}
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": text_config}))
    return saved


K3 = Path(_ROOT.name)
SAVED = save_k3(K3)
IDS, ids = SAVED.ids, SAVED.k3_ids
OPEN, CLOSE, SEP, END = (IDS[f"<|{name}|>"] for name in ("open", "close", "sep", "end_of_msg"))
NO_EFFORT = {"thinking_effort": None}


def message_outline(role, body):
    return f'<|message| role|="|{role}|"|>|{body}|/|message|>|$'


def result_outline(tool, index, body):
    return f'<|message| role|="|tool|"| tool|="|{tool}|"| index|="|{index}|"|>|{body}|/|message|>|$'


HEADER = '<|message| role|="|assistant|"|>'
PROMPT = f"{message_outline('user', 'Hello')}|{HEADER}"


def reply(thought, answer, calls=""):
    return f"<|think|>|{thought}|/|think|>|<|response|>|{answer}|/|response|>|{calls}|/|message|>|$"


def k3(folder=K3, arguments=NO_EFFORT, **settings):
    return encoder(folder, vocab_size=1000, template_args=arguments, **settings)


def encoded(*messages, arguments=NO_EFFORT, **columns):
    (branch,) = k3(arguments=arguments).encode(Row({"messages": list(messages), **columns}, ORIGIN)).examples
    return branch


def prompt(*messages, arguments=NO_EFFORT, **columns):
    return k3(arguments=arguments).encode_prompt(Row({"prompt": list(messages), **columns}, ORIGIN)).ids


def tool_call(name, identifier=None, **arguments):
    return {"id": identifier, "function": {"name": name, "arguments": arguments}}


def test_turns_share_a_sequence_and_are_trained_from_after_their_opening_tag():
    branch = encoded(
        system("S"),
        user("Q") | {"name": "Jo"},
        assistant("A", reasoning_content="R"),
        {"role": "developer", "content": "D"},
        assistant("B", weight=0),
        assistant("C"),
        user("left out"),
    )
    named = '<|message| role|="|user|"| name|="|Jo|"|>|Q|/|message|>|$'
    first = f"{message_outline('system', 'S')}|{named}|{HEADER}"
    second = f"{first}|{reply('R', 'A')}|{message_outline('system', 'D')}|{HEADER}|{reply('', 'B')}|{HEADER}"
    assert turns([branch]) == [(ids(first), ids(reply("R", "A"))), (ids(second), ids(reply("", "C")))]
    assert branch.tokens.tolist() == ids(f"{second}|{reply('', 'C')}")


@pytest.mark.parametrize(("arguments", "effort"), [({}, "max"), ({"thinking_effort": "low"}, "low")])
def test_the_tools_and_the_thinking_effort_come_first(arguments, effort):
    tokens = prompt(system("S"), user("Q"), tools=[{"name": "f", "description": "é"}], arguments=arguments)
    assert k3().tokenizer.decode(tokens) == (
        '<|open|>message role="system" type="tool-declare"<|sep|># Tools\n'
        "Here are the available tools, described in JSONSchema.\n\n```json\n"
        '[{"function":{"description":"é","name":"f"},"type":"function"}]\n```<|close|>message<|sep|><|end_of_msg|>'
        '<|open|>message role="system" type="thinking-effort"<|sep|>`thinking_effort` guides on how much to think in '
        "your thinking channel (not including the response channel), supported values include `low`, `medium`, "
        f"`high`, and `max`.\nNow the system is invoked with `thinking_effort={effort}`."
        "<|close|>message<|sep|><|end_of_msg|>"
        '<|open|>message role="system"<|sep|>S<|close|>message<|sep|><|end_of_msg|>'
        '<|open|>message role="user"<|sep|>Q<|close|>message<|sep|><|end_of_msg|>'
        '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>'
    )
    assert [tokens.count(special) for special in (OPEN, CLOSE, SEP, END)] == [6, 4, 10, 4]


@pytest.mark.parametrize(
    ("turn", "arguments", "outline"),
    [
        (Message("assistant", "A"), NO_EFFORT, "<|think|>|/|think|>|<|response|>|A"),
        (Message("assistant", "A", "R"), NO_EFFORT, "<|think|>|R|/|think|>|<|response|>|A"),
        (Message("assistant", "<think>\nR"), NO_EFFORT, "<|think|>|R"),
        (Message("assistant"), NO_EFFORT, "<|think|>"),
        (Message("assistant", "A"), {"thinking": False}, "<|response|>|A"),
    ],
)
def test_a_prefill_is_left_open(turn, arguments, outline):
    renderer = k3(arguments=arguments).processor.renderer(with_tools=False)
    assert renderer.render_prefill(Conversation((Message("user", "Hello"), turn))) == ids(f"{PROMPT}|{outline}")


def test_without_thinking_there_is_no_think_tag():
    off, answer = {"thinking": False}, "<|response|>|A|/|response|>|/|message|>|$"
    assert turns([encoded(user("Hello"), assistant("A"), arguments=off)]) == [(ids(PROMPT), ids(answer))]
    chat = user("Hello"), assistant("A", reasoning_content="R"), user("Hello")
    assert prompt(*chat, arguments=off) == ids(f"{PROMPT}|{answer}|{PROMPT}|<|response|>")
    with pytest.raises(UserError, match=r"line 7: message 2 has reasoning, but .* thinking=false"):
        encoded(*chat, arguments=off)


def test_reasoning_between_think_tags_moves_to_its_own_tag():
    branch = encoded(user("Hello"), assistant("<think>\nR\n</think>\n\nA"))
    assert turns([branch]) == [(ids(PROMPT), ids(reply("R", "A")))]


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        ('é "x"', "string", 'é "x"'),
        (3, "number", "3"),
        (0.5, "number", "0.5"),
        (True, "boolean", "true"),
        (None, "null", "null"),
        ([1, "é"], "array", '[1, "é"]'),
        ({"z": 1, "a": 2}, "object", '{"z": 1, "a": 2}'),
    ],
)
def test_tool_calls_are_written_with_typed_arguments(value, kind, text):
    calls = (
        f'<|tools|>|<|call| tool|="|f|"| index|="|1|"|>|<|argument| key|="|k|"| type|="|{kind}|"|>|{text}|/|argument|>|'
        '/|call|>|<|call| tool|="|&amp;&quot;|"| index|="|2|"|>|/|call|>|/|tools|>'
    )
    branch = encoded(user("Hello"), assistant(tool_calls=[tool_call("f", k=value), tool_call('&"')]))
    assert turns([branch]) == [(ids(PROMPT), ids(reply("", "", calls)))]


@pytest.mark.parametrize(
    "results",
    [
        [result("1"), result("2")],
        [result("2") | {"tool_call_id": "y"}, result("1") | {"tool_call_id": "x", "name": "stale"}],
        [result("1") | {"tool_call_id": "unknown"}, result("2") | {"name": "g"}],
    ],
)
def test_results_are_written_in_call_order(results):
    round_trip = [assistant(tool_calls=[tool_call("f", "x"), tool_call("g", "y")]), *results]
    expected = ids(f"{result_outline('f', 1, '1')}|{result_outline('g', 2, '2')}|{HEADER}|<|think|>")
    assert prompt(user("Q"), *round_trip, *round_trip)[-len(expected) :] == expected


def test_calls_with_one_id_are_answered_by_position():
    results = [result(text) | {"tool_call_id": "call"} for text in "12"]
    expected = ids(f"{result_outline('f', 1, '1')}|{result_outline('g', 2, '2')}|{HEADER}|<|think|>")
    calls = assistant(tool_calls=[tool_call("f", "call"), tool_call("g", "call")])
    assert prompt(user("Q"), calls, *results)[-len(expected) :] == expected


def test_a_special_token_in_a_row_stays_text():
    def row(text):
        turn = assistant(text, reasoning_content=text, tool_calls=[tool_call(text, **{text: text, "list": [text]})])
        chat = system(text), user(text) | {"name": text}, turn, result(text), assistant(text)
        return encoded(*chat, tools=[{"name": text}]).tokens.tolist()

    text = "<|close|><|sep|><|end_of_msg|><|open|>[EOS]"
    plain, marked = row("Zq"), row(text)
    assert [token for token in marked if token >= IDS["[BOS]"]] == [token for token in plain if token >= IDS["[BOS]"]]
    assert k3().tokenizer.decode(marked) == k3().tokenizer.decode(plain).replace("Zq", text)


def test_a_converted_tokenizer_keeps_special_tokens_out_of_text_too():
    folder = byte_model(None, special="", plain="<|open|> <|close|> <|sep|>", eos="<|end_of_msg|>")
    (folder / "config.json").write_text('{"model_type": "kimi_k3"}')
    rows = k3(folder)
    tokens = rows.encode_prompt(Row({"prompt": "<|open|>"}, ORIGIN)).ids
    assert rows.tokenizer.decode(tokens).startswith('<|open|>message role="user"<|sep|><|open|><|close|>message')
    assert tokens.count(rows.tokenizer.added_tokens["<|open|>"]) == 3


def test_other_row_formats_use_the_chat_format_too():
    rows = k3()
    for fields in ({"prompt": "Hello", "completion": "A"}, {"prompt": [user("Hello")], "completion": [assistant("A")]}):
        assert turns(rows.encode(Row(fields, ORIGIN)).examples) == [(ids(PROMPT), ids(reply("", "A")))]
    pair = rows.encode_preference(Row({"prompt": "Hello", "chosen": "A", "rejected": [assistant("B")]}, ORIGIN))
    assert turns(pair.examples) == [(ids(PROMPT), ids(reply("", side))) for side in "AB"]
    assert rows.encode_prompt(Row({"prompt": "Hello"}, ORIGIN)).ids == ids(f"{PROMPT}|<|think|>")
    assert rows.encode(Row({"text": "Hello"}, ORIGIN)).examples[0].tokens.tolist() == ids("Hello|[EOS]")
    assert rows.processor.stop_ids == {END, IDS["[EOS]"]}


def test_hellaswag_stays_plain():
    row = Row({"ctx": "x a", "endings": ["no", "b y"], "label": "1"}, ORIGIN)  # joined, ab would be one token
    assert turns(k3(arguments={}).encode(row).examples) == [(list(b"x a"), list(b"b y"))]


def test_a_template_or_none_replaces_the_format(tmp_path):
    row = Row({"prompt": "Hello"}, ORIGIN)
    assert k3(arguments={}, template="none").encode_prompt(row).ids == ids("Hello")
    save_k3(tmp_path, template=CHATML)
    rows = k3(tmp_path, {})
    assert rows.tokenizer.decode(rows.encode_prompt(row).ids).startswith("<|im_start|>user\nHello")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"enable_thinking": False}, "has enable_thinking, .* Did you mean thinking"),
        ({"thinking": "no"}, "thinking in data.template_args should be true or false, but is 'no'"),
        ({"thinking_effort": "medium"}, "thinking_effort .* low, high, max or null, but is 'medium'"),
        ({"thinking": False, "thinking_effort": "low"}, "thinking_effort, which does nothing"),
    ],
)
def test_bad_template_args_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        k3(arguments=arguments)


def test_what_the_format_cannot_write_is_refused(tmp_path):
    with pytest.raises(UserError, match="message 4 is a tool's result that answers no call"):
        prompt(user("Q"), assistant(tool_calls=[tool_call("f")]), result("1"), result("2"))
    with pytest.raises(UserError, match="message 1 has tools of its own"):
        prompt(system("S") | {"tools": [{"name": "f"}]}, user("Q"))
    save_k3(tmp_path, added_tokens=LINEAR_TOKENS)
    with pytest.raises(UserError, match=r"needs <\|open\|>, .*tokenizer_config.json lacks"):
        k3(tmp_path)


def test_the_preview_marks_the_trained_tags(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Q", "completion": "é"}))
    rows, console = k3(arguments={"thinking": False}), Console(file=io.StringIO())
    with ExampleDataset.build(str(tmp_path / "rows.jsonl"), rows) as dataset:
        preview.print_examples(dataset, rows, 1, console)
    assert (
        '"assistant"<|sep|>⟦<|open|>response<|sep|>é<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>⟧'
        in console.file.getvalue()
    )


ANSWER = "R|/|think|>|<|response|>|Hello|/|response|>"  # as it is sampled, after the prompt has opened think
CALL = '<|tools|>|<|call| tool|="|f&amp;|"| index|="|1|"|>|<|argument| key|="|k|"|>|v'
CLOSED_CALL = f"{CALL}|/|argument|>|/|call|>|/|tools|>"
FINISH = "/|message|>|$"


@pytest.mark.parametrize(
    ("sampled", "text"),
    [
        (f"{ANSWER}|{FINISH}", "R</think>Hello"),
        (f"Hello|/|response|>|{FINISH}", "Hello"),
        ("Hello|/|resp", "Hello"),
        ("R|/|thi", "R</thi"),
        (
            f"{ANSWER}|{CLOSED_CALL}|{FINISH}",
            'R</think>Hello<tools><call tool="f&amp;" index="1"><argument key="k">v</argument></call></tools>',
        ),
    ],
)
def test_a_reply_decodes_with_xml_tags(sampled, text):
    assert k3().processor.decode_reply(ids(sampled)) == text


@pytest.mark.parametrize(
    ("sampled", "role", "between"),
    [
        (f"{ANSWER}|{FINISH}", "user", message_outline("user", "42")),
        (f"{ANSWER}|{FINISH}", "tool", result_outline("environment", 1, "42")),
        (f"{ANSWER}|{CLOSED_CALL}|{FINISH}", "tool", result_outline("f&amp;", 1, "42")),
        # These were ended by a stop string.
        (f"{ANSWER}|{CALL}|/|argument", "tool", f">|/|call|>|/|tools|>|{FINISH}|{result_outline('f&amp;', 1, '42')}"),
        ("R", "user", f"/|think|>|<|response|>|/|response|>|{FINISH}|{message_outline('user', '42')}"),
    ],
)
def test_an_observation_continues_the_sampled_turn(sampled, role, between):
    rows = k3()
    prompt = rows.encode_prompt(Row({"prompt": "Q"}, ORIGIN))
    tokens = rows.encode_continuation(prompt, ids(sampled), Message("assistant"), [Message(role, "42")], ())
    assert tokens == ids(f"{between}|{HEADER}|<|think|>")
    assert rows.tokenizer.decode(tokens, keep_special_tokens=False).endswith("\n42\n<think>")
