"""Reaching a handle of either kind from any thread or event loop, blocking or not."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import logmem
import logmem.sync
from logmem.engine.engine import Engine
from logmem.sync import background
from logmem.sync.connection import Connection, rebound
from logmem.sync.mirror import Mirror
from logmem_projections.errors import InvalidInput

_P = ParamSpec("_P")
_T = TypeVar("_T")
Handle: TypeAlias = logmem.Memory | logmem.sync.Memory
Work: TypeAlias = Callable[Concatenate[logmem.Memory, _P], Awaitable[_T]]

# For each async handle whose loop could not serve a call, a second engine on the same folder.
_stand_ins: WeakKeyDictionary[Engine, Connection] = WeakKeyDictionary()


class Bridge:
    def __init__(self, memory: Handle) -> None:
        if not isinstance(memory, logmem.Memory | logmem.sync.Memory):
            raise InvalidInput(
                f"an open handle is needed, not {type(memory).__name__}; pass the result of "
                "`await logmem.open(path)` or `logmem.sync.open(path)`"
            )
        self._memory: Any = memory
        self._native = memory if isinstance(memory, logmem.Memory) else None

    @property
    def embedder(self) -> Callable[..., Any] | None:
        return (self._native or self._elsewhere())._engine.options.embedder

    def run(self, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> Awaitable[_T]:
        memory = self._native
        if memory is None or not background.is_running_here(memory._engine.loop):
            memory = self._elsewhere()
        loop = memory._engine.loop
        if background.is_running_here(loop):
            return work(memory, *arguments, **options)
        return background.visit(partial(work, memory, *arguments, **options), loop)

    def block(self, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
        memory = self._elsewhere()
        engine, job = memory._engine, partial(work, memory, *arguments, **options)
        if memory is not self._native:
            return background.block(job)
        return background.block(job, engine.loop, start_within=engine.timeout)

    def _elsewhere(self) -> logmem.Memory:
        """A handle whose loop runs in another thread."""
        memory = self._memory
        if isinstance(memory, Mirror):
            return memory._target()  # type: ignore[no-any-return]
        engine = memory._engine
        if engine._inherited or engine._closing:
            engine.check_usable()
        # Once one call has blocked the loop, others may come from threads that it waits for.
        if engine not in _stand_ins:
            if engine.loop.is_running() and not background.is_running_here(engine.loop):
                return memory  # type: ignore[no-any-return]
            _add_stand_in(engine)
        return rebound(memory, _stand_ins[engine].engine())  # type: ignore[no-any-return]


def _add_stand_in(engine: Engine) -> None:
    if engine.options.consistency == "local":
        raise InvalidInput(
            "this call would block the event loop that its handle needs, and with "
            'consistency="local" a second handle could miss the first one\'s writes; use the '
            "async method, or pass a handle from logmem.sync.open"
        )
    options = replace(engine.options, path=engine.folder.path, create=False, progress=None)
    connection = Connection(options)
    if _stand_ins.setdefault(engine, connection) is connection:
        engine.closes_first.append(partial(asyncio.to_thread, connection.close))
