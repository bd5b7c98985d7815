"""An environment in the form of TRL's `environment_factory`: a class whose public methods are the model's tools."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from graftwork.errors import UserError, suggest
from graftwork.trainers.environments.protocol import (
    Ending,
    Environment,
    EnvironmentTraits,
    Episode,
    Json,
    Observation,
    Opening,
    Reply,
    Task,
    encodable,
)
from graftwork.trainers.environments.snapshot import snapshot_attributes
from graftwork.trainers.rewards.values import as_reward_value
from graftwork.trainers.user_code.calls import awaited, passing_named_arguments, seed_generators

_CHOICE_COLUMN = "environment"  # picks from a dict of factories


def has_tool_form(loaded: Any) -> bool:
    """Tells this form from a class whose `step` takes the model's text, which may have a helper named `reset`."""
    if not inspect.isclass(loaded):
        return not hasattr(loaded, "step")
    has_reset, step = callable(getattr(loaded, "reset", None)), getattr(loaded, "step", None)
    if not (has_reset and callable(step)):
        return has_reset
    if not _can_call(_method(loaded, "step"), "text"):
        return True
    signature = inspect.signature(step)
    if "reply" in signature.parameters or "float" in str(signature.return_annotation):
        return False
    # TRL can run a class only if all three hold.
    reset = _method(loaded, "reset")
    takes_row = _can_call(reset, any_column=None) or not _can_call(reset)
    return takes_row and _can_call(loaded) and "Args:" in (inspect.getdoc(step) or "")


class ToolEnvironment(Environment):
    """`loaded` is a class, a function that returns an instance, or a dict of those by name."""

    def __init__(self, what: str, loaded: Any, columns: Collection[str], *, keeps_state: bool) -> None:
        self._what, self._keeps_state, self._is_choice = what, keeps_state, isinstance(loaded, dict)
        if not self._is_choice:
            self._factories = {None: _Factory(what, loaded, columns)}
        elif loaded and _CHOICE_COLUMN in columns:
            others = [column for column in columns if column != _CHOICE_COLUMN]
            self._factories = {name: _Factory(f"{what}[{name!r}]", make, others) for name, make in loaded.items()}
        else:
            problem = f"the data has no {_CHOICE_COLUMN} column to choose by" if loaded else "it is empty"
            raise UserError(f"{what} is a dict of environments, and {problem}.")
        self.traits = EnvironmentTraits(
            has_opening=True,
            takes_messages=True,
            gives_reward=any(factory.gives_reward for factory in self._factories.values()),
            gives_state=True,
            tools=[tool for factory in self._factories.values() for tool in factory.tools.values()],
        )

    def begin(self, task: Task) -> Episode:
        row = dict(task.row)
        name = row.pop(_CHOICE_COLUMN) if self._is_choice else None
        if isinstance(name, list | dict) or name not in self._factories:
            names = list(map(str, self._factories))
            raise UserError(
                f"{task.origin}: the {_CHOICE_COLUMN} column has {name!r:.60}, which is not in {self._what}. "
                f"That has {', '.join(names)}.{suggest(str(name), names)}"
            )
        return _ToolEpisode(self._factories[name], task._replace(row=row), self._keeps_state)


class _Factory:
    """Describes one class of environment, and lends out its instances."""

    def __init__(self, what: str, make: Any, columns: Collection[str]) -> None:
        self.what, self._make, self.columns = what, make, columns
        self._idle: list[Any] = []
        if not (callable(make) and _can_call(make)):
            raise UserError(
                f"{what} should be a class with a step method, or a class or function that takes no arguments and "
                "makes an object with a reset method. The row's columns go to reset."
            )
        kind = _class_made_by(make)
        if not callable(getattr(kind, "reset", None)):
            raise UserError(f"{what} makes a {kind.__name__}, which has no reset method.")
        passing_named_arguments(f"reset of {what}", _method(kind, "reset"), columns)  # to refuse what is no column
        methods = dict(inspect.getmembers(kind, inspect.isfunction))
        self.gives_reward, self._has_close = "get_reward" in methods, _has_close(kind)
        if self.gives_reward and not _can_call(_method(kind, "get_reward")):
            raise UserError(f"get_reward of {what} should take no arguments.")
        reserved = {"reset", "get_reward", *(["close"] if self._has_close else [])}
        self.tools = {
            name: _tool_schema(what, name, method)
            for name, method in methods.items()
            if not (name.startswith("_") or name in reserved)
        }

    def acquire(self) -> Any:
        return self._idle.pop() if self._idle else self._make()

    def release(self, instance: Any) -> None:
        if self._has_close:
            awaited(instance.close())
        else:
            self._idle.append(instance)


