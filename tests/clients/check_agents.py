"""Serves and trains agents of several frameworks, through chat completions and the Responses API.

`make test-agent-frameworks` runs this. The model is a tiny one that has learnt three replies. Its attention has a short
window, so it gives them however a framework words its instructions and its tools.
"""

import os

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}  # before the frameworks read them

import asyncio
from itertools import product
from pathlib import Path
from typing import Literal

import agents
import openai
import pydantic_ai
import pytest
import torch
from harness.chat import TEMPLATES
from harness.models import with_tokenizer
from harness.rows import read_rows, write_rows
from harness.servers import KEY, serving
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from transformers import AutoModelForCausalLM, AutoTokenizer

INSTRUCTIONS = "Be brief."
QUESTION, FORECAST, ANSWER = "What is the weather like in Oslo?", "Forecast: sun from dawn to dusk.", "It is sunny."
FORM = "Fill in the form about the weather."
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
LESSONS = {
    QUESTION: f"<think>\nI will ask.\n</think>\n\n{CALL}",
    f"<tool_response>\n{FORECAST}\n</tool_response>": f"<think>\nNow I know.\n</think>\n\n{ANSWER}",
    FORM: '<think>\nEasy.\n</think>\n\n{"city": "Oslo", "sunny": true}',
}

each_api = pytest.mark.parametrize("api", ["chat", "responses"])
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Weather(BaseModel):
    city: Literal["Oslo", "Bergen"]
    sunny: bool


@pytest.fixture(scope="module")
def taught_model(model, tmp_path_factory):
    root, template = tmp_path_factory.mktemp("agents"), (TEMPLATES / "qwen3.jinja").read_text()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05, "sliding_window": 20}
    folder = with_tokenizer(model("mistral", max_position_embeddings=16384, **sizes), root / "model", template)
    student, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    optimizer, lessons = torch.optim.Adam(student.parameters(), 3e-3), []
    for asked, reply in LESSONS.items():
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": asked}], add_generation_prompt=True)
        prompt, reply = prompt["input_ids"], tokenizer.encode(f"{reply}<|im_end|>", add_special_tokens=False)
        lessons.append((torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])))
    for _ in range(250):
        sum(student(tokens, labels=labels).loss for tokens, labels in lessons).backward()
        optimizer.step()
        optimizer.zero_grad()
    student.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(taught_model):
    with serving(
        {"model": taught_model, "output": taught_model.with_name("state"), "serve.max_new_tokens": 400}
    ) as running:
        yield running


@pytest.fixture
def client(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture
def get_weather():
    """A tool, which each test must call once."""
    cities = []

    def get_weather(city: str) -> str:
        """Tells the weather in a city."""
        cities.append(city)
        return FORECAST

    yield get_weather
    assert cities == ["Oslo"]


def run_openai_agent(server, client, api, stream, prompt, tool_choice=None, **options):
    kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    settings = agents.ModelSettings(temperature=0, tool_choice=tool_choice)
    agent = agents.Agent(
        "a", instructions=INSTRUCTIONS, model=kind(server.model, client), model_settings=settings, **options
    )

    async def run():
        if not stream:
            return await agents.Runner.run(agent, prompt)
        result = agents.Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(run()).final_output


@each_api
@whole_and_streamed
@pytest.mark.parametrize("tool_choice", [None, "get_weather"])
def test_openai_agents_loops_over_a_tool(server, client, get_weather, api, stream, tool_choice):
    tools = [agents.function_tool(get_weather)]
    assert run_openai_agent(server, client, api, stream, QUESTION, tool_choice, tools=tools) == ANSWER


@each_api
@whole_and_streamed
def test_openai_agents_gets_a_structured_output(server, client, api, stream):
    assert run_openai_agent(server, client, api, stream, FORM, output_type=Weather) == Weather(city="Oslo", sunny=True)


def run_pydantic_agent(server, client, api, stream, prompt, **options):
    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    model = kind(server.model, provider=OpenAIProvider(openai_client=client))
    agent = pydantic_ai.Agent(model, instructions=INSTRUCTIONS, model_settings={"temperature": 0}, retries=0, **options)

    async def run():
        if not stream:
            return (await agent.run(prompt)).output
        async with agent.run_stream(prompt) as result:
            return await result.get_output()

    return asyncio.run(run())


@each_api
@whole_and_streamed
def test_pydantic_ai_loops_over_a_tool(server, client, get_weather, api, stream):
    assert run_pydantic_agent(server, client, api, stream, QUESTION, tools=[get_weather]) == ANSWER


@each_api
@whole_and_streamed
@pytest.mark.parametrize("output", [Weather, pydantic_ai.NativeOutput(Weather)], ids=["as a call", "as a schema"])
def test_pydantic_ai_gets_a_structured_output(server, client, api, stream, output):
    assert isinstance(run_pydantic_agent(server, client, api, stream, FORM, output_type=output), Weather)


def langchain_model(server, api, stream):
    options = {"use_responses_api": api == "responses", "streaming": stream, "temperature": 0, "max_retries": 0}
    return ChatOpenAI(model=server.model, base_url=f"{server.url}/v1", api_key=KEY, **options)


@each_api
@whole_and_streamed
def test_langchain_loops_over_a_tool(server, get_weather, api, stream):
    tool = langchain_tool(get_weather)
    model, messages = (
        langchain_model(server, api, stream).bind_tools([tool]),
        [SystemMessage(INSTRUCTIONS), HumanMessage(QUESTION)],
    )
    reply = model.invoke(messages)
    assert model.invoke([*messages, reply, *map(tool.invoke, reply.tool_calls)]).text == ANSWER


@each_api
@whole_and_streamed
@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchain_gets_a_structured_output(server, api, stream, method):
    model = langchain_model(server, api, stream).with_structured_output(Weather, method=method)
    assert isinstance(model.invoke(FORM), Weather)


def test_a_step_is_trained_with_each_framework(command, taught_model, tmp_path):
    cases = [*product(["openai_agents", "pydantic_ai", "langchain"], ["chat", "responses"]), ("smolagents", "chat")]
    rows = [
        {"prompt": QUESTION, "framework": framework, "api": api, "stream": stream}
        for (framework, api), stream in product(cases, [False, True])
    ]
    settings = {"model": taught_model, "data.train": write_rows(tmp_path / "rows.jsonl", rows), "data.shuffle": False}
    settings |= {"algorithm": "grpo", "rl.agent": f"{Path(__file__).with_name('framework_agents.py')}:play"}
    settings |= {"output": tmp_path / "out", "dtype": "float32", "train.steps": 1, "train.batch_size": len(rows)}
    settings |= {"sampling.n": 2, "sampling.temperature": 0.5, "rl.max_turns": 2, "rl.concurrency": 4}
    assert "take turns in one process" not in command("train", settings).err

    (metrics,) = read_rows(tmp_path / "out/metrics.jsonl")
    assert metrics["reward_failures"] == 0 and metrics["logprob_gap"] < 1e-3 and metrics["grad_norm"] > 0
    lines = read_rows(tmp_path / "out/rollouts.jsonl")
    for group, row in enumerate(rows):
        chats = [line["messages"] for line in lines if line["group"] == group]
        if row["framework"] == "smolagents":  # it rewrites each call as text, so each turn is a branch
            assert len(chats) == 4 and sum(FORECAST in chat[-2]["content"] for chat in chats) == 2, row
        else:
            assert [[message["content"] for message in chat[-3:]] for chat in chats] == [["", FORECAST, ANSWER]] * 2, (
                row
            )
