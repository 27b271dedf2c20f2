"""The local model, and the evaluation script on the project's own facts."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import logmem
from logmem.embedders import Local
from tests.search.support import contents

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def local():
    try:
        return Local()
    except logmem.Unavailable as error:
        pytest.skip(f"the model cannot be fetched: {error}")


def evaluate(*options):
    """Recall at 1, 5 and 10 for each engine."""
    command = [sys.executable, HERE.parents[1] / "scripts/eval-recall", HERE / "facts", *options]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return {line[:20].strip(): [*map(float, line[20:].split())] for line in lines[2:]}


async def test_meaning_finds_what_shares_no_word(local):
    async with logmem.open(embedder=local) as mem:
        await mem.remember_many(["Drives a blue Subaru", "Is learning the cello", "Hates olives"])
        assert await contents(mem, "musical instrument", limit=1) == ["Is learning the cello"]
        assert await mem.recall("quarterly tax deadline", min_score=0.3) == []


async def test_the_end_of_a_long_text_is_found_by_meaning(local):
    budgets = "The travel budget is reviewed each quarter, and costs are split by team. " * 42
    others = [
        "Drives a Subaru",
        "Is learning the cello",
        "Hates olives",
        "Skis",
        "Rents a flat",
    ]
    async with logmem.open(embedder=local) as mem:
        await mem.remember_many([budgets + "Her beagle had puppies.", *others])
        best = (await mem.recall("whose dog gave birth?"))[0]
    assert best.passage.endswith("Her beagle had puppies.")


def test_pooling_and_prefixes_are_as_the_models_files_say(local, tmp_path):
    def folder(name, **files):
        (path := tmp_path / name).mkdir()
        (path / "1_Pooling").mkdir()
        (path / "onnx").symlink_to(Path(local._weights).parent)
        (path / "tokenizer.json").symlink_to(Path(local._weights).parents[1] / "tokenizer.json")
        for file, settings in files.items():
            (path / f"{file}.json").write_text(json.dumps(settings))
        return Local(path)

    prompts = {"prompts": {"query": "ask: ", "document": "text: "}}
    for model, query, passage in [
        (folder("own", config_sentence_transformers=prompts), "ask: tea", "text: tea"),
        (folder("e5-small-v2"), "query: tea", "passage: tea"),
    ]:
        assert np.allclose(model.embed_queries(["tea"]) + model(["tea"]), local([query, passage]))
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    first_token = folder("cls", **{"1_Pooling/config": flags})
    assert np.allclose(first_token(["green tea"]), Local(pooling="cls")(["green tea"]))
    assert not np.allclose(first_token(["green tea"]), local(["green tea"]), atol=0.01)


def test_a_vector_does_not_depend_on_its_batch(local):
    texts = ["one two", "", "word " * 5000, "three four", "会议"]
    assert np.allclose(local(texts), [local([text])[0] for text in texts], atol=1e-5)
    assert local([]) == []


def test_a_folder_without_a_model_is_an_error(tmp_path):
    with pytest.raises(logmem.InvalidInput, match="missing"):
        Local(tmp_path)
    for name in ("model.onnx", "tokenizer.json"):
        (tmp_path / name).write_text("not a model")
    with pytest.raises(logmem.InvalidInput, match="cannot be loaded"):
        Local(tmp_path, file="model.onnx")


def test_a_conversation_around_unrelated_facts_does_no_harm():
    apart, together = evaluate("--keywords-only"), evaluate("--keywords-only", "--one-conversation")
    assert together["logmem, keywords"][0] >= apart["logmem, keywords"][0] >= 0.8
    assert apart["logmem, keywords"][0] > apart["SQLite FTS5"][0]


def test_meaning_adds_to_keywords_on_unrelated_facts(local):
    first, _, tenth = evaluate()["logmem, Local()"]
    assert first >= 0.93
    assert tenth == 1
