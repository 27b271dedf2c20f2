"""A redactor for `logmem.open`, which keeps common keys and tokens out of the log."""

import re
from typing import Any

from logmem.runtime.extras import require

__all__ = ["Secrets"]

# The rules are written for source code, where a key ends at a quote or a space. In prose it also
# ends at a bracket, a comma or a full stop.
_PROSE = re.compile(rb"[\x80-\xff()\[\]{}<>,!?*|]|[.:](?!\S)|\.(?=[\"'()\[\]])")


class Secrets:
    """Replaces each key or token that Kingfisher's rules find with `[REDACTED:rule]`.

    It only scans: no secret is sent anywhere to be checked. Making one compiles the rules, which
    takes some seconds the first time on a host.
    """

    def __init__(self) -> None:
        self._scanner: Any = require("kingfisher_sdk", "redaction").Scanner()

    def __call__(self, text: str) -> str:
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
