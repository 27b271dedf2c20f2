"""The filter of a LangGraph store's search, compiled once into a test of values."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from logmem_projections.errors import InvalidInput

_Test = Callable[[Any], bool]

_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def compiled(fields: Mapping[str, Any]) -> _Test:
    """An object matches if each named field does. A missing field counts as None."""
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        raise InvalidInput("filter must be a dict, with field names as its keys")
    tests = [(name, _field(wanted)) for name, wanted in fields.items()]
    if len(tests) == 1:
        [(only, passes)] = tests
        return lambda value: isinstance(value, dict) and passes(value.get(only))

    def matches(value: Any) -> bool:
        if not isinstance(value, dict):
            return False
        for name, test in tests:  # noqa: SIM110 (faster than `all`)
            if not test(value.get(name)):
                return False
        return True

    return matches


def _field(wanted: Any) -> _Test:
    if isinstance(wanted, dict):
        if not any(str(name).startswith("$") for name in wanted):
            return compiled(wanted)
        tests = [_operator(name, operand) for name, operand in wanted.items()]
        return tests[0] if len(tests) == 1 else lambda value: all(test(value) for test in tests)
    if isinstance(wanted, list | tuple):
        members = [*map(_field, wanted)]
        return lambda value: (
            isinstance(value, list)
            and len(value) == len(members)
            and all(map(operator.call, members, value))
        )
    return _operator("$eq", wanted)


def _operator(name: str, operand: Any) -> _Test:
    if name == "$eq":
        return partial(operator.eq, operand)
    if name == "$ne":
        return partial(operator.ne, operand)
    if name not in _ORDERS:
        raise InvalidInput(
            f"there is no filter operator {name!r}; use $eq, $ne, {', '.join(_ORDERS)}"
        )
    holds, bound = _ORDERS[name], _number(operand)
    if bound is None and not isinstance(operand, str):
        raise InvalidInput(f"{name} needs a number or a string, not {type(operand).__name__}")

    def passes(value: Any) -> Any:
        if bound is not None and (number := _number(value)) is not None:
            return holds(number, bound)
        return isinstance(value, str) and isinstance(operand, str) and holds(value, operand)

    return passes


def _number(value: Any) -> float | None:
    if isinstance(value, int | float):
        return value
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
