"""Writes questions for a plant nursery. Every prompt starts with the same example of each tool's use."""

import json
from pathlib import Path
from typing import Any

PLANTS = {
    "train": "apple pear plum cherry olive lemon peach walnut hazel pine elm cedar palm mango lime willow",
    "held_out": "quince maple apricot birch almond beech orange spruce poplar chestnut banana laurel",
}
QUESTIONS = {
    "price": ["What does a {} tree cost?", "How much is a {} tree?"],
    "stock": ["How many {} trees do you have?", "Are there any {} trees left?"],
}


def example(fact: str, plant: str, value: int, answer: str) -> list[dict[str, Any]]:
    return [
        {"role": "user", "content": QUESTIONS[fact][0].format(plant)},
        {"role": "assistant", "tool_calls": [{"name": f"get_{fact}", "arguments": {"plant": plant}}]},
        {"role": "tool", "content": str(value)},
        {"role": "assistant", "content": answer.format(value)},
    ]


def main() -> None:
    examples = example("stock", "oak", 7, "We have {}.") + example("price", "fig", 5, "It costs {} euros.")
    for split, plants in PLANTS.items():
        rows = (
            {"prompt": [*examples, {"role": "user", "content": text.format(plant)}], "plant": plant, "wanted": fact}
            for plant in plants.split()
            for fact, texts in QUESTIONS.items()
            for text in texts
        )
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
