"""Keeping a process's place among LMDB's readers, in containers and when its files are copied.

LMDB files each reader under its process id, and takes it to be alive while that byte of `lock.mdb`
has a POSIX lock. Two things break that. Containers on one volume share ids, so the second pid 1 is
refused, and a restarted one keeps its predecessor's dead readers alive. And a process that merely
opens and closes the file, as `shutil.copytree` does, loses every POSIX lock on it.

So on Linux the locks are taken again as open file description locks, which only this module can
drop. In a pid namespace the environment is also given a random id that no process can have. LMDB
has no call for that, so the field is changed in place, and only where its struct is recognised.
"""

import ctypes
import errno
import fcntl
import os
import random
import struct
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import lmdb

from logmem_projections.errors import Unavailable

_LOCK_FILE = "lock.mdb"
_HOST_NAMESPACE = "pid:[4026531836]"
_PAST_ANY_PID = 2**23
_OPEN_SECONDS = 2.0
# The head of MDB_env: of its fields, the lock file's descriptor, the reader slots and the pid.
_ENVIRONMENT = struct.Struct("=4xi16xI12xi")
_FLOCK = struct.Struct("hhqqi4x")

_random = random.SystemRandom()
_held: "weakref.WeakKeyDictionary[lmdb.Environment, weakref.finalize[[int], object]]" = (
    weakref.WeakKeyDictionary()
)


def join(path: Path, open_environment: Callable[[], lmdb.Environment]) -> lmdb.Environment:
    env = _opened_in_turn(path, open_environment)
    if hasattr(fcntl, "F_OFD_SETLK"):
        try:
            _hold_place(env, path / _LOCK_FILE)
        except BaseException:
            leave(env)
            raise
    return env


def leave(env: lmdb.Environment) -> None:
    env.close()
    # Calling a finalizer does nothing once Python has begun to exit.
    if (release := _held.pop(env, None)) and (pending := release.detach()):
        os.close(*pending[2])


def _opened_in_turn(
    path: Path, open_environment: Callable[[], lmdb.Environment]
) -> lmdb.Environment:
    """Opening reads once under the real id, which a namesake may be doing just now."""
    deadline = time.monotonic() + _OPEN_SECONDS
    while True:
        try:
            return open_environment()
        except lmdb.Error as error:
            if os.strerror(errno.EAGAIN) not in str(error):
                raise
        if time.monotonic() > deadline:
            raise Unavailable(
                f"a process in another pid namespace has {path.parent} open under this one's id, "
                f"{os.getpid()}; upgrade its logmem, or give each container a folder of its own"
            )
        time.sleep(_random.uniform(0, 0.01))


def _hold_place(env: lmdb.Environment, lock_file: Path) -> None:
    descriptor = os.open(lock_file, os.O_RDWR)
    release = _held[env] = weakref.finalize(env, os.close, descriptor)
    release.atexit = False
    # Whoever can lock byte 0 alone takes the reader table for unused, and resets it.
    _lock(descriptor, fcntl.F_RDLCK, 0)
    reader = os.getpid()
    if _is_in_pid_namespace() and (field := _pid_field(env, descriptor)) is not None:
        field.value = reader = _random.randrange(_PAST_ANY_PID, 2**31)
    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, os.getpid())
    _lock(descriptor, fcntl.F_WRLCK, reader)


def _lock(descriptor: int, kind: int, byte: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))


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
    while _held:
        _held.popitem()[1]()


os.register_at_fork(after_in_child=_release_inherited)
