"""A derived store that is opened, and created, only when it is first needed."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from logmem_projections.errors import Corrupt
from logmem_projections.scans import Transaction
from logmem_projections.storage import registry
from logmem_projections.storage.files import STORAGE_ERRORS, explained
from logmem_projections.storage.locks import Busy
from logmem_projections.storage.store import Store

_T = TypeVar("_T")


class LazyStore:
    """Only the search thread opens, writes and closes it. Any thread may read once it is open."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self.folder = folder
        self._timeout = timeout
        self._store: Store | None = None

    @property
    def is_open(self) -> bool:
        return self._store is not None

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

    def start_over(self, error: Corrupt) -> bool:
        """Empty the store if `error` is about it."""
        if self._store is None or str(self.folder) not in str(error):
            return False
        self._store.start_over(self._store.live, self._timeout)
        return True

    def close(self) -> None:
        if (store := self._store) is not None:
            self._store = None
            registry.detach(store, self._timeout)

    def _opened(self) -> Store:
        if self._store is None:
            self._store = registry.attach(self.folder, durable=False, timeout=self._timeout)
        return self._store
