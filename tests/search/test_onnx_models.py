"""`Local` with tiny ONNX models of each shape, from a folder and from a stand-in for the hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import logmem
from logmem.embedders import Local

TABLE = np.array([[1, 0], [0, 1], [3, 4]], np.float32)
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "tea": 1, "dog": 2}, "unk_token": "?"},
}
FLOAT, INT64 = 1, 7


def message(*fields):
    """Protobuf, from pairs of a field's number in onnx.proto and its value."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    def encoded(number, value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        raw = value.encode() if isinstance(value, str) else value
        return varint(number << 3 | 2) + varint(len(raw)) + raw

    return b"".join(encoded(*field) for field in fields)


def files_of(looked_up="input_ids", data_file=None):
    """A model whose token vectors are rows of TABLE, and whose own pooling takes their maximum."""

    def port(name, kind):
        return message((1, name), (2, message((1, message((1, kind))))))

    stored = [(9, TABLE.tobytes())]
    if data_file:
        stored = [(13, message((1, "location"), (2, data_file))), (14, 1)]
    table = message((1, 3), (1, 2), (2, FLOAT), (8, "table"), *stored)
    axes, flat = message((1, "axes"), (8, 1), (20, 7)), message((1, "keepdims"), (3, 0), (20, 2))
    tokens, pooled = "token_embeddings", "sentence_embedding"
    graph = message(
        (1, message((1, "table"), (1, looked_up), (2, tokens), (4, "Gather"))),
        (1, message((1, tokens), (2, pooled), (4, "ReduceMax"), (5, axes), (5, flat))),
        (2, "tiny"),
        (5, table),
        (11, port(looked_up, INT64)),
        (12, port(tokens, FLOAT)),
        (12, port(pooled, FLOAT)),
    )
    return {
        "onnx/model.onnx": message((1, 8), (7, graph), (8, message((2, 13)))),
        "tokenizer.json": json.dumps(TOKENIZER).encode(),
    } | ({f"onnx/{data_file}": TABLE.tobytes()} if data_file else {})


def folder_of(path, files):
    (path / "onnx").mkdir()
    for name, content in files.items():
        (path / name).write_bytes(content)
    return path


@pytest.fixture
def hub(tmp_path):
    """Its files, where a number is a status to answer with, and a way to embed with its model."""
    files = files_of(data_file="weights.bin")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.split("/", 5)[-1]
            found = files.get(name, 404)
            body = b"" if isinstance(found, int) else found
            self.send_response(200 if body else found)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            if name not in files:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_GET(self):
            self.do_HEAD()

    def embed(**variables):
        """In a process of its own, because the hub's client reads its variables on import."""
        code = "from logmem.embedders import Local; print(Local('tiny/model')(['dog']))"
        own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", code]
        done = subprocess.run(command, env=own | variables, capture_output=True, text=True)
        return done.stderr if done.returncode else json.loads(done.stdout)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield files, embed
        server.shutdown()


def test_a_models_own_pooled_output_is_used_unless_pooling_is_given(tmp_path):
    folder = folder_of(tmp_path, files_of())
    assert np.allclose(Local(folder)(["tea dog"]), [[0.6, 0.8]])
    assert np.allclose(Local(folder, pooling="cls")(["tea dog"]), [[0, 1]])


def test_a_model_is_given_the_positions_of_its_tokens(tmp_path):
    folder = folder_of(tmp_path, files_of("position_ids"))
    model = Local(folder, pooling="lasttoken")
    assert np.allclose(model(["dog", "dog dog", "tea tea"]), [[1, 0], [0, 1], [0, 1]])


def test_a_model_with_an_unknown_input_is_refused_when_it_is_loaded(tmp_path):
    with pytest.raises(logmem.InvalidInput, match="pixel_values"):
        Local(folder_of(tmp_path, files_of("pixel_values")))


def test_external_weights_are_downloaded_and_then_serve_offline(hub):
    _, embed = hub
    assert embed() == embed(HF_HUB_OFFLINE="1") == [pytest.approx([0.6, 0.8])]


def test_a_mirrors_bare_404_means_that_the_model_has_no_such_file(hub):
    files, embed = hub
    files["config_sentence_transformers.json"] = 404
    assert embed() == [pytest.approx([0.6, 0.8])]


@pytest.mark.parametrize("file", ["1_Pooling/config.json", "config_sentence_transformers.json"])
def test_settings_that_cannot_be_downloaded_are_not_guessed(hub, file):
    files, embed = hub
    files[file] = 403
    assert f"Unavailable: Could not download {file}" in embed()
    assert f"Unavailable: Could not download {file}" in embed(HF_HUB_OFFLINE="1")
