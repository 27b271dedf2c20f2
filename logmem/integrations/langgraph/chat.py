"""Keeping a thread's messages as a session too, so that search and consolidation see them.

Every checkpoint holds the whole chat again. So one named key of the thread notes each message that
has been stored, by hashes of its id and its content. That note outlives the message, and so a
message that has been forgotten or has expired is never stored again.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import convert_to_messages, convert_to_openai_messages

from logmem import InvalidInput, Memory, NewMemory, NotFound
from logmem.agents import checkpoints
from logmem.api.calls import verbatim
from logmem.api.forgetting import THREAD_FIELD
from logmem.api.sessions import threads
from logmem.api.sessions.messages import MESSAGE_KIND
from logmem.integrations.injecting import is_block
from logmem.integrations.names import digest, fitted
from logmem.runtime.timing import one_deadline

# Chat messages in OpenAI's shape, by the id that each is stored under.
Chat = dict[str, dict[str, Any]]


def chat_in(state: Mapping[str, Any], messages_key: str) -> Chat:
    """A state with no reducer for messages gives them no ids, so place and content make one."""
    try:
        messages = convert_to_messages(state.get(messages_key) or [])
    except (NotImplementedError, TypeError, ValueError):
        raise InvalidInput(
            f"the state's {messages_key!r} is no list of messages; correct messages_key"
        ) from None
    chat: Chat = {}
    for place, message in enumerate(messages):
        # One message can become several, such as Anthropic's with more than one tool result.
        for part, plain in enumerate(
            convert_to_openai_messages([message], pass_through_unknown_blocks=True)
        ):
            id = message.id or digest(f"{place} {plain}")
            if not is_block(plain):
                chat[fitted(f"{id}.{part}" if part else id)] = plain
    return chat


@one_deadline
async def keep(mem: Memory, thread: str, chat: Chat) -> None:
    """The note is written last. If a crash comes first, the ids keep a repeat from adding any."""
    session, key = session_of(mem, thread), checkpoints.chat_key(thread)
    noted, changed, new = await mem.fetch_named(key, {}), {}, []
    for id, message in chat.items():
        mark, content = (
            digest(id)[:16],
            digest(json.dumps(message, sort_keys=True, default=str))[:8],
        )
        if mark not in noted:
            new.append(NewMemory(message, id, metadata={THREAD_FIELD: thread}))
        elif noted[mark] == content:
            continue
        else:
            with suppress(NotFound):
                await session.revise(id, message)
        changed[mark] = content
    if new:
        await session.remember_many(new, kind=MESSAGE_KIND)
    if changed:
        await mem.update_named(key, verbatim(changed))


async def delete_thread(mem: Memory, thread: str) -> None:
    """The session goes first, since the thread's note is what says that it has one."""
    if await mem.fetch_entry(checkpoints.chat_key(thread)):
        await session_of(mem, thread).forget_where({THREAD_FIELD: thread})
    await threads.delete_thread(mem, thread)


def session_of(mem: Memory, thread: str) -> Memory:
    return mem.scope(conversation=mem.conversation or fitted(thread))
