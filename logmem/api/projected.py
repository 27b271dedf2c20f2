"""Reading a user's own projection."""

from typing import Any

from logmem.api.scoped import ScopedHandle, backend_of, scope_of_handle
from logmem.engine.options import Consistency
from logmem_projections.query.views import ViewItems, ViewValue


class Projected:
    """What a projection's fold has stored for one namespace."""

    def __init__(self, handle: ScopedHandle, name: str) -> None:
        self._handle = handle
        self._name = name

    async def get(
        self, key: str, default: Any = None, *, consistency: Consistency | None = None
    ) -> Any:
        read = ViewValue(scope_of_handle(self._handle), self._name, key)
        return dict(await backend_of(self._handle).read(read, consistency)).get(key, default)

    async def items(
        self, prefix: str = "", *, consistency: Consistency | None = None
    ) -> list[tuple[str, Any]]:
        read = ViewItems(scope_of_handle(self._handle), self._name, prefix)
        return await backend_of(self._handle).read(read, consistency)
