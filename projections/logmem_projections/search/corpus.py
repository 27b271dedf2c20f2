"""A corpus is the rows that one index covers, and the only source of its term statistics."""

from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from hashlib import blake2b
from itertools import product
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from logmem_projections.fold import index_feed, memories
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Scope
from logmem_projections.rows import keys
from logmem_projections.rows.keys import ABSENT, DIGEST_BYTES, HASHED, OFFSET
from logmem_projections.rows.types import pack, unpack_item
from logmem_projections.search import fields
from logmem_projections.search.index import NEVER, Document, name_code
from logmem_projections.search.passages import passages_of
from logmem_projections.search.text import EXPERIENCE_KIND, role_in, searched_text
from logmem_projections.storage.scans import Transaction, streams

FEEDBACK_UNIT = 1_000_000
_MAX_FEEDBACK = 1e9
_OFFSET_BITS = 52


class Stream(NamedTuple):
    """The rows under a prefix. Those of an `indirect` one hold the keys of the corpus's rows."""

    prefix: bytes
    indirect: bool = False


class Corpus(Struct, frozen=True):
    scope: Scope
    languages: tuple[str, ...]
    # Whether a row's own vectors may stand for those that the handle's embedder would make.
    written_by_the_embedder: ClassVar[bool] = False

    def identity(self) -> bytes:
        """Differs between any two corpora whose indexes could differ."""
        raise NotImplementedError

    def streams(self, core: Transaction) -> list[Stream]:
        raise NotImplementedError

    def changed(self, core: Transaction, seen: Cursors, cursors: Cursors) -> set[bytes] | None:
        """The keys of its rows that were touched since `seen`, or None if that is not known."""
        raise NotImplementedError

    def document(self, key: bytes, row: bytes) -> Document | None:
        raise NotImplementedError

    def passages(self, row: bytes) -> list[str]:
        """What an embedder is given for a row."""
        raise NotImplementedError

    def own_vectors(self, core: Transaction, key: bytes) -> list[Any]:
        """The vectors that were written with a row."""
        raise NotImplementedError


class Memories(Corpus, frozen=True):
    """All that `scope` covers, and what was written at exactly one of the `shared` scopes.

    The values of the `metadata` fields are searched as if they were part of the text.
    """

    shared: tuple[Scope, ...] = ()
    metadata: tuple[str, ...] = ()

    def identity(self) -> bytes:
        return pack(self)

    def streams(self, core: Transaction) -> list[Stream]:
        names = keys.tokens(self.scope)
        if self.scope.is_whole_namespace():
            found = [Stream(keys.MEMORIES + names.namespace)]
        elif self.scope.conversation is not None:
            found = [Stream(prefix) for prefix in memories.streams_in(core, self.scope, None)]
        else:
            # The indexes leave out superseded versions, whose words still lead to the current ones.
            keyed = streams(core.cursor(), keys.VERSIONS + names.namespace, names.wanted())
            listed = memories.streams_in(core, self.scope, None)
            found = [Stream(prefix, True) for prefix in (*listed, *keyed)]
        others = [scope for scope in self.shared if not self.scope.covers(scope)]
        return found + [Stream(_exact_prefix(scope)) for scope in others]

    def changed(self, core: Transaction, seen: Cursors, cursors: Cursors) -> set[bytes] | None:
        names = keys.tokens(self.scope)
        user, agent, conversation = names.wanted()
        holding = user or conversation or agent or names.namespace
        touched = index_feed.between(core, seen, cursors, holding, user=self.scope.user)
        if touched is None:
            return None
        changed = {key for key in touched if _covers(names[:4], _owner(key))}
        for prefix in map(_exact_prefix, self.shared):
            if (touched := index_feed.between(core, seen, cursors, prefix)) is None:
                return None
            changed.update([key for key in touched if key.startswith(prefix)])
        return changed

    def document(self, key: bytes, row: bytes) -> Document:
        item = unpack_item(row)
        text = searched_text(item.content)
        for path in self.metadata:
            text += "\n" + searched_text([_field(item.metadata, path)])
        # An experience tells of one task, and owes nothing to whatever was stored next to it.
        is_turn = item.conversation is not None and item.kind != EXPERIENCE_KIND
        columns = (
            fingerprint(row),
            keys.micros(item.at),
            expiry(item.expires),
            item.partition << _OFFSET_BITS | item.offset,
            _code(item.namespace, item.user, item.conversation) if is_turn else 0,
            name_code(item.kind),
            round(max(-_MAX_FEEDBACK, min(item.feedback, _MAX_FEEDBACK)) * FEEDBACK_UNIT),
        )
        terms = tuple(fields.held_terms(item.metadata)) if item.metadata else ()
        names = item.namespace, item.user, item.agent, item.conversation, item.key
        fact = 0 if item.key is None else _code(*names)
        return Document(key, text, terms, columns, fact, bool(item.sources), role_in(item.content))

    def passages(self, row: bytes) -> list[str]:
        return passages_of(searched_text(unpack_item(row).content))

    def own_vectors(self, core: Transaction, key: bytes) -> list[Any]:
        vector = memories.vector_at(core, key)
        return [vector] if vector else []


def fingerprint(row: bytes) -> int:
    """Changes whenever the row does."""
    return int.from_bytes(blake2b(row, digest_size=8).digest(), signed=True)


def expiry(expires: datetime | None) -> int:
    return NEVER if expires is None else keys.micros(expires)


def scopes_holding(changed: Iterable[bytes]) -> set[tuple[bytes, ...]]:
    """The tokens of every scope that covers one of these MEMORIES keys."""
    owners = map(_owner, {key[: -OFFSET.size] for key in changed})
    return {
        wider
        for namespace, *names in owners
        for wider in product([namespace], *[{ABSENT, name} for name in names])
    }


def _exact_prefix(scope: Scope) -> bytes:
    names = keys.tokens(scope)
    return keys.MEMORIES + names.namespace + names.conversation + names.user + names.agent


def _covers(wanted: tuple[bytes, ...], owner: tuple[bytes, ...]) -> bool:
    return all(name in (ABSENT, held) for name, held in zip(wanted, owner, strict=True))


def _owner(key: bytes) -> tuple[bytes, ...]:
    names = []
    start = len(keys.MEMORIES)
    for _ in range(4):
        end = start + 1 + (DIGEST_BYTES if key[start] == HASHED else key[start])
        names.append(key[start:end])
        start = end
    namespace, conversation, user, agent = names
    return namespace, user, agent, conversation


@lru_cache(maxsize=1024)
def _code(*names: str | None) -> int:
    return fingerprint(b"".join(map(keys.token, names))) | 1


def _field(metadata: Any, path: str) -> Any:
    """A name with dots is that field if there is one, and otherwise a path."""
    if path in metadata:
        return metadata[path]
    for name in path.split("."):
        metadata = metadata.get(name) if isinstance(metadata, dict) else None
    return metadata
