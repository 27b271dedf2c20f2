"""Makes a Python on Linux behave as one on macOS, in each call that logmem could rely on.

With this folder on PYTHONPATH, every child process does too. Each F_FULLFSYNC is noted in the file
that FULL_SYNCS names. LMDB itself is still the Linux build.
"""

import asyncio  # noqa: F401  These choose their implementation by the platform, on import.
import ctypes  # noqa: F401
import errno
import fcntl
import io
import multiprocessing
import os
import resource
import sys
import sysconfig
import urllib.request  # noqa: F401

OPEN_MAX = 10240
real_fcntl, real_open, real_setrlimit = fcntl.fcntl, io.open, resource.setrlimit
real_getrlimit = resource.getrlimit


def mac_fcntl(descriptor, command, argument=0):
    if command == fcntl.F_FULLFSYNC:
        with real_open(os.environ["FULL_SYNCS"], "a") as syncs:
            print(os.readlink(f"/proc/self/fd/{descriptor}"), file=syncs)
        return os.fsync(descriptor)
    if command in (fcntl.F_OFD_SETLK, fcntl.F_OFD_GETLK):
        # They exist, but with the type of lock where Linux's struct flock has padding.
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return real_fcntl(descriptor, command, argument)


def open_without_proc(file, *arguments, **options):
    if str(file).startswith("/proc/"):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), file)
    return real_open(file, *arguments, **options)


def getrlimit(kind):
    soft, hard = real_getrlimit(kind)
    return soft, resource.RLIM_INFINITY if kind == resource.RLIMIT_NOFILE else hard


def setrlimit(kind, limits):
    soft, hard = limits
    if kind == resource.RLIMIT_NOFILE:
        if not 0 <= soft <= OPEN_MAX:
            raise ValueError("current limit exceeds maximum limit")
        hard = real_getrlimit(kind)[1]
    real_setrlimit(kind, (min(soft, hard), hard))


sysconfig.get_config_vars()
multiprocessing.set_start_method("spawn")
sys.platform = "darwin"
fcntl.F_FULLFSYNC, fcntl.fcntl, io.open = 51, mac_fcntl, open_without_proc
resource.getrlimit, resource.setrlimit = getrlimit, setrlimit
setrlimit(resource.RLIMIT_NOFILE, (256, resource.RLIM_INFINITY))
for name in ("fdatasync", "posix_fallocate", "posix_fadvise", "sched_getaffinity", "pidfd_open"):
    vars(os).pop(name, None)
