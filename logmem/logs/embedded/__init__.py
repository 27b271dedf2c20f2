"""The log that needs no broker: log.py, and its file format in segments.py."""
