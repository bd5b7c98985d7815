"""Writes the decoder's weights as a Hugging Face checkpoint, with the names and shapes of the one it was loaded from.

Each rank writes the tensors that it has in full, such as its own experts. Rank 0 gathers the others, one parameter at a
time. No rank keeps more than one output file in memory.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from graftwork.checkpoint.hf_checkpoint import write_index
from graftwork.checkpoint.tensor_files import DTYPES, FLOAT_DTYPES, write_tensors
from graftwork.checkpoint.weight_files import SINGLE_FILE
from graftwork.checkpoint.weight_mapping import ParameterSlice, WeightMapping
from graftwork.distributed.sharding import Box, ShardedStateDict
from graftwork.files import explain_write_errors, fsync
from graftwork.models.backends import AnyModel

SHARD_BYTES = 2**31  # the size limit of an output file, and so the extra memory that writing takes


class BaseWeightsWriter:
    def __init__(self, mapping: WeightMapping, decoder: AnyModel, weights: ShardedStateDict) -> None:
        self._mapping, self._weights, self._shapes = mapping, weights, weights.shapes
        self._export_dtype, self._storage_kinds = decoder.runtime.export_dtype, decoder.base_storage_kinds()
        self._nbytes = {
            name: math.prod(mapping.stored[name].shape) * self._dtype(name).itemsize for name in mapping.by_tensor
        }
        for name, stored in mapping.skipped.items():
            self._nbytes[name] = math.prod(stored.shape) * DTYPES[stored.dtype_name].itemsize

    def write(self, folder: Path) -> None:
        """Every rank must call this."""
        planned, world = list(self._plan_files()), self._weights.world
        files_by_owner: dict[int | None, dict[Path, list[str]]] = defaultdict(dict)
        weight_map: dict[str, str] = {}
        for number, (owner, names) in enumerate(planned, 1):
            filename = SINGLE_FILE if len(planned) == 1 else f"model-{number:05}-of-{len(planned):05}.safetensors"
            files_by_owner[owner][folder / filename] = names
            weight_map |= dict.fromkeys(names, filename)
        self._write_gathered(files_by_owner[None])
        world.run_on_all(lambda: self._write_local(files_by_owner[world.rank]))
        if world.rank == 0:
            write_index(folder, weight_map, sum(self._nbytes.values()))

    def _plan_files(self) -> Iterator[tuple[int | None, list[str]]]:
        """Yields for each file the rank that has all its tensors (None if they must be gathered), and their names."""
        by_owner: dict[int | None, list[str]] = defaultdict(list)
        has_many_writers = self._weights.world.size > 1 and sum(self._nbytes.values()) > SHARD_BYTES
        for name in self._nbytes:
            pieces = self._mapping.by_tensor.get(name, ()) if has_many_writers else ()
            owners = {self._weights.owner(piece.parameter, self._box(piece)) for piece in pieces}
            by_owner[owners.pop() if len(owners) == 1 else None].append(name)
        for owner, names in by_owner.items():
            start = file_bytes = 0
            for index, name in enumerate(names):
                if file_bytes and file_bytes + self._nbytes[name] > SHARD_BYTES:
                    yield owner, names[start:index]
                    start, file_bytes = index, 0
                file_bytes += self._nbytes[name]
            yield owner, names[start:]

    def _write_gathered(self, files: dict[Path, list[str]]) -> None:
        mapping, is_writer = self._mapping, self._weights.world.rank == 0
        gather = lru_cache(maxsize=1)(self._weights.gather)  # the slices of one parameter come one after another
        for path, names in files.items():
            tensors: dict[str, Tensor] = {}
            for name in names:
                if name in mapping.by_tensor:
                    gathered = ((gather(piece.parameter), piece) for piece in mapping.by_tensor[name])
                    blocks = [parameter[piece.index] for parameter, piece in gathered if parameter is not None]
                    if is_writer:
                        tensors[name] = self._assemble(name, blocks)
                elif is_writer:
                    tensors[name] = mapping.skipped[name].read().to(DTYPES[mapping.skipped[name].dtype_name])
            if is_writer:
                write_tensors(path, tensors)

    def _write_local(self, files: dict[Path, list[str]]) -> None:
        def blocks(name: str) -> list[Tensor]:
            pieces = self._mapping.by_tensor[name]
            return [self._weights.local_block(piece.parameter, self._box(piece)) for piece in pieces]

        for path, names in files.items():
            with explain_write_errors(path):
                write_tensors(path, {name: self._assemble(name, blocks(name)) for name in names})
                fsync(path)

    def _box(self, piece: ParameterSlice) -> Box:
        return piece.box(self._shapes[piece.parameter])

    def _dtype(self, name: str) -> torch.dtype:
        """A tensor is written in the export dtype, unless both the source and the decoder keep it in fp32."""
        if self._mapping.stored[name].dtype_name not in FLOAT_DTYPES:  # a table of indices
            return DTYPES[self._mapping.stored[name].dtype_name]
        is_kept_fp32 = self._storage_kinds[self._mapping.by_tensor[name][0].parameter] != "compute"
        return torch.float32 if is_kept_fp32 and self._mapping.stored[name].dtype_name == "F32" else self._export_dtype

    def _assemble(self, name: str, blocks: list[Tensor]) -> Tensor:
        """Builds a checkpoint tensor from the values of its slices, with zero padding where the source had it."""
        tensor = torch.zeros(self._mapping.stored[name].shape, dtype=self._dtype(name))
        for piece, block in zip(self._mapping.by_tensor[name], blocks, strict=True):
            view = piece.location.view(tensor.flatten()[: math.prod(piece.tensor_shape)].view(piece.tensor_shape))
            view.copy_(block.reshape(view.shape))
        return tensor
