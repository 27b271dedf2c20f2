"""What every handle has: a scope, and the back end that it shares with the others."""

from collections.abc import Sequence
from numbers import Integral
from typing import Self, TypeAlias, TypeVar
from uuid import UUID

from msgspec.structs import replace

from logmem.api.arguments import NOT_GIVEN
from logmem.engine.backend import Backend, Write, interpreting, result_of
from logmem_projections.errors import OutcomeUnknown, ScopeError
from logmem_projections.format.events import Event, Scope
from logmem_projections.format.values import check_name

_T = TypeVar("_T")
Name: TypeAlias = str | int | UUID


class ScopedHandle:
    def __init__(self, backend: Backend, scope: Scope) -> None:
        self._backend = backend
        self._scope = scope

    @property
    def namespace(self) -> str:
        return self._scope.namespace

    @property
    def user(self) -> str | None:
        return self._scope.user

    @property
    def agent(self) -> str | None:
        return self._scope.agent

    @property
    def conversation(self) -> str | None:
        return self._scope.conversation

    def scope(
        self, *, user: Name = NOT_GIVEN, agent: Name = NOT_GIVEN, conversation: Name = NOT_GIVEN
    ) -> Self:
        """A narrower view of the same store. It holds no resources, so make as many as you like."""
        names = {}
        for field, given in (("user", user), ("agent", agent), ("conversation", conversation)):
            if given is NOT_GIVEN:
                continue
            name = names[field] = check_name(_spelt(given), field)
            if getattr(self._scope, field) not in (None, name):
                raise ScopeError(
                    f"this scope's {field} is already set, and a scope can only narrow; "
                    f"make the other {field}'s scope from a wider handle"
                )
        return type(self)(self._backend, replace(self._scope, **names))

    async def _append(self, events: Sequence[Event], result: _T, *, atomic: bool = False) -> _T:
        """Log events that have no outcome to learn, and return `result`."""
        try:
            await self._backend.write(Write(events, result, atomic))
        except OutcomeUnknown as unknown:
            raise interpreting(unknown, lambda *_: result) from None
        return result

    async def _apply(self, events: Sequence[Event], result: _T) -> _T:
        """Log an intent that cannot be refused, and what must land with it. Returns `result`."""
        write = Write(events, result, decides=True, certain=True)
        return await result_of(self._backend.write(write), lambda *_: result)

    def __repr__(self) -> str:
        fields = ((name, getattr(self._scope, name)) for name in Scope.__struct_fields__)
        shown = " ".join(f"{name}={value!r}" for name, value in fields if value is not None)
        return f"<logmem.{type(self).__name__} {shown}>"


# Other scopes that a read also draws on.
Shared: TypeAlias = Sequence[ScopedHandle]


def _spelt(name: object) -> object:
    """A database's key names the same scope as its text does."""
    is_key = isinstance(name, UUID | Integral) and not isinstance(name, bool)
    return str(name) if is_key and not (isinstance(name, int) and name.bit_length() > 512) else name


def backend_of(handle: ScopedHandle) -> Backend:
    """For logmem's own layers. These two keep a handle's public names few."""
    return handle._backend  # noqa: SLF001


def scope_of_handle(handle: ScopedHandle) -> Scope:
    return handle._scope  # noqa: SLF001
