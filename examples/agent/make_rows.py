"""Writes customers' questions, each with a stock of its own. The held-out ones are worded in other ways."""

import json
import random
from pathlib import Path

FRUITS = ("apples", "lemons", "pears", "plums")
QUESTIONS = {
    "train": ("How many {} are left?", "Count the {} for me.", "What is your stock of {}?", "I need {}. How many?"),
    "held_out": ("How many {} do you have?", "Tell me the number of {} in the shop."),
}


def main() -> None:
    generator = random.Random(0)
    for name, questions in QUESTIONS.items():
        rows = []
        for fruit in FRUITS * 4:
            for question in questions:
                stock = dict(zip(FRUITS, generator.sample(range(11, 100), len(FRUITS)), strict=True))
                rows.append({"prompt": question.format(fruit), "stock": stock, "answer": stock[fruit]})
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
