"""A back end that passes each call to an engine on the background loop.

Handles hold this and not the engine, so they work on when it is opened again after a fork.
"""

import atexit
import sys
import threading
from dataclasses import replace
from typing import Any

from logmem.api.opening import Opening
from logmem.api.scoped import backend_of
from logmem.client.connecting import Connecting
from logmem.client.endpoint import Endpoint
from logmem.engine.options import Options
from logmem.sync import background
from logmem_projections.errors import Unavailable
from logmem_projections.format.events import Scope
from logmem_projections.storage import system

_open: set["Connection"] = set()


class Connection:
    def __init__(self, options: Options | Endpoint) -> None:
        self._options = options
        self._engine: Any = None
        self._lock = threading.Lock()
        self._refusal: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def connect(self) -> None:
        """Call it before each use, from outside the loop."""

        async def opened() -> Any:
            if isinstance(self._options, Endpoint):
                return backend_of(await Connecting(self._options))
            return backend_of(await Opening(self._options, Scope("default")))

        if self in _open:
            return
        with self._lock:
            if self._refusal is not None:
                raise Unavailable(self._refusal)
            if self not in _open:
                self._engine = background.block(opened)
                if isinstance(self._options, Options):
                    self._options = replace(self._options, create=False, progress=None)
                _open.add(self)

    def shut(self) -> None:
        if not sys.is_finalizing():
            with self._lock:
                self._refusal = "this handle is closed; open the store again"
                self.disconnect()

    def disconnect(self) -> None:
        if self in _open:
            background.block(self._engine.close)
            self._let_go()

    def disown(self) -> None:
        background.inherited.append(self._engine)
        self._lock = threading.Lock()
        self._let_go()

    def _let_go(self) -> None:
        _open.discard(self)
        options = self._options
        if isinstance(options, Options) and options.path is None and options.address is None:
            self._refusal = self._refusal or (
                "a throwaway store does not outlive a fork or the program; give open a path"
            )


def _leave_inherited() -> None:
    for connection in list(_open):
        connection.disown()


@atexit.register
def _disconnect_all() -> None:
    """An exit handler that runs after this one opens its store again."""
    for connection in list(_open):
        connection.disconnect()


system.at_fork(after_in_child=_leave_inherited)
