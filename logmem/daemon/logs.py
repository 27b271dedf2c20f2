"""Structured logs: one JSON object a line, and never the content of a memory."""

import logging
import sys
from datetime import UTC, datetime

from logmem.transfer.escapes import json_text, visible


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": visible(record.getMessage()),
            **getattr(record, "fields", {}),
        }
        # Only the type: an embedder's or a projection's own message may quote what it was given.
        if record.exc_info and record.exc_info[0]:
            entry["exception"] = record.exc_info[0].__name__
        return json_text(entry)


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("logmem").setLevel(level.upper())
    # The Kafka client reports each failed attempt, many times a second, and may quote records.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)
