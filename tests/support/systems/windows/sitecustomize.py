"""Takes from a Python on Linux the modules and calls that one on Windows lacks."""

import asyncio  # These choose their implementation by the platform, on import.
import os
import random  # noqa: F401
import signal
import socket
import sys
import uuid  # noqa: F401
from concurrent.futures import thread  # noqa: F401

LACKING = {
    os: "fork register_at_fork fdatasync posix_fallocate pread pwrite statvfs getuid sysconf uname",
    signal: "SIGPIPE SIGKILL SIGSTOP SIGHUP SIGALRM",
    socket: "AF_UNIX",
}


def no_signal_handlers(*_):
    raise NotImplementedError


def pair(make=socket.socketpair, family=socket.AF_UNIX):
    return make(family)


socket.socketpair = pair
for module in ("fcntl", "resource", "pwd", "grp", "termios", "uvloop"):
    sys.modules[module] = None
for module, names in LACKING.items():
    for name in names.split():
        delattr(module, name)
asyncio.SelectorEventLoop.add_signal_handler = no_signal_handlers
