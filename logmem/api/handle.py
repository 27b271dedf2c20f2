"""Memories and named state together. Sessions are built on this, and `Memory` offers them."""

from logmem.api.memory_writes import MemoryWrites
from logmem.api.named_state import NamedState


class Handle(MemoryWrites, NamedState):
    """A scope's memories and named keys."""
