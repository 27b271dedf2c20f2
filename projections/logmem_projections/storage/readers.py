"""Keeping a process's place among LMDB's readers, in containers and when its files are copied.

LMDB files each reader under its process id, and takes it to be alive while that byte of `lock.mdb`
has a POSIX lock. Two things break that, and on Linux this module mends both.

A process that merely opens and closes the file, as `shutil.copytree` does, loses every POSIX lock
on it. So the locks are taken again as open file description locks, which only this module drops.

Containers on one volume may share a process id. LMDB then refuses the second, and either of them
would clear the other's reader slots on closing. So both must read under random ids that no process
can have. LMDB has no call for that, and its struct is changed in place, but only once a process
with the same id has been met:

1. The newcomer, which LMDB has refused, *knocks*: it locks a byte that stands for the shared id.
2. A thread of the process that has the id sees the knock, takes a random id, and unlocks the old
   one when its last read under that id has ended.
3. The newcomer opens the environment, and takes a random id too. Both keep the knock locked,
   which tells any later process with that id to do the same.

A container that restarts under the id of its dead predecessor also takes a random id, since LMDB
never clears the slots of a process's own id.
"""

import ctypes
import errno
import os
import random
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import lmdb

from logmem_projections.errors import Unavailable
from logmem_projections.storage import system

if system.IS_POSIX:
    import fcntl

LOCK_FILE = "lock.mdb"
_HOST_NAMESPACE = "pid:[4026531836]"
# Bytes of the lock file: process ids, then a knock for each of them, then random ids.
_KNOCKS, _RANDOM_IDS = 2**23, 2**24
_KNOCK_SECONDS = 0.25
_OPEN_SECONDS = 10.0
# The head of MDB_env: of its fields, the lock file's descriptor, the reader slots and the pid.
_ENVIRONMENT = struct.Struct("=4xi16xI12xi")
# Linux's struct flock. macOS orders the fields otherwise.
_FLOCK = struct.Struct("hhqqi4x")

_random = random.SystemRandom()
# Guards `_places`, and keeps an environment from closing while its id is changed.
_guard = threading.Lock()
_places: "weakref.WeakKeyDictionary[lmdb.Environment, _Place]" = weakref.WeakKeyDictionary()
_listener: threading.Thread | None = None


class _Place:
    """A descriptor of the lock file, and the locks on it that say that this process is alive."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path / LOCK_FILE, os.O_RDWR)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False
        self._reader = self._pid = os.getpid()
        self.holds_pid = False

    def knock(self) -> None:
        self._lock(fcntl.F_RDLCK, _KNOCKS + self._pid)

    def take(self, env: lmdb.Environment, *, has_knocked: bool) -> None:
        # Whoever can lock byte 0 alone takes the reader table for unused, and resets it.
        self._lock(fcntl.F_RDLCK, 0)
        if has_knocked or self._hears_knock() or self._pid in _reader_ids(env):
            self._take_random_id(env)
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, self._pid)
        if self._reader == self._pid:
            try:
                self._lock(fcntl.F_WRLCK, self._pid)
                self.holds_pid = True
            except BlockingIOError:  # A process with the same id is opening it at this moment.
                if not self._take_random_id(env):
                    raise

    def answer_knock(self, env: lmdb.Environment) -> None:
        if self._reader == self._pid and self._hears_knock():
            self._take_random_id(env)
        if self._reader != self._pid:
            # py-lmdb keeps a finished read's slot for reuse, and frees it when reuse fails.
            with suppress(lmdb.BadRslotError):
                env.begin().abort()
            if self._pid not in _reader_ids(env):
                self._lock(fcntl.F_UNLCK, self._pid)
                self.holds_pid = False

    def close(self) -> None:
        # Calling a finalizer does nothing once Python has begun to exit.
        if self._close.detach():
            os.close(self._descriptor)

    def _take_random_id(self, env: lmdb.Environment) -> bool:
        """py-lmdb begins a read with the GIL held, so no read sees the id change under it."""
        if (field := _pid_field(env, self._descriptor)) is None:
            return False
        self.knock()
        reader = _random.randrange(_RANDOM_IDS, 2**31)
        self._lock(fcntl.F_WRLCK, reader)
        field.value = self._reader = reader
        return True

    def _lock(self, kind: int, byte: int) -> None:
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))

    def _hears_knock(self) -> bool:
        asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _KNOCKS + self._pid, 1, 0)
        kind, *_ = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_OFD_GETLK, asked))
        return bool(kind != fcntl.F_UNLCK)


def join(path: Path, open_environment: Callable[[], lmdb.Environment]) -> lmdb.Environment:
    # macOS has these locks too. But there LMDB removes its semaphores only if it can lock byte 0
    # on closing, and the system has room for few.
    if sys.platform != "linux" or not hasattr(fcntl, "F_OFD_SETLK"):
        return open_environment()
    place = _Place(path)
    env, has_knocked = _opened_in_turn(path, open_environment, place)
    with _guard:
        # The descriptor stays open even if it holds no lock: closing it would drop LMDB's own.
        _places[env] = place
        try:
            place.take(env, has_knocked=has_knocked)
        except OSError as error:
            if error.errno not in system.UNSUPPORTED:
                env.close()
                raise
        _listen_if_needed()
    return env


def leave(env: lmdb.Environment) -> None:
    with _guard:
        place = _places.pop(env, None)
    env.close()
    if place is not None:
        place.close()


def _opened_in_turn(
    path: Path, open_environment: Callable[[], lmdb.Environment], place: _Place
) -> tuple[lmdb.Environment, bool]:
    """The environment, and whether another process had this one's id. Opening reads under it."""
    deadline, has_knocked = time.monotonic() + _OPEN_SECONDS, False
    while True:
        try:
            return open_environment(), has_knocked
        except lmdb.Error as error:
            if os.strerror(errno.EAGAIN) not in str(error):
                raise
        if time.monotonic() > deadline:
            place.close()
            raise Unavailable(
                f"a process in another pid namespace has {path.parent} open under this one's id, "
                f"{os.getpid()}, and did not give way; resume it if it is stopped, or give each "
                "container a folder of its own"
            )
        place.knock()
        has_knocked = True
        time.sleep(_random.uniform(0, 0.02))


