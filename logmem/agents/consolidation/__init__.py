"""Turning conversations into facts, with a model whose decisions are logged as ordinary events."""
