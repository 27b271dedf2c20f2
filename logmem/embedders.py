"""Embedders for `logmem.open(..., embedder=)`. Any function from texts to vectors will do."""

import json
import mmap
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Literal

from logmem.runtime.extras import require
from logmem_projections.errors import InvalidInput, Unavailable

__all__ = ["Local"]

_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
# Stored vectors are only comparable while the weights stay the same.
_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_FULL_FILE, _SMALL_FILE = "onnx/model.onnx", "onnx/model_quantized.onnx"
# The default model's 8-bit file is three times as fast, and its vectors are within 1% of the full
# file's. That matters only between short statements, so it gets the texts with more tokens.
_SHORT_TOKENS = 24
_BATCH = 8
_POOLED_OUTPUT = "sentence_embedding"
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
# An ONNX tensor that is kept in another file has a protobuf entry whose key is "location". The
# group is the length of that file's name, which follows it.
_EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")

_POOLINGS: dict[str, Callable[[Any], Any]] = {
    "mean": lambda tokens: tokens.mean(axis=1),
    "cls": lambda tokens: tokens[:, 0],
    "max": lambda tokens: tokens.max(axis=1),
    "lasttoken": lambda tokens: tokens[:, -1],
}
# These families give their prefixes only in their model cards.
_CARD_PREFIXES = {
    r"(?<![a-z0-9])e5-(small|base|large)(?!.*instruct)": ("query: ", "passage: "),
    r"bge-(small|base|large)-en": ("Represent this sentence for searching relevant passages: ", ""),
}


class _NoSuchFile(InvalidInput):
    """The model is known to lack the file, which a failed download does not show."""


class Local:
    """A sentence embedding model that runs on the CPU.

    `model` is a Hugging Face repository or a folder, holding `tokenizer.json` and the ONNX
    `file`, which is `onnx/model.onnx` unless named. It is downloaded once, and loaded here so that
    a wrong name fails early. Pooling and prefixes are as the model's Sentence Transformers files
    say, unless given here.
    """

    # It costs nothing and sends no text anywhere, so every write is embedded in the background.
    is_local = True

    def __init__(
        self,
        model: str | os.PathLike[str] = _DEFAULT_MODEL,
        *,
        file: str | None = None,
        revision: str | None = None,
        max_tokens: int = 256,
        threads: int | None = None,
        pooling: Literal["mean", "cls", "max", "lasttoken"] | None = None,
        query_prefix: str | None = None,
        passage_prefix: str | None = None,
    ) -> None:
        require("onnxruntime", "local")
        tokenizers = require("tokenizers", "local")
        source = os.fspath(model)
        has_two_files = source == _DEFAULT_MODEL and file is None and revision is None
        if source == _DEFAULT_MODEL:
            revision = revision or _DEFAULT_REVISION
        file = file or _FULL_FILE
        self.model = f"{source}/{file}"
        self._threads = threads
        self._weights = _fetch(source, file, revision)
        self._small_weights = self._weights if file == _SMALL_FILE else None
        if has_two_files:
            with suppress(Unavailable):  # A machine that is offline may hold only the full file.
                self._small_weights = _fetch(source, _SMALL_FILE, revision)
        for name in _data_files(self._weights):
            _fetch(source, (Path(file).parent / name).as_posix(), revision)
        vocabulary = _fetch(source, "tokenizer.json", revision)
        self._pooling = pooling or _pooling_in(_settings(source, "1_Pooling/config.json", revision))
        if self._pooling not in _POOLINGS:
            raise InvalidInput(
                f"pooling must be one of {', '.join(_POOLINGS)}, not {self._pooling}"
            )
        has_both = query_prefix is not None and passage_prefix is not None
        query, passage = ("", "") if has_both else _prefixes(source, revision)
        self._query_prefix = query if query_prefix is None else query_prefix
        self._passage_prefix = passage if passage_prefix is None else passage_prefix
        # Vectors are stored under this name, and must not mix with those made in another way.
        if self._passage_prefix or self._pooling != "mean":
            self.model += f" {self._pooling} {self._passage_prefix!r}"
        self._sessions: dict[tuple[int, str], Any] = {}
        try:
            tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(max_length=max_tokens)
            self._tokenizer = tokenizer.compile()
            outputs = [output.name for output in self._session(self._weights).get_outputs()]
            # The model's own pooled output includes any layers that follow the pooling.
            wanted = _TOKEN_OUTPUTS if pooling else (_POOLED_OUTPUT, *_TOKEN_OUTPUTS)
            self._output = next((name for name in wanted if name in outputs), outputs[0])
            self._embed(["test"])  # A model that needs an unknown input fails here.
        except Exception as error:
            raise InvalidInput(
                f"{self.model} cannot be loaded ({error}). Use an ONNX sentence embedding model."
            ) from error

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        return self._embed([self._passage_prefix + text for text in texts])

    def embed_queries(self, texts: Sequence[str]) -> list[list[float]]:
        return self._embed([self._query_prefix + text for text in texts])

    def _embed(self, texts: Sequence[str]) -> list[list[float]]:
        ids = [self._tokenizer.encode(text).ids for text in texts]
        batches: list[tuple[str, list[int]]] = []
        # Texts of one length run together, so no time is spent on padding.
        by_length = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        for length, group in groupby(by_length, key=lambda index: len(ids[index])):
            weights = (length > _SHORT_TOKENS and self._small_weights) or self._weights
            # An 8-bit model scales a whole batch together, so a vector would depend on the rest.
            size, indexes = 1 if weights == self._small_weights else _BATCH, list(group)
            batches += [(weights, indexes[n : n + size]) for n in range(0, len(indexes), size)]
        sessions = [self._session(weights) for weights, _ in batches]
        inputs = [[ids[index] for index in indexes] for _, indexes in batches]
        with ThreadPoolExecutor(self._threads or os.cpu_count()) as pool:
            made = (pool.map if len(batches) > 1 else map)(self._run, sessions, inputs)
            vectors = dict(zip(by_length, chain.from_iterable(made), strict=True))
        return [vectors[index] for index in range(len(ids))]

    def _run(self, session: Any, ids: list[list[int]]) -> list[list[float]]:
        import numpy as np

        tokens = np.array(ids, dtype=np.int64)
        offered = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
            "position_ids": np.indices(tokens.shape, dtype=np.int64)[1],
        }
        inputs = {i.name: offered[i.name] for i in session.get_inputs() if i.name in offered}
        (output,) = session.run([self._output], inputs)
        pooled = _POOLINGS[self._pooling](output) if output.ndim == 3 else output
        return list((pooled / np.linalg.norm(pooled, axis=1, keepdims=True)).tolist())

    def _session(self, weights: str) -> Any:
        """One for each process, because a session's threads do not survive a fork."""
        import onnxruntime

        if (key := (os.getpid(), weights)) not in self._sessions:
            options = onnxruntime.SessionOptions()
            # The 8-bit file's texts run side by side, on a thread each.
            options.intra_op_num_threads = (
                1 if weights == self._small_weights else self._threads or 0
            )
            # Idle workers would otherwise spin on the cores that the event loop needs.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            self._sessions[key] = onnxruntime.InferenceSession(
                weights, options, providers=["CPUExecutionProvider"]
            )
        return self._sessions[key]


