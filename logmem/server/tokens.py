"""Tokens, and the servers' shared secret. Both are reserved keys in a namespace of their own.

So every host agrees on them, and no scope, export, watch or `forget_all` reaches them. A token is
`lm_ID_SECRET`. Its key is named by the id, and holds only a hash of the whole.
"""

import asyncio
import re
import secrets
from datetime import datetime
from hashlib import sha256
from hmac import compare_digest, digest

import msgspec

from logmem.api import arguments
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.engine.backend import Backend, Write
from logmem_projections.errors import Conflict, InvalidInput
from logmem_projections.format.conversion import Verbatim, redacted
from logmem_projections.format.events import RESERVED, Unset
from logmem_projections.format.values import check_name
from logmem_projections.query import store_wide
from logmem_projections.query.store_wide import Grant as Grant
from logmem_projections.query.store_wide import Rights as Rights

SCOPE = store_wide.OWN
# The id of `logmem ui`'s visitor, who has the folder anyway and so may see how it stands.
LOCAL = "local"
LEASE_SECONDS = store_wide.LEASE_SECONDS

_TOKENS = store_wide.TOKENS
_SECRET = RESERVED + "secret"
_TOKEN = re.compile(r"lm_([0-9a-f]{12})_[0-9a-f]{48}")


class _Stored(Grant, frozen=True):
    hash: str


async def create(
    mem: Memory,
    *,
    rights: Rights = "write",
    ttl: arguments.Duration | None = None,
    not_after: datetime | None = None,
    name: str | None = None,
    derive_from: str | None = None,
) -> tuple[str, Grant]:
    """A token for the handle's scope. Nothing can give it again.

    A repeat of an idempotent request must give the same token, which the log must not be enough to
    work out. So there it is derived from the request's ids and a secret, `derive_from`.
    """
    if mem.namespace == RESERVED:
        raise InvalidInput("that namespace is logmem's own; choose another")
    backend = backend_of(mem)
    now, stamp = backend.clock.stamp()
    secret = (derive_from or secrets.token_hex()).encode()
    random = digest(secret, f"{stamp} {now.date()}".encode(), "sha256").hex()
    id = random[:12]
    token = f"lm_{id}_{random[12:60]}"
    name = None if name is None else check_name(name, "name")
    scope, expires = scope_of_handle(mem), arguments.expiry(now, ttl)
    if not_after and (expires is None or expires > not_after):
        expires, ttl = not_after, max((not_after - now).total_seconds(), 0.001)
    stored = _Stored(id, scope, rights, name, now, expires, _hash(token))
    value = redacted(msgspec.to_builtins(stored), Verbatim)
    await _keys(backend).set_named(_TOKENS + id, value, ttl=ttl)
    return token, msgspec.convert(value, Grant)


async def grant_of(backend: Backend, token: str) -> Grant | None:
    shaped = _TOKEN.fullmatch(token)
    stored = shaped and await _fetch(backend, shaped[1])
    return stored if stored and compare_digest(stored.hash, _hash(token)) else None


async def within(mem: Memory) -> list[Grant]:
    """The live tokens of the handle's scope and those below it, oldest first."""
    return await backend_of(mem).read(store_wide.Tokens(scope_of_handle(mem)), "fresh")


async def revoke(mem: Memory, id: str) -> bool:
    """Revoke a token by its id or its whole text. Returns whether the handle's scope had it."""
    backend, shaped = backend_of(mem), _TOKEN.fullmatch(id)
    stored = await _fetch(backend, shaped[1] if shaped else id[:64])
    if stored is None or not scope_of_handle(mem).covers(stored.scope):
        return False
    time, intent = backend.clock.stamp()
    event = Unset(2, time, SCOPE, _TOKENS + stored.id, None, intent=intent)
    await backend.write(Write([event], True, decides=True, certain=True))
    await asyncio.sleep(LEASE_SECONDS)
    return True


async def shared_secret(backend: Backend) -> bytes:
    """Return the secret that all servers of a log share. The first server to start makes it."""
    keys = _keys(backend)
    while (secret := await keys.fetch_named(_SECRET, consistency="fresh")) is None:
        if backend.frozen_at:
            return secrets.token_bytes(32)
        try:
            await keys.set_named(_SECRET, secrets.token_bytes(32), if_version=0)
        except Conflict:
            continue
    return bytes(secret)


async def _fetch(backend: Backend, id: str) -> _Stored | None:
    value = await _keys(backend).fetch_named(_TOKENS + id, consistency="fresh")
    stored = None if value is None else msgspec.convert(value, _Stored)
    # This goes by the real clock, since in a past store the time that keys expire by stands still.
    has_expired = stored and stored.expires and stored.expires <= backend.clock.now()
    return None if has_expired else stored


def _keys(backend: Backend) -> Memory:
    return Memory(backend, SCOPE)


def _hash(token: str) -> str:
    """A token is long and random, so a slow hash would add nothing."""
    return sha256(token.encode()).hexdigest()
