"""Reads sizes out of a config.json, and names the field that is wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graftwork.errors import UserError

_LIMITS = {"num_hidden_layers": 1024, "depth": 1024, "n_layers": 1024}
_MOST_EXPERTS = 2**14


@dataclass(frozen=True)
class Sizes:
    fields: Mapping[str, Any]
    origin: str

    def __call__(self, *spellings: str, default: int | None = None) -> int:
        name = next((each for each in spellings if self.fields.get(each) is not None), spellings[0])
        value = default if self.fields.get(name) is None else self.fields[name]
        limit = _LIMITS.get(name, _MOST_EXPERTS if name.endswith("_experts") else 2**31)
        if type(value) is not int or not 0 <= value <= limit:
            problem = "is missing" if value is None else f"should be a whole number up to {limit:,}, not {value!r:.40}"
            raise UserError(f"{self.origin}: {name} {problem}.")
        return value

    @property
    def hidden(self) -> int:
        return self("hidden_size")

    def section(self, name: str) -> "Sizes":
        fields = self.fields.get(name) or {}
        if not isinstance(fields, dict):
            raise UserError(f"{self.origin}: {name} should be an object.")
        return Sizes(fields, f"{self.origin}, in {name}")

    def listed(self, name: str) -> list[Any] | None:
        if not isinstance(value := self.fields.get(name), list | None):
            raise UserError(f"{self.origin}: {name} should be a list.")
        return value

    def is_type(self, name: str, layer: int, wanted: str, otherwise: bool) -> bool:
        """By a list with an entry a layer, if the config has it."""
        if (types := self.listed(name)) is None:
            return otherwise
        if len(types) <= layer:
            raise UserError(f"{self.origin}: {name} has only {len(types)} entries.")
        return types[layer] == wanted
