"""Each assistant turn is trained once, after its inference context, through its stop token."""

from datetime import datetime

import pytest
from harness.chat import (
    CHATML,
    FAMILIES,
    ORIGIN,
    REASONS_ONLY_IN_CALLS,
    WEATHER,
    assistant,
    byte_model,
    call,
    encode,
    encoder,
    family,
    inference_contexts,
    oracle,
    real_template,
    result,
    save,
    sentencepiece_model,
    system,
    trained_texts,
    turns,
    user,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from graftwork.data.messages import Conversation, Message
from graftwork.data.readers import Row

PLAIN = [system("Be brief."), user("2+2?"), assistant("4"), user("Naïve?"), assistant("Oui, 四")]
WITH_REASONING = [
    user("2+2?"),
    assistant("4", reasoning_content="Add."),
    user("3+3?"),
    assistant("6", thinking="Again."),
]
AGENT = [
    system("Be brief."),
    user("Rain?"),
    assistant(reasoning_content="Look.", tool_calls=[call("Köln")]),
    result("wet"),
    assistant("Yes.", reasoning_content="Wet."),
    user("Thanks"),
    assistant("Bye."),
]


def check(folder, messages, spans, branches, tools=None, **variables):
    """Check the trained text of each turn, its context against transformers, and the number of branches."""
    examples = encode(folder, {"messages": messages, "tools": tools}, template_args=variables)
    assert trained_texts(folder, examples) == spans
    assert [context for context, _ in turns(examples)] == inference_contexts(folder, messages, tools, **variables)
    assert len(examples) == branches
    assert all(example.weights[-1] == 1 for example in examples)


@pytest.mark.parametrize(
    ("name", "turn", "branches"),
    [
        ("chatml", "{}<|im_end|>", 1),
        ("smollm2", "{}<|im_end|>", 1),
        ("qwen3", "<think>\n\n</think>\n\n{}<|im_end|>", 2),
        ("llama3", "{}<|eot_id|>", 1),
        ("llama3_1", "{}<|eot_id|>", 1),
        ("glm4moe", "\n<think></think>\n{}<|user|>", 1),
        ("gptoss", "<|channel|>final<|message|>{}<|return|>", 2),
        ("phi3", "{}<|end|>", 1),
        ("inkling", "<|content_text|>{}<|end_message|><|content_model_end_sampling|>", 1),
        # The prompts of these open a think tag, which the turn has to close.
        ("deepseek_r1_distill", "\n</think>\n\n{}<｜end▁of▁sentence｜>", 2),
        ("glm4_7", "</think>{}<|user|>", 2),
        ("glm5", "</think>{}<|user|>", 2),
        ("qwen3_5_think", "\n</think>\n\n{}<|im_end|>", 2),
        ("deepseekv3", "\n</think>\n\n{}<｜end▁of▁sentence｜>", 2),
        ("nemotron_3_nano", "</think>{}<|im_end|>", 2),
    ],
)
def test_plain_turns_are_trained_through_their_stop_token(name, turn, branches):
    check(family(name), PLAIN, [turn.format("4"), turn.format("Oui, 四")], branches)


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}<|im_end|>"),
        ("glm4moe", "\n<think>{}</think>\n{}<|user|>"),
        ("glm4_7", "{}</think>{}<|user|>"),
        ("gptoss", "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>"),
        # These have no field for reasoning.
        ("deepseek_r1_distill", "{}\n</think>\n\n{}<｜end▁of▁sentence｜>"),
        ("smollm2", "<think>\n{}\n</think>\n\n{}<|im_end|>"),
        ("llama3_1", "<think>\n{}\n</think>\n\n{}<|eot_id|>"),
    ],
)
def test_reasoning_is_trained_in_its_turn_and_absent_from_later_contexts(name, turn):
    check(family(name), WITH_REASONING, [turn.format("Add.", "4"), turn.format("Again.", "6")], branches=2)


@pytest.mark.parametrize(
    ("name", "span"),
    [
        ("qwen3", "<think>\nAdd.\n</think>\n\n4<|im_end|>"),
        ("chatml", "<think>\nAdd.\n</think>\n\n4<|im_end|>"),
        ("deepseek_r1_distill", "Add.\n</think>\n\n4<｜end▁of▁sentence｜>"),
        ("qwen3_8", "Add.\n</think>\n\n4<|im_end|>"),
    ],
)
def test_reasoning_written_in_the_content_is_trained_once(name, span):
    check(family(name), [user("2+2?"), assistant("<think>\nAdd.\n</think>\n\n4")], [span], branches=1)


