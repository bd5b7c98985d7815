"""What each kind of environment gives the trainer. Everything that is passed here must be picklable."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]


class Task(NamedTuple):
    """What the episodes of a group have in common."""

    row: dict[str, Any]  # every column of the data, with None where this row has no value
    origin: str  # the row's file and line
    seed: int
    has_prompt: bool = True  # if not, the row is only a seed, and the opening is all of the prompt


class Opening(NamedTuple):
    text: str = ""  # which is appended to the prompt's last user message
    tools: Sequence[Json] = ()  # each is {"type": "function", "function": schema}


class AtCapacity(NamedTuple):
    """In place of an opening: the episode is closed, and begun again when there may be room for it."""

    reason: str


class Reply(NamedTuple):
    """One turn of the model."""

    text: str  # with the markup of its reasoning and its tool calls
    message: Json  # as transformers writes one. Only with `takes_messages` is it parsed, and can have tool calls
    is_last: bool  # the turn was cut off or is the last of `rl.max_turns`, so no observation would be read


class Observation(NamedTuple):
    messages: Sequence[Json]  # of the role tool or user
    tool_errors: int = 0  # how many of them tell the model that its call has failed


class Ending(NamedTuple):
    reward: float | None
    state: dict[str, Any] | None = None  # attributes, which reward functions find in `environments`


class EnvironmentTraits(NamedTuple):
    has_opening: bool = False  # if not, a group's first turns are sampled before its episodes begin
    shares_opening: bool = False  # instead: one episode opens for its whole group, and the others need not
    takes_messages: bool = False  # replies are parsed, and reward functions get all of an episode's messages
    gives_reward: bool = True
    gives_state: bool = False
    can_replay: bool = False  # an episode that was lost with its process may be rebuilt from its replies
    needs_isolation: bool = True  # false for code that never waits, and holds nothing between calls
    tools: Sequence[Json] = ()  # those that are known before any episode, to check the chat template against
    needs_tools: bool = True  # false if plain replies do as well, so that tools are shown only where a template can
    is_remote: bool = False  # an episode is opened before the weights load, to see that the server works


def encodable(text: str) -> str:
    """Replaces lone surrogates, which no tokenizer takes. A subclass of `str` becomes one that any process knows."""
    return text.encode(errors="replace").decode()


class Episode(ABC):
    """An exception other than a `UserError` costs this episode alone. `close` is called however it ends."""

    def open(self) -> Opening | AtCapacity:
        return Opening()

    @abstractmethod
    def step(self, reply: Reply) -> Observation | Ending: ...

    @abstractmethod
    def cut_short(self) -> Ending:
        """Ends an episode that has run out of turns, tokens or context."""

    def close(self) -> None:  # noqa: B027
        pass


class Environment(ABC):
    """It is made once, before the workers are forked, so it should hold no connection and no thread."""

    traits: EnvironmentTraits

    @abstractmethod
    def begin(self, task: Task) -> Episode: ...
