"""The folder that a handle opens: `log/` if the log is embedded, and `projection/`.

Everything here blocks, and runs on one worker thread.
"""

import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

from logmem_projections.errors import InvalidInput
from logmem_projections.rows.types import CORE
from logmem_projections.storage import registry, system
from logmem_projections.storage.database import GATE_FILE, Database
from logmem_projections.storage.files import explained
from logmem_projections.storage.locks import FileLock

CORE_NAME = re.compile(rf"{CORE}(\.[0-9]+)?")
# Hosts do not see each other's changes to a mapped file on these, which corrupts LMDB.
NETWORKED = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "ceph", "lustre"}
_LEFT_BY_SYSTEMS = {"lost+found", ".DS_Store", ".gitkeep", ".gitignore"}
# The surrogates left out are how Python spells a file name's bytes that are not UTF-8.
_UNSPELLABLE = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")


def checked_path(path: object, what: str = "path") -> Path:
    system.check_supported()
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip() or _UNSPELLABLE.search(text):
        raise InvalidInput(f"{what} must name a folder, not {path!r}; is a variable unset?")
    if "://" in text:
        raise InvalidInput(f"{what} is a folder, not a URL; pass a Kafka address as log=")
    return Path(os.path.abspath(os.path.expanduser(text)))


class Folder:
    """A store's folder. With no path it is a temporary one, which is removed on release."""

    def __init__(self, path: Path | None, timeout: float) -> None:
        system.check_supported()
        try:
            self.path = path or Path(tempfile.mkdtemp(prefix="logmem-"))
        except OSError as error:
            raise explained(error, Path(os.environ.get("TMPDIR", "/tmp"))) from None
        self.log = self.path / "log"
        self.projection = self.path / "projection"
        # Its time says when a backup last ended. A note in the log would itself need backing up.
        self.last_backup = self.projection / "last-backup"
        self._timeout = timeout
        self._databases: dict[str, Database] = {}
        self._remove = None if path else weakref.finalize(self, _remove, self.path, os.getpid())

    def has_log(self) -> bool:
        return _is_database(self.log)

    def cores(self) -> list[str]:
        """The core projections here, one for each version of the rows, the newest first."""
        return list(filter(CORE_NAME.fullmatch, reversed(self.derived_names())))

    def check_is_ours(self) -> None:
        try:
            # The names are listed first, in case another process is creating the store just now.
            strangers = names_in(self.path) - {self.log.name, self.projection.name}
            strangers |= names_in(self.log)
            strangers |= {n for n in names_in(self.projection) if not CORE_NAME.fullmatch(n)}
            if strangers and not self.has_log() and not self.cores():
                raise InvalidInput(
                    f"{self.path} is not a logmem folder: it holds {min(strangers)!r}; "
                    "choose a new or empty folder"
                )
        except NotADirectoryError as error:
            raise InvalidInput(
                f"{error.filename} is a file or lies under one; choose a folder"
            ) from None
        except OSError as error:
            raise explained(error, self.path) from None

    def check_can_hold_a_new_store(self) -> None:
        """A store that is already there still opens, so that it can be moved to a local disk."""
        if (kind := system.file_system_of(self.path)) in NETWORKED:
            raise InvalidInput(
                f"{self.path} is on {kind}, a network file system, where LMDB's locks and memory "
                "maps are not safe; choose a folder on a local disk, and share the store between "
                "hosts through Kafka or `logmem serve`"
            )

    def derived(self, name: str) -> Database:
        if name not in self._databases:
            path = self.projection / name
            self._databases[name] = registry.attach(path, durable=False, timeout=self._timeout)
        return self._databases[name]

    def derived_names(self) -> list[str]:
        return sorted(name for name in names_in(self.projection) if self.holds(name))

    def empty_all_but(self, kept: set[str]) -> None:
        for name in self.derived_names():
            if name not in kept:
                self.derived(name).empty(self._timeout)

    def maintenance_lock(self) -> FileLock:
        try:
            return FileLock(self.projection / "maintenance.lock")
        except OSError as error:
            raise explained(error, self.projection) from None

    def release(self) -> None:
        while self._databases:
            registry.detach(self._databases.popitem()[1], self._timeout)
        if self._remove is not None:
            self._remove()

    def holds(self, name: str) -> bool:
        return _is_database(self.projection / name)


def _is_database(path: Path) -> bool:
    return os.path.exists(path / GATE_FILE) or os.path.isfile(path / "current")


def names_in(path: Path) -> set[str]:
    try:
        return set(os.listdir(path)) - _LEFT_BY_SYSTEMS
    except FileNotFoundError:
        return set()


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child's exit must not remove its parent's store.
        shutil.rmtree(path, ignore_errors=True)
