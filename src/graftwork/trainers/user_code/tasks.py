"""Ends asyncio tasks in such a way that each has stopped its worker before the caller goes on."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

Result = TypeVar("Result")


async def gather_or_cancel(*work: Awaitable[Result]) -> list[Result]:
    """Unlike `asyncio.gather`, leaves nothing running after an error, and unlike a task group, raises that error."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(*tasks)


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        if not (isinstance(task, asyncio.Task) and task.cancelling()):  # a second time would cut its clean-up short
            task.cancel()
    ended = asyncio.gather(*tasks, return_exceptions=True)
    try:
        await asyncio.shield(ended)  # and so would cancelling the caller, as when the run stops after an error
    finally:
        await ended
