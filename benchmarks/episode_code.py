"""The user's code in episodes.py. It draws from the global generator, which each episode seeds."""

import asyncio
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import openai
from examples.calculator.environment import Calculator

CALL_SECONDS = 0.3


class Slow(Calculator):
    """Every episode waits for two calls, even if it ends at its first turn."""

    seconds, calls_left = CALL_SECONDS, 2

    def step(self, reply: str) -> str | float:
        outcome, seconds = self._answer(reply)
        time.sleep(seconds)
        return outcome

    def _answer(self, reply: str) -> tuple[str | float, float]:
        outcome = Calculator.step(self, reply)
        calls = 1 if isinstance(outcome, str) else self.calls_left
        self.calls_left -= calls
        return outcome, calls * self.seconds


class SlowAsync(Slow):
    async def step(self, reply: str) -> str | float:
        outcome, seconds = self._answer(reply)
        await asyncio.sleep(seconds)
        return outcome


class Straggling(Slow):
    def __init__(self, answer: int) -> None:
        super().__init__(answer)
        self.seconds = CALL_SECONDS * (20 if random.random() < 0.1 else 1)


def computing_reward(completion_ids: list[list[int]]) -> list[float]:
    """Keeps a core busy, as a verifier does."""
    end = time.process_time() + CALL_SECONDS
    while time.process_time() < end:
        sum(range(10_000))
    return [sum(ids) % 7 for ids in completion_ids]


def fail_now_and_then() -> None:
    """Each failure leaves a child process behind, and is written down for the benchmark to count."""
    if random.random() >= 0.05:
        return
    fate = random.choice(["hangs", "raises", "dies"])
    with Path(os.environ["FATES"]).open("a") as fates:
        fates.write(f"{fate}\n")
    subprocess.Popen(["sleep", "3600"])
    if fate == "hangs":
        time.sleep(3600)
    if fate == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("The tool is down.")


class Failing:
    def step(self, reply: str) -> float:
        fail_now_and_then()
        return len(reply)


def failing_agent(base_url: str, api_key: str, model: str) -> float:
    messages = [{"role": "user", "content": "Say something."}]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message.content
        fail_now_and_then()
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Once more."}]
        return len(client.chat.completions.create(model=model, messages=messages).choices[0].message.content)
