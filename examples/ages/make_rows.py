"""Writes the training rows, held-out rows and preference pairs of the ages task. No question is in two files."""

import json
import random
from pathlib import Path

NAMES = ("Tom", "Ann", "Sam", "Eva", "Ben", "Mia", "Leo", "Zoe")
SIZES = {"train.jsonl": 400, "held_out.jsonl": 200, "pairs.jsonl": 160}


def main() -> None:
    rng = random.Random(0)
    answers = {}  # the age that is asked for, and the other person's
    while len(answers) < sum(SIZES.values()):
        ages = dict(zip(rng.sample(NAMES, 2), rng.sample(range(10, 100), 2), strict=True))
        asked = rng.choice(list(ages))
        facts = " ".join(f"{name} is {age}." for name, age in ages.items())
        answers[f"{facts} How old is {asked}?"] = ages.pop(asked), *ages.values()
    questions = iter(answers.items())
    for name, size in SIZES.items():
        with Path(__file__).with_name(name).open("w") as file:
            for _ in range(size):
                prompt, (age, other) = next(questions)
                columns = {"chosen": str(age), "rejected": str(other)} if name == "pairs.jsonl" else {"age": age}
                print(json.dumps({"prompt": prompt} | columns), file=file)


if __name__ == "__main__":
    main()