def test_qwen3_keeps_reasoning_within_a_tool_round_and_drops_it_after():
    spans = [
        '<think>\nLook.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
        "<|im_end|>",
        "<think>\nWet.\n</think>\n\nYes.<|im_end|>",
        "<think>\n\n</think>\n\nBye.<|im_end|>",
    ]
    check(family("qwen3"), AGENT, spans, branches=2, tools=[WEATHER])


@pytest.mark.parametrize("prefill", ["", "<think>"])
def test_an_answer_keeps_reasoning_that_the_template_writes_only_before_a_call(prefill):
    folder = byte_model(REASONS_ONLY_IN_CALLS.removesuffix("{% endif %}") + prefill + "{% endif %}")

    def spans(*texts):
        return [f"<think>{text}<|im_end|>".removeprefix(prefill) for text in texts]

    look = 'Look.</think>{"name": "weather", "arguments": {"city": "Köln"}}'
    check(folder, AGENT, spans(look, "Wet.</think>Yes.", "</think>Bye."), branches=2)
    check(folder, WITH_REASONING, spans("Add.</think>4", "Again.</think>6"), branches=2)
    check(folder, [user("1<2?"), assistant("<think>\n2>1 -></think>\nYes")], spans("2>1 -></think>Yes"), branches=1)


def test_gemma_4_trains_an_answers_reasoning_and_closes_a_channel_that_the_prompt_opens():
    turn = "<|channel>thought\n{}\n<channel|>{}<turn|>"
    spans = [turn.format("Add.", "4"), turn.format("Again.", "6")]
    check(family("gemma4"), WITH_REASONING, spans, branches=2, enable_thinking=True)
    messages = [user("Rain?"), assistant(tool_calls=[call("Köln")], weight=0), result("wet"), assistant("Yes.")]
    folder = family("gemma4_v5")
    ((context, reply),) = turns(encode(folder, {"messages": messages}, template_args={"enable_thinking": True}))
    assert oracle(folder).decode(context + reply).endswith(turn.format("", "Yes."))


@pytest.mark.parametrize(
    "turn", [assistant("4", reasoning_content="Add."), assistant("<think>\nAdd.\n</think>\n\n4")], ids=["field", "tags"]
)
def test_deepseek_v3_1_trains_reasoning_inside_the_tag_that_its_prompt_opens(turn):
    span = "\nAdd.\n</think>\n\n4<｜end▁of▁sentence｜>"
    check(family("deepseekv3_v5"), [user("2+2?"), turn], [span], branches=1, thinking=True)


GLM_CALL = "\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Köln</arg_value>\n</tool_call><|observation|>"


def test_glm_stops_on_the_next_role_token():
    spans = [
        "\n<think>Look.</think>" + GLM_CALL,
        "\n<think>Wet.</think>\nYes.<|user|>",
        "\n<think></think>\nBye.<|user|>",
    ]
    check(family("glm4moe"), AGENT, spans, branches=2, tools=[WEATHER])
    check(family("glm4moe"), AGENT[:3], spans[:1], branches=1, tools=[WEATHER])


def test_glm_stops_on_observation_after_a_call_written_by_hand():
    messages = [user("Rain?"), assistant("weather()"), result("wet"), assistant("Yes.")]
    spans = ["\n<think></think>\nweather()<|observation|>", "\n<think></think>\nYes.<|user|>"]
    check(family("glm4moe"), messages, spans, branches=1)


def test_gpt_oss_runs_through_end_and_stops_on_call_or_return():
    analysis = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
    spans = [
        analysis.format("Look.") + ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Köln"}<|call|>',
        analysis.format("Wet.") + "<|channel|>final<|message|>Yes.<|return|>",
        "<|channel|>final<|message|>Bye.<|return|>",
    ]
    check(family("gptoss"), AGENT, spans, branches=2, tools=[WEATHER])


