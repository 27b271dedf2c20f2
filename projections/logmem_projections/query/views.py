"""Reading a user's own projection. Its rows belong to a whole namespace."""

from typing import Any

from logmem_projections.fold.custom import View
from logmem_projections.format.edits import MISSING
from logmem_projections.query.base import Now, Read
from logmem_projections.storage.scans import Budget, OverBudget, Transaction

_MANY_ROWS = 2**32


class ViewRead(Read[list[tuple[str, Any]]]):
    """Rows of the projection of this name, each as its key and its value."""

    projection: str


class ViewValue(ViewRead):
    key: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[tuple[str, Any]]:
        value = View(txn, self.scope.namespace).get(self.key, MISSING)
        return [] if value is MISSING else [(self.key, value)]


class ViewItems(ViewRead):
    prefix: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[tuple[str, Any]]:
        if budget.left < _MANY_ROWS:
            raise OverBudget
        return View(txn, self.scope.namespace).items(self.prefix)
