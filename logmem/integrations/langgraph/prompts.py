"""A step that goes before a chat model, and adds the user's memory to the messages it is sent."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from logmem import InvalidInput
from logmem.integrations.bridge import Bridge, Handle
from logmem.integrations.injecting import block_for
from logmem.integrations.names import fitted


def memory_prompt(
    memory: Handle,
    *,
    user_key: str | None = None,
    messages_key: str = "messages",
    system: str | None = None,
    **options: Any,
) -> Runnable[Any, list[BaseMessage]]:
    """It takes a graph's state or a list of messages, and writes to no state, so nothing is stored.

    `user_key` is as for `LogmemSaver`, and `options` are those of `PromptContext`.
    """
    whole = Bridge(memory)

    def prepared(state: Any, config: RunnableConfig) -> tuple[Bridge, list[BaseMessage], int, Any]:
        given = config.get("configurable", {})
        if user_key is not None and given.get(user_key) is None:
            raise InvalidInput(f'this call names no user; put {user_key!r} in "configurable"')
        listed = (
            state[messages_key]
            if isinstance(state, Mapping)
            else getattr(state, messages_key, state)
        )
        messages = [*[SystemMessage(system or "")] * bool(system), *convert_to_messages(listed)]
        last = max((n for n, each in enumerate(messages) if each.type == "human"), default=-1)
        thread = given.get("thread_id")
        chat = memory.conversation or (None if thread is None else fitted(str(thread)))
        bridge = whole if user_key is None else whole.for_user(given[user_key])
        return bridge, messages, last, chat

    def with_block(messages: list[BaseMessage], last: int, block: str) -> list[BaseMessage]:
        return [*messages[:last], HumanMessage(block), *messages[last:]] if block else messages

    def blocking(state: Any, config: RunnableConfig) -> list[BaseMessage]:
        bridge, messages, last, chat = prepared(state, config)
        if last < 0:
            return messages
        return with_block(
            messages, last, bridge.block(block_for, str(messages[last].text), chat, options)
        )

    async def awaited(state: Any, config: RunnableConfig) -> list[BaseMessage]:
        bridge, messages, last, chat = prepared(state, config)
        if last < 0:
            return messages
        return with_block(
            messages, last, await bridge.run(block_for, str(messages[last].text), chat, options)
        )

    return RunnableLambda(blocking, awaited, name="memory_prompt")
