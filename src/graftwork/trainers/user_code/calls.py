"""Loads and calls the user's code, inside a worker process."""

import asyncio
import importlib.util
import inspect
import os
import random
import sys
import traceback
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from graftwork.errors import UserError, suggest
from graftwork.files import user_path
from graftwork.trainers.user_code.tasks import cancel_and_wait

user_modules: list[ModuleType] = []  # the files that this process has imported


@cache
def _import_file(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"graftwork_user_{len(sys.modules)}"
    found = importlib.util.spec_from_file_location(name, path)
    assert found and found.loader
    sys.path += [str(path.parent), str(Path.cwd())]  # so that the file can import its neighbours, and its project
    sys.modules[name] = module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    user_modules.append(module)
    return module


def load_callable(setting: str, spec: str, *, may_be_dict: bool = False) -> Any:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"{setting}={spec} should be file.py:name.")
    if not (path := user_path(file).resolve()).is_file():
        raise UserError(f"{setting}={spec}: there is no file {file}.")
    try:
        module = _import_file(path)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {lines[-1]}," if lines else ""
        raise UserError(f"{setting}={spec}: {file}{where} fails to import ({type(error).__name__}: {error}).") from None
    found = getattr(module, name, None)
    if not (callable(found) or (may_be_dict and isinstance(found, dict))):
        raise UserError(f"{setting}={spec}: {file} defines no {name}.{suggest(name, vars(module))}")
    return found


def passing_named_arguments(what: str, function: Callable[..., Any], offered: Collection[str]) -> Callable[..., Any]:
    """Wraps `function` so that it gets only the keywords that it names, unless it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not is_variadic and name not in offered:
            raise UserError(f"{what} takes {name}, which is no column. It can be given {', '.join(sorted(offered))}.")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function
    return lambda **given: function(**{name: given[name] for name in parameters if name in given})


def seed_generators(seed: int) -> None:
    """Seeds the global generators, so that code which draws from them still resumes exactly."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):  # or every forked process would draw the same numbers
        torch.default_generator.manual_seed(seed % 2**64)


def awaited(result: Any) -> Any:
    """The result of a call that may have been async. Plain code runs outside any event loop, and may start its own."""
    if not inspect.iscoroutine(result):
        return result
    runner = _event_loop(os.getpid())
    try:
        return runner.run(result)
    finally:  # an exception from a signal's handler leaves the call suspended, with its `finally` blocks not run
        if left := [task for task in asyncio.all_tasks(runner.get_loop()) if task.get_coro() is result]:
            runner.run(cancel_and_wait(*left))


def close_event_loop() -> None:
    """The next call that is async makes a new one."""
    _event_loop(os.getpid()).close()
    _event_loop.cache_clear()


@cache
def _event_loop(process: int) -> asyncio.Runner:
    """All calls of a process share a loop, since clients bind to theirs. A forked process cannot use its parent's."""
    return asyncio.Runner()
