"""Prompts, the profile, consolidation and export: what is built on a handle's own calls."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from logmem.agents import Consolidated, Consolidator, PromptContext, count_tokens
from logmem.server import idempotency
from logmem.server.declared import arguments_in, struct_for
from logmem.server.exchange import Exchange, Framing
from logmem.server.routing import route
from logmem.server.shapes import Given, schema_of
from logmem.server.tenant import check_may_write
from logmem.server.turns import Turn, turn_of, wants_turns
from logmem.transfer.escapes import json_text
from logmem.transfer.exporting import exported_rows
from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import Name

_CHUNK_BYTES = 32 * 1024
# The last line of an export that failed is no row, so `import` refuses the file.
_LINES = Framing(
    b"application/x-ndjson",
    b"\n",
    b"",
    lambda problem: f"The export is incomplete: {json_text(problem)}\n".encode(),
)


class _Asked(Given):
    input: dict[str, Any] | str | None = None
    session: Name | None = None
    receipt: Name | None = None


class Prompt(Struct):
    """The same prompt as messages for a chat API, and as one text. `tokens` counts the first.

    With `Prefer: turns`, `turns` has the messages as logmem reads them.
    """

    messages: list[dict[str, Any]]
    text: str
    tokens: int
    turns: list[Turn] | UnsetType = UNSET


class Profile(Struct):
    text: str


NewPrompt = struct_for(
    PromptContext.__init__, "NewPrompt", without=["retriever_timeout"], base=_Asked
)
_Budget = struct_for(PromptContext.profile, "profile_query", in_query=True)
_Run = struct_for(Consolidator.run, "Consolidation")
_Done = schema_of(Consolidated, "What the run did.")


@route("POST", "/v1/prompt", "read", types={"body": NewPrompt})
async def prompt(exchange: Exchange, body: Any) -> Prompt:
    """A prompt for the `input`, or with none for the `session`'s last turn.

    It stores nothing unless it is given a `receipt`, which is a write.
    """
    if body.receipt is not None:
        check_may_write(exchange.caller.grant)
    mem = exchange.mem
    options = arguments_in(body, exchange, mem)
    input, session, receipt = map(options.pop, ("input", "session", "receipt"))
    context = PromptContext(mem, **options)
    text = await context.text(input, session=session)
    messages = await context.messages(input, session=session, receipt=receipt)
    turns = [*map(turn_of, messages)] if wants_turns(exchange.headers) else UNSET
    return Prompt(messages, text, count_tokens(messages), turns)


@route("GET", "/v1/profile", types={"query": _Budget})
async def profile(exchange: Exchange, query: Any) -> Profile:
    """The scope's current facts as one block of text, or an empty text."""
    return Profile(await PromptContext(exchange.mem).profile(query.max_tokens))


@route("POST", "/v1/consolidate", types={"body": _Run, "return": _Done})
async def consolidate(exchange: Exchange, body: Any) -> Any:
    """Have the server's model turn the scope's new messages into facts, each only once."""
    if (key := exchange.headers.get(b"idempotency-key")) is not None:
        idempotency.check_key(key)
    if (consolidator_for := exchange.serving.consolidator_for) is None:
        raise InvalidInput("this server has no model; start it with --model or --model-function")
    # Its progress is stored where the tenant can read it, so the offsets in it are encrypted.
    mem = exchange.sealed
    return (await consolidator_for(mem).run(**arguments_in(body, exchange, mem))).to_dict()


@route("GET", "/v1/export", lines=True)
async def export(exchange: Exchange) -> int:
    """The scope's data as JSON Lines, which `logmem import` reads."""

    async def chunks() -> AsyncGenerator[bytes, None]:
        chunk = bytearray()
        async with aclosing(exported_rows(exchange.sealed, typed=True, history=False)) as rows:
            async for row in rows:
                chunk += f"{json_text(row)}\n".encode()
                if len(chunk) >= _CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
        yield bytes(chunk)

    return await exchange.stream(_LINES, chunks())
