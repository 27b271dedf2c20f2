"""Conversations of messages, which a `Memory` hands out."""
