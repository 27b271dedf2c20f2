"""A derived store that is opened, and created, only when it is first needed."""

from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Protocol, TypeVar

from logmem_projections.errors import Corrupt, Damaged
from logmem_projections.storage import registry
from logmem_projections.storage.database import Database, discard
from logmem_projections.storage.files import STORAGE_ERRORS, explained
from logmem_projections.storage.locks import Busy
from logmem_projections.storage.scans import Transaction

_T = TypeVar("_T")


class OffLoop(Protocol):
    """Runs a job on the search thread."""

    def __call__(self, job: Callable[[], _T], /) -> Awaitable[_T]: ...


class LazyStore:
    """Only the search thread opens, writes and closes it. Any thread may read once it is open."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self.folder = folder
        self._timeout = timeout
        self._store: Database | None = None

    @property
    def is_open(self) -> bool:
        return self._store is not None

    def open_if_present(self) -> bool:
        if self.folder.exists():
            self._opened()
        return self.is_open

    def read(self, work: Callable[[Transaction], _T]) -> _T:
        try:
            with self._opened().read() as txn:
                return work(txn)
        except STORAGE_ERRORS as error:
            raise explained(error, self.folder) from None

    def write(self, work: Callable[[Transaction], _T]) -> _T:
        """Waits for as long as whoever holds the lock keeps committing."""
        while True:
            last = self.read(lambda txn: txn.id())
            try:
                return self._opened().write(work, self._timeout)
            except Busy:
                if self.read(lambda txn: txn.id()) == last:
                    raise

    def rewrite(self, kept: Callable[[Transaction], Iterable[tuple[bytes, bytes]]]) -> None:
        """Move the `kept` rows to a new file, and delete the old one with its freed pages.

        Writers do not wait. What they commit meanwhile is dropped, and made again when missed.
        """
        store = self._opened()
        draft = store.draft("purge")
        try:
            self.read(lambda txn: draft.fill(kept(txn)))
        except BaseException:
            discard(draft)
            raise
        store.switch(draft, lambda: None, self._timeout)
        store.remove_leftovers(self._timeout)

    def is_named_in(self, error: Corrupt) -> bool:
        named = isinstance(error, Damaged) and error.store == self.folder.name
        return self.is_open and named

    def start_over(self) -> None:
        store = self._opened()
        store.start_over(store.live, self._timeout)

    def close(self) -> None:
        if (store := self._store) is not None:
            self._store = None
            registry.detach(store, self._timeout)

    def _opened(self) -> Database:
        if self._store is None:
            self._store = registry.attach(self.folder, durable=False, timeout=self._timeout)
        return self._store
