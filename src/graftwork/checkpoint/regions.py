"""Reads blocks of the tensors in a safetensors file, and no byte outside them.

The library's own slices read, or keep mapped, the whole tensor.
"""

import json
import math
import os
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from graftwork.checkpoint.files import open_tensors
from graftwork.errors import UserError
from graftwork.parallel.shard import Index

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
TYPES = FLOAT_TYPES | {
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


class StoredTensor(NamedTuple):
    path: Path
    kind: str  # safetensors' name for its type
    shape: tuple[int, ...]
    start: int  # byte in the file

    def at(self, index: int) -> "StoredTensor":
        """One entry of the first axis."""
        size = math.prod(self.shape[1:]) * TYPES[self.kind].itemsize
        return self._replace(shape=self.shape[1:], start=self.start + index * size)

    def read(self, index: Index | None = None) -> Tensor:
        box = [
            range(size)[part] for size, part in zip(self.shape, index or [slice(None)] * len(self.shape), strict=True)
        ]
        block = torch.empty([len(each) for each in box], dtype=TYPES[self.kind])
        strides = [math.prod(self.shape[axis + 1 :]) * block.itemsize for axis in range(len(box))]
        # From the last axis that is cut on, the bytes are contiguous.
        cut = max((axis for axis, each in enumerate(box) if len(each) < self.shape[axis]), default=0)
        corners = list(product(*box[:cut], *(each[:1] for each in box[cut:])))
        runs = block.view(len(corners), -1).view(torch.uint8).numpy()
        with self.path.open("rb", buffering=0) as file:
            for corner, run in zip(corners, runs, strict=True):
                offset, left = self.start + sum(map(int.__mul__, corner, strides)), memoryview(run)
                while left:
                    if not (count := os.preadv(file.fileno(), [left], offset)):
                        raise UserError(f"{self.path} was cut short while it was being read.")
                    offset, left = offset + count, left[count:]
        return block


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """In the file's order. The library first proves that the file is whole."""
    with open_tensors(path) as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries = {name: header[name] for name in checked.offset_keys()}
        return {
            name: StoredTensor(path, entry["dtype"], tuple(entry["shape"]), file.tell() + entry["data_offsets"][0])
            for name, entry in entries.items()
        }
