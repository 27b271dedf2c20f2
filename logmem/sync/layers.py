"""The blocking classes of `logmem.agents`. `scripts/sync-api` keeps each one complete."""

from typing import Any, Generic, TypeVar, cast

from logmem import agents
from logmem.api.sessions.messages import Message
from logmem.sync.memory import Memory, Session
from logmem.sync.wrappers import (
    Blocking,
    constructor,
    method,
    plain,
    stream,
    wait,
)

_Document = TypeVar("_Document")


class Tasks(Blocking, of=agents.Tasks):
    @constructor(agents.Tasks)
    def __init__(self) -> None: ...

    claim = method(agents.Tasks.claim)
    complete = method(agents.Tasks.complete)
    create = method(agents.Tasks.create)
    delete = method(agents.Tasks.delete)
    distil = method(agents.Tasks.distil)
    fail = method(agents.Tasks.fail)
    find = method(agents.Tasks.find)
    get = method(agents.Tasks.get)
    release = method(agents.Tasks.release)
    renew = method(agents.Tasks.renew)
    reopen = method(agents.Tasks.reopen)
    similar = method(agents.Tasks.similar)
    watch = stream(agents.Tasks.watch)


class Consolidator(Blocking, of=agents.Consolidator):
    @constructor(agents.Consolidator)
    def __init__(self) -> None: ...

    run = method(agents.Consolidator.run)


class KeyValueStore(Blocking, of=agents.KeyValueStore):
    @constructor(agents.KeyValueStore)
    def __init__(self) -> None: ...

    clear = method(agents.KeyValueStore.clear)
    count = method(agents.KeyValueStore.count)
    delete = method(agents.KeyValueStore.delete)
    get = method(agents.KeyValueStore.get)
    items = method(agents.KeyValueStore.items)
    keys = method(agents.KeyValueStore.keys)
    named_key = plain(agents.KeyValueStore.named_key)
    put = method(agents.KeyValueStore.put)


class StateStore(Blocking, of=agents.StateStore):
    @constructor(agents.StateStore)
    def __init__(self) -> None: ...

    clear = method(agents.StateStore.clear)
    count = method(agents.StateStore.count)
    delete = method(agents.StateStore.delete)
    load = method(agents.StateStore.load)
    save = method(agents.StateStore.save)
    sessions = method(agents.StateStore.sessions)


class PromptContext(Blocking, of=agents.PromptContext):
    @constructor(agents.PromptContext)
    def __init__(self) -> None: ...

    def messages(
        self,
        input: Message | str | None = None,
        *,
        session: Session | str | None = None,
        receipt: str | None = None,
    ) -> list[Message]:
        built = wait(agents.PromptContext.messages, self, input, session=session, receipt=receipt)
        return cast(list[Message], built)

    def text(
        self,
        input: Message | str | None = None,
        *,
        session: Session | str | None = None,
        receipt: str | None = None,
    ) -> str:
        built = wait(agents.PromptContext.text, self, input, session=session, receipt=receipt)
        return cast(str, built)

    memories = method(agents.PromptContext.memories)
    profile = method(agents.PromptContext.profile)


class DocumentStore(Blocking, Generic[_Document], of=agents.DocumentStore):
    def __init__(self, mem: Memory, schema: type[_Document], name: str | None = None) -> None:
        super().__init__(mem, schema, name)

    def get(self, id: str) -> _Document | None:
        return cast(_Document | None, wait(agents.DocumentStore.get, self, id))

    def find(
        self, where: dict[str, Any] | None = None, *, limit: int | None = None
    ) -> dict[str, _Document]:
        return cast(dict[str, _Document], wait(agents.DocumentStore.find, self, where, limit=limit))

    clear = method(agents.DocumentStore.clear)
    count = method(agents.DocumentStore.count)
    delete = method(agents.DocumentStore.delete)
    get_field = method(agents.DocumentStore.get_field)
    get_fields = method(agents.DocumentStore.get_fields)
    put = method(agents.DocumentStore.put)
    put_field = method(agents.DocumentStore.put_field)
    put_fields = method(agents.DocumentStore.put_fields)
