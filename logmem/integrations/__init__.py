"""Adapters for other frameworks. Each module needs its extra, and loads only when imported."""
