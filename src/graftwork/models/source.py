"""A model as its config.json describes it, before any weights are downloaded."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from graftwork.config.settings import Settings
from graftwork.distributed.downloads import resolve_on_all_ranks
from graftwork.errors import UserError
from graftwork.files import read_json
from graftwork.models.family import Family
from graftwork.models.family_schema import FamilySchema
from graftwork.models.registry import read_family
from graftwork.models.schema import ModelSchema


@dataclass(frozen=True)
class ModelSource:
    name: str  # the hub id or folder, as the user gave it
    folder: Path  # holds at least the configs and the tokenizer
    config: dict[str, Any]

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
        return cls(name, folder, read_json(path))

    @cached_property
    def family(self) -> Family:
        return read_family(self.config, self.folder / "config.json")

    @cached_property
    def schema(self) -> ModelSchema:
        return FamilySchema(self.config, self.folder / "config.json")