def test_llama_3_1_trains_json_and_built_in_tool_calls():
    messages = [user("Rain?"), assistant(tool_calls=[call("Köln")]), result("wet"), assistant("Yes.")]
    spans = ['{"name": "weather", "parameters": {"city": "Köln"}}<|eot_id|>', "Yes.<|eot_id|>"]
    check(family("llama3_1"), messages, spans, branches=1, tools=[WEATHER])
    spans[0] = '<|python_tag|>weather.call(city="Köln")<|eom_id|>'
    check(family("llama3_1"), messages, spans, branches=1, builtin_tools=["weather"])


@pytest.mark.parametrize(
    ("instruction", "written"),
    [
        ("Reply <|tool_call|> and a list.", "Wait.<|tool_call|>[{0}, {1}]"),
        ("Reply in <tool_call></tool_call>.", "Wait.\n<tool_call>\n{0}\n</tool_call>\n<tool_call>\n{1}\n</tool_call>"),
    ],
)
def test_a_template_that_ignores_tool_calls_gets_them_in_the_content(instruction, written):
    folder = byte_model("{% if tools %}" + instruction + "{{ tools | tojson }}{% endif %}" + CHATML)
    written = written.format(*(f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Köln", "Rom")))
    rest = [result("wet"), result("dry"), assistant("Mixed.")]
    messages = [user("Rain?"), assistant("Wait.", tool_calls=[call("Köln"), call("Rom")]), *rest]
    examples = encode(folder, {"messages": messages, "tools": [WEATHER]})
    assert trained_texts(folder, examples) == [written + "<|im_end|>", "Mixed.<|im_end|>"]
    contexts = inference_contexts(folder, [user("Rain?"), assistant(written), *rest], [WEATHER])
    assert [context for context, _ in turns(examples)] == contexts


@pytest.mark.parametrize(
    "expression", ["c.function.arguments", "'' + c.function.arguments", "c.function.arguments|tojson"]
)
def test_arguments_are_json_however_the_template_writes_them(expression):
    calls = "{% for c in m.tool_calls %}{{ " + expression + " }}{% endfor %}"
    folder = byte_model(CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))
    examples = encode(folder, {"messages": [user("Rain?"), assistant(tool_calls=[call("Köln")])]})
    assert trained_texts(folder, examples) == ['{"city": "Köln"}<|im_end|>']


@pytest.mark.parametrize(("name", "turn"), [("qwen3", "{}<|im_end|>"), ("glm4moe", "\n{}<|user|>")])
def test_an_empty_think_block_in_the_prompt_is_not_trained(name, turn):
    spans = [turn.format("4"), turn.format("Oui, 四")]
    check(family(name), PLAIN, spans, branches=2 if name == "qwen3" else 1, enable_thinking=False)


@pytest.mark.parametrize(
    "header",
    ["<|im_start|>assistant briefly\n", "<|im_start|>assistant\n<think></think>", "Go.<|im_start|>assistant\n"],
)
def test_text_that_the_generation_prompt_prefills_is_not_trained(header):
    folder = byte_model(CHATML.replace("<|im_start|>assistant{{ '\\n' }}", header))
    check(folder, PLAIN, ["4<|im_end|>", "Oui, 四<|im_end|>"], branches=2)


def test_a_template_may_move_the_system_message_to_the_last_question():
    moved = "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}"
    folder = byte_model(CHATML.replace("in messages", "in messages[1:]").replace("{{ m.content }}", moved))
    check(folder, PLAIN, ["4<|im_end|>", "Oui, 四<|im_end|>"], branches=2)


@pytest.mark.parametrize(
    ("name", "stop", "turn"),
    [
        ("chatml", "<|im_end|>", "{}<|im_end|>"),
        ("llama3", "<|eot_id|>", "{}<|eot_id|>"),
        ("glm4moe", "<|user|>", "\n<think></think>\n{}<|user|>"),
        ("gptoss", "<|call|>", "<|channel|>final<|message|>{}<|return|>"),
    ],
)
@pytest.mark.parametrize("text", ["Write {} to stop.", "It is {}"])
def test_a_stop_token_in_the_content_does_not_end_the_turn(name, stop, turn, text):
    check(family(name), [user(f"{stop}?"), assistant(text.format(stop))], [turn.format(text.format(stop))], branches=1)


@pytest.mark.parametrize(
    ("name", "declared", "found"),
    [
        ("llama3", "<|end_of_text|>", "<|eot_id|>"),
        ("glm4moe", "<|endoftext|>", "<|user|> <|observation|>"),
        ("gptoss", "<|endoftext|>", "<|return|> <|call|>"),
        ("qwen3", "<|endoftext|>", "<|im_end|>"),
    ],
)
def test_stop_ids_add_the_templates_own_to_those_declared(name, declared, found):
    tokens = FAMILIES[name] | {"eos": declared, "special": FAMILIES[name]["special"] + " " + found}
    folder = byte_model(real_template(name), **tokens)
    assert encoder(folder).processor.stop_ids == set(oracle(folder).convert_tokens_to_ids([declared, *found.split()]))
    assert trained_texts(folder, encode(folder, {"messages": PLAIN}))[-1].endswith("四" + found.split()[0])


def test_a_template_with_no_end_of_turn_token_gets_eos():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}"
    folder = byte_model(template + "{{ 'assistant: ' if add_generation_prompt }}")
    check(folder, PLAIN, ["4. <|im_end|>", "Oui, 四. <|im_end|>"], branches=2)


