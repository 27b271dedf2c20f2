"""Cutting a long text into passages, since an embedder reads only the start of what it is given."""

import re
from math import ceil

# A text up to this long fits the 256 tokens of a small model, and stays whole.
WHOLE_CHARACTERS = 1000
_PASSAGE_CHARACTERS = 600
_SHORT_CHARACTERS = 100
# Past this many, passages grow instead, so that one huge text cannot run up a bill.
_MOST_PASSAGES = 256
# Few models read further, and hosted ones refuse a text that is too long.
MAX_CHARACTERS = 4000

# Where to cut, best first: after a paragraph, a line or a sentence, and a word.
_BREAKS = _, _SENTENCES, _ = [
    re.compile(f"(?s).*(?:{end})") for end in (r"\n\n", r"\n|[.!?]\s|[。！？](?!$)", r"\s")
]


def passages_of(text: str) -> list[str]:
    """In order, and none of them blank. Together they hold the text's first million characters."""
    text = text.strip()[: _MOST_PASSAGES * MAX_CHARACTERS]
    if len(text) <= WHOLE_CHARACTERS:
        return [text] if text else []
    size = max(_PASSAGE_CHARACTERS, ceil(len(text) / _MOST_PASSAGES))
    passages, start = [], 0
    while start < len(text):
        end = start + size
        if end < len(text):
            cuts = (pattern.match(text, start + size // 2, end) for pattern in _BREAKS)
            end = next((cut.end() for cut in cuts if cut), end)
        passages.append(text[start:end].strip())
        start = end
    # People paste a long text and then make their point, which a whole passage would drown.
    if len(passages[-1]) > _SHORT_CHARACTERS and (cut := _SENTENCES.match(passages[-1])):
        passages[-1:] = cut[0].strip(), passages[-1][cut.end() :].strip()
    return [passage for passage in passages if passage]
