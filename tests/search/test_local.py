"""The local model, and the evaluation script on the project's own facts."""

import json
from pathlib import Path

import numpy as np
import pytest

import logmem
from logmem import embedders
from logmem.embedders import Local
from logmem.evaluation import datasets, measuring
from logmem.search.embedding import PROBE
from scripts.benchmarks.recall import baseline, fts5
from tests.search.support import contents, said, say

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def local():
    try:
        return Local()
    except logmem.Unavailable as error:
        pytest.skip(f"the model cannot be fetched: {error}")


async def evaluate(embedder=None, conversation=None):
    data = datasets.read(HERE / "facts")
    for memory in data.memories:
        memory.conversation = conversation
    async with logmem.open(embedder=embedder, timeout=600) as mem:
        return measuring.figures(await measuring.play(mem, data))["all"]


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


def test_only_long_texts_use_the_8_bit_file_and_stored_vectors_stay_usable(local):
    texts = [PROBE, "The budget is reviewed each quarter, team by team. " * 4, "Skis"]
    full = Local(file="onnx/model.onnx")
    likeness = (np.array(local(texts)) * full(texts)).sum(axis=1)
    assert local.model == full.model
    assert likeness[::2] == pytest.approx([1, 1]) and 0.97 < likeness[1] < 0.9999
    assert np.allclose(local(texts), [local([text])[0] for text in texts], atol=1e-6)


def test_a_machine_that_holds_only_the_full_file_still_embeds(local, monkeypatch):
    def fetch(source, file, revision, fetch=embedders._fetch):
        if "quantized" in file:
            raise logmem.Unavailable("offline")
        return fetch(source, file, revision)

    monkeypatch.setattr(embedders, "_fetch", fetch)
    assert np.allclose(Local()(["tea " * 40]), Local(file="onnx/model.onnx")(["tea " * 40]))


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


async def test_a_conversation_around_unrelated_facts_does_no_harm():
    apart, together = await evaluate(), await evaluate(conversation="all")
    assert together["recall@1"] >= apart["recall@1"] >= 0.8
    data = datasets.read(HERE / "facts")
    assert apart["recall@1"] > measuring.figures(baseline(fts5, data))["all"]["recall@1"]


async def test_meaning_adds_to_keywords_on_unrelated_facts(local):
    found = await evaluate(local)
    assert found["recall@1"] >= 0.93
    assert found["recall@10"] == 1


async def test_an_old_statement_leads_to_the_one_that_replaced_it(local):
    async with logmem.open(embedder=local) as mem:
        await say(mem, "I live in Berlin", "My sister plays the cello")
        await say(mem, "We finally moved to Lisbon", "I stopped eating sugar", day=3)
        new, old, *_ = await mem.recall("Where do I live?", explain=True)
        assert [said(new), said(old)] == ["We finally moved to Lisbon", "I live in Berlin"]
        assert new.explanation["successor"] > 0
        assert said((await mem.recall("What does my sister play?"))[0]).endswith("cello")


def test_a_texts_8_bit_vector_does_not_depend_on_its_batch(local):
    small, texts = Local(file="onnx/model_quantized.onnx"), ["green tea", "black cat", "red car"]
    assert small(texts) == [small([text])[0] for text in texts]
    assert (np.sum(np.multiply(small(texts), local(texts)), axis=1) > 0.97).all()
