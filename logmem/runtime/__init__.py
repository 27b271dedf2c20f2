"""Threads, deadlines and optional imports, which every layer uses."""
