"""A backup on disk: files of records that never change, and a manifest that names them.

A run adds files and then replaces the manifest, which is its one commit. So a run that is killed
leaves the last backup whole. Everything here blocks.
"""

import hashlib
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from logmem.engine.folder import names_in
from logmem_projections.errors import Corrupt, InvalidInput
from logmem_projections.fold.copies import Erased
from logmem_projections.fold.marks import Mark
from logmem_projections.format.events import FORMAT, Created, Record
from logmem_projections.storage import system
from logmem_projections.storage.files import sync, write_atomically

MANIFEST = "backup.json"
LOCK = "backup.lock"
_RECORDS = re.compile(r"[0-9a-f]{16}\.records")
_LENGTH = struct.Struct(">Q")


class Piece(Struct, array_like=True):
    """One partition's next records up to `end`, at the source's offsets and without the dead ones.

    `links` are the events that a purge would log in the place of those.
    """

    partition: int
    end: int
    records: list[Record]
    links: list[bytes] = []
    erased: Erased = []


class LogCopy(Struct):
    """`marks` say how far each partition is copied. `files` are in order, with their SHA-256."""

    header: Created
    epoch: str
    marks: list[Mark]
    files: dict[str, str]


class Manifest(Struct):
    """`logs` are in the order of `ShardSet.numbers`."""

    time: datetime
    location: str
    logs: list[LogCopy]


class _Sealed(Struct):
    format: int
    sha256: str
    backup: Raw


class RecordsFile:
    """A new file, which is nothing but a leftover until a manifest names it."""

    def __init__(self, folder: Path) -> None:
        self.name = f"{os.urandom(8).hex()}.records"
        self._file = open(folder / self.name, "xb", opener=lambda p, how: os.open(p, how, 0o600))  # noqa: SIM115
        self._hash = hashlib.sha256()
        self.close = self._file.close

    def add(self, piece: Piece) -> None:
        packed = msgspec.msgpack.encode(piece)
        for part in (_LENGTH.pack(len(packed)), packed):
            self._file.write(part)
            self._hash.update(part)

    def finish(self) -> str:
        """Make it durable, and return its checksum."""
        self._file.flush()
        system.flush(self._file.fileno())
        return self._hash.hexdigest()


def pieces_in(folder: Path, copy: LogCopy) -> Iterator[Piece]:
    decode = msgspec.msgpack.Decoder(Piece).decode
    for name in copy.files:
        with (folder / name).open("rb") as file:
            while length := file.read(_LENGTH.size):
                yield decode(file.read(_LENGTH.unpack(length)[0]))


def is_backup(folder: Path) -> bool:
    return folder.is_dir() and (
        os.path.exists(folder / MANIFEST) or any(map(_RECORDS.fullmatch, names_in(folder)))
    )


def check_is_for_backups(folder: Path) -> None:
    if (
        folder.exists()
        and not is_backup(folder)
        and (not folder.is_dir() or names_in(folder) - {LOCK})
    ):
        raise InvalidInput(
            f"{folder} holds something that is no backup, and was left as it is; choose a new or "
            "empty folder"
        )


def manifest_in(folder: Path) -> Manifest:
    try:
        sealed = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_Sealed)
        if sealed.sha256 != _checksum_of(sealed):
            raise damaged(folder, MANIFEST)
        if sealed.format > FORMAT:
            raise InvalidInput(f"{folder} is of format {sealed.format}; upgrade logmem to use it")
        return msgspec.json.decode(sealed.backup, type=Manifest)
    except (FileNotFoundError, msgspec.MsgspecError, UnicodeError):
        raise damaged(folder, MANIFEST) from None


def damaged_in(folder: Path, manifest: Manifest) -> Iterator[str]:
    for name, checksum in (each for copy in manifest.logs for each in copy.files.items()):
        if (
            not _RECORDS.fullmatch(name)
            or not (folder / name).is_file()
            or checksum_at(folder / name) != checksum
        ):
            yield name


def checked(folder: Path) -> Manifest:
    manifest = manifest_in(folder)
    for name in damaged_in(folder, manifest):
        raise damaged(folder, name)
    return manifest


def commit(folder: Path, manifest: Manifest) -> None:
    sync(folder)
    sealed = _Sealed(FORMAT, "", Raw(msgspec.json.encode(manifest)))
    sealed.sha256 = _checksum_of(sealed)
    write_atomically(folder / MANIFEST, msgspec.json.encode(sealed).decode())


def remove_leftovers(folder: Path) -> None:
    """Delete the files of records that the manifest does not name."""
    logs = manifest_in(folder).logs if (folder / MANIFEST).exists() else []
    for name in names_in(folder) - {name for copy in logs for name in copy.files}:
        if _RECORDS.fullmatch(name):
            with suppress(FileNotFoundError):
                (folder / name).unlink()
    sync(folder)


def checksum_at(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def damaged(folder: Path, name: str) -> Corrupt:
    return Corrupt(
        f"the backup {folder} is damaged or unfinished: {name} is missing or changed; restore "
        "another, and back up to a new folder"
    )


def _checksum_of(sealed: _Sealed) -> str:
    return hashlib.sha256(b"%d%b" % (sealed.format, bytes(sealed.backup))).hexdigest()
