"""A memory engine for AI agents: an append-only log, folded into LMDB. Start at `open`."""

import logging

from logmem.api.memory import Memory
from logmem.api.memory_writes import NewMemory
from logmem.api.opening import open
from logmem.api.sessions.session import Session
from logmem.client.connecting import connect
from logmem.engine.backend import Stats
from logmem.engine.options import Quota
from logmem_projections.errors import (
    Conflict,
    Corrupt,
    InvalidInput,
    LogmemError,
    LogMismatch,
    NotFound,
    OutcomeUnknown,
    QuotaExceeded,
    ScopeError,
    Unavailable,
)
from logmem_projections.fold.custom import Halted, Projection, View
from logmem_projections.fold.effects import Change
from logmem_projections.fold.usage import Usage
from logmem_projections.format.conversion import jsonable
from logmem_projections.query.lookups import Feedback
from logmem_projections.query.receipts import Receipt
from logmem_projections.query.retention import Overdue
from logmem_projections.query.store_wide import Retention
from logmem_projections.rows.types import Entry, Item

__all__ = [
    "Change",
    "Conflict",
    "Corrupt",
    "Entry",
    "Feedback",
    "Halted",
    "InvalidInput",
    "Item",
    "LogMismatch",
    "LogmemError",
    "Memory",
    "NewMemory",
    "NotFound",
    "OutcomeUnknown",
    "Overdue",
    "Projection",
    "Quota",
    "QuotaExceeded",
    "Receipt",
    "Retention",
    "ScopeError",
    "Session",
    "Stats",
    "Unavailable",
    "Usage",
    "View",
    "connect",
    "jsonable",
    "open",
]

logging.getLogger("logmem").addHandler(logging.NullHandler())
