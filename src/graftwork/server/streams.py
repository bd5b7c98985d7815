"""Hands a sampler's outputs to a response that reads them at its own pace."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager

from graftwork.engine import TokenOutput

Emit = Callable[[TokenOutput], None]


@asynccontextmanager
async def buffered_outputs(
    produce: Callable[[Emit], Coroutine[None, None, None]],
) -> AsyncIterator[AsyncIterator[TokenOutput]]:
    """Yields an iterator of what `produce` emits, which ends with its error, if any. Leaving the context cancels it."""
    buffer: asyncio.Queue[TokenOutput | None] = asyncio.Queue()

    async def outputs() -> AsyncIterator[TokenOutput]:
        while output := await buffer.get():
            yield output
        producer.result()

    producer = asyncio.create_task(produce(buffer.put_nowait))
    producer.add_done_callback(lambda _: buffer.put_nowait(None))
    try:
        yield outputs()
    finally:
        producer.cancel()
        await asyncio.gather(producer, return_exceptions=True)
