"""Copies an environment's attributes as plain data, which a process that lacks the user's classes can unpickle."""

import inspect
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import count
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel

MAX_VALUES = 100_000  # in one attribute, so that a data set which an environment holds is not copied for each episode

_VALUE_TYPES = {type(None), bool, int, float, complex, str, bytes, range, Decimal, Fraction}
_VALUE_TYPES |= {date, datetime, time, timedelta}


def snapshot_attributes(instance: object) -> dict[str, Any]:
    """Leaves out each attribute that is too large or is no data, such as a connection or a lock."""
    modules = {kind.__module__ for kind in type(instance).__mro__} - {"builtins"}
    return _copy_attributes(instance, modules, None, ())


def _copy_attributes(
    owner: object, modules: set[str], counter: Iterator[int] | None, parents: tuple[int, ...]
) -> dict[str, Any]:
    copied = {}
    for name in _attribute_names(owner):
        with suppress(Exception):  # a property can raise anything
            copied[name] = _copy(getattr(owner, name), modules, counter or count(), (*parents, id(owner)))
    return copied


def _attribute_names(owner: object) -> list[str]:
    """The instance's own attributes, and the public ones of its class, which include properties and slots."""
    inherited = [] if isinstance(owner, BaseModel) else [name for name in dir(type(owner)) if not name.startswith("_")]
    return list(dict.fromkeys([*getattr(owner, "__dict__", ()), *inherited]))


def _copy(value: Any, modules: set[str], counter: Iterator[int], parents: tuple[int, ...]) -> Any:
    """An object that is a record, or whose class is from one of the environment's `modules`, becomes a namespace."""
    is_array = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
    if next(counter) > MAX_VALUES or id(value) in parents or (is_array and value.size > MAX_VALUES):
        raise ValueError("It is too large, or holds itself.")
    if type(value) in _VALUE_TYPES or is_array or isinstance(value, PurePath):
        return value

    def copy(entry: Any) -> Any:
        return _copy(entry, modules, counter, (*parents, id(value)))

    if isinstance(value, Enum):
        return copy(value.value)
    if isinstance(value, Mapping):
        entries = {copy(key): copy(entry) for key, entry in value.items()}
        return Counter(entries) if isinstance(value, Counter) else entries
    if hasattr(value, "_asdict"):
        return SimpleNamespace(**copy(value._asdict()))
    for container in (list, tuple, set, frozenset, deque):
        if isinstance(value, container):
            return container(map(copy, value))
    is_record = is_dataclass(value) or isinstance(value, SimpleNamespace | BaseModel)
    if (is_record or type(value).__module__ in modules) and not inspect.isclass(value):
        return SimpleNamespace(**_copy_attributes(value, modules, counter, parents))
    raise TypeError("It is no data.")
