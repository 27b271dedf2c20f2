"""Errors over HTTP: one table gives each class its code and status, for both ends."""

from msgspec import Struct

from logmem_projections.errors import (
    Conflict,
    Corrupt,
    InvalidInput,
    LogmemError,
    LogMismatch,
    NeedsUpgrade,
    NotFound,
    OutcomeUnknown,
    QuotaExceeded,
    ScopeError,
    Unavailable,
)
from logmem_projections.fold.custom import Halted


class Problem(Struct):
    """An error, as RFC 9457 has it. `code` is stable, and `detail` is for people."""

    title: str
    status: int
    code: str
    detail: str


class Unauthorized(ScopeError):
    """The token is missing, unknown, expired or revoked."""


class Forbidden(ScopeError):
    """The token lacks the right."""


class PreconditionFailed(Conflict):
    """`If-Match` or `If-None-Match` did not hold."""


class TooLarge(InvalidInput):
    """A request or an answer is past a limit on size."""


class KeyReused(InvalidInput):
    """An `Idempotency-Key` came with another request than before."""


class UnsupportedType(InvalidInput):
    """The route cannot read this `Content-Type`."""


class WrongMethod(InvalidInput):
    """The path has no such method."""


class Lost(OutcomeUnknown):
    """A proxy or a server passed the request on, and got no answer."""


class RateLimited(Unavailable):
    """The token has too many requests or streams."""


class NotReady(Unavailable):
    """This server is starting or stopping. Another may answer, or this one in a moment."""


class TooLateToRetry(OutcomeUnknown):
    """The retry could not be applied safely, and no later one can."""


# Each class comes before its bases.
ERRORS: dict[type[LogmemError], tuple[str, int]] = {
    Unauthorized: ("unauthorized", 401),
    Forbidden: ("forbidden", 403),
    PreconditionFailed: ("precondition_failed", 412),
    TooLarge: ("too_large", 413),
    KeyReused: ("idempotency_key_reused", 422),
    UnsupportedType: ("unsupported_media_type", 415),
    WrongMethod: ("method_not_allowed", 405),
    Lost: ("bad_gateway", 502),
    RateLimited: ("rate_limited", 429),
    NotReady: ("not_ready", 503),
    TooLateToRetry: ("too_late_to_retry", 504),
    NeedsUpgrade: ("needs_upgrade", 409),
    InvalidInput: ("invalid_input", 400),
    ScopeError: ("outside_scope", 403),
    NotFound: ("not_found", 404),
    Conflict: ("conflict", 409),
    LogMismatch: ("log_mismatch", 409),
    QuotaExceeded: ("quota_exceeded", 413),
    Unavailable: ("unavailable", 503),
    OutcomeUnknown: ("outcome_unknown", 504),
    Halted: ("halted", 500),
    Corrupt: ("corrupt", 500),
    LogmemError: ("internal", 500),
}
_BY_CODE = {code: kind for kind, (code, _) in ERRORS.items()}


def error_of(problem: Problem) -> LogmemError:
    return _BY_CODE.get(problem.code, LogmemError)(problem.detail)
