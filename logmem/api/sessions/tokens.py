"""Counting tokens, with a model's own tokenizer or a cheap estimate."""

import re
from collections.abc import Callable, Sized
from numbers import Integral
from typing import Any, TypeAlias

from logmem.api.sessions.messages import Message, as_text, checked_message
from logmem_projections.errors import InvalidInput
from logmem_projections.format.messages import common_form

Count: TypeAlias = Callable[[str], int]

# What chat formats spend on a message's role and borders.
_PER_MESSAGE = 4
# A picture or a file costs what the model makes of it, not the length of its base64.
_PER_ATTACHMENT = 1000
_ATTACHMENTS = (
    *("image", "image_url", "input_image", "computer_screenshot"),
    *("audio", "input_audio", "file", "input_file", "base64"),
    *("image_generation_call", "media", "image-data", "file-data", "redacted_thinking"),
)
# Labels, and the signed or encrypted fields that a provider wants back and no model reads as text.
_NOT_READ = (
    *("role", "id", "turn_id", "type", "status", "providerOptions", "providerMetadata"),
    *("encrypted_content", "encrypted_index", "signature", "fingerprint"),
)

# Tokenizers split at changes of case and around digits and signs, which is why code costs more.
_ASCII_PIECE = re.compile(
    r"[A-Z]?[a-z]{1,7}|[A-Z]{1,2}|[0-9]{1,3}|[!-/:-@\[-`{-~]{1,2}|\s{2,16}|[\x00-\x1f]"
)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")

# Tenths of a token for each character, beyond what its bytes say. Measured with cl100k_base.
_DEARER = [
    (re.compile(f"[{characters}]+"), tenths)
    for characters, tenths in (
        ("\u0370-\u03ff", 4),  # Greek
        ("\u0530-\u058f", 16),  # Armenian
        ("\u0590-\u05ff", 6),  # Hebrew
        ("\u0600-\u06ff", 3),  # Arabic
        ("\u0980-\u0dff", 6),  # Bengali to Sinhala
        ("\u0e80-\u17ff", 11),  # Lao to Khmer, with Georgian and Ethiopic
        ("\u200d\u2190-\u2bff\ufe0f", 6),  # Symbols, and what joins emoji
        ("\U00010000-\U0010ffff", 11),  # Emoji
    )
]


def count_tokens(what: str | Message | list[Message], counter: Any = None) -> int:
    """The size of a text, a message or a list of messages, as windows and prompts count it."""
    count = counting_with(counter)
    if isinstance(what, str):
        return count(what)
    messages = what if isinstance(what, list) else [what]
    return sum(tokens_in(checked_message(message), count) for message in messages)


def estimate(text: str) -> int:
    pieces = _ASCII_PIECE.subn("", text)[1]
    if text.isascii():
        return pieces
    # A character's further bytes in UTF-8 track how rare tokenizers find its script.
    further = len(text.encode(errors="replace")) - len(text)
    others = "".join(_NOT_ASCII.findall(text))
    dearer = sum([tenths * len("".join(runs.findall(others))) for runs, tenths in _DEARER])
    return pieces + (further * 6 + dearer + 9) // 10


def counting_with(counter: Any) -> Count:
    """`counter` is None, a tokenizer with `encode`, or a function giving a count or the tokens."""
    if counter is None:
        return estimate
    if getattr(counter, "truncation", None) or getattr(counter, "padding", None):
        raise InvalidInput(
            "this tokenizer truncates or pads, so it would miscount; "
            "switch its truncation and padding off first"
        )
    if not hasattr(counter, "encode") and hasattr(counter, "compile"):
        counter = counter.compile()  # From tokenizers 1.0 on.
    # tiktoken's plain `encode` raises on text such as "<|endoftext|>".
    encode = getattr(counter, "encode_ordinary", None) or getattr(counter, "encode", counter)
    if isinstance(counter, str) or not callable(encode):
        raise InvalidInput(
            f"counter must be a tokenizer or a function of a text, not {type(counter).__name__}"
        )

    def count(text: str) -> int:
        answer = encode(text)
        if isinstance(answer, Integral) and int(answer) >= 0:
            return int(answer)
        if not isinstance(answer, Sized):
            raise InvalidInput(f"counter must return a count or the tokens, not {answer!r:.60}")
        return len(answer)

    return count


def tokens_in(message: Message, count: Count) -> int:
    return _PER_MESSAGE + _tokens(common_form(message), count)


def _tokens(value: Any, count: Count) -> int:
    if isinstance(value, list):
        return sum(_tokens(member, count) for member in value)
    if not isinstance(value, dict):
        return 0 if value is None else count(as_text(value))
    if value.get("type") in _ATTACHMENTS:
        return _PER_ATTACHMENT
    return sum(
        # The model reads these as JSON, keys and all.
        count(as_text(member))
        if name in ("input", "args", "arguments", "content", "output") and isinstance(member, dict)
        else _tokens(member, count)
        for name, member in value.items()
        if name not in _NOT_READ
    )
