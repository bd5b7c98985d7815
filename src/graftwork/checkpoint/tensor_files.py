"""Reads slices of stored tensors, writes safetensors files, and writes folders atomically."""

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
from torch import Tensor

from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.sharding import Index
from graftwork.errors import UserError
from graftwork.files import explain_write_errors, folders, manifest

FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOAT_DTYPES | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_STRIDED_BYTES = 2**16  # so much of a strided tensor is read at once, even if most of it lies outside the slice


class StoredTensor(NamedTuple):
    """A tensor in a file, which has not been read yet."""

    path: Path
    dtype_name: str  # a key of DTYPES
    shape: tuple[int, ...]
    offset: int  # of its first byte in the file
    # In elements, if a .bin file has it as a view that is not contiguous. Axes of size 1 are left out.
    strides: tuple[int, ...] | None = None

    def at(self, index: int) -> "StoredTensor":
        """The counterpart of `tensor[index]`."""
        entry_bytes = self._element_strides()[0] * DTYPES[self.dtype_name].itemsize
        strides = self.strides and self.strides[self.shape[0] > 1 :]
        return self._replace(shape=self.shape[1:], offset=self.offset + index * entry_bytes, strides=strides or None)

    def as_bytes(self) -> "StoredTensor":
        """The counterpart of `tensor.view(torch.uint8)`."""
        if self.strides:
            raise UserError(f"{self.path} has quantized codes that are not contiguous. Save the model as safetensors.")
        *outer, width = self.shape or (1,)
        return self._replace(dtype_name="U8", shape=(*outer, width * DTYPES[self.dtype_name].itemsize))

    def read(self, index: Index | None = None, out: Tensor | None = None) -> Tensor:
        """Reads a slice, and of a contiguous tensor no other byte. safetensors' own slices read or map all of it.

        The bytes go straight into `out` if it is laid out as they are. Otherwise they are copied there.
        """
        if not (dtype := DTYPES.get(self.dtype_name)):
            raise UserError(f"{self.path} holds a tensor in {self.dtype_name}, which graftwork does not read.")
        if out is not None and not (out.is_cpu and out.dtype == dtype and out.is_contiguous()):
            return out.copy_(self.read(index))
        slices = index or [slice(None)] * len(self.shape)
        box = [range(size)[part] for size, part in zip(self.shape, slices, strict=True)]
        block = torch.empty([len(span) for span in box], dtype=dtype) if out is None else out
        if not block.numel():
            return block
        if self.strides:
            return self._read_strided(box, block)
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

    def _element_strides(self) -> list[int]:
        if not self.strides:
            return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        remaining = iter(self.strides)
        return [next(remaining) if size > 1 else 0 for size in self.shape]

    def _read_strided(self, box: list[range], block: Tensor) -> Tensor:
        """Reads from a slice's first element to its last. If that is far more than the slice, it reads it in halves."""
        strides = self._element_strides()
        first, last = (sum(span[end] * stride for span, stride in zip(box, strides, strict=True)) for end in (0, -1))
        if (last - first) * block.itemsize > max(2 * block.nbytes, _STRIDED_BYTES):
            axis = max((axis for axis, span in enumerate(box) if len(span) > 1), key=strides.__getitem__)
            middle = len(box[axis]) // 2
            halves = zip((box[axis][:middle], box[axis][middle:]), block.tensor_split([middle], axis), strict=True)
            for span, half in halves:
                self._read_strided([*box[:axis], span, *box[axis + 1 :]], half)
            return block
        covering = StoredTensor(self.path, self.dtype_name, (last - first + 1,), self.offset + first * block.itemsize)
        return block.copy_(covering.read().as_strided(block.shape, strides))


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
    """Writes a safetensors file one tensor at a time. Equal contents give equal bytes.

    The library would need all the tensors on the host and unshared, and writes metadata in a random order.
    """
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # so that each one is aligned
    header: dict[str, Any] = {"__metadata__": dict(sorted({"format": "pt", **(metadata or {})}.items()))}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            if size := tensors[name].numel():
                flat = tensors[name].detach().cpu().contiguous().as_strided([size], [1])
                file.write(flat.view(torch.uint8).numpy().data)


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
