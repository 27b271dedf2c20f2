"""Fitting other frameworks' names, which may be of any length, into logmem's."""

from hashlib import blake2b

# Leaves room for a digest under the limit of 1,024 bytes.
_KEPT_BYTES = 960


def digest(name: str) -> str:
    return blake2b(name.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def head(name: str) -> str:
    """What `fitted` keeps of `name`, and of every longer name that begins with it."""
    if len(name) <= _KEPT_BYTES // 4:
        return name
    return name.encode(errors="surrogatepass")[:_KEPT_BYTES].decode(errors="ignore")


def fitted(name: str) -> str:
    """`name` itself if it is short. No two names give the same result."""
    kept = head(name)
    return name if kept == name else kept + digest(name)
