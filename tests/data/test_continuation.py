"""The tokens between two sampled turns are those that transformers renders there for the whole conversation."""

import json
from dataclasses import replace

import pytest
from harness.call_formats import MODELS, processor_for, tool
from harness.chat import (
    ORIGIN,
    WEATHER,
    assistant,
    byte_model,
    encoder,
    family,
    oracle,
    sentencepiece_model,
    system,
    user,
)

from graftwork.data.chat.formats import CALL_FORMATS
from graftwork.data.messages import Conversation, Message, ToolCall
from graftwork.data.readers import Row
from graftwork.errors import UserError

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}}
TOOLS = tool("pick", PARAMETERS), tool("rest", PARAMETERS)
QUESTION, MORE = Message("user", "Well?"), Message("user", "More.")
ANSWER = Message("assistant", "@@")
TOOLS_COME_LAST = (  # as in Mistral 7B v0.3
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role != 'user' %} {{ m.content }}</s>"
    "{% elif m != last %}[INST] {{ m.content }}[/INST]"
    "{% else %}[AVAILABLE_TOOLS]{{ tools | tojson }}[INST] {{ messages[0].content }} {{ m.content }}[/INST]"
    "{% endif %}{% endfor %}"
)
ARGUMENTS_AS_TEXT = "DeepSeek-V3", "DeepSeek-V3.1"


def calls_to(names, first=0, named_ids=False):
    """Return a turn that calls these tools, and their results. The last call's argument is @@."""
    ids = [f"functions.{name}:{n}" if named_ids else f"model{n:04}" for n, name in enumerate(names, first)]
    keys = ["a"] * (len(names) - 1) + ["b" if first == 0 else "@@"]
    calls = tuple(ToolCall(name, {"key": key}, {"id": id_}) for name, key, id_ in zip(names, keys, ids, strict=True))
    results = [
        Message("tool", f'"{c.name}" is ö', extras={"tool_call_id": c.extras["id"], "name": c.name}) for c in calls
    ]
    return Message("assistant", tool_calls=calls), results


def whole_chat(name, processor, messages):
    """Return transformers' tokens for a chat. Kimi K3 has no template, and test_k3_chat.py checks its renderer."""
    if name in ("Kimi K3", "Phi-4-mini", "Granite 3"):  # the other two templates drop calls that are not in the content
        return processor.renderer(with_tools=True).render_prompt(Conversation(tuple(messages), TOOLS))
    chat = [message.as_dict() for message in messages]
    for call in (call["function"] for message in chat for call in message.get("tool_calls", ())):
        call["arguments"] = json.dumps(call["arguments"]) if name in ARGUMENTS_AS_TEXT else call["arguments"]
    render = processor.tokenizer.backend.hf_tokenizer.apply_chat_template
    return render(chat, tools=list(TOOLS), add_generation_prompt=True)["input_ids"]


def sampled(renderer, history, turn):
    """Return the tokens that a model writes for `turn`, with its stop token."""
    (branch,) = renderer.render_branches(Conversation((*history, replace(turn, trained=True))))
    return branch.ids[len(renderer.render_prompt(Conversation(tuple(history)))) :]


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_every_format_continues_as_its_template_renders_the_whole_chat(name):
    processor = processor_for(name)
    renderer, decode = processor.renderer(with_tools=True), processor.tokenizer.decode
    names = ["pick"] if processor.reply_format.calls.takes_one_call else ["pick", "rest"]
    first, first_results = calls_to(["rest"], 0, name == "Kimi K2")
    calls, results = calls_to(names, 5, name == "Kimi K2")
    history = [QUESTION, first, *first_results]
    for turn, following in ((calls, results), (calls, [*results, MORE]), (ANSWER, [MORE])):
        tokens = sampled(renderer, history, turn)
        expected = decode(whole_chat(name, processor, [*history, turn, *following])).partition("@@")[2]
        # An environment knows neither the ids that the model wrote nor the names that the template wants.
        reply = replace(turn, tool_calls=tuple(replace(call, extras={}) for call in turn.tool_calls))
        bare = [replace(message, extras={}) for message in following]
        for written in (tokens, tokens[:-1]):
            between = renderer.render_continuation(written, reply, bare, TOOLS, history=history)
            found = decode(written + between).partition("@@")[2]
            assert found.removeprefix("<|return|>") == expected  # gpt-oss's template rewrites an answer's stop token


def continued(name, text, reply, following, processor=None):
    """Return the text after a turn whose tokens spell `text`."""
    processor = processor or processor_for(name)
    turn = processor.tokenizer.encode(text)
    return processor.tokenizer.decode(
        processor.renderer(with_tools=True).render_continuation(turn, reply, following, ())
    )


CALL = Message("assistant", tool_calls=(ToolCall("pick", {"key": 7}),))
KIMI_CALL = '<|tool_calls_section_begin|><|tool_call_begin|>functions.pick:0<|tool_call_argument_begin|>{"key": 7}'
QWEN_CALL = '<tool_call>\n{"name": "pick", "arguments": {"key": 7}}\n'


