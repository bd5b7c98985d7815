"""A model's weights in Hugging Face's layout: checked against the decoder, loaded, and written back."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from graftwork.checkpoint.files import open_tensors, write_tensors
from graftwork.errors import UserError
from graftwork.hub import locate, read_json
from graftwork.models.decoder import EMBEDDING, HEAD, Decoder
from graftwork.models.family import Stored
from graftwork.models.source import ModelSource

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2**31  # an exported shard is held in memory once more while it is written
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_DERIVED = ".rotary_emb.inv_freq"  # stored by older versions of transformers, and a function of the config
_COMPANIONS = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_TIED_NAMES = (f"{EMBEDDING}.weight", f"{HEAD}.weight")  # a tied model stores either, or both
_UNHASHED_CONFIG = ("transformers_version", "_name_or_path")


@dataclass(frozen=True)
class _Piece:
    """A stored tensor, and where in a parameter it lies."""

    tensor: str
    parameter: str
    index: tuple[int | slice, ...] = ()


class BaseWeights:
    """Opening one reads the shards' headers alone, and proves that they fill the decoder with nothing left over."""

    def __init__(self, source: ModelSource, decoder: Decoder) -> None:
        self._source, self._decoder = source, decoder
        self._files: dict[str, Path] = {}
        shapes = {}
        for path in _shard_paths(source):
            with open_tensors(path) as shard:
                for name in shard.offset_keys():
                    if name.endswith(_DERIVED):
                        continue
                    if name in self._files:
                        raise UserError(f"{name} is in both {self._files[name]} and {path.name}.")
                    header = shard.get_slice(name)
                    if header.get_dtype() not in _FLOAT_TYPES:
                        raise UserError(f"{path}: {name} is {header.get_dtype()}; quantised weights are not supported.")
                    self._files[name], shapes[name] = path, tuple(header.get_shape())

        parameters = decoder.base_parameters()
        self._pieces = {
            piece.tensor: piece for name in parameters for piece in self._find(name, parameters[name].shape)
        }
        for name, shape in shapes.items():
            if name not in self._pieces:
                raise UserError(f"{self._files[name]} holds {name}, for which config.json describes no place.")
            piece = self._pieces[name]
            if shape != (wanted := tuple(parameters[piece.parameter][piece.index].shape)):
                raise UserError(f"{self._files[name]}: {name} has shape {shape}, but config.json gives {wanted}.")

    def read(self, parameter: str) -> Tensor:
        """A parameter that is stored whole, as it is stored."""
        name = next(name for name, piece in self._pieces.items() if piece.parameter == parameter)
        with open_tensors(self._files[name]) as shard:
            return shard.get_tensor(name)

    def load(self, dtype: torch.dtype) -> str:
        """Fills the decoder with frozen weights, one tensor at a time. Returns a fingerprint of config and weights."""
        decoder, device = self._decoder, self._decoder.runtime.device
        parameters = decoder.base_parameters()
        for parameter in parameters.values():
            # In place, so that a tied head stays the same parameter.
            empty = nn.Parameter(torch.empty_like(parameter, dtype=dtype, device=device), requires_grad=False)
            torch.utils.swap_tensors(parameter, empty)
        decoder.to(device)

        sums: dict[str, int] = {}
        tied = set(_TIED_NAMES if decoder.spec.tied else ())
        for path, names in groupby(self._files, self._files.__getitem__):
            with open_tensors(path) as shard:
                for name in names:
                    piece, tensor = self._pieces[name], shard.get_tensor(name)
                    target = parameters[piece.parameter][piece.index]
                    if not (name in tied and tied & sums.keys()):
                        target.copy_(tensor)
                    elif not torch.equal(target, tensor.to(target)):
                        raise UserError(
                            f"{path}: {HEAD}.weight differs from the embedding, but config.json ties them. "
                            "Set tie_word_embeddings to false."
                        )
                    # A sum, since it costs little and is the same however a tensor is split among readers.
                    sums[name] = int(tensor.view(torch.int16).numpy().sum(dtype=np.int64))
        config = {key: value for key, value in self._source.config.items() if key not in _UNHASHED_CONFIG}
        return hashlib.sha256(json.dumps([config, sums], sort_keys=True).encode()).hexdigest()

    def export(self, folder: Path) -> None:
        """Writes the decoder's weights in its compute type under the source's names, with config and tokenizer."""
        parameters, runtime = self._decoder.base_parameters(), self._decoder.runtime
        shards: list[dict[str, Tensor]] = [{}]
        used = total = 0
        for name, piece in self._pieces.items():
            tensor = parameters[piece.parameter].detach()[piece.index]
            size = tensor.numel() * runtime.dtype.itemsize
            if used and used + size > SHARD_BYTES:
                shards.append({})
                used = 0
            shards[-1][name], used, total = tensor, used + size, total + size

        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, start=1):
            file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            write_tensors(folder / file, {name: tensor.to("cpu", runtime.dtype) for name, tensor in shard.items()})
            weight_map |= dict.fromkeys(shard, file)
        if len(shards) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
        config = {key: value for key, value in self._source.config.items() if key != "torch_dtype"}
        (folder / "config.json").write_text(json.dumps(config | {"dtype": runtime.dtype_name}, indent=2))
        for path in (path for pattern in _COMPANIONS for path in self._source.folder.glob(pattern) if path.is_file()):
            copy = folder / path.relative_to(self._source.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)

    def _find(self, parameter: str, shape: torch.Size) -> list[_Piece]:
        """The pieces of a parameter, under whichever of its spellings the checkpoint uses."""
        if parameter in _TIED_NAMES and self._decoder.spec.tied:
            stored = [_Piece(name, parameter) for name in _TIED_NAMES if name in self._files]
            spellings = [stored or [_Piece(parameter, parameter)]]
        else:
            table = (row for row in self._source.family.tensor_table if parameter.endswith(f".{row.parameter}"))
            spellings = [list(_split(row, parameter, shape)) for row in table]
            # transformers can also save under its own names, and has no `.weight` on stacked experts.
            spellings.append([_Piece(parameter.removesuffix(".weight") if len(shape) == 3 else parameter, parameter)])
        pieces = next((each for each in spellings if any(p.tensor in self._files for p in each)), spellings[0])
        for piece in pieces:
            if piece.tensor not in self._files:
                raise UserError(f"The weights of {self._source.name} lack {piece.tensor}, which config.json calls for.")
        return pieces


def _split(row: Stored, parameter: str, shape: torch.Size) -> Iterator[_Piece]:
    prefix, height = parameter.removesuffix(row.parameter), shape[-2] // len(row.tensors)
    for block, name in enumerate(row.tensors):
        rows = slice(block * height, (block + 1) * height)
        if "{expert}" in name:
            for expert in range(shape[0]):
                yield _Piece(prefix + name.format(expert=expert), parameter, (expert, rows))
        else:
            yield _Piece(prefix + name, parameter, (*[slice(None)] * (len(shape) - 2), rows))


def _shard_paths(source: ModelSource) -> list[Path]:
    index = source.folder / INDEX_FILE
    names = [SINGLE_FILE]
    if index.exists() and not (source.folder / SINGLE_FILE).exists():
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise UserError(f"{index} has no weight_map from tensors to files.")
        names = sorted(set(weight_map.values()))
    folder = locate(source.name, names)
    for name in names:
        if not (folder / name).exists():
            mend = "Copy or download it again" if index.exists() else "Weights are read from safetensors files alone"
            raise UserError(f"{folder / name} is missing. {mend}.")
    return [folder / name for name in names]
