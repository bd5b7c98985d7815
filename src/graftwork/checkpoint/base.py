"""A model's weights in Hugging Face's layout: checked against the decoder, loaded, and written back."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from graftwork.checkpoint.files import write_tensors
from graftwork.checkpoint.regions import FLOAT_TYPES
from graftwork.checkpoint.stored_model import INDEX_FILE, SINGLE_FILE, StoredModel
from graftwork.errors import UserError
from graftwork.models.decoder import EMBEDDING, HEAD, Decoder
from graftwork.models.source import ModelSource
from graftwork.parallel.holdings import Holdings
from graftwork.parallel.shard import Box
from graftwork.targets.families import Stored
from graftwork.targets.inventory import Inventory

SHARD_BYTES = 2**31  # an exported shard is held in memory once more while it is written
_DERIVED = ".rotary_emb.inv_freq"  # stored by older versions of transformers, and a function of the config
_TIED_NAMES = (f"{EMBEDDING}.weight", f"{HEAD}.weight")  # a tied model stores either, or both
_UNHASHED_CONFIG = ("transformers_version", "_name_or_path")


@dataclass(frozen=True)
class _Piece:
    """A stored tensor, and where in a parameter it lies."""

    tensor: str
    parameter: str
    index: tuple[int | slice, ...] = ()  # an integer first, for a tensor of one expert

    def box(self, shape: Sequence[int]) -> Box:
        parts = zip(shape, (*self.index, *[slice(None)] * len(shape)), strict=False)
        return tuple(range(part, part + 1) if isinstance(part, int) else range(size)[part] for size, part in parts)


class BaseWeights:
    """Opening one reads the shards' headers alone, and proves that they fill the decoder with nothing left over."""

    def __init__(self, source: ModelSource, inventory: Inventory, decoder: Decoder) -> None:
        """`decoder` is the whole model's."""
        self._source, self._inventory, self._decoder = source, inventory, decoder
        self._model = StoredModel(source.name, inventory)
        self._stored = {name: each for name, each in self._model.tensors.items() if not name.endswith(_DERIVED)}
        for name, (path, kind, _, _) in self._stored.items():
            if kind not in FLOAT_TYPES:
                raise UserError(f"{path}: {name} is {kind}; quantised weights are not supported.")

        parameters = decoder.base_parameters()
        self._pieces = {
            piece.tensor: piece for name in parameters for piece in self._find(name, parameters[name].shape)
        }
        for name, (path, _, shape, _) in self._stored.items():
            if name not in self._pieces:
                raise UserError(f"{path} holds {name}, for which config.json describes no place.")
            piece = self._pieces[name]
            if shape != (wanted := tuple(parameters[piece.parameter][piece.index].shape)):
                raise UserError(f"{path}: {name} has shape {shape}, but config.json gives {wanted}.")

    def load(self, weights: Holdings) -> str:
        """Fills what this rank holds, a block at a time. Returns a fingerprint of the config and all ranks' weights."""
        sums: Counter[str] = Counter()
        for each in weights.world.each(lambda: self._fill(weights)):
            sums.update(each)
        config = {key: value for key, value in self._source.config.items() if key not in _UNHASHED_CONFIG}
        return hashlib.sha256(json.dumps([config, sums], sort_keys=True).encode()).hexdigest()

    def export(self, folder: Path, weights: Holdings) -> None:
        """Writes the weights in the compute type under the source's names, with config and tokenizer.

        The first rank gathers a parameter at a time, and holds one file's tensors at most.
        """
        dtype, is_writer = self._decoder.runtime.dtype, weights.world.rank == 0
        sizes = {name: math.prod(self._stored[name].shape) * dtype.itemsize for name in self._pieces}
        shards: list[list[str]] = [[]]
        used = 0
        for name, size in sizes.items():
            if used and used + size > SHARD_BYTES:
                shards.append([])
                used = 0
            shards[-1].append(name)
            used += size

        weight_map: dict[str, str] = {}
        gather = lru_cache(maxsize=1)(weights.gather)  # a parameter's pieces are neighbours
        for number, names in enumerate(shards, start=1):
            file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensors = {}
            for piece in map(self._pieces.__getitem__, names):
                if (whole := gather(piece.parameter)) is not None:
                    tensors[piece.tensor] = whole[piece.index].to(dtype)
            if is_writer:
                write_tensors(folder / file, tensors)
            weight_map |= dict.fromkeys(names, file)
        if is_writer and len(shards) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
        if is_writer:
            self._write_companions(folder)

    def _fill(self, weights: Holdings) -> Counter[str]:
        """Returns a sum over what this rank owns of each tensor, which is cheap and adds up over any layout."""
        sums: Counter[str] = Counter()
        tied, filled = _TIED_NAMES if self._decoder.spec.tied else (), set()
        for name, stored in self._stored.items():
            piece = self._pieces[name]
            if piece.parameter not in weights.held:
                continue
            parameter, shard = weights.held[piece.parameter]
            for inside, held in shard.region.overlaps(piece.box(shard.region.shape)):
                block, target = stored.read(inside[-len(stored.shape) :]), parameter.detach()[held]
                if not (name in tied and piece.parameter in filled):
                    target.copy_(block)
                elif not torch.equal(target, block.to(target)):
                    raise UserError(
                        f"{stored.path}: {HEAD}.weight differs from the embedding, but config.json ties them. "
                        "Set tie_word_embeddings to false."
                    )
                if piece.parameter in weights.owned:
                    sums[name] += int(block.view(torch.int16).numpy().sum(dtype=np.int64))
            filled.add(piece.parameter)
        return sums

    def _write_companions(self, folder: Path) -> None:
        config = {key: value for key, value in self._source.config.items() if key != "torch_dtype"}
        (folder / "config.json").write_text(json.dumps(config | {"dtype": self._decoder.runtime.dtype_name}, indent=2))
        self._model.copy_companions(folder)

    def _find(self, parameter: str, shape: torch.Size) -> list[_Piece]:
        """The pieces of a parameter, under whichever of its spellings the checkpoint uses."""
        if parameter in _TIED_NAMES and self._decoder.spec.tied:
            stored = [_Piece(name, parameter) for name in _TIED_NAMES if name in self._stored]
            spellings = [stored or [_Piece(parameter, parameter)]]
        elif len(shape) == 1:
            spellings = [[_Piece(parameter, parameter)]]
        else:
            table = self._inventory.spellings(parameter.removesuffix(".weight"), is_stack=len(shape) == 3)
            spellings = [list(_split(row, parameter, shape)) for row in table]
        pieces = next((each for each in spellings if any(p.tensor in self._stored for p in each)), spellings[0])
        for piece in pieces:
            if piece.tensor not in self._stored:
                raise UserError(f"The weights of {self._source.name} lack {piece.tensor}, which config.json calls for.")
        return pieces


def _split(row: Stored, parameter: str, shape: torch.Size) -> Iterator[_Piece]:
    height = shape[-2] // len(row.tensors)
    for block, name in enumerate(row.tensors):
        rows = slice(block * height, (block + 1) * height)
        if "{expert}" in name:
            for expert in range(shape[0]):
                yield _Piece(name.format(expert=expert), parameter, (expert, rows))
        else:
            yield _Piece(name, parameter, (*[slice(None)] * (len(shape) - 2), rows))
