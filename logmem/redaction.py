"""A redactor for `logmem.open`, which keeps common keys and tokens out of the log."""

import re
from typing import Any

from logmem.runtime.extras import require

__all__ = ["Secrets"]

# The rules are written for source code, where a key ends at a quote or a space. In prose it also
# ends at a bracket, a comma or a full stop.
_PROSE = re.compile(rb"[\x80-\xff()\[\]{}<>,!?*|]|[.:](?!\S)|\.(?=[\"'()\[\]])")

# A secret with no shape of its own is known by the name before it, as in a header or a setting.
_LABELLED = re.compile(
    r"""
    (?<![\w-]) (?P<label> [\w-]{0,64}?
        (?: pass(?:word|wd|phrase) | [_-]p(?:ass|wd) | secret | token | authorization
          | (?:api|access|secret|private|signing|encryption|master)[_-]?key ) )
    (?P<sign> (?:\\?["'])? [ \t]{0,16} (?: :=? | =>? ) [ \t]{0,16} )
    (?P<quote> \\?["'`] )?
    (?P<scheme> (?:bearer|basic|token|bot|apikey|negotiate) [ ]{1,16} )?
    (?P<value> (?(quote) (?: (?!(?P=quote)) (?:\\.|[^\\\n]) )+
                       | (?!\[[{"']) [^\s"'`={] (?: (?![&;,][\w-]{1,64}=) \S )* ) )
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
# These values say where a secret is kept, or that there is none.
_PLACEHOLDER = re.compile(
    r"\[REDACTED.*|\$[A-Z_]+|\$[{(].*|<.*>|\{.*|[*.]+|(?i:none|null|true|false|bearer|basic)|str"
    r"|[a-z_][a-z_.]*[(\[](?:[\"'].*|[a-z_]*)"
)
_WORD = re.compile(r"[^\W\d_]+(?:['-][^\W\d_]+)*|\d{1,3}")
# A value that is no secret may hold a label of its own, as in "secret: password: x". Only a short
# one is scanned again, so that the time stays linear in the length of the text.
_LONGEST_RESCAN = 256
_CLOSING_MARKS = ".,;:?)]}\"'`"


class Secrets:
    """Replaces each key or token that Kingfisher's rules find with `[REDACTED:rule]`.

    It also replaces the value of a header or a setting whose name says that it is a secret.
    It only scans: no secret is sent anywhere to be checked. Making one compiles the rules, which
    takes some seconds the first time on a host.
    """

    def __init__(self) -> None:
        self._scanner: Any = require("kingfisher_sdk", "redaction").Scanner()

    def __call__(self, text: str) -> str:
        return _without_labelled(self._without_known_keys(text))

    def _without_known_keys(self, text: str) -> str:
        raw = text.encode(errors="surrogatepass")
        # Each byte keeps its place, so that what is found in either copy can be cut from `raw`.
        plain = raw.replace(b"\0", b" ")
        found = sorted(
            (place["start_offset"], -place["end_offset"], finding.rule_id.rpartition(".")[2])
            for copy in {plain, _PROSE.sub(b" ", plain)}
            for findings in [self._scanner.scan(copy)]
            # The others are parts of a credential, and mean nothing by themselves.
            if any(finding.visible for finding in findings)
            for finding in findings
            for place in [finding.to_dict()["location"]]
        )
        parts, done = [], 0
        for start, end, rule in found:
            if start >= done:
                parts += [raw[done:start], f"[REDACTED:{rule}]".encode()]
            done = max(done, -end)
        return b"".join([*parts, raw[done:]]).decode(errors="replace") if found else text


def _without_labelled(text: str) -> str:
    parts, done, at = [], 0, 0
    while found := _LABELLED.search(text, at):
        value = found["value"] if found["quote"] else found["value"].rstrip(_CLOSING_MARKS)
        start, at = found.span("value")
        if value and not _PLACEHOLDER.fullmatch(value) and not _is_prose(found, value):
            parts += [text[done:start], "[REDACTED:labelled-secret]"]
            done = start + len(value)
        elif at - start <= _LONGEST_RESCAN:
            at = start
    return "".join([*parts, text[done:]])


def _is_prose(found: re.Match[str], value: str) -> bool:
    """Whether the label and its value read as a sentence, as "I forgot my password: help" does."""
    text, label, sign = found.string, found["label"], found["sign"]
    if sign == "=" or sign[0] in "\\\"'":
        return False
    is_word = label.isalpha() and label[1:].islower()
    if found["quote"]:
        return is_word and "=" not in sign and " " in value and not found["scheme"]
    if not _WORD.fullmatch(value) or (len(value) > 20 and value.isascii()):
        return False
    # A plain word is a secret only where a setting would stand: at the end of its line.
    end = found.start("value") + len(value)
    if text[end : end + 1] not in "\r\n\"'":
        return True
    before = text[max(found.start() - 64, 0) : found.start()].rpartition("\n")[2]
    return is_word and not found["scheme"] and bool(before.strip(" \t-"))
