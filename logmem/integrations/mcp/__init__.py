"""An MCP server for one scope. No tool takes a scope, and an unknown argument is an error."""

from logmem.runtime.extras import require

require("mcp.server.lowlevel", "mcp")

from logmem.integrations.mcp.serving import serve, server  # noqa: E402

__all__ = ["serve", "server"]
