"""Prints made-up chats with a plant nursery's assistant, which has two tools, as JSON Lines.

With `--questions`, it prints only questions, about plants that the chats never mention.
"""

import json
import random
import sys
from typing import Any

TRAINED_PLANTS = ["apple", "pear", "plum", "fig", "cherry", "olive", "lemon", "peach", "walnut", "hazel"]
OTHER_PLANTS = ["quince", "maple", "apricot", "birch"]
SMALL_TALK = {
    "Hello!": "Hello! Ask me what we have in stock, or what it costs.",
    "Thank you.": "You are welcome.",
    "What can you do?": "I can look up the stock and the prices of our trees.",
    "Goodbye.": "Goodbye!",
}
QUESTIONS = {
    "get_stock": ["How many {plant} trees do you have?", "Are there any {plant} trees left?"],
    "get_price": ["What does a {plant} tree cost?", "How much is a {plant} tree?"],
}
ANSWERS = {"get_stock": "We have {value} {plant} trees.", "get_price": "A {plant} tree costs {value} euros."}
PARAMETERS = {"type": "object", "properties": {"plant": {"type": "string"}}, "required": ["plant"]}
TOOLS = [
    {"name": "get_stock", "description": "Trees in stock", "parameters": PARAMETERS},
    {"name": "get_price", "description": "A tree's price", "parameters": PARAMETERS},
]


def tool_chat(rng: random.Random, plant: str, tool: str) -> list[dict[str, Any]]:
    value = rng.randrange(2, 90)
    return [
        {"role": "user", "content": rng.choice(QUESTIONS[tool]).format(plant=plant)},
        {"role": "assistant", "tool_calls": [{"name": tool, "arguments": {"plant": plant}}]},
        {"role": "tool", "content": str(value)},
        {"role": "assistant", "content": ANSWERS[tool].format(plant=plant, value=value)},
    ]


def main() -> None:
    rng = random.Random(0)
    if "--questions" in sys.argv:
        chats = [tool_chat(rng, plant, tool)[:1] for plant in OTHER_PLANTS for tool in QUESTIONS]
    else:
        chats = [tool_chat(rng, plant, tool) for plant in TRAINED_PLANTS for tool in QUESTIONS for _ in range(10)]
        plain = (
            [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]
            for said, reply in SMALL_TALK.items()
        )
        chats += 10 * list(plain)  # without these, the model would call a tool whatever it is told
    for messages in chats:
        print(json.dumps({"messages": messages, "tools": TOOLS}))


if __name__ == "__main__":
    main()