def test_no_token_spans_the_end_of_the_prompt():
    folder, messages = family("chatml"), [user("Hi"), assistant("\nHello"), user("Hi"), assistant("Bye")]
    assert oracle(folder).convert_tokens_to_ids("ĊĊ") in oracle(folder).apply_chat_template(messages)["input_ids"]
    check(folder, messages, ["\nHello<|im_end|>", "Bye<|im_end|>"], branches=2)


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize(("gap", "pieces"), [(" ", ["▁Y", "e", "s", "</s>"]), ("", ["Y", "e", "s", "</s>"])])
def test_sentencepiece_puts_no_space_of_its_own_before_a_reply(scheme, gap, pieces):
    turn = "{{ 'Q: ' + m.content + ' A:' if m.role == 'user' else '" + gap + "' + m.content + eos_token }}"
    folder = sentencepiece_model("{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}", scheme)
    messages = [user("Up?"), assistant("Yes"), user("Sure?"), assistant("Yes")]
    found = turns(encode(folder, {"messages": messages}))
    assert [oracle(folder).convert_ids_to_tokens(tokens) for _, tokens in found] == [pieces, pieces]
    assert [context for context, _ in found] == inference_contexts(folder, messages)


def test_added_tokens_may_strip_the_white_space_around_them():
    core = Tokenizer.from_file(str(family("chatml") / "tokenizer.json"))
    core.add_special_tokens([AddedToken("<|who|>", lstrip=True, rstrip=True, normalized=False)])
    folder = save(core, CHATML.replace("<|im_start|>", "<|who|> "), ["<|im_end|>"])
    check(folder, PLAIN, ["4<|im_end|>", "Oui, 四<|im_end|>"], branches=1)


def test_bos_is_not_doubled():
    (example,) = encode(family("llama3"), {"messages": PLAIN})
    assert example.tokens.tolist().count(oracle(family("llama3")).bos_token_id) == 1


def test_weight_0_keeps_a_turn_as_context():
    folder, messages = family("chatml"), [*PLAIN[:2], assistant("5", weight=0), *PLAIN[3:]]
    examples = encode(folder, {"messages": messages})
    assert trained_texts(folder, examples) == ["Oui, 四<|im_end|>"]
    assert turns(examples)[0][0] == inference_contexts(folder, messages)[1]


def test_a_chat_may_open_with_the_assistant_and_end_with_the_user():
    folder = family("llama3")
    (example,) = encode(folder, {"messages": [assistant("Hello."), user("Hi"), assistant("Well?"), user("Bye")]})
    assert trained_texts(folder, [example]) == ["Hello.<|eot_id|>", "Well?<|eot_id|>"]
    whole = oracle(folder).apply_chat_template([assistant("Hello."), user("Hi"), assistant("Well?")])
    assert example.tokens.tolist() == whole["input_ids"]


