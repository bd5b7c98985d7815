"""Chooses the files that a model's weights are read from: safetensors if it has them, and otherwise PyTorch's .bin."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from graftwork import hub
from graftwork.checkpoint.tensor_files import StoredTensor, read_header
from graftwork.checkpoint.torch_files import read_torch_header
from graftwork.errors import UserError
from graftwork.files import read_json

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_TORCH_FILE, _TORCH_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_PREFERENCE = SINGLE_FILE, INDEX_FILE, _TORCH_FILE, _TORCH_INDEX


class WeightFiles(NamedTuple):
    entry: str  # the single file, or the index
    weight_map: dict[str, str]  # the shard of each tensor, if there is an index

    @property
    def is_safetensors(self) -> bool:
        return self.entry in (SINGLE_FILE, INDEX_FILE)

    @property
    def shards(self) -> list[str]:
        return sorted(set(self.weight_map.values())) or [self.entry]

    def read_header(self, path: Path) -> dict[str, StoredTensor]:
        return read_header(path) if self.is_safetensors else read_torch_header(path)

    def safetensors_name(self, shard: str) -> str:
        """The name of a shard in a copy of the checkpoint, which is always in safetensors."""
        if self.is_safetensors:
            return Path(shard).name
        shards = self.shards
        return f"model-{shards.index(shard) + 1:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE_FILE


def find_weight_files(model: str, folder: Path) -> WeightFiles:
    """`folder` has at least the JSON files of a hub model. It downloads nothing."""
    names: Collection[str] = [path.name for path in folder.iterdir() if path.exists()]
    if hub.is_hub_id(model) and SINGLE_FILE not in names and INDEX_FILE not in names:
        with suppress(UserError):  # offline, the cache decides
            names = hub.list_files(model, folder)
    if not (entry := next((name for name in _PREFERENCE if name in names), None)):
        hub.refuse_gguf(model, names)
        return WeightFiles(SINGLE_FILE, {})  # it is reported as missing if the weights are ever read
    if entry in (SINGLE_FILE, _TORCH_FILE):
        return WeightFiles(entry, {})
    weight_map = read_json(folder / entry).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise UserError(f"{folder / entry} has no weight_map from tensors to files.")
    return WeightFiles(entry, weight_map)
