"""LangGraph's store and checkpointer, on named keys of the scope that they are given."""

from logmem.runtime.extras import require

require("langgraph.checkpoint.base", "langgraph")

from logmem.integrations.langgraph.saver import LogmemSaver  # noqa: E402
from logmem.integrations.langgraph.store import LogmemStore  # noqa: E402

__all__ = ["LogmemSaver", "LogmemStore"]
