"""The block of memory that an adapter adds to each prompt. The framework supplies the history."""

from collections.abc import Mapping
from typing import Any

from logmem import Memory
from logmem.agents import PromptContext
from logmem.agents.retrieval import without_own_blocks

_DEFAULTS = {"search_memory": True, "profile_tokens": 500, "max_tokens": 2000}


async def block_for(
    mem: Memory, question: str, conversation: str | None, options: Mapping[str, Any]
) -> str:
    """The user's profile and the memories that bear on the question, or an empty text.

    `options` are those of `PromptContext`.
    """
    context = PromptContext(mem, **{**_DEFAULTS, **options, "turns": 0, "clip": True})
    *before, _ = await context.messages(question, session=conversation)
    return "\n\n".join(each["content"] for each in before if is_block(each))


def is_block(message: object) -> bool:
    text = message.get("content") if isinstance(message, dict) else None
    return isinstance(text, str) and bool(text) and not without_own_blocks(text).strip()
