"""The blocking handle, and what it hands out. `scripts/sync-api` keeps each class complete."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, Self, cast

import logmem
from logmem import agents
from logmem.api import memory
from logmem.api.arguments import Duration
from logmem.api.opening import Opening
from logmem.api.scoped import ScopedHandle, scope_of_handle
from logmem.client.connecting import Connecting
from logmem.engine.backend import Backend
from logmem.runtime.callbacks import call_hook
from logmem.sync.connection import Connection
from logmem.sync.wrappers import (
    Blocking,
    Returns,
    constructor,
    method,
    plain,
    stream,
    wait,
)
from logmem_projections.format.edits import Path
from logmem_projections.format.events import Scope

_P = ParamSpec("_P")


class Projected(Blocking, of=memory.Projected):
    """What `Memory.projection` returns."""

    get = method(memory.Projected.get)
    items = method(memory.Projected.items)


class Session(Blocking, of=agents.Session):
    memory: "Memory"
    id: str
    user: str | None
    agent: str | None

    @constructor(agents.Session)
    def __init__(self) -> None: ...

    add_message = method(agents.Session.add_message)
    add_messages = method(agents.Session.add_messages)
    clear = method(agents.Session.clear)
    count = method(agents.Session.count)
    delete = method(agents.Session.delete)
    exists = method(agents.Session.exists)
    messages = method(agents.Session.messages)
    replace = method(agents.Session.replace)
    window = method(agents.Session.window)


class Sessions(Blocking, of=agents.Sessions):
    @constructor(agents.Sessions)
    def __init__(self) -> None: ...

    session = Returns[Session].of(agents.Sessions.session)
    create = Returns[Session].of(agents.Sessions.create)
    get = Returns[Session].of(agents.Sessions.get)
    find = Returns[list[Session]].of(agents.Sessions.find)
    latest = Returns[Session | None].of(agents.Sessions.latest)
    sweep = method(agents.Sessions.sweep)


class Memory(Blocking, ScopedHandle, of=logmem.Memory):
    def __init__(self, backend: Backend, scope: Scope) -> None:
        ScopedHandle.__init__(self, backend, scope)
        self._connection, self._target = cast(Connection, backend), logmem.Memory(backend, scope)

    @classmethod
    def around(cls, target: Any, connection: Connection) -> Self:
        return cls(cast(Backend, connection), scope_of_handle(target))

    def update_at(
        self,
        key: str,
        path: Path,
        function: Callable[[Any], Any],
        *,
        default: Any = None,
        ttl: Duration | None = None,
    ) -> Any:
        """A plain `function` gets a thread of its own, so it may be slow or use the store."""
        threaded = partial(call_hook, function) if callable(function) else function
        return wait(logmem.Memory.update_at, self, key, path, threaded, default=default, ttl=ttl)

    def close(self) -> None:
        """Finish the writes under way, and close the store for this handle and all its scopes."""
        self._connection.shut()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    projection = Returns[Projected].of(logmem.Memory.projection)
    session = Returns[Session].of(logmem.Memory.session)
    create_session = Returns[Session].of(logmem.Memory.create_session)
    get_session = Returns[Session].of(logmem.Memory.get_session)
    list_sessions = Returns[list[Session]].of(logmem.Memory.list_sessions)
    latest_session = Returns[Session | None].of(logmem.Memory.latest_session)
    append_at = method(logmem.Memory.append_at)
    count = method(logmem.Memory.count)
    fetch_at = method(logmem.Memory.fetch_at)
    fetch_entry = method(logmem.Memory.fetch_entry)
    fetch_named = method(logmem.Memory.fetch_named)
    find_named = method(logmem.Memory.find_named)
    forget = method(logmem.Memory.forget)
    forget_all = method(logmem.Memory.forget_all)
    forget_fact = method(logmem.Memory.forget_fact)
    forget_named = method(logmem.Memory.forget_named)
    forget_where = method(logmem.Memory.forget_where)
    get = method(logmem.Memory.get)
    history = method(logmem.Memory.history)
    improve = method(logmem.Memory.improve)
    increment = method(logmem.Memory.increment)
    list_feedback = method(logmem.Memory.list_feedback)
    list_named = method(logmem.Memory.list_named)
    list_receipts = method(logmem.Memory.list_receipts)
    list_scopes = method(logmem.Memory.list_scopes)
    recall = method(logmem.Memory.recall)
    receipt = method(logmem.Memory.receipt)
    remember = method(logmem.Memory.remember)
    remember_many = method(logmem.Memory.remember_many)
    retention = method(logmem.Memory.retention)
    retire = method(logmem.Memory.retire)
    revise = method(logmem.Memory.revise)
    set_at = method(logmem.Memory.set_at)
    set_named = method(logmem.Memory.set_named)
    set_retention = method(logmem.Memory.set_retention)
    stats = plain(logmem.Memory.stats)
    update_named = method(logmem.Memory.update_named)
    usage = method(logmem.Memory.usage)
    versions = method(logmem.Memory.versions)
    watch = stream(logmem.Memory.watch)
    withdraw_feedback = method(logmem.Memory.withdraw_feedback)


def _blocking(describe: Callable[_P, Opening | Connecting]) -> Callable[_P, Memory]:
    @wraps(describe, assigned=("__doc__",))
    def open(*place: _P.args, **options: _P.kwargs) -> Memory:
        asked = describe(*place, **options)
        connection = Connection(asked.options if isinstance(asked, Opening) else asked.endpoint)
        connection.connect()
        scope = asked.scope if isinstance(asked, Opening) else connection.scope
        return Memory(cast(Backend, connection), scope)

    return open


open = _blocking(logmem.open)
connect = _blocking(logmem.connect)
