"""An agent for test_agents.py, which plays the scenario that its row names. A failed assertion ends the episode."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

BUILT_AT_IMPORT = openai.OpenAI(base_url=os.environ["OPENAI_BASE_URL"], max_retries=0)
TOOL = {"name": "f", "parameters": {"properties": {"x": {"enum": [1, 2]}, "y": {"const": "é"}}, "required": ["x", "y"]}}
FORCED = {"type": "function", "function": {"name": "f"}}
SHORT = {"model": "any-name", "extra_body": {"ignore_eos": True}}


def play(base_url, api_key, model, prompt, scenario):
    assert (base_url, api_key, model) == (os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], "policy")
    return float(sum(map(ord, str(globals()[scenario](BUILT_AT_IMPORT, [user(prompt)])))))


def user(text):
    return {"role": "user", "content": text}


def ask(client, messages, **options):
    return client.chat.completions.create(**SHORT | {"max_tokens": 5} | options, messages=messages)


def reply_to(client, messages, **options):
    return {"role": "assistant", "content": ask(client, messages, **options).choices[0].message.content}


def refusal(call):
    try:
        call()
    except openai.APIStatusError as error:
        return error.status_code, error.code


def streamed(client, messages):
    for _ in range(3):
        chunks = ask(client, messages, stream=True, temperature=0, seed=1, logit_bias={5: 100})
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        messages += [{"role": "assistant", "content": [{"type": "text", "text": text.strip()}]}, user("More")]
    return messages


def responses(client, items):
    for _ in range(2):
        response = client.responses.create(**SHORT, input=items, instructions="Hi", max_output_tokens=9)
        items += [*(item.model_dump() for item in response.output), user("More")]
    return response.output_text


def tools(client, messages):
    offered = [{"type": "function", "function": TOOL}]
    reply = ask(client, messages, tools=offered, tool_choice=FORCED, max_tokens=10**6, extra_body={})
    (call,) = reply.choices[0].message.tool_calls
    function = {"name": "f", "arguments": json.dumps(json.loads(call.function.arguments), indent=1)}
    messages += [{"role": "assistant", "content": None, "tool_calls": [{"id": "mine", "function": function}]}]
    return reply_to(client, [*messages, {"role": "tool", "tool_call_id": "mine", "content": call.id}], tools=offered)


def branches(client, messages):
    """Of two choices the second goes on, twice at once, and then it comes back edited."""
    reply = {"role": "assistant", "content": ask(client, messages, n=2).choices[1].message.content}
    with ThreadPoolExecutor() as threads:

        def go_on(question):
            time.sleep(os.urandom(1)[0] / 5000)
            return reply_to(client, [*messages, reply, user(question)])

        answers = list(threads.map(go_on, "AB"))
    return answers, reply_to(client, [*messages, reply | {"content": "Edited"}, user("C")])


def retry(client, messages):
    first, second = reply_to(client, messages), reply_to(client, messages)
    assert first != second
    return first, second


def text(client, messages):
    assert client.completions.create(**SHORT, prompt="Scored", echo=True, max_tokens=0, logprobs=0).choices[0].logprobs
    written = messages[0]["content"]
    for _ in range(2):
        written += client.completions.create(**SHORT, prompt=written, max_tokens=5).choices[0].text + " and"
    return written


def abandoned(client, messages):
    ask(client, [user("Never mind")], stream=True, max_tokens=None, n=32).close()
    return reply_to(client, messages)


def child_process(client, messages):
    program = (
        "import os, urllib.request as web;"
        "key = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']};"
        """body = b'{"model": "m", "prompt": "Hi", "max_tokens": 5, "ignore_eos": true}';"""
        "web.urlopen(web.Request(os.environ['OPENAI_BASE_URL'] + '/completions', body, key))"
    )
    return subprocess.run([sys.executable, "-S", "-c", program], check=True).returncode


def refused(client, messages):
    """The second episode finds the address and key of the first, which has ended or else is not its own."""
    note, own = Path(__file__).with_name("credentials"), [str(client.base_url), client.api_key]
    with note.open("a") as file:
        file.write(json.dumps(own) + "\n")
    for url, key in map(json.loads, note.read_text().splitlines()):
        if key != client.api_key:
            assert refusal(client.with_options(base_url=url).models.list) == (401, "invalid_api_key")
            assert refusal(client.with_options(api_key=key).models.list) == (401, "invalid_api_key")
    assert [card.id for card in client.models.list()] == ["policy"]
    assert refusal(lambda: ask(client, [user("x" * 5000)])) == (400, "context_length_exceeded")
    reply = reply_to(client, messages)
    assert refusal(lambda: ask(client, messages, model="judge")) == (404, "model_not_found")
    return reply


def out_of_turns(client, messages):
    while True:
        messages += [reply_to(client, messages), user("More")]


def out_of_context(client, messages):
    ask(client, [*messages, reply_to(client, messages), user("x" * 5000)])


def raises(client, messages):
    raise KeyError(len(reply_to(client, messages)))


def silent(client, messages):
    return 1
