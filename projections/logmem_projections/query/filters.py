"""Which memories a read wants, and the one language of `where`.

A `where` maps fields to values or to operators. A name that begins with `$` is always taken for an
operator, so a misspelt one is an error. `$eq` finds a stored value or field that looks like one.
"""

import operator
import warnings
from collections.abc import Callable
from datetime import datetime
from typing import Any

from msgspec import Struct

from logmem_projections.errors import InvalidInput
from logmem_projections.format.edits import MISSING
from logmem_projections.format.values import is_number
from logmem_projections.rows.types import Item

_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
_ON_A_FIELD = {*_ORDERINGS, "$eq", "$ne", "$in", "$nin", "$contains", "$exists", "$not"}
_ON_CLAUSES = {"$and", "$or", "$not"}


class Filter(Struct, gc=False, kw_only=True):
    """`since` is inclusive and `until` exclusive. `before` and `after` go by recall's order."""

    kinds: tuple[str, ...] | None = None
    except_kinds: tuple[str, ...] = ()
    where: dict[str, Any] | None = None
    since: datetime | None = None
    until: datetime | None = None
    before: Item | None = None
    after: Item | None = None
    as_of: datetime | None = None
    keyed: bool | None = None

    def admits_kind(self, kind: str | None) -> bool:
        return (self.kinds is None or kind in self.kinds) and kind not in self.except_kinds

    def admits(self, item: Item) -> bool:
        return (
            self.admits_kind(item.kind)
            and (self.since is None or item.at >= self.since)
            and (self.until is None or item.at < self.until)
            and (self.as_of is None or item.at <= self.as_of)
            and (self.keyed is None or self.keyed == (item.key is not None))
            and (not self.where or matches(item.metadata, self.where))
        )


EVERYTHING = Filter()


def matches(value: object, where: dict[str, Any]) -> bool:
    if not isinstance(value, dict):
        return False
    for name, wanted in where.items():
        if _is_clause(name, wanted):
            if not _clause_holds(value, name, wanted):
                return False
        elif not _holds(_field(value, name), wanted, name):
            return False
    return True


def check_where(where: dict[str, Any]) -> None:
    for name, wanted in where.items():
        if _is_clause(name, wanted):
            for clause in [wanted] if name == "$not" else wanted:
                check_where(clause)
        elif name.startswith("$") and not _is_exact(wanted):
            raise _misspelt(f"{name!r:.40} with that operand is no operator on whole clauses")
        elif problem := _looks_like_operators(wanted) and _problem_in(wanted):
            raise _misspelt(f"in the field {name!r:.40}, {problem}")


def same(left: Any, right: Any) -> bool:
    """As ==, except that True is not 1."""
    if left != right:
        return False
    if isinstance(left, dict):
        return all(same(member, right[name]) for name, member in left.items())
    if isinstance(left, list):
        return all(map(same, left, right))
    return isinstance(left, bool) == isinstance(right, bool)


def _misspelt(problem: str) -> InvalidInput:
    known = " ".join(sorted(_ON_A_FIELD | _ON_CLAUSES))
    return InvalidInput(
        f"where: {problem}; the operators are {known}, and "
        '{"$eq": value} matches a value or a field that only looks like one'
    )


def _is_exact(wanted: Any) -> bool:
    return isinstance(wanted, dict) and wanted.keys() == {"$eq"}


def _is_clause(name: str, wanted: Any) -> bool:
    if name not in _ON_CLAUSES or _is_exact(wanted):
        return False
    clauses = [wanted] if name == "$not" else wanted
    return isinstance(clauses, list) and all(isinstance(clause, dict) for clause in clauses)


def _clause_holds(value: dict[str, Any], name: str, wanted: Any) -> bool:
    if name == "$not":
        return not matches(value, wanted)
    return (all if name == "$and" else any)(matches(value, clause) for clause in wanted)


def _looks_like_operators(wanted: Any) -> bool:
    return isinstance(wanted, dict) and any(name.startswith("$") for name in wanted)


def _problem_in(operators: dict[str, Any]) -> str | None:
    for name, operand in operators.items():
        if name not in _ON_A_FIELD:
            return f"{name!r:.40} is no operator"
        if name in ("$in", "$nin") and not isinstance(operand, list):
            return f"{name} needs a list"
        if name == "$exists" and not isinstance(operand, bool):
            return "$exists needs true or false"
        if name in _ORDERINGS and not (is_number(operand) or isinstance(operand, str)):
            return f"{name} needs a number or a text"
        if name == "$not" and _looks_like_operators(operand) and (bad := _problem_in(operand)):
            return bad
    return None


def _field(value: Any, name: str) -> Any:
    """A field of that very name, or else the one that its dots lead to."""
    if not isinstance(value, dict):
        return MISSING
    if name in value:
        return value[name]
    for key, member in value.items() if "." in name else ():
        if (
            name.startswith(key + ".")
            and (found := _field(member, name[len(key) + 1 :])) is not MISSING
        ):
            return found
    return MISSING


def _holds(found: Any, wanted: Any, field: str) -> bool:
    if not _looks_like_operators(wanted):
        return _equal(found, wanted, field)
    return all(_operate(found, name, operand, field) for name, operand in wanted.items())


def _operate(found: Any, name: str, operand: Any, field: str) -> bool:
    match name:
        case "$eq" | "$ne":
            return _equal(found, operand, field) == (name == "$eq")
        case "$in" | "$nin":
            is_in = any(same(found, each) for each in operand)
            # A list that has both numbers and texts is meant to match either, so it is no slip.
            if not is_in and operand and type(operand[0]) is type(operand[-1]):
                _warn_if_mixed(found, operand[0], field)
            return is_in == (name == "$in")
        case "$exists":
            return (found is not MISSING) is operand
        case "$not":
            return not _holds(found, operand, field)
        case "$contains" if isinstance(found, list):
            return any(same(member, operand) for member in found)
        case "$contains":
            return isinstance(found, str) and isinstance(operand, str) and operand in found
    if (is_number(found) and is_number(operand)) or type(found) is type(operand):
        return _ORDERINGS[name](found, operand)
    _warn_if_mixed(found, operand, field)
    return False


def _equal(found: Any, wanted: Any, field: str) -> bool:
    if type(found) is not type(wanted):
        _warn_if_mixed(found, wanted, field)
    return same(found, wanted)


def _warn_if_mixed(found: Any, wanted: Any, field: str) -> None:
    if (isinstance(found, str) and is_number(wanted)) or (
        is_number(found) and isinstance(wanted, str)
    ):
        warnings.warn(
            f"where compares a number with a text in the field {field!r:.40}, which never match; "
            "store the field as a number, or compare it with a text",
            stacklevel=1,
        )
