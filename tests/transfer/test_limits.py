"""A small file that unpacks to a huge row is refused under a cap on memory."""

import gzip
import io
import json
import subprocess
import sys

import pytest

from logmem.transfer import json_stream

MILLIONS = {
    "objects in a row": (b'{"content": [', b"{},", 20, "past the limit"),
    "objects in an array's row": (b'[{"content": [', b"{},", 20, "past the limit"),
    "objects in a wrapper": (b'{"results": [', b"{},", 20, "past the limit"),
    "objects as rows": (b"[", b"{},", 20, "were not checked"),
    "commas": (b"content,user\n", b",", 60, "past the limit"),
    "commas in the header": (b"content", b",", 60, "past the limit"),
    "an unclosed quote": (b'content\n"', b"some words of text here\n", 4, "close its quote"),
    "blank lines": (b"", b"\n", 200, "blank lines"),
    "blank rows": (b"content\n", b"\n", 200, "blank lines"),
}


@pytest.mark.parametrize(("start", "unit", "millions", "said"), MILLIONS.values(), ids=MILLIONS)
def test_it_is_refused_by_name(start, unit, millions, said, tmp_path):
    path = tmp_path / "rows.gz"
    path.write_bytes(gzip.compress(start) + gzip.compress(unit * 10**6) * millions)
    capped = ["bash", "-c", 'ulimit -v 1000000; exec "$@"', "-", sys.executable, "-m", "logmem"]
    ran = subprocess.run([*capped, "import", path, "--dry-run"], capture_output=True, text=True)
    assert ran.returncode == 1 and said in ran.stderr, ran.stderr[-500:]


def test_a_row_of_many_chunks_is_built_about_once(monkeypatch):
    built, build = [], json_stream._Decoder._object

    def counted(self, pairs):
        built.append(pairs)
        return build(self, pairs)

    monkeypatch.setattr(json_stream._Decoder, "_object", counted)
    row = [{"n": n} for n in range(100_000)]
    assert json_stream.JsonStream(io.StringIO(json.dumps(row) + " " * 20)).value() == row
    assert len(built) < 1.1 * len(row)