class _ToolEpisode(Episode):
    def __init__(self, factory: _Factory, task: Task, keeps_state: bool) -> None:
        self._factory, self._task, self._keeps_state = factory, task, keeps_state
        self._instance = factory.acquire()

    def open(self) -> Opening:
        seed_generators(self._task.seed)  # a new instance may have drawn numbers that a reused one has not
        reset = passing_named_arguments(self._source("reset"), self._instance.reset, self._factory.columns)
        text = awaited(reset(**self._task.row))
        if not (isinstance(text, str | None) or _is_content_blocks(text)):
            raise UserError(f"{self._source('reset')} returned {text!r:.60}. It must return text or None.")
        return Opening(self._as_text("" if text is None else text, "reset"), list(self._factory.tools.values()))

    def step(self, reply: Reply) -> Observation | Ending:
        calls = [call["function"] for call in reply.message.get("tool_calls", ())]
        if not calls:
            return self.cut_short()
        if reply.is_last:  # as in TRL, calls whose results would never be read are not run
            return Observation([])
        results = [self._call(call["name"], call["arguments"]) for call in calls]
        if any(map(inspect.iscoroutine, results)):
            results = awaited(_finish_together(results))
        messages = []
        for call, result in zip(calls, results, strict=True):
            shown = {"error": str(result)} if isinstance(result, Exception) else result
            messages.append({"role": "tool", "name": call["name"], "content": self._as_text(shown, call["name"])})
        return Observation(messages, sum(isinstance(result, Exception) for result in results))

    def cut_short(self) -> Ending:
        reward = None
        if self._factory.gives_reward:
            reward = as_reward_value(awaited(self._instance.get_reward()), self._source("get_reward"))
        return Ending(reward, snapshot_attributes(self._instance) if self._keeps_state else None)

    def close(self) -> None:
        self._factory.release(self._instance)

    def _call(self, name: str, arguments: Json) -> Any:
        """Returns the tool's result, its coroutine if it is async, or the exception to tell the model of."""
        if name not in self._factory.tools:
            return LookupError(f"Tool {name} not found.")  # TRL's words, which a model may have been trained on
        try:
            return getattr(self._instance, name)(**arguments)
        except Exception as error:
            return error

    def _as_text(self, result: Any, method: str) -> str:
        if _is_content_blocks(result):
            if kinds := {block["type"] for block in result} - {"text"}:
                raise UserError(f"{self._source(method)} returned a block of type {min(kinds)}. Only text is trained.")
            result = "".join(str(block.get("text", "")) for block in result)
        return encodable(str(result))

    def _source(self, method: str) -> str:
        return f"{self._task.origin}: {method} of {self._factory.what}"


async def _finish_together(results: Sequence[Any]) -> list[Any]:
    async def finish(result: Any) -> Any:
        try:
            return await result if inspect.iscoroutine(result) else result
        except Exception as error:
            return error

    return await asyncio.gather(*map(finish, results))


def _is_content_blocks(value: Any) -> bool:
    """Tells a list of blocks such as {"type": "text", "text": ...} from a result that happens to be a list."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(block, dict) and block.get("type") in ("text", "image", "audio", "video") for block in value)


def _class_made_by(make: Callable[[], Any]) -> type:
    """Only a function is called to find out, since an instance may open what a forked process could not use."""
    if inspect.isclass(kind := make.func if isinstance(make, partial) else make):
        return kind
    instance: Any = make()
    if _has_close(type(instance)):
        awaited(instance.close())
    return type(instance)


def _has_close(kind: type) -> bool:
    return callable(getattr(kind, "close", None)) and not inspect.signature(_method(kind, "close")).parameters


def _method(kind: type, name: str) -> Callable[..., Any]:
    """Returns a callable with the signature that the method has on an instance."""
    method = getattr(kind, name)
    return partial(method, None) if inspect.isfunction(inspect.getattr_static(kind, name)) else method


def _can_call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except (TypeError, ValueError):
        return False
    return True


def _tool_schema(what: str, name: str, method: Callable[..., Any]) -> Json:
    from transformers.utils import chat_template_utils

    # transformers would import torch only to recognise a hint of torch.Tensor, and every worker would then hold it.
    has_torch = chat_template_utils.is_torch_available
    chat_template_utils.is_torch_available = lambda: "torch" in sys.modules
    try:
        schema: Json = chat_template_utils.get_json_schema(method)
    except Exception as error:  # evaluating a hint can raise anything
        raise UserError(
            f"{what}: its method {name} cannot be a tool ({str(error).rstrip('.!')}). A tool needs type hints, and a "
            "docstring that describes each argument under Args:. If it is no tool, start its name with an underscore."
        ) from None
    finally:
        chat_template_utils.is_torch_available = has_torch
    schema["function"]["name"] = name  # an alias or a decorator may have left the function another
    return schema