def _listen_if_needed() -> None:
    """The caller holds the guard. Outside a container, a shared id is too rare to listen for."""
    global _listener
    if _listener is None and _is_in_pid_namespace():
        _listener = threading.Thread(target=_listen, name="lmdb-readers", daemon=True)
        _listener.start()


def _listen() -> None:
    global _listener
    while True:
        time.sleep(_KNOCK_SECONDS)
        with _guard:
            if not _answer_knocks():
                _listener = None
                return


def _answer_knocks() -> bool:
    """Returns whether any environment still had this process's own id."""
    holding = [(env, place) for env, place in _places.items() if place.holds_pid]
    for env, place in holding:
        with suppress(lmdb.Error, OSError):  # The next round tries again.
            place.answer_knock(env)
    return bool(holding)


def _reader_ids(env: lmdb.Environment) -> set[int]:
    """The ids that have a slot in the reader table, which LMDB prints under a heading."""
    return {int(line.split()[0]) for line in env.readers().splitlines()[1:]}


def _is_in_pid_namespace() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") != _HOST_NAMESPACE
    except OSError:
        return True


def _pid_field(env: lmdb.Environment, lock_file: int) -> ctypes.c_int | None:
    """Found by what the struct must hold. The kernel does the reading, so a wrong guess is safe."""
    fields = ctypes.string_at(id(env), type(env).__basicsize__)
    source, sink = os.pipe()
    try:
        for address in memoryview(fields[: len(fields) // 8 * 8]).cast("P"):
            try:
                copied = os.write(sink, (ctypes.c_char * _ENVIRONMENT.size).from_address(address))
                descriptor, slots, pid = _ENVIRONMENT.unpack(os.read(source, copied))
                if (slots, pid) == (env.max_readers(), os.getpid()) and os.path.sameopenfile(
                    descriptor, lock_file
                ):
                    return ctypes.c_int.from_address(address + _ENVIRONMENT.size - 4)
            except (OSError, OverflowError, struct.error):
                continue
        return None
    finally:
        os.close(source)
        os.close(sink)


def _release_inherited() -> None:
    """A child that kept these descriptors would keep a dead parent's readers alive."""
    global _guard, _listener
    _guard, _listener = threading.Lock(), None
    while _places:
        _places.popitem()[1].close()


system.at_fork(after_in_child=_release_inherited)
