"""Writes the prompts of recipes/judge.yaml: requests for a short review of a thing."""

import json
import random
from itertools import product
from pathlib import Path

THINGS = "film novel album hotel cafe museum concert game laptop bicycle park bakery train podcast lecture camera"
KINDS = "old new cheap big small noisy strange slow plain crowded"


def main() -> None:
    pairs = list(product(KINDS.split(), THINGS.split()))
    random.Random(0).shuffle(pairs)
    rows = [{"prompt": f"Review the {kind} {thing} in one short sentence.", "thing": thing} for kind, thing in pairs]
    Path(__file__).with_name("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
