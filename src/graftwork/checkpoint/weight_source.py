"""Where a rank reads its offloaded weights from: the checkpoint's own files, a quantized cache, or host memory.

A weight is read whole, or one expert at a time. It is one tensor, or two if it is quantized: codes and scales.
"""

import hashlib
import logging
import shutil
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from graftwork.checkpoint.quantized import stored_parts
from graftwork.checkpoint.tensor_files import StoredTensor
from graftwork.checkpoint.weight_mapping import MatrixReader, ParameterSlice, WeightMapping
from graftwork.checkpoint.weight_slices import checksum, load_quantized, local_blocks
from graftwork.distributed.sharding import Index
from graftwork.errors import RunError, UserError
from graftwork.files import cache_folder, explain_write_errors, write_atomically
from graftwork.layers.base import QuantizableModule

log = logging.getLogger(__name__)

# A file of the quantized cache has no header. It holds one weight's codes and then its scales, expert after expert.
QUANTIZED_CACHE_FORMAT = 1

_FileIdentity = tuple[int, int, int]  # inode, size and time of the last change


class WeightSource:
    """`modules` are this rank's offloaded ones, by their Hugging Face names. `read` may run on any thread."""

    def __init__(self, mapping: WeightMapping, modules: Mapping[str, QuantizableModule]) -> None:
        self._mapping, self._modules = mapping, modules
        self._identities: dict[Path, _FileIdentity] = {}
        self._cache_files: dict[str, Path] = {}
        self._host_copies: dict[str, list[Tensor]] = {}
        self._watch(path for name in modules for path in self._checkpoint_files(name))

    def checksums(self, owned: Container[str]) -> Counter[str]:
        """This rank's part of the model's fingerprint. It reads each of the `owned` parameters once."""
        sums: Counter[str] = Counter()
        for name in (name for name in self._modules if f"{name}.weight" in owned):
            for expert in self._experts(name):
                for piece, reader, index, _ in self._blocks(name, expert):
                    sums[piece.tensor] += checksum(reader, index)
        return sums

    def prepare(self, device: torch.device, for_host: Iterable[str], host_bytes: float) -> None:
        """Quantizes what the cache lacks, on `device`. Then copies `for_host` there, in order, while they fit."""
        stored_otherwise = (name for name, module in self._modules.items() if module.codec)
        names = [name for name in stored_otherwise if self._mapping.stored_format(name) != self._modules[name].codec]
        self._quantize({name: self._cache_file(name) for name in names}, device)
        for name in for_host:
            module = self._modules[name]
            host_bytes -= _nbytes(module)
            if host_bytes < 0:
                break
            copies = [torch.empty_like(part, device="cpu") for part in module.stored_parameters]
            for expert in self._experts(name):
                self.read(name, expert, copies if expert is None else [part[expert] for part in copies])
            self._host_copies[name] = copies

    def read(self, name: str, expert: int | None, targets: Sequence[Tensor]) -> None:
        """Fills `targets` with this rank's shard of a weight, or of one expert, counted from this rank's first."""
        if copies := self._host_copies.get(name):
            for target, part in zip(targets, copies, strict=True):
                target.copy_(part if expert is None else part[expert])
        elif path := self._cache_files.get(name):
            offset = (expert or 0) * sum(target.nbytes for target in targets)
            for target in targets:
                StoredTensor(path, "U8", (target.nbytes,), offset).read(out=target.view(-1).view(torch.uint8))
                offset += target.nbytes
        else:
            self._read_checkpoint(name, expert, targets)

    def read_rows(self, name: str, rows: Sequence[int]) -> Tensor:
        """Rows of this rank's shard of an embedding, on the host."""
        module = self._modules[name]
        if copies := self._host_copies.get(name):
            return copies[0][rows]
        (own_rows,), (columns,) = module.shard.region.spans
        ((_, reader),) = self._mapping.readers_of(f"{name}.weight", None)
        table = torch.empty(len(rows), len(columns), dtype=module.weight.dtype)
        for row, target in zip(rows, table.split(1), strict=True):
            reader.read_into((slice(own_rows[row], own_rows[row] + 1), slice(0, len(columns))), target)
        return table

    def check_files(self) -> None:
        """Raises if a file is no longer the one that the run started with."""
        for path, identity in self._identities.items():
            try:
                now = _identity(path)
            except OSError as error:
                raise _changed(path, f"can no longer be read ({error.strerror})") from None
            if now != identity:
                raise _changed(path, "has been cut short" if now[1] < identity[1] else "has changed")

    def _read_checkpoint(self, name: str, expert: int | None, targets: Sequence[Tensor]) -> None:
        codec = self._modules[name].codec
        for _, reader, index, (rows, columns) in self._blocks(name, expert):
            if codec:
                load_quantized(reader, index, codec, *(target[rows] for target in targets))
            else:
                reader.read_into(index, targets[0][rows, columns])

    def _blocks(self, name: str, expert: int | None) -> Iterator[tuple[ParameterSlice, MatrixReader, Index, Index]]:
        """The last of each is the block's place in the local matrix."""
        region = self._modules[name].shard.region
        whole_model_id = None if expert is None else region.spans[0][0][expert]
        for piece, reader in self._mapping.readers_of(f"{name}.weight", whole_model_id):
            for index, local_index in local_blocks(piece, reader, region):
                yield piece, reader, index, local_index[-2:]

    def _experts(self, name: str) -> Sequence[int | None]:
        shape = self._modules[name].shard.region.local_shape
        return range(shape[0]) if len(shape) == 3 else [None]

    def _checkpoint_files(self, name: str) -> list[Path]:
        pieces = (piece for expert in self._experts(name) for piece, *_ in self._blocks(name, expert))
        return sorted({part.path for piece in pieces for part in stored_parts(self._mapping.stored[piece.tensor])})

    def _watch(self, paths: Iterable[Path]) -> None:
        self._identities |= {path: _identity(path) for path in set(paths)}

    def _cache_file(self, name: str) -> Path:
        """Its name follows from all that decides its content, so a stale file is never found."""
        module = self._modules[name]
        sources = [(path.resolve(), self._identities[path][1:]) for path in self._checkpoint_files(name)]
        key = repr([QUANTIZED_CACHE_FORMAT, name, sources, module.codec, module.shard.region])
        return cache_folder() / "quantized" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"

    def _quantize(self, files: Mapping[str, Path], device: torch.device) -> None:
        def is_missing(name: str) -> bool:
            return not files[name].exists() or files[name].stat().st_size != _nbytes(self._modules[name])

        if missing := list(filter(is_missing, files)):
            folder, size = files[missing[0]].parent, sum(_nbytes(self._modules[name]) for name in missing)
            with explain_write_errors(folder):
                folder.mkdir(parents=True, exist_ok=True)
                if size > (free := shutil.disk_usage(folder).free):
                    raise UserError(
                        f"The quantized weights take {size / 2**30:,.1f} GiB, and {folder} has {free / 2**30:,.1f} GiB "
                        "free. Make room, or set XDG_CACHE_HOME to a folder on a larger disk."
                    )
                log.info("Quantizing %.1f GiB of weights into %s. Later runs reuse them.", size / 2**30, folder)
                for name in missing:
                    with FileLock(files[name].with_suffix(".lock")):  # data replicas and other runs share a file
                        if is_missing(name):
                            write_atomically(files[name], self._quantized_bytes(name, device))
        self._cache_files |= files
        self._watch(files.values())

    def _quantized_bytes(self, name: str, device: torch.device) -> Iterator[bytes]:
        parts = self._modules[name].stored_parameters
        targets = [torch.empty(part.shape[-2:], dtype=part.dtype, device=device) for part in parts]
        for expert in self._experts(name):
            self._read_checkpoint(name, expert, targets)
            yield from (target.cpu().view(torch.uint8).numpy().tobytes() for target in targets)
        self.check_files()  # or a cache file could keep weights that the checkpoint never had


def _nbytes(module: QuantizableModule) -> int:
    return sum(part.nbytes for part in module.stored_parameters)


def _identity(path: Path) -> _FileIdentity:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changed(path: Path, what: str) -> RunError:
    return RunError(
        f"{path} {what} since the model was loaded, and offloaded weights are read from it in every pass. "
        "Restore the file, and start again."
    )
