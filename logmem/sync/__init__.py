"""logmem without `await`. Calls run on one background event loop, so any thread may make them."""

from logmem.sync import admin, transfer
from logmem.sync.background import OutcomeUnknown
from logmem.sync.layers import (
    Consolidator,
    DocumentStore,
    KeyValueStore,
    PromptContext,
    StateStore,
    Tasks,
)
from logmem.sync.memory import Memory, Projected, Session, Sessions, connect, open

__all__ = [
    "Consolidator",
    "DocumentStore",
    "KeyValueStore",
    "Memory",
    "OutcomeUnknown",
    "Projected",
    "PromptContext",
    "Session",
    "Sessions",
    "StateStore",
    "Tasks",
    "admin",
    "connect",
    "open",
    "transfer",
]
