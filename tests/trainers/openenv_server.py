"""Serves an environment with the real OpenEnv package, for check_openenv.py: `openenv_server.py KIND SESSIONS FD`."""

import socket
import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Word(Action):
    message: str


class Move(Action):
    """Moves the piece."""

    x: int
    y: int


class Hint(Observation):
    hint: str


class Game(Environment):
    """Two turns. A word earns its length, and a move x / y."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, level=0):
        self.turns = 0
        return Hint(hint=f"Game {seed} at level {level}.")

    def step(self, action):
        self.turns += 1
        reward = len(action.message) if isinstance(action, Word) else action.x / action.y
        return Hint(hint="Once more.", reward=reward, done=self.turns == 2)


class Calculator(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("calculator")

        @tools.tool
        def divide(x: int, y: int) -> float:
            """Divides x by y."""
            return x / y

        super().__init__(tools)

    def reset(self, seed=None, **_):
        return Observation(metadata={"task": f"Halve {seed}."})

    def _step_impl(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if isinstance(action, CallToolAction) and not observation.error:
            observation.reward = 1
        return observation


KINDS = {
    "words": (Game, Word, Hint),
    "moves": (Game, Move, Hint),
    "tools": (Calculator, CallToolAction, CallToolObservation),
}

if __name__ == "__main__":
    kind, sessions, descriptor = sys.argv[1:]
    app = create_fastapi_app(*KINDS[kind], max_concurrent_envs=int(sessions))
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(descriptor))])
