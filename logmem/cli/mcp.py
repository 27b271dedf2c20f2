"""mcp."""

import click

from logmem.cli.command import command
from logmem.cli.target import EMBEDDER, QUOTAS, SCOPE, SHARED, Target


@command(*SCOPE, SHARED, EMBEDDER, *QUOTAS)
@click.option("--all-users", is_flag=True, help="Let the tools reach several users' memories.")
async def mcp(target: Target, all_users: bool) -> None:
    """Serve memory to an MCP client, on standard input and output.

    The scope is fixed here, and no tool can leave it.

    Examples:
      logmem mcp --path ~/memory --user ana
      logmem mcp --path ~/memory --user ana --agent editor --embedder local
    """
    from logmem.integrations.mcp import serve

    async with target.open(create=True) as scope:
        await serve(scope, shared=target.shared_with(scope), all_users=all_users)
