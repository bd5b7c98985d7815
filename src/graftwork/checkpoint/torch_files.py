"""Lists the tensors of a file that `torch.save` wrote, such as pytorch_model.bin, without running any code from it.

Such a file is a pickle that describes views of storages, and the storages' plain bytes. The pickle is opened with
stand-ins for the few names that a state dict uses. So a tensor becomes a `StoredTensor`, and is read in slices later.
"""

import math
import operator
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

from graftwork.checkpoint.tensor_files import DTYPES, StoredTensor
from graftwork.errors import UserError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ENTRY = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and the padding before the data
_STORAGES = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32"}
_STORAGES |= {"Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL", "ComplexFloat": "C64", "Untyped": "U8"}
# The name in `torch` of a dtype or of a class of storage -> a key of DTYPES.
_DTYPE_NAMES = {f"{kind}Storage": name for kind, name in _STORAGES.items()}
_DTYPE_NAMES |= {str(dtype).removeprefix("torch."): name for name, dtype in DTYPES.items()}
_RESAVE = "If you trust it, load the model in transformers, and save it with save_pretrained."


class _Storage(NamedTuple):
    key: str
    dtype_name: str
    nbytes: int


class _View(NamedTuple):
    """The offset and the strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype_name: str


class _StateDictUnpickler(pickle.Unpickler):
    """It imports nothing, so a pickle can call only what `find_class` returns."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="utf-8")
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda", "torch.storage") and name in _DTYPE_NAMES:
            return _DTYPE_NAMES[name]
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, *view: self._view(storage, storage.dtype_name, *view)
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda storage, *view: self._view(storage, view[5], *view[:5], *view[6:])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
        raise UserError(f"{self._path} holds more than weights: loading it would run {module}.{name}. {_RESAVE}")

    def persistent_load(self, saved_id: Any) -> _Storage:
        kind, dtype_name, key, _device, length, *part_of = saved_id
        if kind != "storage" or any(part_of):  # PyTorch before 0.4 had views of storages
            raise UserError(f"{self._path} holds more than plain weights. {_RESAVE}")
        storage = _Storage(key, dtype_name, length * DTYPES[dtype_name].itemsize)
        self.storages.setdefault(key, storage)
        return storage

    def _view(self, storage: _Storage, dtype_name: str, offset: int, shape: Any, strides: Any, *rest: Any) -> _View:
        """`rest` is requires_grad, the hooks and, for a view that negates or conjugates, its flags."""
        if any(rest[2:]):
            raise UserError(f"{self._path} holds a view that changes its values. {_RESAVE}")
        shape, strides = (tuple(map(operator.index, numbers)) for numbers in (shape, strides))
        return _View(storage, operator.index(offset), shape, strides, dtype_name)


def read_torch_header(path: Path) -> dict[str, StoredTensor]:
    """Lists a file's tensors in the order in which they are stored. Tied tensors are equal entries."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(4) == b"PK\x03\x04"
            file.seek(0)
            state, extents = (_read_zip if is_zip else _read_legacy)(file, path)
        if not isinstance(state, dict) or not all(isinstance(name, str) for name in state):
            raise UserError(f"{path} is not a state dict, which maps names to tensors. {_RESAVE}")
        if others := [name for name, view in state.items() if not isinstance(view, _View)]:
            raise UserError(f"{path} is not a state dict: {others[0]} is not a tensor. Save the model's weights alone.")
        if max((extent.stop for extent in extents.values()), default=0) > path.stat().st_size:
            raise ValueError("a storage ends after the file does")
        tensors = {name: _locate(path, view, extents[view.storage.key]) for name, view in state.items()}
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        reason = str(error) or type(error).__name__
        raise UserError(f"{path} is cut short or damaged ({reason}). Copy or download it again.") from None
    return dict(sorted(tensors.items(), key=lambda entry: entry[1].offset))


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, dict[str, range]]:
    """Returns the unpickled object, and the bytes of the file that hold each storage."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise UserError(f"{path} is compressed, which torch.save never does. {_RESAVE}")

        def seek(name: str) -> int:
            file.seek(entries[name].header_offset)
            signature, *lengths = _ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))
            if signature != b"PK\x03\x04":
                raise ValueError(f"{name} is not where the archive lists it")
            return file.seek(sum(lengths), 1)

        if "byteorder" in entries and seek("byteorder") and file.read(3) == b"big":
            raise UserError(f"{path} was written on a big-endian machine. {_RESAVE}")
        seek("data.pkl")
        unpickler = _StateDictUnpickler(file, path)
        state = unpickler.load()
        starts = {key: seek(f"data/{key}") for key in unpickler.storages}
        return state, {key: range(start, start + entries[f"data/{key}"].file_size) for key, start in starts.items()}


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, dict[str, range]]:
    """Before PyTorch 1.6, a file was five pickles and then each storage, after eight bytes that give its length."""

    def load() -> Any:
        return _StateDictUnpickler(file, path).load()

    if load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _system = load(), load()
    unpickler = _StateDictUnpickler(file, path)
    state, keys = unpickler.load(), load()
    extents, position = {}, file.tell()
    for key in keys:
        extents[key] = range(position + 8, position + 8 + unpickler.storages[key].nbytes)
        position = extents[key].stop
    return state, extents


def _locate(path: Path, view: _View, extent: range) -> StoredTensor:
    itemsize, axes = DTYPES[view.dtype_name].itemsize, list(zip(view.shape, view.strides, strict=True))
    last = view.offset + sum((size - 1) * stride for size, stride in axes)
    if min(view.offset, 0, *view.shape, *view.strides) < 0 or (all(view.shape) and (last + 1) * itemsize > len(extent)):
        raise ValueError("a tensor lies outside its storage")
    strides = tuple(stride for size, stride in axes if size > 1)
    contiguous = tuple(math.prod(view.shape[axis + 1 :]) for axis, size in enumerate(view.shape) if size > 1)
    offset = extent.start + view.offset * itemsize
    return StoredTensor(path, view.dtype_name, view.shape, offset, None if strides == contiguous else strides)
