"""A model as its config.json describes it, before any weight is fetched."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from graftwork.config.parse import describe_error
from graftwork.errors import UserError
from graftwork.hub import locate, read_json
from graftwork.models.families import FAMILIES
from graftwork.models.family import Family


@dataclass(frozen=True)
class ModelSource:
    name: str  # the hub id or folder, as given
    folder: Path  # holds at least the configs and the tokenizer
    config: dict[str, Any]
    family: Family

    @classmethod
    def open(cls, name: str) -> Self:
        folder = locate(name)
        path = folder / "config.json"
        if not path.exists() and (folder / "adapter_config.json").exists():
            raise UserError(f"model={name} is an adapter. Give its base as model=, and this folder as adapter=.")
        if not path.exists() and (folder / "recipe.yaml").exists():
            mend = (
                f"model={folder / 'model'}"
                if (folder / "model").is_dir()
                else f"its base, and adapter={folder / 'adapter'}"
            )
            raise UserError(f"model={name} is a run's folder. Give {mend}.")
        config = read_json(path)
        return cls(name, folder, config, read_family(config, path))


def read_family(config: Mapping[str, Any], path: Path) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"{path}: model_type {model_type!r} is not supported. These are: {', '.join(FAMILIES)}.")
    try:
        return FAMILIES[model_type].model_validate(config)
    except ValidationError as error:
        raise UserError(f"{path}: {describe_error(error)}") from None
