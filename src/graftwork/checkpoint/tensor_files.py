"""Reads slices of safetensors files, writes such files, and writes folders atomically."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.sharding import Index
from graftwork.errors import UserError
from graftwork.files import explain_write_errors, folders, manifest

FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOAT_DTYPES | {
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file, which has not been read yet."""

    path: Path
    dtype_name: str  # a key of DTYPES
    shape: tuple[int, ...]
    offset: int  # of its first byte in the file

    def at(self, index: int) -> "StoredTensor":
        """The counterpart of `tensor[index]`."""
        entry_bytes = math.prod(self.shape[1:]) * DTYPES[self.dtype_name].itemsize
        return self._replace(shape=self.shape[1:], offset=self.offset + index * entry_bytes)

    def read(self, index: Index | None = None, out: Tensor | None = None) -> Tensor:
        """Reads a slice and no byte outside it. The library's own slices read, or keep mapped, the whole tensor.

        The bytes go straight into `out` if it is laid out as they are. Otherwise they are copied there.
        """
        dtype = DTYPES[self.dtype_name]
        if out is not None and not (out.is_cpu and out.dtype == dtype and out.is_contiguous()):
            return out.copy_(self.read(index))
        slices = index or [slice(None)] * len(self.shape)
        box = [range(size)[part] for size, part in zip(self.shape, slices, strict=True)]
        block = torch.empty([len(span) for span in box], dtype=dtype) if out is None else out
        strides = [math.prod(self.shape[axis + 1 :]) * block.itemsize for axis in range(len(box))]
        # From the last sliced axis onward, the bytes form one contiguous run in the file.
        last_sliced = max((axis for axis, span in enumerate(box) if len(span) < self.shape[axis]), default=0)
        run_starts = list(product(*box[:last_sliced], *(span[:1] for span in box[last_sliced:])))
        runs = block.view(len(run_starts), -1).view(torch.uint8).numpy()
        with self.path.open("rb", buffering=0) as file:
            for start, run in zip(run_starts, runs, strict=True):
                offset = self.offset + sum(map(int.__mul__, start, strides))
                unfilled = memoryview(run)
                while unfilled:
                    if not (count := os.preadv(file.fileno(), [unfilled], offset)):
                        raise UserError(f"{self.path} was cut short while it was being read.")
                    offset, unfilled = offset + count, unfilled[count:]
        return block


def open_tensors(path: Path) -> Any:
    """`safe_open` with pread in place of mmap, whose pages would count as a second copy of the weights."""
    try:
        return safe_open(path, framework="pt", backend="pread")
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Lists a file's tensors in the order in which they are stored, once the library has validated the file."""
    with open_tensors(path) as validated, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries = {name: header[name] for name in validated.offset_keys()}
        return {
            name: StoredTensor(path, entry["dtype"], tuple(entry["shape"]), file.tell() + entry["data_offsets"][0])
            for name, entry in entries.items()
        }


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Writes a safetensors file. Views are copied first, because the format refuses tensors that share memory."""
    seen, unshared = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        unshared[name] = tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor
        seen.add(storage.data_ptr())
    save_file(unshared, path, metadata={"format": "pt", **(metadata or {})})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves a file readable by its owner alone


@contextmanager
def atomic_folder(path: Path, overwrite: bool = False, world: RankGroup = SINGLE_RANK) -> Iterator[Path]:
    """Yields a scratch folder, which rank 0 renames to `path` once everything in it is on disk and in its manifest.

    With `overwrite`, the files that graftwork wrote to `path` before are removed, and all others stay.
    """
    path = path.resolve()
    scratch = folders.scratch_folder(path)

    def prepare() -> None:
        folders.recover(path)
        if path.exists() and (not path.is_dir() or (not overwrite and any(path.iterdir()))):
            raise UserError(f"{path} is not an empty folder. Choose another, or pass overwrite=True to write there.")
        folders.check_replaceable(path)
        with explain_write_errors(path):
            scratch.mkdir(parents=True)

    def commit() -> None:
        manifest.write_manifest(scratch, checksums)
        folders.swap_in(path, replaced)

    world.run_on_rank0(prepare)
    try:
        with explain_write_errors(path):
            yield scratch
        world.all_reduce_max(0)  # a barrier: every rank's files are complete
        checksums = manifest.checksums_of(scratch, world.run_on_rank0(lambda: manifest.files_in(scratch)), world)
        replaced = folders.own_files(path, world)
        world.run_on_rank0(commit)
    finally:
        if world.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
