"""Deleting a LangGraph thread, which holds the text of its session's messages too."""

from logmem.api.forgetting import THREAD_FIELD, threads_holding
from logmem.api.handle import Handle
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.engine.backend import Write
from logmem_projections.format.checkpoints import CHAT, CHUNKS, ROWS, WRITES, key_for
from logmem_projections.format.events import Unset

_KEYS_PER_WRITE = 200


async def delete_thread(mem: Handle, thread: str) -> None:
    """The note of its chat goes last, since that is how a repeat of this finds the thread."""
    backend, scope = backend_of(mem), scope_of_handle(mem)
    for root in (ROWS, WRITES, CHUNKS, CHAT):
        prefix = key_for(root, thread)
        while page := await mem.list_named(prefix, limit=_KEYS_PER_WRITE, consistency="fresh"):
            time, _ = backend.clock.stamp()
            events = [Unset(2, time, scope, e.key, intent=backend.clock.stamp()[1]) for e in page]
            await backend.write(Write(events, is_last=False))


async def delete_threads_of(chat: Handle, wider: Handle) -> None:
    """A saver keeps a thread in the session's own scope, or in that scope with no conversation."""
    newest = await chat.recall(where={THREAD_FIELD: {"$exists": True}}, limit=1)
    for thread in {str(chat.conversation), *threads_holding(newest)}:
        for home in (chat, wider):
            agents = [] if home.agent else await home.list_scopes("agent")
            for each in (home, *(home.scope(agent=agent) for agent in agents)):
                if await each.fetch_entry(key_for(CHAT, thread), consistency="local"):
                    await delete_thread(each, thread)
