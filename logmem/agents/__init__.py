"""What an agent keeps, as thin layers on memories and named keys. Each takes a `Memory` first."""

from logmem.agents.consolidation.batches import Consolidated
from logmem.agents.consolidation.consolidator import Consolidator
from logmem.agents.consolidation.openai import OpenAICompatible
from logmem.agents.context import PromptContext
from logmem.agents.documents import DocumentStore
from logmem.agents.experiences import Experience
from logmem.agents.retrieval import Snippet
from logmem.agents.stores import KeyValueStore, StateStore
from logmem.agents.task_records import Task, TaskEvent
from logmem.agents.tasks import Tasks
from logmem.api.sessions.session import Session, Sessions
from logmem.api.sessions.tokens import count_tokens

__all__ = [
    "Consolidated",
    "Consolidator",
    "DocumentStore",
    "Experience",
    "KeyValueStore",
    "OpenAICompatible",
    "PromptContext",
    "Session",
    "Sessions",
    "Snippet",
    "StateStore",
    "Task",
    "TaskEvent",
    "Tasks",
    "count_tokens",
]
