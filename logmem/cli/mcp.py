"""mcp: serving a client, or printing what its configuration needs."""

import json
import os
import shlex
import sys

import click

from logmem.cli import output
from logmem.cli.command import command
from logmem.cli.target import EMBEDDER, PURGE_AFTER, QUOTAS, SCOPE, SHARED, Target

# Where each client keeps its servers.
_CLIENTS = {
    "claude-desktop": "claude_desktop_config.json",
    "claude-code": "a command to run",
    "cursor": ".cursor/mcp.json",
    "vscode": ".vscode/mcp.json",
    "codex": "~/.codex/config.toml",
    "gemini": "~/.gemini/settings.json",
}
# A password or a key for Kafka is never printed, so the options for signing in are not among these.
_PASSED_ON = (
    *("log", "user", "agent", "conversation", "embedder", "redactor"),
    *("quota_memories", "quota_bytes"),
)


@command(*SCOPE, SHARED, EMBEDDER, PURGE_AFTER, *QUOTAS)
@click.option("--all-users", is_flag=True, help="Let the tools reach several users' memories.")
@click.option(
    "--config",
    type=click.Choice([*_CLIENTS]),
    metavar="CLIENT",
    help=f"Print the configuration for a client, and end: {', '.join(_CLIENTS)}.",
)
async def mcp(target: Target, all_users: bool, config: str | None) -> None:
    """Serve memory to an MCP client, on standard input and output.

    The scope is fixed here, and no tool can leave it. On a terminal, where there is no client, it
    prints each common client's configuration instead.

    Examples:
      logmem mcp --path ~/memory --user ana --config claude-desktop
      logmem mcp --path ~/memory --user ana --agent editor --embedder local
    """
    from logmem.integrations.mcp import serve

    if config is None and not sys.stdin.isatty():
        async with target.open(create=True) as scope:
            return await serve(scope, shared=target.shared_with(scope), all_users=all_users)
    words = _words_for(target) + ["--all-users"] * all_users
    for client in [config] if config else _CLIENTS:
        output.remark(f"For {client} ({_CLIENTS[client]}):")
        output.say(_configuration(client, words))
    if target.security:
        output.remark("Add your options for signing in to Kafka, which are not printed.")
    return None


def _words_for(target: Target) -> list[str]:
    """With full paths, since a client chooses its own working folder and `PATH`."""
    words = ["-m", "logmem", "mcp", "--path", os.path.abspath(target.path)]
    words += [f"--namespace={target.namespace}"] * (target.namespace != "default")
    for name in _PASSED_ON:
        if (value := getattr(target, name)) is not None:
            words.append(f"--{name.replace('_', '-')}={value}")
    return words + ["--shared"] * target.shared


def _configuration(client: str, words: list[str]) -> str:
    server = {"command": sys.executable, "args": words}
    if client == "claude-code":
        return shlex.join(["claude", "mcp", "add", "memory", "--", sys.executable, *words])
    if client == "codex":
        lines = [
            f"{name} = {json.dumps(each, ensure_ascii=False)}" for name, each in server.items()
        ]
        return "\n".join(["[mcp_servers.memory]", *lines])
    if client == "vscode":
        return json.dumps({"servers": {"memory": {"type": "stdio", **server}}}, indent=2)
    return json.dumps({"mcpServers": {"memory": server}}, indent=2)
