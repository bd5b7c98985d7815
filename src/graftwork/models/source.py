"""A model as its config.json describes it, before any weights are downloaded."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from graftwork.config.settings import Settings
from graftwork.distributed.downloads import resolve_on_all_ranks
from graftwork.errors import UserError
from graftwork.files import read_json
from graftwork.models.family import Family
from graftwork.models.family_schema import FamilySchema
from graftwork.models.registry import has_native_family, read_family
from graftwork.models.schema import ModelSchema
from graftwork.models.wrapped.family import WrappedFamily

MAX_ADDED_TOKENS = 2**18


@dataclass(frozen=True)
class ModelSource:
    name: str  # the hub id or folder, as the user gave it
    folder: Path  # holds at least the configs and the tokenizer
    config: dict[str, Any]
    is_wrapped: bool  # whether transformers runs it
    trust_remote_code: bool
    added_rows: int = 0  # the tokens that `config` has beyond those of config.json

    @classmethod
    def open(cls, settings: Settings) -> Self:
        """For a hub id, every rank must call this."""
        name = settings.model
        folder = resolve_on_all_ranks(name)
        path = folder / "config.json"
        if not path.exists() and (folder / "adapter_config.json").exists():
            raise UserError(f"model={name} is an adapter. Give its base as model=, and this folder as adapter=.")
        if not path.exists() and (folder / "state.json").exists():
            raise UserError(f"model={name} is a checkpoint. Give its base as model=, and this folder as adapter=.")
        if not path.exists() and (folder / "recipe.yaml").exists():
            tuned = folder / "model"
            fix = f"model={tuned}" if tuned.is_dir() else f"its base, and adapter={folder / 'adapter'}"
            raise UserError(f"model={name} is a run's folder. Give {fix}.")
        config = read_json(path)
        is_wrapped = settings.backend == "transformers"
        is_wrapped |= settings.backend == "auto" and not has_native_family(config)
        if is_wrapped and settings.trust_remote_code and "auto_map" in config:
            resolve_on_all_ranks(name, ("*.py",))
        return cls(name, folder, config, is_wrapped, settings.trust_remote_code)

    def with_vocab_size(self, size: int, cause: str) -> Self:
        """The same model with at least `size` rows in its embedding and head."""
        present, config = self.schema.vocab_size, deepcopy(self.config)
        if size <= present:
            return self
        sections = [part for part in (config, config.get("text_config") or {}) if part.get("vocab_size") == present]
        is_padded = self.schema.copyable.get(f"{self.schema.head_name}.weight", ())[:1] != (present,)
        if (
            not sections
            or is_padded
            or any("per_layer_input" in key and part[key] for part in sections for key in part)
        ):
            raise UserError(
                f"{cause} needs {size:,} tokens, and the vocabulary of this {self.schema.model_type} model cannot grow "
                f"past {present:,}. Use tokens that its tokenizer has already."
            )
        if size - present > MAX_ADDED_TOKENS:
            raise UserError(
                f"{cause} adds {size - present:,} tokens to the model, and {MAX_ADDED_TOKENS:,} is the most."
            )
        for section in sections:
            section["vocab_size"] = size
        return replace(self, config=config, added_rows=self.added_rows + size - present)

    @property
    def stored_config(self) -> dict[str, Any]:
        """Without any added tokens."""
        return read_json(self.folder / "config.json") if self.added_rows else self.config

    @cached_property
    def family(self) -> Family | WrappedFamily:
        if self.is_wrapped:
            return _wrapped_family(json.dumps(self.config), self.folder / "config.json", self.trust_remote_code)
        return read_family(self.config, self.folder / "config.json")

    @cached_property
    def schema(self) -> ModelSchema:
        if self.is_wrapped and isinstance(self.family, WrappedFamily):
            schema: ModelSchema = self.family.schema
        else:
            schema = FamilySchema(self.config, self.folder / "config.json")
        schema.added_rows = self.added_rows
        return schema


@lru_cache(maxsize=2)  # a command opens its model several times
def _wrapped_family(config: str, path: Path, trust_remote_code: bool) -> WrappedFamily:
    return WrappedFamily(json.loads(config), path, trust_remote_code)
