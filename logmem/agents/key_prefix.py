"""A layer's share of one scope's named keys: those under a prefix."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from logmem.api import calls
from logmem.api.memory import Memory
from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import MAX_NAME_BYTES, check_name
from logmem_projections.rows.types import Entry


class KeyPrefix:
    def __init__(self, mem: Memory, prefix: str) -> None:
        self.mem = calls.checked_memory(mem)
        self.prefix = prefix

    def within(self, name: str, what: str) -> "KeyPrefix":
        """The name is escaped, so that the store `a` never holds the keys of `a/b`."""
        escaped = check_name(name, what).replace("%", "%25").replace("/", "%2F")
        return KeyPrefix(self.mem, self._fitting(escaped + "/", what))

    def key(self, name: str, what: str) -> str:
        return self._fitting(check_name(name, what), what)

    def name_of(self, entry: Entry) -> str:
        return entry.key.removeprefix(self.prefix)

    async def pages(
        self, prefix: str = "", where: dict[str, Any] | None = None
    ) -> AsyncIterator[list[Entry]]:
        start, after = self.prefix if prefix == "" else self.key(prefix, "prefix"), None
        read = self.mem.list_named if where is None else partial(self.mem.find_named, where)
        while True:
            page = await read(prefix=start, limit=calls.PAGE, after=after)
            yield page
            if len(page) < calls.PAGE:
                return
            after = page[-1].key

    async def names(self, prefix: str = "") -> list[str]:
        return [self.name_of(entry) async for page in self.pages(prefix) for entry in page]

    async def clear(self) -> int:
        keys = [self.prefix + name for name in await self.names()]
        return await calls.for_each(self.mem.forget_named, keys)

    def _fitting(self, tail: str, what: str) -> str:
        key = self.prefix + tail
        if (excess := len(key.encode()) - MAX_NAME_BYTES) > 0:
            raise InvalidInput(
                f"{what} is {excess:,} bytes too long: with the store's own prefix, a key holds "
                f"{MAX_NAME_BYTES:,}; use a shorter one"
            )
        return key
