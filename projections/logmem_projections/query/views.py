"""Reading a user's own projection. Its rows belong to a whole namespace."""

from typing import Any

from logmem_projections.fold.custom import View
from logmem_projections.query.base import Now, Read
from logmem_projections.storage.scans import Budget, OverBudget, Transaction

_MANY_ROWS = 2**32


class ViewValue(Read[Any]):
    key: str
    default: Any

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Any:
        return View(txn, self.scope.namespace).get(self.key, self.default)


class ViewItems(Read[list[tuple[str, Any]]]):
    prefix: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[tuple[str, Any]]:
        if budget.left < _MANY_ROWS:
            raise OverBudget
        return View(txn, self.scope.namespace).items(self.prefix)