def _data_files(model: str) -> set[str]:
    """The files beside an ONNX model that hold its weights, as those of a model over 2 GB do."""
    if not Path(model).stat().st_size:
        return set()
    with (
        Path(model).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw,
    ):
        places = [(found.end(), ord(found[1])) for found in _EXTERNAL_DATA.finditer(raw)]
        return {raw[at : at + length].decode(errors="replace") for at, length in places}


def _pooling_in(settings: dict[str, Any]) -> str:
    """Older files have a flag for each mode, such as `pooling_mode_cls_token`."""
    flags = [name for name, on in settings.items() if name.startswith("pooling_mode_") and on]
    return str(settings.get("pooling_mode") or (flags[0].split("_")[2] if flags else "mean"))


def _prefixes(source: str, revision: str | None) -> tuple[str, str]:
    prompts = _settings(source, "config_sentence_transformers.json", revision).get("prompts") or {}
    if any(prompts.values()):
        return prompts.get("query", ""), prompts.get("document") or prompts.get("passage", "")
    name = Path(source).name.lower()
    return next((p for family, p in _CARD_PREFIXES.items() if re.search(family, name)), ("", ""))


def _settings(source: str, file: str, revision: str | None) -> dict[str, Any]:
    """Empty if the model has no such file, as the default one has not."""
    if source == _DEFAULT_MODEL:
        return {}
    try:
        return dict(json.loads(Path(_fetch(source, file, revision)).read_bytes()))
    except _NoSuchFile:
        return {}
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"{file} of {source} is not a JSON object ({error})") from None


def _fetch(source: str, file: str, revision: str | None) -> str:
    remedy = "Check the model, and name its ONNX file with file=."
    if Path(source).is_dir():
        if not (path := Path(source, file)).is_file():
            raise _NoSuchFile(f"{path} is missing. {remedy}")
        return str(path)
    hub = require("huggingface_hub", "local")
    try:
        return str(hub.hf_hub_download(source, file, revision=revision))
    except Exception as error:
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND:
            is_absent = True  # A mirror's 404 lacks the header by which the client knows this.
        elif isinstance(error, hub.errors.LocalEntryNotFoundError):
            # The hub is out of reach, but its cache records the files that it has said are absent.
            is_absent = hub.try_to_load_from_cache(source, file, revision=revision) is not None
        else:
            is_absent = isinstance(error, hub.errors.EntryNotFoundError)
        if is_absent:
            raise _NoSuchFile(f"{file} is missing from {source}. {remedy}") from error
        raise Unavailable(
            f"Could not download {file} of {source} ({error}). "
            "Check the name and the network, or pass a folder that holds the model."
        ) from error
