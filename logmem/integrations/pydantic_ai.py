"""A capability for Pydantic AI: each prompt gets the user's memory, and each run is stored."""

from dataclasses import replace
from typing import Any

from logmem import Memory
from logmem.integrations import injecting
from logmem.integrations.bridge import Bridge, Handle
from logmem.integrations.names import fitted
from logmem.runtime.extras import require

require("pydantic_ai", "pydantic-ai")

from pydantic_ai import AgentRunResult, RunContext  # noqa: E402
from pydantic_ai.capabilities import AbstractCapability  # noqa: E402
from pydantic_ai.messages import (  # noqa: E402
    ModelMessagesTypeAdapter,
    ModelRequest,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestContext  # noqa: E402

__all__ = ["LogmemCapability"]


class LogmemCapability(AbstractCapability[Any]):
    """Give it one user's handle. A run's messages go to the session of its `conversation_id`.

    `options` are those of `PromptContext`.
    """

    def __init__(self, memory: Handle, **options: Any) -> None:
        self._bridge = Bridge(memory)
        self._conversation = memory.conversation
        self._options = options

    @classmethod
    def get_serialization_name(cls) -> None:
        """An open handle cannot be written into an agent's specification."""

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """What this hook changes is sent to the model, and is not part of the run's history."""
        messages = [*request_context.messages]
        asked = [
            (number, place, part)
            for number, message in enumerate(messages)
            for place, part in enumerate(message.parts)
            if isinstance(part, UserPromptPart)
        ]
        if not asked:
            return request_context
        number, place, part = asked[-1]
        pieces = [part.content] if isinstance(part.content, str) else part.content
        question = "\n".join(piece for piece in pieces if isinstance(piece, str))
        block = await self._bridge.run(
            injecting.block_for, question, self._chat(ctx), self._options
        )
        if block and isinstance(request := messages[number], ModelRequest):
            parts = [*request.parts[:place], UserPromptPart(block), *request.parts[place:]]
            messages[number] = replace(request, parts=parts)
        return replace(request_context, messages=messages)

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        messages = ModelMessagesTypeAdapter.dump_python(result.new_messages(), mode="json")

        async def store(mem: Memory) -> None:
            await mem.session(self._chat(ctx)).add_messages(messages)

        await self._bridge.run(store)
        return result

    def _chat(self, ctx: RunContext[Any]) -> str:
        return self._conversation or fitted(str(ctx.conversation_id))
