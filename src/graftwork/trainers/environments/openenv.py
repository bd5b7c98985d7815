"""An OpenEnv server as the environment. An episode is one session, and its reward is the sum of its steps' rewards."""

import json
from importlib.util import find_spec
from typing import Any, NamedTuple

from graftwork.errors import RunError, UserError
from graftwork.trainers.environments.openenv_client import OpenEnvError, OpenEnvServer, OpenEnvSession
from graftwork.trainers.environments.protocol import (
    AtCapacity,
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
from graftwork.trainers.rewards.builtin import without_reasoning
from graftwork.trainers.rewards.values import as_reward_value

_ACTION_TOOL = "act"
_SCALAR_TYPES = ("string", "integer", "number", "boolean")


class _Answer(NamedTuple):
    """What the model is told of one action."""

    text: str
    is_error: bool = False


class OpenEnvEnvironment(Environment):
    """A server either lists tools of its own, or takes one kind of action, which the model is offered as a tool."""

    def __init__(self, what: str, url: str, timeout: float) -> None:
        if not find_spec("websockets"):
            raise UserError(f"{what} needs websockets. Install it with pip install 'graftwork[environments]'.")
        self.what, self.server, self.timeout = what, OpenEnvServer(what, url), timeout
        schema = self.server.action_schema()
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self.lists_tools = _is_tool_action(schema, fields)
        self.text_field = None if self.lists_tools else _text_field(schema, fields)
        self.traits = EnvironmentTraits(
            has_opening=True,
            takes_messages=True,
            gives_state=True,
            tools=() if self.lists_tools else [_action_tool(schema, fields)],
            needs_tools=self.text_field is None,
            is_remote=True,
        )

    def begin(self, task: Task) -> Episode:
        return _OpenEnvEpisode(self, task)


class _OpenEnvEpisode(Episode):
    def __init__(self, environment: OpenEnvEnvironment, task: Task) -> None:
        self._environment, self._task = environment, task
        self._session = OpenEnvSession(environment.server, environment.timeout)
        self._observation: Json = {}
        self._rewards: list[float] = []
        self._is_done = False

    def open(self) -> Opening | AtCapacity:
        columns = {name: value for name, value in self._task.row.items() if value is not None}
        try:
            result = self._session.request("reset", {"seed": self._task.seed % 2**31} | columns)
        except OpenEnvError as error:
            if error.code != "CAPACITY_REACHED":
                raise
            return AtCapacity(str(error))
        if result.get("done"):
            raise RunError("The server's reset has ended the episode, so there is nothing to play.")
        self._observation = result["observation"]
        text = _observation_text(self._observation)
        tools = self._list_tools() if self._environment.lists_tools else self._environment.traits.tools
        return Opening(f"\n\n{text}" if text and self._task.has_prompt else text, tools)

    def step(self, reply: Reply) -> Observation | Ending:
        """The actions of the last turn are taken too, since they may earn a reward."""
        answers: list[tuple[Json, _Answer]] = []
        if calls := [call["function"] for call in reply.message.get("tool_calls", ())]:
            for call in calls:
                if not self._is_done:
                    answers.append(
                        ({"role": "tool", "name": call["name"]}, self._call(call["name"], call["arguments"]))
                    )
        elif field := self._environment.text_field:
            answers.append(({"role": "user"}, self._act({field: without_reasoning(reply.message["content"])})))
        if self._is_done or not answers:
            return self.cut_short()
        messages = [speaker | {"content": answer.text} for speaker, answer in answers]
        return Observation(messages, sum(answer.is_error for _, answer in answers))

    def cut_short(self) -> Ending:
        state = {"observation": self._observation, "rewards": self._rewards, "done": self._is_done}
        return Ending(self._as_reward(sum(self._rewards)), state)

    def close(self) -> None:
        self._session.close()

    def _list_tools(self) -> list[Json]:
        listing = self._session.request("step", {"type": "list_tools"})["observation"]
        if not listing.get("tools"):
            raise RunError(f"The server lists no tools. It answered {listing!r:.200}.")
        return [_tool(tool["name"], tool.get("description"), tool["input_schema"]) for tool in listing["tools"]]

    def _call(self, name: str, arguments: Json) -> _Answer:
        if self._environment.lists_tools:
            return self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if name != _ACTION_TOOL:
            return _error(f"There is no tool {name}. The only tool is {_ACTION_TOOL}.")
        return self._act(arguments)

    def _act(self, action: Json) -> _Answer:
        """An action that breaks the schema is the model's mistake. Any other error of the server fails the episode."""
        try:
            result = self._session.request("step", action)
        except OpenEnvError as error:
            if error.code != "VALIDATION_ERROR":
                raise
            problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.details.get("errors", ()))
            return _error("; ".join(problems) or "The action is not valid.")
        self._observation, self._is_done = result["observation"], bool(result.get("done"))
        if (reward := self._as_reward(result.get("reward"))) is not None:
            self._rewards.append(reward)
        if self._environment.lists_tools and self._observation.keys() & {"result", "error"}:
            return _tool_answer(self._observation)
        return _Answer(_observation_text(self._observation))

    def _as_reward(self, value: Any) -> float | None:
        return as_reward_value(value, f"{self._task.origin}: {self._environment.what}")


def _is_tool_action(schema: Json, fields: Json) -> bool:
    """A server with tools declares one of their two actions, or the base class, which has no field of its own."""
    kind = fields.get("type", {})
    is_base = not fields and schema.get("title") == "Action"
    return is_base or kind.get("const", kind.get("default")) in ("call_tool", "list_tools")


def _text_field(schema: Json, fields: Json) -> str | None:
    """The one field that an action needs, if a reply's text can fill it. The server reads numbers from text."""
    needed = schema.get("required") or list(fields)
    if len(needed) != 1:
        return None
    field = fields.get(needed[0], {})
    field = schema.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], field)  # as for an Enum
    return needed[0] if any(option.get("type") in _SCALAR_TYPES for option in field.get("anyOf", [field])) else None


def _action_tool(schema: Json, fields: Json) -> Json:
    parameters = {"type": "object", "properties": fields} | {
        key: schema[key] for key in ("required", "$defs") if key in schema
    }
    return _tool(_ACTION_TOOL, schema.get("description") or "Takes an action in the environment.", parameters)


def _tool(name: str, description: str | None, parameters: Json) -> Json:
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def _tool_answer(observation: Json) -> _Answer:
    error, result = observation.get("error"), observation.get("result")
    if isinstance(error, dict) and error.get("error_type") == "transport_error":
        raise RunError(f"The server could not reach its tool: {error.get('message')}")
    if error:
        return _error(error.get("message", error) if isinstance(error, dict) else error)
    if not (isinstance(result, dict) and isinstance(blocks := result.get("content"), list)):
        return _Answer(_as_text(result))
    texts = (block.get("text", f"[{block.get('type')}]") if isinstance(block, dict) else block for block in blocks)
    return _Answer("\n".join(map(_as_text, texts)), bool(result.get("is_error") or result.get("isError")))


def _error(message: Any) -> _Answer:
    return _Answer(_as_text({"error": message}), is_error=True)


def _observation_text(observation: Json) -> str:
    """Metadata is shown only if there is nothing else, as it is where tool environments put their task."""
    for fields in ({**observation, "metadata": None}, observation.get("metadata") or {}):
        if filled := {name: value for name, value in fields.items() if value not in (None, "", [], {})}:
            first, *others = filled.values()
            return _as_text(first if isinstance(first, str) and not others else filled)
    return ""


def _as_text(value: Any) -> str:
    return encodable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
