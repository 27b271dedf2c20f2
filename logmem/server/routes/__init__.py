"""The routes under /v1. Each docstring is the route's description in the OpenAPI document."""

from logmem.server.routes import agents, facts, memories, operations, retention, sessions, state

__all__ = ["agents", "facts", "memories", "operations", "retention", "sessions", "state"]