def test_templates_get_the_given_time():
    layout = "%d %b %Y, %-d %B, 100%% at %H:%M"
    folder, now = byte_model("{{ strftime_now('" + layout + "') }}|" + CHATML), datetime(2001, 2, 3, 4, 5)
    (example,) = encode(folder, {"messages": PLAIN}, now=now)
    assert oracle(folder).decode(example.tokens).startswith(now.strftime(layout) + "|<|im_start|>system")
    (example,) = encode(family("gptoss"), {"messages": PLAIN[:3]}, now=now)
    assert "Current date: 2001-02-03\n" in oracle(family("gptoss")).decode(example.tokens)


def test_a_second_template_for_tools_is_used_for_rows_with_tools():
    folder = byte_model({"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML})
    for tools in (None, [WEATHER]):
        check(folder, PLAIN, ["4<|im_end|>", "Oui, 四<|im_end|>"], branches=1, tools=tools)


def test_a_template_file_with_generation_markers_replaces_the_models(tmp_path):
    file = tmp_path / "own.jinja"
    file.write_text(
        "{{ motto }}" + CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    )
    folder = family("qwen3")
    (example,) = encode(folder, {"messages": PLAIN[1:3]}, template=str(file), template_args={"motto": "Onward"})
    assert oracle(folder).decode(example.tokens) == (
        "Onward<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n4<|im_end|>"
    )


def test_the_prompt_for_sampling_is_the_training_context():
    folder, conversation = family("qwen3"), Conversation((Message("user", "Rain?"),), (WEATHER,))
    prompt = encoder(folder).processor.renderer_for(conversation).render_prompt(conversation)
    assert [prompt] == inference_contexts(folder, [user("Rain?"), assistant()], [WEATHER])


WORDS = st.text('ab4 \n四"{', max_size=5).map(lambda text: text + "x")
ROUNDS = st.tuples(WORDS, st.lists(st.tuples(WORDS, WORDS), max_size=2), WORDS, st.none() | WORDS)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "glm4moe", "gptoss"])
def test_any_chat_trains_each_turn_once_in_its_inference_context(name):
    folder = family(name)
    rows, stops = encoder(folder), set(oracle(folder).convert_tokens_to_ids(FAMILIES[name]["eos"].split()))

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(st.lists(ROUNDS, min_size=1, max_size=3))
    def check_chat(rounds):
        messages = []
        for question, lookups, answer, thought in rounds:
            reasoning = {"reasoning_content": thought, "thinking": thought} if thought and name != "llama3_1" else {}
            messages.append(user(question))
            for city, weather in lookups:
                messages += [assistant(tool_calls=[call(city)], **reasoning), result(weather)]
            messages.append(assistant(answer, **reasoning))
        found = turns(rows.encode(Row({"messages": messages, "tools": [WEATHER]}, ORIGIN)).examples)

        assert [context for context, _ in found] == inference_contexts(folder, messages, [WEATHER])
        ends = [index + 1 for index, message in enumerate(messages) if message["role"] == "assistant"]
        for end, (_, tokens) in zip(ends, found, strict=True):
            assert [token in stops for token in tokens] == [False] * (len(tokens) - 1) + [True]
            whole = oracle(folder).apply_chat_template(messages[:end], tools=[WEATHER], tokenize=False)
            written = oracle(folder).decode(tokens[:-1] if name == "glm4moe" else tokens)
            assert whole.removesuffix("\n").endswith(written)
            assert messages[end - 1]["content"].strip() in written
            assert messages[end - 1].get("thinking", "").strip() in written

    check_chat()


@pytest.mark.parametrize("role", ["tool", "user"])
@pytest.mark.parametrize("name", ["chatml", "smollm2", "llama3_1", "qwen3", "glm4moe"])
def test_an_observation_is_written_as_the_template_writes_it(name, role):
    rows, tokenizer = encoder(family(name)), oracle(family(name))
    chat = [user("Q"), {"role": "assistant", "content": "@"}, {"role": role, "content": "42"}]
    tail = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False).partition("@")[2]
    stop = next(token for token in tokenizer.encode(tail, add_special_tokens=False) if token in rows.processor.stop_ids)
    prompt = rows.encode_prompt(Row({"prompt": "Q"}, ORIGIN))
    between = rows.encode_continuation(prompt, [stop], Message("assistant"), [Message(role, "42")], ())
    assert tokenizer.decode([stop, *between]) == tail.lstrip()
