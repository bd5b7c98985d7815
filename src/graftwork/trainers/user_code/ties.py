"""Finds what would make the user's code act otherwise if its calls were spread over ranks or nodes.

It sees what Python itself does, in the worker's own process: not what a C library or another program does.
"""

import hashlib
import ipaddress
import os
import random
import sys
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from graftwork.trainers.user_code.calls import user_modules

_MOST_OBJECTS = 500  # that are looked at under one variable, after each call
_MOST_ARRAY_BYTES = 2**16


class Tie(NamedTuple):
    reason: str  # such as "changes calls"
    is_to_node: bool = False  # the other ranks of the first node could still share the work


class Findings(NamedTuple):
    """What a worker reports with each answer."""

    changed_global: str | None = None  # a variable of the user's that has changed since the fork
    tie: Tie | None = None


class TieWatch:
    """Make it before the user's code is imported, and call `loaded` afterwards."""

    def __init__(self) -> None:
        self._earlier_modules, self._modules = set(sys.modules), dict[str, ModuleType]()
        self._state: dict[str, int] = {}
        self._written: dict[Path, int] = {}  # with the flags that each was opened with
        self._temporary: set[Path] = set()
        self._addresses: set[Any] = set()
        self._own_port: int | None = None
        sys.addaudithook(self._note)

    def loaded(self, own_port: int | None) -> None:
        """`own_port` is served on every rank's loopback address."""
        new = (sys.modules[name] for name in sys.modules.keys() - self._earlier_modules)
        self._modules = {module.__name__: module for module in new if _is_users(module)}
        self._state, self._own_port = self._read_state(), own_port

    def find(self, keeps_state: bool) -> Tie | None:
        """The closest tie since the last time. A process `keeps_state` if it would otherwise take every call."""
        written, addresses, self._written, self._addresses = self._written, self._addresses, {}, set()
        shared = {path: flags for path, flags in written.items() if self._is_shared(path)}
        self._temporary = set(filter(os.path.exists, list(self._temporary)))
        if keeps_state:
            if changed := self._read_state().items() ^ self._state.items():
                return Tie(f"changes {min(changed)[0]}")
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                return Tie("starts CUDA")
            if rewritten := [path for path, flags in shared.items() if not flags & (os.O_APPEND | os.O_EXCL)]:
                return Tie(f"writes {rewritten[0]}")
        if kept := list(filter(os.path.exists, shared)):  # a node may have its own disk, and NFS loses appended lines
            return Tie(f"writes {kept[0]}", is_to_node=True)
        if local := [name for address in addresses if (name := self._local_name(address))]:
            return Tie(f"connects to {min(local)}", is_to_node=True)
        return None

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this for each of its audit events, and an error here would be raised in the user's code."""
        if event == "open":
            path, _, flags = arguments
            if flags & (os.O_WRONLY | os.O_RDWR) and not isinstance(path, int):
                with suppress(OSError, TypeError):
                    self._written[Path(os.fsdecode(path)).absolute()] = flags
        elif event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            with suppress(OSError):
                self._temporary.add(Path(os.fsdecode(arguments[0])).absolute())
        elif event == "sqlite3.connect":  # SQLite locks its file, so it may be shared as a log may
            with suppress(OSError, TypeError):
                name = os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0]
                self._written[Path(name).absolute()] = os.O_APPEND
        elif event == "socket.connect":
            with suppress(TypeError):
                self._addresses.add(arguments[1])

    def _is_shared(self, path: Path) -> bool:
        """Whether another call may use the same file. Libraries look after their own caches."""
        if self._temporary.intersection((path, *path.parents)) or {".cache", "__pycache__"} & {*path.parts}:
            return False
        # `NamedTemporaryFile` opens its folder by name, and `subprocess` opens /dev/null.
        return path.parts[1:2] not in (("dev",), ("proc",)) and not os.path.isdir(path)  # noqa: PTH112

    def _local_name(self, address: Any) -> str | None:
        if isinstance(address, str):  # a Unix socket
            return address if self._is_shared(Path(address)) else None
        with suppress(ValueError, TypeError):
            host, port = address[:2]
            if port != self._own_port and (host == "localhost" or _is_this_machine(host)):
                return f"{host}:{port}"
        return None

    def _read_state(self) -> dict[str, int]:
        variables = (item for module in self._modules.values() for item in vars(module).copy().items())
        state: dict[str, int] = {}
        for name, value in variables:
            if not name.endswith("__") and type(value) is not ModuleType:
                state[name] = hash((state.get(name), _digest(value, self._modules)))
        return state


def files_digest() -> str:
    """Tells whether the files that the settings name are the same on two nodes."""
    return hashlib.sha256(b"".join(Path(module.__file__ or "").read_bytes() for module in user_modules)).hexdigest()


def _is_this_machine(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return address.is_loopback or address.is_unspecified


def _is_users(module: Any) -> bool:
    """A file that the settings name, or one that it has imported from its own folder or the working one."""
    if type(module) is not ModuleType or not (file := vars(module).get("__file__")):
        return False
    path, homes = Path(file), [Path.cwd(), *(Path(named.__file__ or "").parent for named in user_modules)]
    is_installed = {"site-packages", "dist-packages"} & {*path.parts} or path.is_relative_to(Path(os.__file__).parent)
    is_ours = module.__name__.partition(".")[0] == "graftwork"
    return module in user_modules or (not (is_installed or is_ours) and any(map(path.is_relative_to, homes)))


def _digest(root: Any, own_modules: Collection[str]) -> int:
    """Of what can be reached through containers, and through the functions, classes and objects of the user's."""
    found, marks, seen = [root], [], set()
    for value in found:  # which grows
        marks.append(_mark(value))
        if id(value) not in seen:
            seen.add(id(value))
            found += islice(_parts(value, own_modules), _MOST_OBJECTS - len(found))
    return hash(tuple(marks))


def _mark(value: Any) -> Any:
    kind = type(value)  # `isinstance` would ask an object for its class, which makes a lazy proxy load
    if kind in (bool, int, float, str, bytes):
        return value
    if issubclass(kind, list | tuple | dict | set | deque):
        return len(value)
    if kind is random.Random:
        return value.getstate()
    if kind is np.random.Generator:
        return repr(value.bit_generator.state)
    if kind is np.ndarray and value.nbytes <= _MOST_ARRAY_BYTES:
        return value.tobytes()
    return repr(value) if kind is count else id(value)


def _parts(value: Any, own_modules: Collection[str]) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list | tuple | set | deque):
        return value
    if kind is partial:
        return value.func, value.args, value.keywords
    if kind is MethodType:
        return [value.__self__] if type(value.__self__).__module__ in own_modules else ()
    if kind is CellType:
        with suppress(ValueError):  # it is empty
            return [value.cell_contents]
    if kind is FunctionType and value.__module__ in own_modules:
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if kind is SimpleNamespace or (value if issubclass(kind, type) else kind).__module__ in own_modules:
        return [held for name, held in getattr(value, "__dict__", {}).items() if not name.endswith("__")]
    return ()
