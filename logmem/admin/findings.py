"""What `doctor` reports."""

from typing import Literal

from msgspec import Struct


class Finding(Struct):
    """A "risk" can lose acknowledged writes, or has. `fix` is None only where all is "ok"."""

    check: str
    severity: Literal["ok", "warning", "risk"]
    message: str
    fix: str | None = None
