"""Filling a new folder, such that a failure leaves nothing that looks finished."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from logmem.engine.folder import names_in
from logmem_projections.errors import InvalidInput
from logmem_projections.storage.files import STORAGE_ERRORS, explained, make_folder, sync

_STAGE = ".unfinished"


@contextmanager
def staged(into: Path) -> Iterator[Path]:
    """The stage is inside `into`, which may be a mount point."""
    stage, existed = into / _STAGE, into.exists()
    try:
        if (existed and not into.is_dir()) or names_in(into) - {_STAGE}:
            raise InvalidInput(
                f"{into} already holds something, and was left as it is; choose a new or empty "
                "folder, or move that one away first"
            )
        shutil.rmtree(stage, ignore_errors=True)
        make_folder(stage)
    except OSError as error:
        raise explained(error, into) from None
    try:
        yield stage
        for name in sorted(os.listdir(stage)):
            os.rename(stage / name, into / name)
        sync(into)
    except STORAGE_ERRORS as error:
        raise explained(error, into) from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if not existed:
            with suppress(OSError):
                into.rmdir()
