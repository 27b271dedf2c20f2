"""What differs between operating systems. Every other module calls only what they all have.

Linux and macOS can hold a store. Windows lacks `fcntl`, `resource` and `fork`, so there the
package imports and can connect to a server, and `check_supported` refuses any folder.
"""

import errno
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from logmem_projections.errors import InvalidInput

try:
    import fcntl
    import resource
except ImportError:
    IS_POSIX = False
else:
    IS_POSIX = True

# What a file system or a kernel answers to a call that it does not implement.
UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.ENOSYS)
# macOS reports no hard limit on open files, and refuses a soft limit above its OPEN_MAX.
_MACOS_OPEN_MAX = 10240
MOUNTS = Path("/proc/self/mounts")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def check_supported() -> None:
    if not IS_POSIX:
        raise InvalidInput(
            "a store's folder needs POSIX file locks, which Windows lacks; run logmem under WSL, "
            "or run `logmem serve` on Linux or macOS and use logmem.connect(url) from here"
        )


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, on a system that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def try_flock(descriptor: int, *, shared: bool = False) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def flush(descriptor: int, *, data_only: bool = False) -> None:
    """Make a file or a folder survive a power cut. `data_only` may leave out the file's times."""
    # On macOS, `fsync` leaves the data in the drive's cache, and only F_FULLFSYNC empties that.
    if IS_POSIX and (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
    if data_only and hasattr(os, "fdatasync"):
        os.fdatasync(descriptor)
    else:
        os.fsync(descriptor)


def allocate(descriptor: int, size: int) -> None:
    """Give a file real blocks for its first `size` bytes, and keep what it already holds."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
    while (end := os.fstat(descriptor).st_size) < size:
        os.pwrite(descriptor, bytes(size - end), end)


@cache
def boot_id() -> str | None:
    """A text that changes when the machine restarts, or None if the system offers none."""
    with suppress(OSError):
        return _BOOT_ID.read_text().strip()
    with suppress(OSError, subprocess.SubprocessError):
        return _output_of("sysctl", "-n", "kern.bootsessionuuid").strip() or None
    return None


def file_system_of(folder: Path) -> str | None:
    """The type of the deepest mount above `folder`, and of those the last, if it can be learnt."""
    found, depth, real = None, -1, folder.resolve()
    with suppress(OSError, subprocess.SubprocessError):
        for point, kind in _mounts():
            if real.is_relative_to(point) and len(point.parts) >= depth:
                found, depth = kind, len(point.parts)
    return found


def _mounts() -> Iterator[tuple[Path, str]]:
    if sys.platform == "linux":
        for line in MOUNTS.read_text(errors="replace").splitlines():
            _, escaped, kind, *_ = line.split()
            yield Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)), kind
    else:
        # Each line reads: DEVICE on FOLDER (TYPE, OPTIONS)
        for point, kind in re.findall(r" on (/.*) \((\w+)[,)]", _output_of("mount")):
            yield Path(point), kind


def _output_of(program: str, *arguments: str) -> str:
    """Run one of the system's own programs, whose folders cron leaves out of PATH."""
    found = shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    command = [found or program, *arguments]
    return subprocess.check_output(command, stderr=subprocess.DEVNULL, errors="replace", timeout=5)


def address_space() -> int | None:
    """How many bytes this process may map, or None if there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def allow_many_files() -> None:
    """A few dozen shards would pass the usual soft limit: 1,024 on Linux, and 256 on macOS."""
    if IS_POSIX:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = max(soft, _MACOS_OPEN_MAX) if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
