"""OpenTelemetry spans. Until `instrument` is called, no call passes through this module.

A span has the operation, a count of results and an error's type. An error's message and
traceback are left out, since they may quote a key or a query.
"""

import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import wraps
from importlib.metadata import version
from typing import Any

from logmem import Memory
from logmem.runtime.extras import require

require("opentelemetry.trace", "otel")

from opentelemetry import trace  # noqa: E402

__all__ = ["instrument", "uninstrument"]

_Method = Callable[..., Awaitable[Any]]
_RETURN_ROWS = ("recall", "list_named", "find_named", "history")

_originals: dict[tuple[type, str], _Method] = {}
# One method often calls another, which is not the user's business.
_inside = ContextVar("logmem_inside_span", default=False)


def instrument(tracer_provider: trace.TracerProvider | None = None) -> None:
    """Give each call on every handle a span, from the global provider unless one is passed."""
    uninstrument()
    tracer = trace.get_tracer("logmem", version("logmem"), tracer_provider)
    for owner in Memory.__mro__:
        for name, method in list(vars(owner).items()):
            if inspect.iscoroutinefunction(method) and not name.startswith("_"):
                _originals[owner, name] = method
                setattr(owner, name, _traced(tracer, name, method))


def uninstrument() -> None:
    while _originals:
        (owner, name), method = _originals.popitem()
        setattr(owner, name, method)


def _traced(tracer: trace.Tracer, name: str, method: _Method) -> _Method:
    attributes = {"db.system.name": "logmem", "db.operation.name": name}

    @wraps(method)
    async def call(*arguments: Any, **options: Any) -> Any:
        if _inside.get():
            return await method(*arguments, **options)
        with tracer.start_as_current_span(
            f"logmem.{name}",
            kind=trace.SpanKind.CLIENT,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            outside = _inside.set(True)
            try:
                result = await method(*arguments, **options)
            except Exception as error:
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(trace.StatusCode.ERROR)
                raise
            finally:
                _inside.reset(outside)
            if name in _RETURN_ROWS:
                span.set_attribute("db.response.returned_rows", len(result))
            return result

    return call
