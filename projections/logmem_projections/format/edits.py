"""Changes to JSON values: merge patches and path operations. None alters its target."""

from collections.abc import Sequence
from typing import Any

from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import MAX_DEPTH, check_json, is_number

MISSING: Any = object()

Path = Sequence[str | int]


def merge_patch(target: Any, patch: Any) -> Any:
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    target = dict(target) if isinstance(target, dict) else {}
    for name, change in patch.items():
        if change is None:
            target.pop(name, None)
        else:
            target[name] = merge_patch(target.get(name), change)
    return target


def value_at(value: Any, path: Path) -> Any:
    """The part of `value` at `path`, or MISSING."""
    for number, step in enumerate(path, 1):
        if value is MISSING:
            break
        value = _member(value, step, number)
    return value


def check_operand(op: str, path: Path, operand: Any) -> None:
    if op == "increment" and not is_number(operand):
        raise InvalidInput(f"the amount must be a number, not {_described(operand)}")
    levels = MAX_DEPTH - len(path) - (op == "append")
    if levels < 0:
        raise InvalidInput(f"the path leads more than {MAX_DEPTH} levels deep; flatten the value")
    check_json(operand, "value", levels)


def edit(root: Any, op: str, path: Path, operand: Any) -> tuple[Any, Any]:
    """Return the new root, and the answer: the new number, the list's new length, or None.

    Errors never quote the path or the value, because they outlive the key in outcome records.
    """
    try:
        check_operand(op, path, operand)
    except InvalidInput:
        raise InvalidInput("the operand does not suit the operation or is too deep") from None
    old = value_at(root, path)
    if op == "set":
        new, answer = operand, None
    elif op == "increment":
        new = answer = _sum(0 if old is MISSING else old, operand)
    elif old is MISSING or isinstance(old, list):
        new = [operand] if old is MISSING else [*old, operand]
        answer = len(new)
    else:
        raise InvalidInput(f"cannot append to {_described(old)}; set a list there first")
    return _placed(root, path, 0, new), answer


def _sum(old: Any, amount: Any) -> Any:
    if not is_number(old):
        raise InvalidInput(f"cannot increment {_described(old)}; set a number there first")
    try:
        total = old + amount
        check_json(total, "the sum")
    except (OverflowError, InvalidInput):
        raise InvalidInput("the sum is too large to store; reset the number") from None
    return total


def _member(container: Any, step: str | int, number: int) -> Any:
    if isinstance(container, dict) and isinstance(step, str):
        return container.get(step, MISSING)
    if isinstance(container, list) and isinstance(step, int):
        return container[step] if -len(container) <= step < len(container) else MISSING
    wanted = "an object" if isinstance(step, str) else "a list"
    raise InvalidInput(
        f"step {number} of the path needs {wanted} but meets {_described(container)}; "
        "correct the path, or replace that value"
    )


def _placed(container: Any, path: Path, depth: int, new: Any) -> Any:
    if depth == len(path):
        return new
    step = path[depth]
    if container is MISSING:
        container = {} if isinstance(step, str) else []
    member = _member(container, step, depth + 1)
    if member is MISSING and isinstance(step, int):
        raise InvalidInput(
            f"step {depth + 1} of the path is past the end of a list of {len(container)}; "
            "use append_at to add to a list"
        )
    container = container.copy()
    container[step] = _placed(member, path, depth + 1, new)
    return container


def _described(value: Any) -> str:
    if value is None:
        return "null"
    names = {bool: "a boolean", str: "a string", bytes: "bytes", list: "a list", dict: "an object"}
    return names.get(type(value), "a number" if is_number(value) else type(value).__name__)
