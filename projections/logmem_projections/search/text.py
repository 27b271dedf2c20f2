"""The text that stands for a memory's content."""

import re
from collections.abc import Iterator
from typing import Any

# A memory of this kind is never a turn of its conversation.
EXPERIENCE_KIND = "experience"

_LABEL = re.compile(r"\s*(\w[\w .'-]{0,30}):\s")


def text_of(content: Any) -> str:
    """A string as it is, JSON by its strings and numbers, and a chat message as a transcript line.

    Bytes have no text.
    """
    if isinstance(content, str):
        return content
    if isinstance(content, dict) and isinstance(content.get("role"), str):
        label = "name" if isinstance(content.get("name"), str) else "role"
        said = "\n".join(_strings([value for key, value in content.items() if key != label]))
        return f"{content[label]}: {said}"
    return "\n".join(_strings(content))


def speaker_of(text: str) -> str:
    """The label of a transcript line such as `Ana: hello`, or nothing."""
    label = _LABEL.match(text)
    return label[1] if label else ""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if not (value.startswith("data:") and ";base64," in value[:100]):
            yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30:
        yield str(value)
