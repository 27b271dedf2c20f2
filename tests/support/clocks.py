"""A clock that tests move, so that they never sleep."""

import time

import pytest

from logmem.api import opening
from logmem.client import remote
from logmem.engine import sweeper
from logmem.runtime.timing import Clock


class MovableTime:
    def __init__(self):
        self._ahead = 0

    def advance(self, seconds):
        self._ahead += int(seconds * 1e9)

    def nanoseconds(self):
        return time.time_ns() + self._ahead


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Governs every handle that a test opens in its own process."""
    moved = MovableTime()
    monkeypatch.setattr(opening, "Clock", lambda: Clock(moved.nanoseconds))
    monkeypatch.setattr(remote, "time_ns", moved.nanoseconds)
    return moved


@pytest.fixture
def unswept(monkeypatch):
    """No sweep comes by chance, for a test that counts events or reads. Use it before opening."""
    monkeypatch.setattr(sweeper, "_SECONDS_BETWEEN", (3600, 3600))
