"""A shop's clerk, written with openai-agents. It looks a fruit up, and tells the customer how many are left."""

import re
from typing import Literal

from agents import (
    Agent,
    ModelBehaviorError,
    ModelSettings,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

set_tracing_disabled(True)


async def serve_customer(base_url: str, api_key: str, model: str, prompt: str, stock: dict, answer: int) -> float:
    """Returns 1 if the reply's only number is the right one, which only the tool can tell."""

    @function_tool(strict_mode=False)
    def count(fruit: Literal["apples", "lemons", "pears", "plums"]) -> str:
        """Counts the stock."""
        return f"We have {stock[fruit]} {fruit}."

    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        clerk = Agent(
            "Clerk",
            model=OpenAIChatCompletionsModel(model, client),
            tools=[count],
            model_settings=ModelSettings(tool_choice="count"),  # for the first turn only
        )
        try:
            result = await Runner.run(clerk, prompt)
        except ModelBehaviorError:  # such as a call of a tool that does not exist, which should be learnt from
            return 0.0
    return float(re.findall(r"\d+", result.final_output) == [str(answer)])
