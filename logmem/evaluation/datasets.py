"""A labelled set: a folder with `memories.jsonl` and `questions.jsonl`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from logmem_projections.errors import InvalidInput

_Row = TypeVar("_Row")
# Invented chats with model-labelled questions, which are few enough for a slow local model.
SAMPLE = Path(__file__).with_name("sample")


class Said(Struct):
    """One memory. A chat message with no `kind` is stored as a message."""

    id: str
    content: Any
    user: str | None = None
    conversation: str | None = None
    at: datetime | None = None
    kind: str | None = None
    key: str | None = None


class Question(Struct):
    """Each entry of `evidence` is an id, or a group of ids of which any one will do.

    The `stale` memories are on the same subject, and wrong for the time that is asked about. Only
    what was said before `until` may be searched. `fact` has words of which a model's fact about the
    evidence should hold one.
    """

    question: str
    evidence: list[str | list[str]]
    user: str | None = None
    stale: list[str] = []
    until: datetime | None = None
    category: str | int | None = None
    fact: list[str] = []

    @property
    def groups(self) -> set[frozenset[str]]:
        return {frozenset([g] if isinstance(g, str) else g) for g in self.evidence if g}


class Dataset(Struct):
    name: str
    memories: list[Said]
    questions: list[Question]


def read(folder: Path) -> Dataset:
    """Questions with no evidence are left out. A time with no zone is taken as UTC."""
    memories = _rows(folder / "memories.jsonl", Said)
    questions = [each for each in _rows(folder / "questions.jsonl", Question) if each.groups]
    if not questions:
        raise InvalidInput(f"no question in {folder} has evidence; list the ids that answer each")
    for memory in memories:
        memory.at = _zoned(memory.at)
    for question in questions:
        question.until = _zoned(question.until)
    if any(each.until for each in questions) and not all(each.at for each in memories):
        raise InvalidInput(f'a question in {folder} has "until", so give every memory an "at"')
    return Dataset(folder.resolve().name, memories, questions)


def _rows(path: Path, row: type[_Row]) -> list[_Row]:
    try:
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError as error:
        raise InvalidInput(
            f"cannot read {path} ({error.strerror}); see `logmem eval --help` for a set's files"
        ) from None
    decode, rows = msgspec.json.Decoder(row).decode, []
    for number, line in enumerate(lines, 1):
        try:
            rows += [decode(line)] if line.strip() else []
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidInput(f"{path}, line {number}: {error}") from None
    return rows


def _zoned(moment: datetime | None) -> datetime | None:
    return moment and (moment if moment.tzinfo else moment.replace(tzinfo=UTC))
