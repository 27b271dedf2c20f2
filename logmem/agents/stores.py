"""Values by key, and agents' state by agent and session. Both belong to one exact scope."""

from datetime import timedelta
from typing import Any

from logmem.agents.key_prefix import KeyPrefix
from logmem.api import arguments
from logmem.api.arguments import NOT_GIVEN, Duration
from logmem.api.memory import Memory
from logmem_projections.rows.types import Entry


class KeyValueStore:
    """JSON values or bytes, apart from every store of another `name`. A `ttl` of 0 means none."""

    def __init__(self, mem: Memory, name: str = "default", *, ttl: Duration | None = None) -> None:
        self._keys = KeyPrefix(mem, "kv/").within(name, "name")
        self._mem = mem
        self._ttl = _lifetime(ttl)

    def named_key(self, key: str) -> str:
        """Where the value lies, for `increment`, `history` and the other calls on named keys."""
        return self._keys.key(key, "key")

    async def put(self, key: str, value: Any, *, ttl: Duration | None = NOT_GIVEN) -> Entry:
        ttl = self._ttl if ttl is NOT_GIVEN else _lifetime(ttl)
        return await self._mem.set_named(self.named_key(key), value, ttl=ttl)

    async def get(self, key: str, default: Any = None) -> Any:
        return await self._mem.fetch_named(self.named_key(key), default)

    async def delete(self, key: str) -> bool:
        return await self._mem.forget_named(self.named_key(key))

    async def keys(self, prefix: str = "") -> list[str]:
        return await self._keys.names(prefix)

    async def items(
        self, prefix: str = "", *, where: dict[str, Any] | None = None
    ) -> list[tuple[str, Any]]:
        pages = self._keys.pages(prefix, where)
        return [(self._keys.name_of(entry), entry.value) async for page in pages for entry in page]

    async def count(self) -> int:
        return len(await self._keys.names())

    async def clear(self) -> int:
        """Returns how many went."""
        return await self._keys.clear()


class StateStore:
    """One value for each agent and session. It lasts `ttl` from its last save; 0 means for good."""

    def __init__(self, mem: Memory, *, ttl: Duration | None = None) -> None:
        self._keys = KeyPrefix(mem, "state/")
        self._mem = mem
        self._ttl = _lifetime(ttl)

    async def save(
        self, agent: str, session: str, state: Any, *, ttl: Duration | None = NOT_GIVEN
    ) -> Entry:
        ttl = self._ttl if ttl is NOT_GIVEN else _lifetime(ttl)
        return await self._mem.set_named(self._key(agent, session), state, ttl=ttl)

    async def load(self, agent: str, session: str, default: Any = None) -> Any:
        return await self._mem.fetch_named(self._key(agent, session), default)

    async def delete(self, agent: str, session: str) -> bool:
        return await self._mem.forget_named(self._key(agent, session))

    async def sessions(self, agent: str) -> list[str]:
        return await self._keys.within(agent, "agent").names()

    async def count(self, agent: str = NOT_GIVEN) -> int:
        return len(await self._keys_of(agent).names())

    async def clear(self, agent: str = NOT_GIVEN) -> int:
        """One agent's state, or all. Returns how many went."""
        return await self._keys_of(agent).clear()

    def _keys_of(self, agent: str) -> KeyPrefix:
        """None is refused, so that an unset variable never clears every agent's."""
        return self._keys if agent is NOT_GIVEN else self._keys.within(agent, "agent")

    def _key(self, agent: str, session: str) -> str:
        return self._keys.within(agent, "agent").key(session, "session")


def _lifetime(ttl: Duration | None) -> timedelta | None:
    return None if ttl in (None, 0, timedelta(0)) else arguments.duration(ttl, "ttl")
