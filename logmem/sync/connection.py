"""An engine on the background loop, which is opened again after a fork and closed at exit."""

import atexit
import os
import sys
import threading
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

from logmem.api.opening import Opening
from logmem.engine.engine import Engine
from logmem.engine.follower import Follower
from logmem.engine.options import Options
from logmem.sync import background
from logmem_projections.errors import Unavailable
from logmem_projections.format.events import Scope

_T = TypeVar("_T")

_open: set["Connection"] = set()


class Connection:
    def __init__(self, options: Options) -> None:
        self.current: Engine | None = None
        self._options = options
        self._lock = threading.Lock()
        self._refusal: str | None = None

    def engine(self) -> Engine:
        return self.current or self._connect()

    def close(self) -> None:
        if sys.is_finalizing():
            return
        with self._lock:
            self._refusal = "this handle is closed; open the store again"
            self._disconnect()

    def _connect(self) -> Engine:
        async def opened() -> Engine:
            return (await Opening(self._options, Scope("default")))._engine

        with self._lock:
            if self._refusal is not None:
                raise Unavailable(self._refusal)
            if self.current is None:
                self.current = background.block(opened)
                self._options = replace(self._options, create=False, progress=None)
                _open.add(self)
            return self.current

    def _disconnect(self) -> None:
        if self.current is not None:
            background.block(self.current.close)
            self._let_go()

    def _let_go(self) -> None:
        self.current = None
        _open.discard(self)
        if self._options.path is None and self._options.address is None:
            self._refusal = self._refusal or (
                "a throwaway store does not outlive a fork or the program; give open a path"
            )


def rebound(target: _T, engine: Engine) -> _T:
    """A copy of a handle, or of a layer on one, that uses `engine`."""
    if isinstance(target, Engine | Follower):
        found: Any = engine
        if isinstance(target, Follower):
            name = target.store.folder.name
            [found] = [each for each in engine.followers.values() if each.store.folder.name == name]
        return found  # type: ignore[no-any-return]
    if not type(target).__module__.startswith(("logmem.api.", "logmem.agents.")):
        return target
    twin = copy(target)
    for name, value in getattr(target, "__dict__", {}).items():
        vars(twin)[name] = rebound(value, engine)
    return twin


def _leave_inherited() -> None:
    for connection in list(_open):
        background.inherited.append(connection.current)
        connection._lock = threading.Lock()
        connection._let_go()


@atexit.register
def _disconnect_all() -> None:
    """An exit handler that runs after this one opens its store again."""
    for connection in list(_open):
        connection._disconnect()


os.register_at_fork(after_in_child=_leave_inherited)
