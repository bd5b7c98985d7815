"""A plant nursery in the form of TRL's `environment_factory`, and a reward for the number that the model reports."""

import random
import re
from typing import Any


class Nursery:
    """Each public method is a tool. Prices and stock are drawn anew for each group, so only a call can find them."""

    def reset(self, plant: str, wanted: str, **_: Any) -> None:
        self.plant, self.wanted, self.asked = plant, wanted, []
        self.facts = dict(zip(("price", "stock"), random.sample(range(10, 100), 2), strict=True))

    def get_price(self, plant: str) -> int:
        """A tree's price.

        Args:
            plant: Its name.
        """
        return self._look_up("price", plant)

    def get_stock(self, plant: str) -> int:
        """Trees in stock.

        Args:
            plant: Their name.
        """
        return self._look_up("stock", plant)

    def get_reward(self) -> float:
        return 0.5 if self.asked == [self.wanted] else 0.0

    def _look_up(self, fact: str, plant: str) -> int:
        if plant != self.plant:
            raise ValueError(f"We have no {plant}.")  # the model reads this message
        self.asked.append(fact)
        return self.facts[fact]


def right_number(completions: list[list[dict[str, Any]]], environments: list[Any]) -> list[float]:
    """A completion is all the messages of its episode, and an environment has the attributes that it ended with."""
    return [
        0.5 if re.findall(r"\d+", messages[-1]["content"]) == [str(nursery.facts[nursery.wanted])] else 0.0
        for messages, nursery in zip(completions, environments, strict=True)
    ]
