"""Ids that come out the same on every run, so that importing a file twice stores it once."""

import sqlite3
from hashlib import blake2b

import msgspec

from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import Scope

_canonical = msgspec.json.Encoder(order="sorted").encode


def fingerprint(*parts: object) -> bytes:
    return blake2b(_canonical(parts), digest_size=16).digest()


class Identities:
    """What one file has used so far, in a temporary database so that memory stays bounded."""

    def __init__(self) -> None:
        self._seen = sqlite3.connect("")
        self._seen.execute(
            "create table seen (key blob primary key, number integer, value blob) without rowid"
        )

    def close(self) -> None:
        self._seen.close()

    def derive(self, scope: Scope, row: bytes) -> str:
        """An id from the row and how often it came before, so other rows may be added or moved."""
        key = fingerprint("row", scope, row)
        before, _ = self._get(key)
        self._put(key, before + 1, b"")
        return "row-" + fingerprint(key, before).hex()

    def derive_in_turn(self, scope: Scope, row: bytes) -> str:
        """An id from a message and all before it: "ok" in two transcripts is two messages."""
        key = fingerprint("turn", scope)
        chain = fingerprint(self._get(key)[1], row)
        self._put(key, 0, chain)
        return "row-" + fingerprint(key, chain).hex()

    def claim(self, what: str, scope: Scope, name: str, row: bytes, line: int) -> bool:
        """Whether the name is new. The log would drop a second, different row without a word."""
        key = fingerprint(what, scope, name)
        first_line, first_row = self._get(key)
        if not first_line:
            self._put(key, line, row)
        elif first_row != row:
            raise InvalidInput(
                f"line {first_line} has the {what} {name!r:.60} too, in the same scope; make it "
                "unique" + (", or keep the column as metadata with --map id=" * (what == "id"))
            )
        return not first_line

    def _get(self, key: bytes) -> tuple[int, bytes]:
        found = self._seen.execute("select number, value from seen where key = ?", [key])
        return found.fetchone() or (0, b"")

    def _put(self, key: bytes, number: int, value: bytes) -> None:
        self._seen.execute("replace into seen values (?, ?, ?)", [key, number, value])
