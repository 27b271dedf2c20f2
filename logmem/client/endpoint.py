"""The checked arguments of `connect`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from logmem.engine.options import Options
from logmem_projections.errors import InvalidInput


@dataclass(frozen=True)
class Endpoint:
    urls: tuple[str, ...]
    token: str = field(repr=False)
    timeout: float = 10.0
    redactor: Callable[[str], str] | None = None

    def __post_init__(self) -> None:
        Options(None, timeout=self.timeout, redactor=self.redactor)
        if not isinstance(self.token, str) or not re.fullmatch(r"[!-~]{1,512}", self.token):
            raise InvalidInput("token must be what `logmem token create` printed; is it unset?")


def checked_url(url: object, what: str = "url") -> str:
    """Without its last slash. It is not quoted, since a wrong one may hold a password."""
    try:
        if isinstance(url, str) and re.fullmatch(r"https?://[^\s\x00-\x1f@?#]+", url):
            parts = urlsplit(url)
            if parts.hostname and parts.port != 0:
                return url.rstrip("/")
    except ValueError:
        pass
    raise InvalidInput(f"{what} must be like http://127.0.0.1:8420, with no password or query")
