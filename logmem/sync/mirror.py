"""Blocking twins of async classes and functions, made by reflection. None has logic of its own."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from functools import partial, wraps
from types import GeneratorType, ModuleType
from typing import Any, ClassVar, Self

from logmem.runtime.callbacks import call_hook
from logmem.sync import background
from logmem.sync.connection import Connection, rebound
from logmem_projections.errors import InvalidInput, OutcomeUnknown, Unavailable

_END: Any = object()

twins: dict[type, type["Mirror"]] = {}


class Mirror:
    """Subclass it with `of=` an async class, to get each of that class's public methods."""

    _original: ClassVar[type]
    _connection: Connection
    # The engine that the target uses, and the target.
    _bound: tuple[object, Any]

    def __init_subclass__(cls, of: type | None = None) -> None:
        super().__init_subclass__()
        if of is None:
            return
        cls._original, cls.__doc__, twins[of] = of, of.__doc__, cls
        for name, member in inspect.getmembers(of, inspect.isfunction):
            if not name.startswith("_") and name not in vars(cls):
                setattr(cls, name, _method(name, member))

    def __init__(self, /, *arguments: Any, **options: Any) -> None:
        made = _call(self._original, arguments, options)
        if not isinstance(made, Mirror):
            raise InvalidInput(
                "this class needs a handle from logmem.sync.open; for an async handle, "
                f"use logmem.agents.{self._original.__name__}"
            )
        vars(self).update(vars(made))

    @classmethod
    def around(cls, target: Any, connection: Connection, engine: object) -> Self:
        mirror = object.__new__(cls)
        mirror._connection, mirror._bound = connection, (engine, target)
        return mirror

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _mirrored(getattr(self._bound[1], name), self._connection, self._bound[0])

    def __repr__(self) -> str:
        return repr(self._bound[1]).replace("<logmem.", "<logmem.sync.", 1)

    def __reduce__(self) -> Any:
        raise InvalidInput("a handle cannot be copied or pickled; open the store in each process")

    def _target(self) -> Any:
        engine = self._connection.engine()
        bound_to, target = self._bound
        if bound_to is not engine:
            target = rebound(target, engine)
            self._bound = engine, target
        return target


class Stream(Generator[Any, None, None]):
    """An async generator as an iterator. After Ctrl-C it carries on where it was."""

    def __init__(self, source: AsyncGenerator[Any, None]) -> None:
        self._source = source
        self._loop = background.loop()
        self._step: Future[Any] | None = None
        self._closed = False

    def send(self, value: None) -> Any:
        if self._loop is not background.loop():
            raise Unavailable("this iterator was made before a fork; make another in this process")
        if self._closed:
            raise StopIteration
        step = self._step or background.start(lambda: anext(self._source, _END), self._loop)
        self._step = step
        if self._closed:  # By another thread, which looked for a step just too soon.
            step.cancel()
        try:
            found = step.result()
        except Exception:
            if not self._closed:
                raise
            found = _END
        self._step = None
        if found is _END:
            raise StopIteration
        return found

    def throw(self, *error: Any) -> Any:
        self.close()
        super().throw(*error)

    def close(self) -> None:
        """Any thread may call this, to end a loop that another is waiting in."""
        self._closed = True
        if (step := self._step) is not None:
            step.cancel()

    __del__ = close


def twins_of(module: ModuleType) -> dict[str, Any]:
    """A module's public names, with its async functions made blocking."""
    found = {name: getattr(module, name) for name in module.__all__}
    waited = {name: _blocking(f) for name, f in found.items() if inspect.iscoroutinefunction(f)}
    return {**found, **waited, "__all__": module.__all__}


def _blocking(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return _call(function, arguments, options)

    return call


def _method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)
    # A `function` may be async. So it can be given a thread, to be slow in or use the store from.
    threaded = "function" in signature.parameters

    def invoke(target: Any, /, *arguments: Any, **options: Any) -> Any:
        if threaded:
            given = signature.bind(target, *arguments, **options)
            if callable(function := given.arguments.get("function")):
                given.arguments["function"] = partial(call_hook, function)
            arguments, options = given.args[1:], given.kwargs
        # By name, so that instrumenting the async class covers this one.
        return getattr(target, name)(*arguments, **options)

    return wraps(original)(_blocking(invoke))


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    given = (*arguments, *options.values())
    connection = next((each._connection for each in given if isinstance(each, Mirror)), None)
    positional = [*map(_unwrapped, arguments)]
    named = {name: _unwrapped(value) for name, value in options.items()}
    engine = connection and connection.current

    async def finished(step: Callable[[], Any]) -> Any:
        try:
            result = step()
            result = await result if inspect.isawaitable(result) else result
            return _mirrored(result, connection, engine)
        except OutcomeUnknown as unknown:
            unknown.resume = unknown.resume and partial(finished, unknown.resume)
            raise

    return background.block(partial(finished, lambda: function(*positional, **named)))


def _unwrapped(argument: Any) -> Any:
    if isinstance(argument, Mirror):
        return argument._target()
    # A lazy sequence may be slow, or read the store, so it runs in the caller's thread.
    return list(argument) if isinstance(argument, GeneratorType | map | filter) else argument


def _mirrored(result: Any, connection: Connection | None, engine: object) -> Any:
    if connection is not None:
        if type(result) in twins:
            return twins[type(result)].around(result, connection, engine)
        if type(result) is list and result and type(result[0]) in twins:
            return [_mirrored(each, connection, engine) for each in result]
    return Stream(result) if isinstance(result, AsyncGenerator) else result
