"""Resumable training state: the trainable weights, the optimizer's moments, and the caller's JSON notes.

A folder holds `state.json` and one safetensors file per rank. The key of a tensor's slice has the slice's offsets after
the tensor's name, as in `NAME@0,64`, so a checkpoint can be loaded under any parallel layout. Format 2
differs from format 1 in that the folder's manifest must have a checksum of each of these files.
"""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from graftwork.checkpoint.tensor_files import StoredTensor, read_header, write_tensors
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.sharding import Box, ShardedStateDict
from graftwork.errors import UserError
from graftwork.files import explain_write_errors, fsync, read_json
from graftwork.files.manifest import NewerFormatError, verify_folder

FORMAT_VERSION = 2
_STATE_FILE = "state.json"


@dataclass(frozen=True)
class SavedState:
    folder: Path
    engine: dict[str, Any]
    notes: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    blocks: dict[str, dict[Box, StoredTensor]]

    @classmethod
    def open(cls, folder: Path, world: RankGroup = SINGLE_RANK) -> Self:
        """Checks the files against their checksums, and reads their headers. Every rank of `world` must call this."""
        state = world.run_on_rank0(lambda: read_json(folder / _STATE_FILE))
        if isinstance(version := state.get("format_version"), int) and version > FORMAT_VERSION:
            raise NewerFormatError(f"{folder} is in format {version}, from a later graftwork. Upgrade to open it.")
        verified = verify_folder(folder, world, required=version == FORMAT_VERSION)
        kinds = {"engine": dict, "notes": dict, "ranks": int, "shapes": dict}
        if version not in (1, FORMAT_VERSION) or not all(isinstance(state.get(key), kinds[key]) for key in kinds):
            raise UserError(f"{folder / _STATE_FILE} is not a graftwork checkpoint.")
        if version > 1 and (unlisted := {_STATE_FILE, *map(_tensor_file, range(state["ranks"]))} - verified):
            raise UserError(f"{folder} is damaged: its manifest has no checksum of {min(unlisted)}.")
        return world.run_on_rank0(lambda: cls._read_headers(folder, state))

    @classmethod
    def _read_headers(cls, folder: Path, state: dict[str, Any]) -> Self:
        blocks: dict[str, dict[Box, StoredTensor]] = {}
        for rank in range(state["ranks"]):
            for key, stored in read_header(folder / _tensor_file(rank)).items():
                name, _, offsets = key.partition("@")
                starts = map(int, offsets.split(",")) if offsets else [0] * len(stored.shape)
                box = tuple(range(start, start + size) for start, size in zip(starts, stored.shape, strict=True))
                blocks.setdefault(name, {})[box] = stored
        for name, shape in state["shapes"].items():
            if sum(math.prod(block.shape) for block in blocks.get(name, {}).values()) != math.prod(shape):
                raise UserError(f"{folder} does not hold all of {name}.")
        shapes = {name: tuple(shape) for name, shape in state["shapes"].items()}
        return cls(folder, state["engine"], state["notes"], shapes, blocks)

    def copy_into(self, tensors: ShardedStateDict) -> None:
        """Fills this rank's shards. Nothing is changed unless all names and shapes agree."""
        shapes = tensors.shapes
        for name in sorted(self.shapes.keys() | shapes.keys()):
            saved, expected = self.shapes.get(name), shapes.get(name)
            if saved != expected:
                raise UserError(
                    f"{self.folder} was saved under other settings: {name} is {saved or 'absent'} there, "
                    f"and {expected or 'absent'} here."
                )
        for name, (tensor, shard) in tensors.local.items():
            for box, stored in self.blocks[name].items():
                for block_index, local_index in shard.region.overlaps(box):
                    tensor.detach()[local_index] = stored.read(block_index)


@dataclass(frozen=True)
class RankState:
    """What one rank writes of a checkpoint: the shards that it owns, and on rank 0 the text of `state.json`."""

    blocks: dict[str, Tensor]
    text: str

    @classmethod
    def of(cls, tensors: ShardedStateDict, engine: dict[str, Any], notes: dict[str, Any]) -> Self:
        """Its blocks are views of the live tensors."""
        world, blocks = tensors.world, {}
        for name, (tensor, shard) in tensors.local.items():
            if name in tensors.owned:
                for global_index, local_index in shard.region.overlaps():
                    offsets = ",".join(str(span.start) for span in global_index)
                    blocks[name if shard.region.is_full else f"{name}@{offsets}"] = tensor.detach()[local_index]
        state = {"format_version": FORMAT_VERSION, "ranks": world.size, "shapes": tensors.shapes}
        return cls(blocks, "" if world.rank else json.dumps(state | {"engine": engine, "notes": notes}))

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks.values())

    def copied_to_host(self) -> Self:
        return replace(self, blocks={key: block.to("cpu", copy=True) for key, block in self.blocks.items()})

    def write(self, folder: Path, world: RankGroup) -> None:
        """Every rank must call this."""
        path = folder / _tensor_file(world.rank)

        def write() -> None:
            with explain_write_errors(path):
                write_tensors(path, self.blocks)
                fsync(path)
            if world.rank == 0:
                with explain_write_errors(folder / _STATE_FILE):
                    (folder / _STATE_FILE).write_text(self.text)

        world.run_on_all(write)


def _tensor_file(rank: int) -> str:
    return f"tensors-{rank:05}.safetensors" if rank else "tensors.safetensors"
