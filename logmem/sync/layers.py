"""The blocking classes of `logmem.agents`. `scripts/sync-api` keeps each one complete."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from logmem import agents
from logmem.api.sessions.messages import Message
from logmem.sync.memory import Memory, Session
from logmem.sync.wrappers import Blocking, constructor, method, plain, stream, wait

_Document = TypeVar("_Document")


class Tasks(Blocking, of=agents.Tasks):
    @constructor(agents.Tasks)
    def __init__(self) -> None: ...


class KeyValueStore(Blocking, of=agents.KeyValueStore):
    @constructor(agents.KeyValueStore)
    def __init__(self) -> None: ...


class StateStore(Blocking, of=agents.StateStore):
    @constructor(agents.StateStore)
    def __init__(self) -> None: ...


class PromptContext(Blocking, of=agents.PromptContext):
    @constructor(agents.PromptContext)
    def __init__(self) -> None: ...

    def messages(
        self, input: Message | str | None = None, *, session: Session | str | None = None
    ) -> list[Message]:
        return cast(list[Message], wait(agents.PromptContext.messages, self, input, session=session))

    def text(
        self, input: Message | str | None = None, *, session: Session | str | None = None
    ) -> str:
        return cast(str, wait(agents.PromptContext.text, self, input, session=session))


class DocumentStore(Blocking, Generic[_Document], of=agents.DocumentStore):
    def __init__(self, mem: Memory, schema: type[_Document], name: str | None = None) -> None:
        super().__init__(mem, schema, name)

    def get(self, id: str) -> _Document | None:
        return cast(_Document | None, wait(agents.DocumentStore.get, self, id))

    def find(
        self, where: dict[str, Any] | None = None, *, limit: int | None = None
    ) -> dict[str, _Document]:
        return cast(dict[str, _Document], wait(agents.DocumentStore.find, self, where, limit=limit))
