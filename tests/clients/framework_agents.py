"""Agents for check_agents.py to train. Each asks its framework for the weather, as that framework's users would."""

import os

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}  # before the frameworks read them

import asyncio
import random

import agents
import openai
import pydantic_ai
import smolagents
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

FORECAST = "Forecast: sun from dawn to dusk."
AT_IMPORT = {"base_url": os.environ["OPENAI_BASE_URL"]}
CLIENT = openai.AsyncOpenAI(**AT_IMPORT)
LANGCHAIN_MODELS = {
    (api, stream): ChatOpenAI(model="gpt-4o", use_responses_api=api == "responses", streaming=stream, **AT_IMPORT)
    for api in ("chat", "responses")
    for stream in (False, True)
}


def get_weather(city: str) -> str:
    """Tells the weather in a city.

    Args:
        city: Its name.
    """
    return FORECAST


def play(framework, **given):
    globals()[f"with_{framework}"](**given)
    return random.random()


def with_openai_agents(base_url, api_key, model, prompt, api, stream):
    kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    agent = agents.Agent(
        "a", instructions="Be brief.", model=kind(model, CLIENT), tools=[agents.function_tool(get_weather)]
    )

    async def run_streamed():
        async for _ in agents.Runner.run_streamed(agent, prompt).stream_events():
            pass

    asyncio.run(run_streamed() if stream else agents.Runner.run(agent, prompt))


def with_pydantic_ai(base_url, api_key, model, prompt, api, stream):
    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    agent = pydantic_ai.Agent(kind(model, provider=OpenAIProvider(base_url, api_key)), tools=[get_weather])

    async def run_streamed():
        async with agent.run_stream(prompt) as result:
            await result.get_output()

    asyncio.run(run_streamed() if stream else agent.run(prompt))


def with_langchain(base_url, api_key, model, prompt, api, stream):
    tool, messages = langchain_tool(get_weather), [HumanMessage(prompt)]
    bound = LANGCHAIN_MODELS[api, stream].bind_tools([tool])
    reply = bound.invoke(messages)
    bound.invoke([*messages, reply, *map(tool.invoke, reply.tool_calls)])


def with_smolagents(base_url, api_key, model, prompt, api, stream):
    client = smolagents.OpenAIModel(model, api_base=base_url, api_key=api_key)
    tools = [smolagents.tool(get_weather)]
    smolagents.ToolCallingAgent(tools, client, stream_outputs=stream, verbosity_level=-1).run(prompt)
