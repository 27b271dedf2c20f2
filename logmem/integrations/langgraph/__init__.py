"""LangGraph's store and checkpointer, and a step that adds the user's memory to a prompt."""

from logmem.runtime.extras import require

require("langgraph.checkpoint.base", "langgraph")

from logmem.integrations.langgraph.prompts import memory_prompt  # noqa: E402
from logmem.integrations.langgraph.saver import LogmemSaver  # noqa: E402
from logmem.integrations.langgraph.store import LogmemStore  # noqa: E402

__all__ = ["LogmemSaver", "LogmemStore", "memory_prompt"]
