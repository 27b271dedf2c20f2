"""mcp."""

from logmem.cli.command import command
from logmem.cli.store import EMBEDDER, SCOPE, Store


@command(*SCOPE, EMBEDDER)
async def mcp(store: Store) -> None:
    """Serve memory to an MCP client, on standard input and output.

    The scope is fixed here, and no tool can leave it.

    Examples:
      logmem mcp --path ~/memory --user ana
      logmem mcp --path ~/memory --user ana --agent editor --embedder local
    """
    from logmem.integrations.mcp import serve

    async with store.open(create=True) as scope:
        await serve(scope)
