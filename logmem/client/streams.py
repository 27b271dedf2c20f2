"""Reading a server's streams, and settling where a watch begins."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from logmem.client import protocol
from logmem.client.errors import Problem, error_of
from logmem.runtime.tasks import keep

# `watch()` is not awaited, yet must miss no later write. So later calls wait for its start.
_starting: WeakKeyDictionary[asyncio.AbstractEventLoop, set[asyncio.Task[str]]] = (
    WeakKeyDictionary()
)


def begin_watch(position: Coroutine[Any, Any, str]) -> "asyncio.Task[str]":
    task = keep(asyncio.create_task(position))
    waiting = _starting.setdefault(task.get_loop(), set())
    waiting.add(task)
    task.add_done_callback(waiting.discard)
    return task


async def watches_begun(timeout: float | None = None) -> None:
    if waiting := _starting.get(asyncio.get_running_loop()):
        await asyncio.wait([*waiting], timeout=timeout)


async def values_in(response: Any) -> AsyncGenerator[bytes, None]:
    """Raises what the server failed with, or the connection's error if the stream is cut."""
    try:
        while True:
            head = await response.content.readexactly(protocol.FRAME.size)
            kind, size = protocol.FRAME.unpack(head)
            payload = await response.content.readexactly(size)
            if kind == protocol.ENDED:
                return
            if kind == protocol.FAILED:
                raise error_of(msgspec.json.decode(payload, type=Problem))
            if kind == protocol.VALUE:
                yield payload
    finally:
        response.close()
