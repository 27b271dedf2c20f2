"""The text that stands for a memory's content."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from logmem_projections.format.messages import common_form, is_chat

# A memory of this kind is never a turn of its conversation.
EXPERIENCE_KIND = "experience"

# A pattern that spans whole scripts takes milliseconds to compile, so that waits for its first use.
compiled: Callable[[str], re.Pattern[str]] = cache(re.compile)

_LABEL = r"\s*(\w[\w .'-]{0,30})(?::\s|：|:(?=[\u3040-\u9fff]))"
_UNICODE_ESCAPES = re.compile(r"(?:\\{1,4}u[0-9a-fA-F]{4})+")
_SPACE_ESCAPES = re.compile(r"\\[\\nrt]")
_HOLDS_JSON = re.compile(r'^"|[{\[]\s*"').search
# A data URL, or a long run of base64, which may be wrapped into lines.
_BASE64 = re.compile(
    r"data:[\w/+.;=-]{0,100};base64,[\w+/%=-]*(?:(?:\r?\n|\\n)[\w+/=-]{60,})*"
    r"|(?<![\w+/-])(?:[\w+/-]{60,}(?:\r?\n|\\n))*[\w+/-]{60,}(?:\r?\n[\w+/-]+(?==))?=*",
    re.ASCII,
)
_SHORTEST_BASE64 = 200


def text_of(content: Any) -> str:
    """A string as it is, JSON by its strings and numbers, and a chat message as a transcript line.

    Bytes have no text.
    """
    if isinstance(content, str):
        return content
    if isinstance(content, dict) and "role" not in content and is_chat(content):
        content = common_form(content)
    if isinstance(content, dict) and isinstance(content.get("role"), str):
        label = "name" if isinstance(content.get("name"), str) else "role"
        said = content.get("content") if len(content) == 2 and label == "role" else None
        if not isinstance(said, str) or said.startswith("data:"):
            said = "\n".join(_strings([value for key, value in content.items() if key != label]))
        return f"{content[label]}: {said}"
    return "\n".join(_strings(content))


def searched_text(content: Any) -> str:
    """As `text_of`, without base64, and with the escapes undone in JSON stored as a string."""
    text = without_base64(text_of(content))
    if "\\" in text:
        text = _UNICODE_ESCAPES.sub(_unescaped, text)
        if _HOLDS_JSON(text):
            text = _SPACE_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text)
    return text


def without_base64(text: str) -> str:
    """An encoded picture or file is no words, though most short words occur in it by chance."""
    # Prose has a space in every stretch, and looking for one is far faster than the pattern.
    start = 0
    while len(text) - start >= _SHORTEST_BASE64:
        if not (start := text.rfind(" ", start, start + _SHORTEST_BASE64) + 1):
            return _BASE64.sub(lambda found: "" if _is_base64(found[0]) else found[0], text)
    return text


def _is_base64(run: str) -> bool:
    """A list of hashes is as long, but has no capitals."""
    return run.startswith("data:") or (len(run) >= _SHORTEST_BASE64 and run != run.lower())


def role_in(content: Any) -> str:
    """The role of a chat message whose line begins with a name instead, or nothing."""
    if isinstance(content, dict) and len(content) > 2 and is_chat(content):
        return str(common_form(content).get("role", ""))
    return ""


def speaker_of(text: str) -> str:
    """The label of a transcript line such as `Ana: hello`, or nothing."""
    label = compiled(_LABEL).match(text)
    return label[1] if label else ""


def _unescaped(escapes: re.Match[str]) -> str:
    text: str = json.loads('"' + re.sub(r"\\+", r"\\", escapes[0]) + '"')
    # Half of a surrogate pair cannot be encoded.
    return text.encode(errors="replace").decode()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if not (value.startswith("data:") and ";base64," in value[:100]) or " " in value:
            yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30:
        yield str(value)
