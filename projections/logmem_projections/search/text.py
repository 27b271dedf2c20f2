"""The text that stands for a memory's content."""

import json
import re
from collections.abc import Iterator
from typing import Any

# A memory of this kind is never a turn of its conversation.
EXPERIENCE_KIND = "experience"

_LABEL = re.compile(r"\s*(\w[\w .'-]{0,30}):\s")
_UNICODE_ESCAPES = re.compile(r"(?:\\{1,4}u[0-9a-fA-F]{4})+")
_SPACE_ESCAPES = re.compile(r"\\[\\nrt]")
_HOLDS_JSON = re.compile(r'^"|[{\[]\s*"').search


def text_of(content: Any) -> str:
    """A string as it is, JSON by its strings and numbers, and a chat message as a transcript line.

    Bytes have no text.
    """
    if isinstance(content, str):
        return content
    if isinstance(content, dict) and isinstance(content.get("role"), str):
        label = "name" if isinstance(content.get("name"), str) else "role"
        said = content.get("content") if len(content) == 2 and label == "role" else None
        if not isinstance(said, str) or said.startswith("data:"):
            said = "\n".join(_strings([value for key, value in content.items() if key != label]))
        return f"{content[label]}: {said}"
    return "\n".join(_strings(content))


def searched_text(content: Any) -> str:
    """As `text_of`, with the escapes undone in any JSON that was stored as a string."""
    text = text_of(content)
    if "\\" in text:
        text = _UNICODE_ESCAPES.sub(_unescaped, text)
        if _HOLDS_JSON(text):
            text = _SPACE_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text)
    return text


def speaker_of(text: str) -> str:
    """The label of a transcript line such as `Ana: hello`, or nothing."""
    label = _LABEL.match(text)
    return label[1] if label else ""


def _unescaped(escapes: re.Match[str]) -> str:
    text: str = json.loads('"' + re.sub(r"\\+", r"\\", escapes[0]) + '"')
    # Half of a surrogate pair cannot be encoded.
    return text.encode(errors="replace").decode()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if not (value.startswith("data:") and ";base64," in value[:100]):
            yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30:
        yield str(value)
