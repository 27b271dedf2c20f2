"""Facts' keys as models spell them. A second spelling must not become a second, rival fact."""

from datetime import datetime

from logmem import Item, Memory, NotFound
from logmem.agents.consolidation.decisions import same_key
from logmem.api.scoped import scope_of_handle
from logmem_projections.rows.types import scope_of

# Only the newest facts are compared, so that a write costs the same in a scope of any size.
_MOST_KEYS = 1000
_MOST_SIMILAR = 5


async def resolved(mem: Memory, key: str) -> tuple[str, list[str]]:
    """The spelling that this key is stored under, or if it is new, the keys that resemble it."""
    known = [str(item.key) for item in await _own_facts(mem)]
    key = key if key in known else key.strip()
    wanted = same_key(key)
    if same := [each for each in known if same_key(each.strip()) == wanted]:
        return key if key in same else same[0], []
    words = _words(wanted)
    near = [each for each in known if words <= (theirs := _words(each)) or theirs <= words]
    return key, near[:_MOST_SIMILAR]


async def existing(mem: Memory, key: str) -> str:
    stored, near = await resolved(mem, key)
    if not await mem.versions(stored):
        remedy = f"did you mean {near[0]!r:.80}?" if near else "recall shows the keys"
        raise NotFound(f"no fact of yours has the key {key!r:.80}; {remedy}")
    return stored


async def changes_since(mem: Memory, since: datetime) -> list[Item]:
    """The versions that began or ended since then, of the facts that held then or hold now."""
    then, now = await _own_facts(mem, since), await _own_facts(mem)
    changed = {str(item.key) for item in (*then, *now) if changed_at(item) >= since}
    versions = [item for key in changed for item in await mem.versions(key)]
    found = [item for item in versions if changed_at(item) >= since]
    return sorted(found, key=lambda item: (changed_at(item), item.at), reverse=True)


def changed_at(version: Item) -> datetime:
    return version.valid_until or version.at


async def _own_facts(mem: Memory, as_of: datetime | None = None) -> list[Item]:
    found = await mem.recall(keyed=True, as_of=as_of, limit=_MOST_KEYS)
    return [item for item in found if scope_of(item) == scope_of_handle(mem)]


def _words(key: str) -> set[str]:
    return {word.removesuffix("s") for word in same_key(key.strip()).split("_")}
