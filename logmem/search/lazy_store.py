"""A store that is opened, and created, only when it is first needed."""

import logging
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from logmem_projections.errors import Corrupt, Damaged, closed
from logmem_projections.rows.types import CORE
from logmem_projections.storage import registry
from logmem_projections.storage.database import Database, discard
from logmem_projections.storage.files import STORAGE_ERRORS, explained, store_name
from logmem_projections.storage.scans import Transaction

_T = TypeVar("_T")

logger = logging.getLogger("logmem.search")


class LazyStore:
    """Opening and writing block, so the event loop only reads, and only once it is open."""

    def __init__(self, folder: Path, timeout: float, *, durable: bool = False) -> None:
        self.folder = folder
        self.name = store_name(folder)
        self._timeout = timeout
        self._durable = durable
        self._database: Database | None = None
        self._opening = threading.Lock()
        self._closed = False

    @property
    def is_open(self) -> bool:
        return self._database is not None

    def open_if_present(self) -> bool:
        if not self.is_open and self.folder.exists():
            self._opened()
        return self.is_open

    def generation(self) -> Path:
        """Another one after each purge, replay or repair."""
        return self.read(lambda _: self._opened().live.path)

    def read(self, work: Callable[[Transaction], _T]) -> _T:
        try:
            with self._opened().read() as txn:
                return work(txn)
        except STORAGE_ERRORS as error:
            raise explained(error, self.folder) from None
        except Damaged as error:
            raise self._own(error) from None

    def write(self, work: Callable[[Transaction], _T], timeout: float | None = None) -> _T:
        try:
            return self._opened().write(work, timeout or self._timeout)
        except Damaged as error:
            raise self._own(error) from None

    def rewrite(self, kept: Callable[[Transaction], Iterable[tuple[bytes, bytes]]]) -> None:
        """Move the `kept` rows to a new file, and delete the old one with its freed pages.

        Writers do not wait. What they commit meanwhile is dropped, and made again when missed.
        """
        database = self._opened()
        draft = database.draft("purge")
        try:
            self.read(lambda txn: draft.fill(kept(txn)))
        except BaseException:
            discard(draft)
            raise
        database.switch(draft, lambda: None, self._timeout)
        database.remove_leftovers(self._timeout)

    def start_over(self) -> None:
        database = self._opened()
        database.start_over(database.live, self._timeout)

    def close(self) -> None:
        with self._opening:
            database, self._database, self._closed = self._database, None, True
        if database is not None:
            registry.detach(database, self._timeout)

    def _own(self, error: Damaged) -> Damaged:
        return error if error.store == CORE else Damaged(str(error), self.name)

    def _opened(self) -> Database:
        if (database := self._database) is not None:
            return database
        with self._opening:
            if self._closed:
                raise closed()
            if self._database is None:
                try:
                    self._database = self._attach()
                except Corrupt:
                    # Only the first to open a store checks it, so nobody else is using this one.
                    logger.warning("%s is damaged, and will be rebuilt", self.folder)
                    shutil.rmtree(self.folder, ignore_errors=True)
                    self._database = self._attach()
            return self._database

    def _attach(self) -> Database:
        return registry.attach(self.folder, durable=self._durable, timeout=self._timeout)
