"""Redis and PostgreSQL on loopback, each syncing every write before it answers."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NOBODY = 65534


@contextmanager
def redis(parent: Path) -> Iterator[str]:
    port = _free_port()
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        command = [_program("redis-server", "redis-server"), "--bind", "127.0.0.1"]
        command += ["--port", str(port), "--dir", folder, "--save", ""]
        with _serving([*command, "--appendonly", "yes", "--appendfsync", "always"], port):
            yield f"redis://127.0.0.1:{port}"


@contextmanager
def postgres(parent: Path) -> Iterator[str]:
    port = _free_port()
    user = _NOBODY if os.getuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        if user:
            parent.chmod(0o711)
            os.chown(folder, user, -1)
        initdb = [_program("initdb", "postgresql"), "-A", "trust", "-U", "bench", "-E", "UTF8"]
        subprocess.run([*initdb, folder], user=user, cwd="/", check=True, capture_output=True)
        command = [_program("postgres", "postgresql"), "-D", folder, "-k", folder, "-p", str(port)]
        with _serving([*command, "-h", "127.0.0.1"], port, user):
            yield f"postgresql://bench@127.0.0.1:{port}/postgres"


@contextmanager
def _serving(command: list[str], port: int, user: int | None = None) -> Iterator[None]:
    quiet = subprocess.DEVNULL
    server = subprocess.Popen(command, user=user, cwd="/", stdout=quiet, stderr=quiet)
    try:
        for _ in range(300):
            time.sleep(0.1)
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
        else:
            raise SystemExit(f"{command[0]} did not start")
        time.sleep(0.5)
        yield
    finally:
        server.send_signal(signal.SIGINT)
        server.wait(60)


def _program(name: str, package: str) -> str:
    on_debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if found := shutil.which(name) or (on_debian and str(on_debian[-1])):
        return found
    raise SystemExit(f"{name} was not found: install {package}, from Debian or conda-forge")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