@pytest.mark.parametrize(
    ("name", "text", "reply", "start"),
    [
        ("Kimi K2", f"{KIMI_CALL}<|tool_call_end|>", CALL, "<|tool_calls_section_end|><|im_end|><|im_start|>tool"),
        ("Qwen (JSON)", QWEN_CALL, CALL, "</tool_call><|im_end|>\n"),
        ("Qwen (JSON)", f"{QWEN_CALL}</tool_call> a call", CALL, "<|im_end|>\n"),
        ("Qwen (JSON)", "<think>\nHm", Message("assistant", reasoning="Hm"), "\n</think>\n\n<|im_end|>\n"),
        ("Qwen (JSON)", "Hi<|endoftext|>", ANSWER, "\n<|im_start|>user\n<tool_response>"),
        ("Inkling", "<|content_text|>Hi", ANSWER, "<|end_message|><|content_model_end_sampling|>"),
        ("GLM", "Hi<|user|>", ANSWER, "<|observation|>\n<tool_response>"),
        ("gpt-oss", "Hi", ANSWER, "<|call|><|start|>functions.lookup to=assistant"),
    ],
)
def test_a_turn_that_ends_irregularly_is_closed_as_the_template_would(name, text, reply, start):
    assert continued(name, text, reply, [Message("tool", "Done.")]).startswith(start)


def test_results_out_of_order_keep_their_calls():
    calls, results = calls_to(["pick", "rest"])
    nameless = [replace(result, extras={"tool_call_id": result.extras["tool_call_id"]}) for result in results[::-1]]
    text = continued("Gemma 4", "<|tool_response>", calls, nameless)
    assert text.startswith('response:rest{value:<|"|>"rest"') and 'response:pick{value:<|"|>"pick"' in text


@pytest.mark.parametrize("name", ["Kimi K2", "Mistral (ids)", "Mistral (list)"])
def test_a_result_repeats_the_id_that_the_model_wrote(name):
    template = MODELS[name]["template"].replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    processor = encoder(byte_model(**MODELS[name] | {"template": template})).processor
    calls, _ = calls_to(["pick", "rest"], 5, name == "Kimi K2")
    text = processor.tokenizer.decode(sampled(processor.renderer(with_tools=True), [QUESTION], calls))
    reply = replace(calls, tool_calls=tuple(ToolCall(call.name, call.arguments) for call in calls.tool_calls))
    between = continued(name, text, reply, [Message("tool", "A"), Message("tool", "B")], processor)
    assert all(
        f"tool:{call.extras['id']}{result}" in between for call, result in zip(calls.tool_calls, "AB", strict=True)
    )


def test_tools_and_the_system_prompt_move_to_the_last_user_message_if_the_template_puts_them_there():
    folder = sentencepiece_model(TOOLS_COME_LAST)
    rows = encoder(folder)
    prompt = rows.with_opening(rows.encode_prompt(Row({"system": "Be brief.", "prompt": "Q"}, ORIGIN)), "!", TOOLS)
    turn = rows.tokenizer.encode("@@</s>")
    between = rows.encode_continuation(prompt, turn, ANSWER, [MORE], TOOLS)
    chat = [message.as_dict() for message in (Message("system", "Be brief."), Message("user", "Q!"), ANSWER, MORE)]
    expected = oracle(folder).apply_chat_template(chat, tools=list(TOOLS), add_generation_prompt=True)["input_ids"]
    assert expected[-len(between) - 1 :] == turn[-1:] + between
    assert all(text in rows.tokenizer.decode(between) for text in ("[AVAILABLE_TOOLS]", "Be brief."))


def test_a_message_that_the_template_would_lose_is_refused():
    with pytest.raises(UserError, match="no place for a system message after a reply"):
        continued("Qwen (tags)", "Hi", ANSWER, [Message("system", "Hurry.")])


@pytest.mark.parametrize(
    ("row", "chat"),
    [
        ({"prompt": "Q", "system": "S"}, [system("S"), user("Q go")]),
        ({"prompt": [user("A"), assistant("B"), user("Q")]}, [user("A"), assistant("B"), user("Q go")]),
        ({"prompt": [system("S")]}, [system("S"), user(" go")]),
        ({"prompt": [user("Q"), assistant("So")]}, [user("Q go"), assistant("So")]),
        ({"prompt": "Q", "tools": [WEATHER]}, [user("Q go")]),
    ],
)
def test_an_opening_joins_the_last_user_message_and_shows_the_tools(row, chat):
    rows = encoder(family("llama3_1"))
    prompt = rows.with_opening(rows.encode_prompt(Row(row, ORIGIN)), " go", TOOLS)
    is_open = chat[-1]["role"] == "assistant"
    expected = oracle(family("llama3_1")).apply_chat_template(
        chat, tools=[*row.get("tools", ()), *TOOLS], add_generation_prompt=not is_open, continue_final_message=is_open
    )
    assert prompt.ids == expected["input_ids"] and prompt.content in ("Q go", chat)


def test_without_a_template_an_opening_is_appended_and_tools_are_refused():
    rows = encoder(family("chatml"), template="none")
    prompt = rows.encode_prompt(Row({"prompt": "Q"}, ORIGIN))
    assert rows.tokenizer.decode(rows.with_opening(prompt, " go", ()).ids) == "Q go"
    with pytest.raises(UserError, match="tools need a chat template"):
        rows.with_opening(prompt, "", TOOLS)


def test_a_template_that_cannot_show_tools_is_refused():
    rows = encoder(family("smollm2"))
    with pytest.raises(UserError, match=r"no place for them.*data\.template=chatml"):
        rows.with_opening(rows.encode_prompt(Row({"prompt": "Q"}, ORIGIN)), "", TOOLS)
