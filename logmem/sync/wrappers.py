"""Wrappers that run an async call on the background loop, and wait for it.

Each keeps the signature and the docstring of what it wraps, for type checkers too. All go through
`wait`, which swaps blocking objects for their async targets on the way in, and back on the way out.
"""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from concurrent.futures import Future
from functools import partial, wraps
from types import GeneratorType
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar

from logmem.client.streams import watches_begun
from logmem.sync import background
from logmem.sync.connection import Connection
from logmem_projections.errors import InvalidInput, OutcomeUnknown, Unavailable

_P = ParamSpec("_P")
_T = TypeVar("_T")
_END: Any = object()

blocking_classes: dict[type, type["Blocking"]] = {}


class Blocking:
    """Stands for an object of the async class `of`, which it keeps as `_target`."""

    _original: ClassVar[type]
    _connection: Connection
    _target: Any

    def __init_subclass__(cls, of: type | None = None) -> None:
        super().__init_subclass__()
        if of is not None:
            cls._original, cls.__doc__, blocking_classes[of] = of, of.__doc__, cls

    def __init__(self, /, *arguments: Any, **options: Any) -> None:
        made = wait(self._original, *arguments, **options)
        if not isinstance(made, Blocking):
            raise InvalidInput(
                "this class needs a handle from logmem.sync.open; for an async handle, "
                f"use logmem.agents.{self._original.__name__}"
            )
        vars(self).update(vars(made))

    @classmethod
    def around(cls, target: Any, connection: Connection) -> Self:
        made = object.__new__(cls)
        vars(made).update(_connection=connection, _target=target)
        return made

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return _wrapped(getattr(self._target, name), self._connection)

    def __repr__(self) -> str:
        return repr(self._target).replace("<logmem.", "<logmem.sync.", 1)

    def __reduce__(self) -> Any:
        raise InvalidInput("a handle cannot be copied or pickled; open the store in each process")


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


class Returns(Generic[_T]):
    """`Returns[X].of` wraps a method whose result is `X` once it is made blocking."""

    @classmethod
    def of(
        cls, original: Callable[Concatenate[Any, _P], Any]
    ) -> Callable[Concatenate[Any, _P], _T]:
        def by_name(target: Any, /, *arguments: Any, **options: Any) -> Any:
            # Looked up at each call, so that instrumenting the async class covers this one.
            return getattr(target, original.__name__)(*arguments, **options)

        return wraps(original)(standalone(by_name))


def method(
    original: Callable[Concatenate[Any, _P], Awaitable[_T]],
) -> Callable[Concatenate[Any, _P], _T]:
    return Returns[Any].of(original)


def plain(original: Callable[Concatenate[Any, _P], _T]) -> Callable[Concatenate[Any, _P], _T]:
    return Returns[Any].of(original)


def stream(
    original: Callable[Concatenate[Any, _P], AsyncIterator[_T]],
) -> Callable[Concatenate[Any, _P], Generator[_T, None, None]]:
    return Returns[Any].of(original)


def constructor(
    original: Callable[Concatenate[Any, _P], object],
) -> Callable[[object], Callable[Concatenate[Any, Blocking, _P], None]]:
    """A decorator, since type checkers take no assigned `__init__`."""
    return lambda _: Blocking.__init__


def function(
    original: Callable[Concatenate[Any, _P], Awaitable[_T]],
) -> Callable[Concatenate[Blocking, _P], _T]:
    """For a function whose first argument is a handle."""
    return standalone(original)


def standalone(original: Callable[_P, Awaitable[_T]]) -> Callable[_P, _T]:
    return wraps(original)(lambda *arguments, **options: wait(original, *arguments, **options))


def wait(call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    given = [each for each in (*arguments, *options.values()) if isinstance(each, Blocking)]
    connection = given[0]._connection if given else None  # noqa: SLF001
    positional = [*map(unwrapped, arguments)]
    named = {name: unwrapped(value) for name, value in options.items()}

    async def finished(step: Callable[[], Any]) -> Any:
        try:
            result = step()
            if isinstance(result, AsyncGenerator):
                await watches_begun()
            return _wrapped(await result if inspect.isawaitable(result) else result, connection)
        except OutcomeUnknown as unknown:
            unknown.resume = unknown.resume and partial(finished, unknown.resume)
            raise

    return background.block(partial(finished, lambda: call(*positional, **named)))


def unwrapped(argument: Any) -> Any:
    """A blocking object's target, with its store open in this process."""
    if isinstance(argument, Blocking):
        argument._connection.connect()  # noqa: SLF001
        return argument._target  # noqa: SLF001
    # A lazy sequence may be slow, or read the store, so it runs in the caller's thread.
    return list(argument) if isinstance(argument, GeneratorType | map | filter) else argument


def _wrapped(result: Any, connection: Connection | None) -> Any:
    if connection is not None:
        if type(result) in blocking_classes:
            return blocking_classes[type(result)].around(result, connection)
        if type(result) is list and result and type(result[0]) in blocking_classes:
            return [_wrapped(each, connection) for each in result]
    return Stream(result) if isinstance(result, AsyncGenerator) else result
