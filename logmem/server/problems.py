"""Errors as RFC 9457 problems. What went wrong inside the server is logged, and not told."""

import logging
from http import HTTPStatus

import msgspec

from logmem.client.errors import ERRORS, Lost, NotReady, Problem, TooLateToRetry
from logmem.runtime.extras import MissingExtra
from logmem_projections.errors import InvalidInput, LogmemError, OutcomeUnknown

MEDIA_TYPE = b"application/problem+json"

_LONGEST_DETAIL = 1000
# These errors' own messages name the server's folders, brokers and offsets, so tenants get these.
_DETAILS = {
    "unavailable": "the store could not be used in time, and nothing was written; try again",
    "outcome_unknown": "the write may or may not have landed; retry with the same Idempotency-Key",
    "halted": "that projection has halted; `logmem status` on the server says why",
    "corrupt": "the store is damaged; the server's log says more",
    "internal": "the server failed; its log says more",
}

_logger = logging.getLogger("logmem.server")


def problem_of(error: Exception, route: str) -> Problem:
    if isinstance(error, msgspec.DecodeError | UnicodeError):
        error = InvalidInput(f"the request is not as this route takes it: {error}")
    elif isinstance(error, RecursionError):
        error = InvalidInput("the request is nested more than 100 levels deep; flatten it")
    elif isinstance(error, OutcomeUnknown) and error.resume is None and not isinstance(error, Lost):
        error = TooLateToRetry(*error.args)
    kind = next((kind for kind in ERRORS if isinstance(error, kind)), LogmemError)
    code, status = ERRORS[kind]
    detail = str(error)
    if code in _DETAILS and not isinstance(error, MissingExtra | NotReady):
        # Only logmem's messages are known to quote no memory.
        known = {"error": detail} if isinstance(error, LogmemError) else {}
        fields = {"route": route, "exception": type(error).__name__, **known}
        level = logging.ERROR if status == 500 else logging.DEBUG
        _logger.log(level, "request failed", extra={"fields": fields}, exc_info=error)
        detail = _DETAILS[code]
    detail = detail[:_LONGEST_DETAIL].encode(errors="replace").decode()
    return Problem(HTTPStatus(status).phrase, status, code, detail)


def headers_for(problem: Problem) -> list[tuple[bytes, bytes]]:
    if problem.status == 401:
        return [(b"www-authenticate", b"Bearer")]
    return [(b"retry-after", b"1")] if problem.status in (429, 503) else []
