"""What becomes of a projection once its log has lost records that it folded.

It refuses to answer or is rebuilt, as its operator chose. divergence.py finds the loss.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from logmem.engine.divergence import Diverged
from logmem.engine.options import OnDivergence
from logmem.runtime.worker import Worker
from logmem_projections.errors import Damaged, LogmemError, Unavailable
from logmem_projections.fold import marks
from logmem_projections.fold.projector import Cursors
from logmem_projections.storage.database import Database
from logmem_projections.storage.files import STORAGE_ERRORS
from logmem_projections.storage.generation import Generation

# The name of a generation that began after a loss, which tells the folder's other processes.
_AFTER_LOSS = "diverged"
_REMEDY = (
    'open it with on_divergence="rebuild" to accept the loss. To save what only this folder '
    "holds, first run: logmem export --consistency local --on-divergence salvage"
)

logger = logging.getLogger("logmem.follower")


class Recovery:
    def __init__(
        self, database: Database, worker: Worker, timeout: float, choice: OnDivergence, folds: bool
    ) -> None:
        # A description of what the log has lost, for as long as this projection still holds it.
        self.loss: str | None = None
        with suppress(Damaged, *STORAGE_ERRORS), database.read() as txn:
            self.loss = marks.known_loss(txn)
        self.salvages = choice == "salvage"
        self.rebuilds = folds and choice == "rebuild"
        self.on_loss: Callable[[], None] = lambda: None
        self.before_rebuild: Callable[[], Awaitable[None]] | None = None
        # Called when a rebuild begins, with the offsets after this handle's writes that survived.
        self.on_rebuild: list[Callable[[Cursors], None]] = []
        self._stored_loss = self.loss
        self._database = database
        self._worker = worker
        self._timeout = timeout

    @property
    def is_due(self) -> bool:
        """Whether the log has lost records, or the folder still has a note that it did."""
        return bool(self.loss or self._stored_loss)

    def refusal(self) -> LogmemError:
        if self.rebuilds:
            return Unavailable(f"{self.loss}; the projection is being rebuilt, so try again")
        return Diverged(f"{self.loss}; {_REMEDY}")

    async def carry_out(self, checked: Generation) -> bool:
        """Refuse or rebuild, and return whether the projection was emptied.

        Another process may have replaced the generation that was `checked`, which leaves nothing to
        do.
        """
        database, loss = self._database, self.loss
        if database.live is checked:
            await self.store_loss()
        if loss is None or database.live is not checked:
            return False
        if not self.rebuilds:
            raise self.refusal()
        logger.warning("%s will be rebuilt from the log: %s", database.folder, loss)
        if self.before_rebuild is not None:
            await self.before_rebuild()
        await self._worker.run(partial(database.start_over, checked, self._timeout, _AFTER_LOSS))
        return True

    async def store_loss(self) -> None:
        """Note the loss in the folder, so that a handle which opens with no broker refuses too."""
        if (loss := self.loss) != self._stored_loss:
            note = partial(self._database.write, partial(marks.note_loss, loss), self._timeout)
            await self._worker.run(note)
            self._stored_loss = loss

    def is_ended_by(self, new: Generation) -> bool:
        return self.loss is not None or new.path.name.startswith(_AFTER_LOSS)

    def end(self, standing: Cursors) -> None:
        self.loss = self._stored_loss = None
        for tell in self.on_rebuild:
            tell(standing)
