"""Reading safetensors files, and writing folders that are whole or absent."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from graftwork.errors import RunError, UserError
from graftwork.parallel.group import ALONE, Group


def open_tensors(path: Path) -> Any:
    """Reads with pread: mapped pages would count as a second copy of the weights."""
    try:
        return safe_open(path, framework="pt", backend="pread")
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, str] | None = None) -> None:
    """Tensors that are views of one another are copied, which the format requires."""
    seen, own = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        own[name] = tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor
        seen.add(storage.data_ptr())
    save_file(own, path, metadata={"format": "pt", **(notes or {})})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves a file readable by its owner alone


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write, most often a full disk, into one message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def atomic_folder(path: Path, overwrite: bool = False, world: Group = ALONE) -> Iterator[Path]:
    """Yields a scratch folder that becomes `path` once all of it is on disk. The first rank makes and renames it."""
    path = path.resolve()
    scratch, replaced = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "replaced"))

    def prepare() -> None:
        if path.exists() and (not path.is_dir() or (not overwrite and any(path.iterdir()))):
            raise UserError(f"{path} is not an empty folder. Choose another, or pass overwrite=True to replace it.")
        with writing(path):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)

    def commit() -> None:
        with writing(path):
            for entry in (*scratch.rglob("*"), scratch):
                sync(entry)
            if path.exists():
                shutil.rmtree(replaced, ignore_errors=True)
                path.rename(replaced)
            scratch.rename(path)
            sync(path.parent)
            shutil.rmtree(replaced, ignore_errors=True)

    world.lead(prepare)
    try:
        with writing(path):
            yield scratch
        world.lead(commit)
    finally:
        if world.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
