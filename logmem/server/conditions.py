"""`If-Match` on a memory or a fact: an action applies only to the version that its sender saw.

The tag is `"ID:REVISION"`, with the id percent-encoded. It also says that the id is in exactly the
request's scope, so it tells a memory from others below that scope that have the same id.
"""

from typing import Any
from urllib.parse import unquote

from logmem import Item, Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.client.errors import PreconditionFailed
from logmem_projections.query.lookups import GetExact


async def exactly(mem: Memory, id: str) -> Item | None:
    return (await backend_of(mem).read(GetExact(scope_of_handle(mem), [id]), "fresh")).get(id)


async def matched(mem: Memory, tag: bytes, given: dict[str, Any]) -> dict[str, Any]:
    """The call's arguments, if the tag names the memory as it stands, or the key's last version."""
    if "id" in given and "key" not in given:
        item = await exactly(mem, given["id"])
        given = given | {"id": item}
    else:
        now, versions = backend_of(mem).now(), await mem.versions(given["key"], consistency="fresh")
        begun = [each for each in versions if each.at <= now] or versions
        item = begun[-1] if begun else None
    wanted = unquote(tag.decode("latin-1").strip().strip('"'))
    if item is None or wanted not in ("*", f"{item.id}:{item.revision}"):
        raise PreconditionFailed("it has changed or gone since it was read; read it again")
    return given
