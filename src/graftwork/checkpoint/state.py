"""Resumable state: what is trained, the optimizer's moments, and notes of the caller's.

A folder holds `state.json` and `tensors.safetensors`. Tensors are whole and named for what they are, so the format
says nothing of how a run was laid out.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from graftwork.checkpoint.files import open_tensors, write_tensors
from graftwork.errors import UserError
from graftwork.hub import read_json

FORMAT_VERSION = 1
_STATE_FILE, _TENSOR_FILE = "state.json", "tensors.safetensors"


class NewerFormatError(UserError):
    """The state is not damaged, so nothing should be done in its stead."""


@dataclass(frozen=True)
class SavedState:
    """Opening one proves that it is whole."""

    folder: Path
    engine: dict[str, Any]
    notes: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def open(cls, folder: Path) -> Self:
        state = read_json(folder / _STATE_FILE)
        if isinstance(version := state.get("format_version"), int) and version > FORMAT_VERSION:
            raise NewerFormatError(f"{folder} is in format {version}, from a later graftwork. Upgrade to open it.")
        if version != FORMAT_VERSION or not {"engine", "notes"} <= state.keys():
            raise UserError(f"{folder / _STATE_FILE} is not a graftwork checkpoint.")
        with open_tensors(folder / _TENSOR_FILE) as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
        return cls(folder, state["engine"], state["notes"], shapes)

    def copy_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Reads one tensor at a time. Nothing is changed unless names and shapes all agree."""
        for name in sorted(self.shapes.keys() | tensors.keys()):
            saved, wanted = self.shapes.get(name), tuple(tensors[name].shape) if name in tensors else None
            if saved != wanted:
                raise UserError(
                    f"{self.folder} was saved under other settings: {name} is {saved or 'absent'} there, "
                    f"and {wanted or 'absent'} here."
                )
        with open_tensors(self.folder / _TENSOR_FILE) as file:
            for name, tensor in tensors.items():
                tensor.detach().copy_(file.get_tensor(name))


def write_state(folder: Path, tensors: Mapping[str, Tensor], engine: dict[str, Any], notes: dict[str, Any]) -> None:
    write_tensors(folder / _TENSOR_FILE, tensors)
    state = {"format_version": FORMAT_VERSION, "engine": engine, "notes": notes}
    (folder / _STATE_FILE).write_text(json.dumps(state))
