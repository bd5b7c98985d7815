"""Writes a decoder's weights as a Hugging Face checkpoint, under the names and shapes of the one it was read from.

A rank writes the tensors that it holds whole, such as its experts. The first gathers the others, a parameter at a time.
Each holds one file's tensors at most.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.checkpoint.files import sync, write_tensors, writing
from graftwork.checkpoint.pieces import Pieces
from graftwork.checkpoint.regions import TYPES
from graftwork.checkpoint.stored_model import INDEX_FILE, SINGLE_FILE
from graftwork.models.decoder import Decoder
from graftwork.parallel.holdings import Holdings

SHARD_BYTES = 2**31  # a shard is held in memory once more while it is written


class _Shard(NamedTuple):
    owner: int | None  # None: it is gathered
    names: list[str]


class BaseExport:
    def __init__(self, pieces: Pieces, decoder: Decoder, weights: Holdings) -> None:
        self._pieces, self._weights = pieces, weights
        self._dtype, self._storages, shapes = decoder.runtime.dtype, decoder.base_storages(), weights.shapes
        self._boxes = {name: piece.box(shapes[piece.parameter]) for name, piece in pieces.by_tensor.items()}
        self._sizes = {name: math.prod(pieces.stored[name].shape) * self._type(name).itemsize for name in self._boxes}
        self._sizes |= {
            name: math.prod(each.shape) * TYPES[each.kind].itemsize for name, each in pieces.skipped.items()
        }

    def write(self, folder: Path) -> None:
        """Every rank must call this."""
        shards, world = list(self._shards()), self._weights.world
        numbered = (f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards)))
        files = dict(zip([SINGLE_FILE] if len(shards) == 1 else numbered, shards, strict=True))

        def owned_by(owner: int | None) -> dict[Path, list[str]]:
            return {folder / file: shard.names for file, shard in files.items() if shard.owner == owner}

        self._write_gathered(owned_by(None))
        world.each(lambda: self._write_own(owned_by(world.rank)))
        if world.rank == 0 and len(shards) > 1:
            weight_map = {name: file for file, shard in files.items() for name in shard.names}
            index = {"metadata": {"total_size": sum(self._sizes.values())}, "weight_map": weight_map}
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))

    def _shards(self) -> Iterator[_Shard]:
        by_owner: dict[int | None, list[str]] = defaultdict(list)
        is_spread = self._weights.world.size > 1 and sum(self._sizes.values()) > SHARD_BYTES
        for name in self._sizes:
            piece = self._pieces.by_tensor.get(name)
            by_owner[self._weights.owner(piece.parameter, self._boxes[name]) if piece and is_spread else None].append(
                name
            )
        for owner, names in by_owner.items():
            shard, used = _Shard(owner, []), 0
            for name in names:
                if used and used + self._sizes[name] > SHARD_BYTES:
                    yield shard
                    shard, used = _Shard(owner, []), 0
                shard.names.append(name)
                used += self._sizes[name]
            yield shard

    def _write_gathered(self, files: dict[Path, list[str]]) -> None:
        pieces, is_writer = self._pieces, self._weights.world.rank == 0
        gather = lru_cache(maxsize=1)(self._weights.gather)  # a parameter's pieces are neighbours
        for path, names in files.items():
            tensors = {name: pieces.skipped[name].read() for name in names if is_writer and name in pieces.skipped}
            for piece in filter(None, map(pieces.by_tensor.get, names)):
                if (whole := gather(piece.parameter)) is not None:
                    tensors[piece.tensor] = self._as_stored(piece.tensor, whole[piece.index])
            if is_writer:
                write_tensors(path, tensors)

    def _write_own(self, files: dict[Path, list[str]]) -> None:
        for path, names in files.items():
            blocks = {
                name: self._weights.block(self._pieces.by_tensor[name].parameter, self._boxes[name]) for name in names
            }
            with writing(path):
                write_tensors(path, {name: self._as_stored(name, block.cpu()) for name, block in blocks.items()})
                sync(path)

    def _type(self, tensor: str) -> torch.dtype:
        """The compute type, unless both the source and the decoder keep this one in fp32."""
        is_exact = self._storages[self._pieces.by_tensor[tensor].parameter] != "plain"
        return torch.float32 if is_exact and self._pieces.stored[tensor].kind == "F32" else self._dtype

    def _as_stored(self, name: str, block: Tensor) -> Tensor:
        tensor, shape = block.to(self._type(name)), self._pieces.stored[name].shape
        padding = math.prod(shape) - tensor.numel()
        return (F.pad(tensor, (0, padding)) if padding else tensor).reshape(shape)
