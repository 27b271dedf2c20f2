"""`logmem.connect`."""

from collections.abc import Callable, Sequence

from logmem.api.memory import Memory
from logmem.api.opening import Awaited
from logmem.client.endpoint import Endpoint, checked_url
from logmem.runtime.extras import require


class Connecting(Awaited):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self.endpoint = endpoint

    async def _open(self) -> Memory:
        require("aiohttp", "client")
        from logmem.client.remote import Remote

        remote = await Remote.connect(self.endpoint)
        return Memory(remote, remote.scope)


def connect(
    url: str | Sequence[str],
    *,
    token: str,
    timeout: float = 10.0,
    redactor: Callable[[str], str] | None = None,
) -> Connecting:
    """A handle on the token's scope of the store that `logmem serve` runs at `url`.

    Given several URLs of one store, it goes to the next when one fails. docs/server.md has more.
    """
    urls = url if isinstance(url, list | tuple) and url else [url]
    token = token.strip() if isinstance(token, str) else token
    return Connecting(Endpoint(tuple(map(checked_url, urls)), token, timeout, redactor))
