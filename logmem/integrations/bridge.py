"""Reaching a handle of either kind from any thread or event loop, blocking or not."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar, cast
from weakref import WeakKeyDictionary

import logmem
import logmem.sync
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.client.endpoint import Endpoint
from logmem.engine.backend import Backend
from logmem.sync import background
from logmem.sync.connection import Connection
from logmem.sync.wrappers import unwrapped
from logmem_projections.errors import InvalidInput

_P = ParamSpec("_P")
_T = TypeVar("_T")
Handle: TypeAlias = logmem.Memory | logmem.sync.Memory
Work: TypeAlias = Callable[Concatenate[logmem.Memory, _P], Awaitable[_T]]

# For each async handle whose loop could not serve a call, a second one on the same store.
_stand_ins: WeakKeyDictionary[Any, Connection] = WeakKeyDictionary()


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
    def user(self) -> str | None:
        return scope_of_handle(self._memory).user

    def for_user(self, user: Any) -> "Bridge":
        return Bridge(self._memory.scope(user=user))

    def run(self, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> Awaitable[_T]:
        memory = self._native
        if memory is None or not background.is_running_here(backend_of(memory).lifecycle.loop):
            memory = self._elsewhere()
        loop = backend_of(memory).lifecycle.loop
        if background.is_running_here(loop):
            return work(memory, *arguments, **options)
        return background.visit(partial(work, memory, *arguments, **options), loop)

    def block(self, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
        memory = self._elsewhere()
        backend, job = backend_of(memory), partial(work, memory, *arguments, **options)
        if memory is not self._native:
            return background.block(job)
        return background.block(job, backend.lifecycle.loop, start_within=backend.timeout)

    def _elsewhere(self) -> logmem.Memory:
        """A handle whose loop runs in another thread."""
        if self._native is None:
            return cast(logmem.Memory, unwrapped(self._memory))
        backend = backend_of(self._native)
        backend.lifecycle.check_open()
        # Once one call has blocked the loop, others may come from threads that it waits for.
        if backend not in _stand_ins:
            if backend.lifecycle.loop.is_running() and not background.is_running_here(
                backend.lifecycle.loop
            ):
                return self._native
            _add_stand_in(backend)
        _stand_ins[backend].connect()
        return logmem.Memory(cast(Backend, _stand_ins[backend]), scope_of_handle(self._native))


def _add_stand_in(backend: Any) -> None:
    if isinstance(endpoint := getattr(backend, "endpoint", None), Endpoint):
        connection = Connection(endpoint)
    elif backend.options.consistency == "local":
        raise InvalidInput(
            "this call would block the event loop that its handle needs, and with "
            'consistency="local" a second handle could miss the first one\'s writes; use the '
            "async method, or pass a handle from logmem.sync.open"
        )
    else:
        path = backend.folder.path
        connection = Connection(replace(backend.options, path=path, create=False, progress=None))
    if _stand_ins.setdefault(backend, connection) is connection:
        backend.lifecycle.closes_first.append(partial(asyncio.to_thread, connection.shut))
