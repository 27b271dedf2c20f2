"""Embedders for `logmem.open(..., embedder=)`. Any function from texts to vectors will do."""

import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from logmem.runtime.extras import require
from logmem_projections.errors import InvalidInput, Unavailable

__all__ = ["Local"]

_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
# Stored vectors are only comparable while the weights stay the same.
_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_BATCH = 32


class Local:
    """A sentence embedding model that runs on the CPU, with mean pooling.

    `model` is a Hugging Face repository or a folder, holding `tokenizer.json` and the ONNX
    `file`. It is downloaded once, and loaded here so that a wrong name fails early.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = _DEFAULT_MODEL,
        *,
        file: str = "onnx/model.onnx",
        revision: str | None = None,
        max_tokens: int = 256,
        threads: int | None = None,
    ) -> None:
        onnxruntime, tokenizers = require("onnxruntime", "local"), require("tokenizers", "local")
        source = os.fspath(model)
        if source == _DEFAULT_MODEL:
            revision = revision or _DEFAULT_REVISION
        self.model = f"{source}/{file}"
        self._weights = _fetch(source, file, revision)
        vocabulary = _fetch(source, "tokenizer.json", revision)
        self._options = onnxruntime.SessionOptions()
        self._options.intra_op_num_threads = threads or 0
        # Idle workers would otherwise spin on the cores that the event loop needs.
        self._options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._sessions: dict[int, Any] = {}
        try:
            tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(max_length=max_tokens)
            self._tokenizer = tokenizer.compile()
            self._session()
        except Exception as error:
            raise InvalidInput(
                f"{self.model} cannot be loaded ({error}). Use an ONNX sentence embedding model."
            ) from error

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        ids = [self._tokenizer.encode(text).ids for text in texts]
        vectors: dict[int, list[float]] = {}
        # Texts of one length run together, so no time is spent on padding.
        by_length = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        for _, group in groupby(by_length, key=lambda index: len(ids[index])):
            indexes = list(group)
            for start in range(0, len(indexes), _BATCH):
                batch = indexes[start : start + _BATCH]
                vectors.update(zip(batch, self._run([ids[i] for i in batch]), strict=True))
        return [vectors[index] for index in range(len(ids))]

    def _run(self, ids: list[list[int]]) -> list[list[float]]:
        import numpy as np

        session = self._session()
        tokens = np.array(ids, dtype=np.int64)
        offered = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
        }
        output = session.run(None, {i.name: offered[i.name] for i in session.get_inputs()})[0]
        pooled = output.mean(axis=1) if output.ndim == 3 else output
        return list((pooled / np.linalg.norm(pooled, axis=1, keepdims=True)).tolist())

    def _session(self) -> Any:
        """One for each process, because a session's threads do not survive a fork."""
        import onnxruntime

        pid = os.getpid()
        if pid not in self._sessions:
            self._sessions[pid] = onnxruntime.InferenceSession(
                self._weights, self._options, providers=["CPUExecutionProvider"]
            )
        return self._sessions[pid]


def _fetch(source: str, file: str, revision: str | None) -> str:
    if Path(source).is_dir():
        if not (path := Path(source, file)).is_file():
            raise InvalidInput(f"{path} is missing. Name the model's ONNX file with file=.")
        return str(path)
    hub = require("huggingface_hub", "local")
    try:
        return str(hub.hf_hub_download(source, file, revision=revision))
    except Exception as error:
        raise Unavailable(
            f"Could not download {file} of {source} ({error}). "
            "Check the name and the network, or pass a folder that holds the model."
        ) from error
