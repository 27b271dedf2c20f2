"""`logmem ui`: a server for one visitor, which writes no token to the log.

Its link may be left in a terminal or a browser's history. So the link holds a code that works once,
and the page swaps that for a token which ends with this process.
"""

import asyncio
import secrets
import signal
from collections.abc import Callable
from hmac import compare_digest

from logmem import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.daemon.service import until_one_ends
from logmem.server.front import Server, cipher_of
from logmem.server.tokens import LOCAL, Grant, Rights


async def inspect(mem: Memory, port: int, rights: Rights, announce: Callable[[str], None]) -> None:
    """Serve the inspector until SIGINT or SIGTERM."""
    store, stopping = backend_of(mem), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    token, unused = secrets.token_urlsafe(32), [secrets.token_urlsafe(32)]
    rights = "read" if store.frozen_at else rights
    # The visitor may not create tokens, so no access outlives this process.
    grant = Grant(LOCAL, scope_of_handle(mem), rights, "logmem ui", store.clock.now(), None)

    def redeem(code: str) -> str | None:
        is_right = unused and compare_digest(code.encode(), unused[0].encode())
        return token if is_right and unused.pop() else None

    async def grant_of(given: str) -> Grant | None:
        return grant if compare_digest(given.encode(), token.encode()) else None

    async def invite() -> None:
        await server.is_serving.wait()
        announce(f"http://{address}/ui#code={unused[0]}")
        await stopping.wait()

    server = Server(("127.0.0.1", port))
    async with server.listening_with({}, redeem) as address:
        cipher = await cipher_of(store, secrets.token_bytes(32))
        await until_one_ends(server.serve(mem, cipher, grant_of), invite())
