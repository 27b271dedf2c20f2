import asyncio
import base64
import random
import struct
import threading
import uuid
import zlib
from datetime import UTC, datetime

import pytest
from langgraph.config import get_store
from langgraph.graph import START, StateGraph
from langgraph.store.base import GetOp, ListNamespacesOp, MatchCondition, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

import logmem
from logmem import admin
from logmem.integrations.langgraph import LogmemStore
from tests.search.support import Synonyms

LABELS = ["foo", "foobar", "foo/", "john_doe", "john-doe", "%", "-", "é" * 200, "x" * 1100]
KEYS = ["", "a", "a.b", ".", "/", "\0", "\U0010ffff", "k" * 2000, "k" * 2000 + "2"]
WORDS = ["tea", "cello", "window", "Lisbon", "dog"]
FILTERS = [
    *(None, None, {}, {"word": "tea"}, {"missing": None}, {"n": 1.0}, {"n": {"$ne": 2}}),
    *({"n": {"$gt": 1}}, {"n": {"$gte": 1, "$lt": 3}}, {"n": {"$lte": "2"}}, {"tags": ["tea"]}),
    *({"in": {"n": 1}}, {"in": {"n": {"$gt": 0}}}, {"in": {"$eq": {"n": 1}}}, {"in": {}}),
    *({'a b"\\é\0': 2**70}, {"": None}),
    *({"word": {"n": 1}}, {"tags": ("dog",), "flag": True}),
]
ALL = 10_000


def embed(texts):
    return [[random.Random(zlib.crc32(t.encode()) + i).random() for i in range(6)] for t in texts]


def random_op(dice):
    def labels(least, choices=LABELS):
        return tuple(dice.choices(choices, k=dice.randint(least, 3)))

    roll = dice.random()
    if roll < 0.5:
        value = {
            "n": dice.randrange(4),
            "word": dice.choice(WORDS),
            "flag": dice.random() < 0.5,
            "tags": dice.sample(WORDS, dice.randrange(3)),
            "in": {"n": dice.randrange(2)},
            'a b"\\é\0': 2 ** dice.choice([1, 70]),
        }
        return PutOp(labels(1)[:2] if roll < 0.3 else labels(1), dice.choice(KEYS), value)
    if roll < 0.7:
        place = labels(1)[:1], dice.choice(KEYS)
        return PutOp(*place, None) if roll < 0.6 else GetOp(*place)
    if roll < 0.85:
        return SearchOp(labels(0)[:2], dice.choice(FILTERS), ALL)
    conditions = [
        MatchCondition(side, labels(0, [*LABELS, "*", "*", "*"])[:2])
        for side in dice.sample(["prefix", "suffix"], dice.randrange(3))
    ]
    depth = dice.choice([None, None, 0, 1, 2])
    return ListNamespacesOp(tuple(conditions), depth, dice.choice([3, ALL]), dice.randrange(2))


def plain(op, result):
    if isinstance(op, SearchOp):
        return {(item.namespace, item.key): item.value for item in result}
    return result and (result.namespace, result.key, result.value) if type(op) is GetOp else result


def keys(found):
    return [item.key for item in found]


@pytest.mark.parametrize("seed", range(4))
async def test_random_operations_match_the_in_memory_store(embedded, seed):
    dice, ours, theirs = random.Random(seed), LogmemStore(embedded), InMemoryStore()
    for _ in range(250):
        ops = [random_op(dice) for _ in range(dice.randint(1, 4))]
        expected = []
        for op in ops:
            # It lists a namespace that is empty, or was only ever read. Ours does not.
            for namespace in [name for name, items in theirs._data.items() if not items]:
                del theirs._data[namespace]
            expected.append(None if isinstance(op, PutOp) else plain(op, theirs.batch([op])[0]))
        theirs.batch([op for op in ops if isinstance(op, PutOp)])
        assert [*map(plain, ops, await ours.abatch(ops))] == expected


async def test_search_by_meaning_matches_the_in_memory_store(either):
    index = {"dims": 6, "embed": embed, "fields": ["text", "tags[*]"]}
    ours, theirs = LogmemStore(either, index=index), InMemoryStore(index=index)
    for store in (ours, theirs):
        for n in range(30):
            value = {"text": f"text {n}", "tags": [f"a{n}", f"b{n}"], "n": n, "own": f"own {n}"}
            store.put(("docs", str(n % 3)), str(n), value, {7: False, 8: ["own"]}.get(n))
    for options in ({}, {"limit": 30}, {"offset": 4, "limit": 3}, {"filter": {"n": {"$lt": 9}}}):
        expected = theirs.search(("docs",), query="q", **options)
        for found in (
            ours.search(("docs",), query="q", **options),
            await ours.asearch(("docs",), query="q", **options),
        ):
            assert keys(found) == keys(expected)
            assert [i.score for i in found] == pytest.approx([i.score for i in expected], abs=1e-5)


async def test_without_an_embedder_a_query_puts_keyword_matches_first(embedded):
    store = LogmemStore(embedded)
    await store.aput(("u",), "a", {"text": "Is learning the cello"})
    await store.aput(("u",), "b", {"text": "window seats"}, index=False)
    await store.aput(("u",), "c", {"text": "Prefers window seats"})
    await store.aput(("u",), "d", {"text": "Cleans a window", "aside": "seat"}, index=["text"])
    found = await store.asearch(("u",), query="which window seat?")
    assert keys(found) == ["c", "d", "a", "b"]
    assert 1 > found[0].score > found[1].score > 0
    assert found[2].score is found[3].score is None
    assert len(await store.asearch(("u",), query="?")) == 4


async def test_the_handles_embedder_is_used_even_if_async():
    async def pets(texts):
        return [[float("dog" in text or "puppy" in text), 0.1] for text in texts]

    async with logmem.open(embedder=pets) as mem:
        store = LogmemStore(mem)
        await store.aput(("u",), "a", {"text": "Likes tea"})
        store.put(("u",), "b", {"text": "Owns a dog"})
        assert keys(store.search(("u",), query="puppy")) == ["b", "a"]


async def test_pages_are_full_and_cover_each_match_once(mem):
    store = LogmemStore(mem)
    await store.abatch([PutOp(("n",), f"{n:04}", {"rare": n % 97 == 96}) for n in range(1200)])
    pages = [
        await store.asearch(("n",), filter={"rare": True}, limit=5, offset=at) for at in (0, 5, 10)
    ]
    assert [*map(len, pages)] == [5, 5, 2]
    assert [int(key) for page in pages for key in keys(page)] == [*range(96, 1200, 97)]
    assert await store.asearch(("n",), limit=0) == []


async def test_ordering_filters_skip_what_they_cannot_compare(embedded):
    store = LogmemStore(embedded)
    values = {
        "a": {},
        "b": {"x": "2024-05-01"},
        "c": {"x": 7},
        "d": {"x": [1]},
        "e": {"x": "2023-"},
    }
    await store.abatch([PutOp(("n",), key, value) for key, value in values.items()])
    assert keys(await store.asearch((), filter={"x": {"$gt": 5}})) == ["c"]
    assert keys(await store.asearch((), filter={"x": {"$gt": "2024-01-01"}})) == ["b"]
    assert keys(await store.asearch((), filter={"x": {"$gte": "2024", "$lt": "2025"}})) == ["b"]


@pytest.mark.usefixtures("unswept")
async def test_a_put_is_one_event_and_a_get_or_a_search_one_read(embedded):
    store = LogmemStore(embedded)
    await store.aput(("n",), "k", {"v": 1})
    assert (embedded.stats().appended, embedded.stats().reads) == (1, 0)
    await store.aget(("n",), "k")
    await store.asearch(("n",))
    assert (embedded.stats().appended, embedded.stats().reads) == (1, 2)


async def test_a_read_restarts_the_ttl_unless_told_not_to(embedded, clock):
    store = LogmemStore(embedded, ttl={"default_ttl": 10})
    for key in ("got", "searched", "peeked"):
        await store.aput(("n", key), key, {"v": None})
    await store.aput(("n",), "kept", {}, ttl=None)
    clock.advance(9 * 60)
    before = await store.aget(("n", "got"), "got")
    await store.asearch(("n", "searched"))
    await store.aget(("n", "peeked"), "peeked", refresh_ttl=False)
    clock.advance(9 * 60)
    assert await store.aget(("n", "got"), "got", refresh_ttl=False) == before
    assert await store.alist_namespaces() == [("n",), ("n", "got"), ("n", "searched")]
    clock.advance(2 * 60)
    assert keys(await store.asearch(())) == ["kept"]


async def test_restarting_a_ttl_never_undoes_a_put_or_a_delete(embedded):
    store = LogmemStore(embedded)
    for value in ({"v": 2}, None):
        await store.aput(("n",), "k", {"v": 1}, ttl=5)
        await asyncio.gather(store.abatch([PutOp(("n",), "k", value)]), store.aget(("n",), "k"))
        assert [entry.expires for entry in await embedded.list_named()] == [None] * bool(value)


async def test_it_stays_in_its_scope_and_goes_with_it(embedded):
    ana, bob = (embedded.scope(user=user, conversation="c") for user in ("ana", "bob"))
    for scope in (ana, bob):
        await LogmemStore(scope).aput(("n",), "k", {"user": scope.user})
    assert await LogmemStore(embedded).asearch(()) == []
    await ana.forget_all()
    assert await LogmemStore(ana).alist_namespaces() == []
    assert (await LogmemStore(bob).aget(("n",), "k")).value == {"user": "bob"}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (PutOp(("n",), "k", {"when": {1, 2}}), r"value\['when'\] is of type set"),
        (PutOp(("n",), "k", "text"), "must be a dict"),
        (PutOp(("n",), "\ud800", {}), "lone surrogate"),
        (PutOp(("n",), "k", {}, ttl=0), "minutes"),
        (PutOp(("n",), "k", {}, ttl=1e12), "year 9999"),
        (PutOp(("n",), "k", {}, ttl=1e-12), "minutes"),
        (SearchOp(("n",), limit=None), "limit"),
        (PutOp(("a.b",), "k", {}), "periods"),
        (SearchOp(("n",), {"x": {"$in": [1]}}), "no filter operator"),
        (SearchOp(("n",), limit=-1), "limit"),
        ("get", "store operations"),
    ],
)
async def test_a_batch_with_a_bad_operation_writes_nothing(embedded, bad, cause):
    with pytest.raises(ValueError, match=cause):
        await LogmemStore(embedded).abatch([PutOp(("n",), "good", {}), bad])
    assert embedded.stats().appended == 0


@pytest.mark.local  # The tests' server runs on the loop that this blocks.
async def test_a_blocking_call_on_the_handles_own_loop_is_served_until_it_closes(site):
    async with site.open() as mem:
        store = LogmemStore(mem.scope(user="ana"))
        await store.aput(("n",), "async", {})
        store.put(("n",), "blocking", {})
        assert keys(store.search(())) == keys(await store.asearch(())) == ["async", "blocking"]
    with pytest.raises(logmem.Unavailable, match="closed"):
        store.get(("n",), "async")
    assert not [each for each in logmem.sync.connection._open if each._options.path == site.path]


async def test_what_cannot_be_served_is_refused_and_not_written():
    async with logmem.open(consistency="local", timeout=3) as mem:
        store, errors = LogmemStore(mem), []
        with pytest.raises(logmem.InvalidInput, match=r"logmem\.sync\.open"):
            store.put(("n",), "k", {})

        def put():
            with pytest.raises(logmem.Unavailable) as raised:
                store.put(("n",), "k", {})
            errors.append(raised)

        worker = threading.Thread(target=put)
        worker.start()
        worker.join()
        assert errors[0].match("event loop was blocked")
        await asyncio.to_thread(store.put, ("n",), "later", {})
        assert keys(await store.asearch(())) == ["later"]


@pytest.mark.parametrize("foreign", [{"n": 2}, {"value": 2}, "text", b"bytes", [1]])
async def test_a_foreign_value_under_the_stores_prefix_is_passed_over(embedded, foreign, caplog):
    store = LogmemStore(embedded)
    await embedded.set_named("langgraph.store.docs..a", foreign)
    await store.aput(("docs",), "b", {"n": 2})
    for options in ({}, {"filter": {"n": 2}}, {"query": "2"}):
        assert keys(await store.asearch(("docs",), **options)) == ["b"]
    assert await store.aget(("docs",), "a") is None
    assert await store.alist_namespaces() == [("docs",)]
    assert not caplog.records


async def test_a_query_follows_puts_and_reads_only_its_own_namespace(mem):
    store = LogmemStore(mem)
    await store.abatch([PutOp(("a",), str(n), {"text": "tea", "n": n}) for n in range(700)])
    await store.aput(("a", "b"), "k", {"text": "green tea"})
    [best] = await store.asearch(("a",), query="green tea", limit=1)
    await store.aput(("ab",), "k", {"text": "green"})
    [again] = await store.asearch(("a",), query="green tea", limit=1)
    assert (best.key, best.score) == ("k", again.score)
    for wanted in ({"n": 699}, {"n": {"$gt": 698}}):
        assert keys(await store.asearch(("a",), query="tea", filter=wanted)) == ["699"]
    await store.aput(("a", "b"), "k", {"text": "cello"})
    assert (await store.asearch(("a",), query="green"))[0].score is None
    await store.adelete(("a", "b"), "k")
    assert "k" not in keys(await store.asearch(("a",), query="cello"))


async def test_the_handles_embedder_is_called_as_recall_calls_it():
    model, calls = Synonyms(), []

    def watched(texts):
        calls.append((threading.get_ident(), texts))
        return model(texts)

    async with logmem.open(embedder=watched) as mem:
        store, model.down = LogmemStore(mem), True
        values = [{"text": "dog"}, {}, {"text": "tea " * 5000}, *[{"n": n} for n in range(100)]]
        await store.abatch([PutOp(("n",), str(n), value) for n, value in enumerate(values)])
        assert keys(await store.asearch(("n",), query="dog", limit=1)) == ["0"]
        model.down = False
        assert keys(await store.asearch(("n",), query="puppy", limit=1)) == ["0"]
    assert len({thread for thread, _ in calls}) == 1
    assert all(len(texts) <= 32 and 0 < len(t) <= 4000 for _, texts in calls for t in texts)


async def test_vectors_that_the_release_kept_in_an_item_are_not_made_again():
    model = Synonyms()
    vector = base64.b64encode(struct.pack("<256f", *model.vector("dog"))).decode()
    item = {"namespace": ["n"], "key": "old", "value": {"text": "Rex"}, "vectors": [vector]}
    async with logmem.open(embedder=model) as mem:
        await mem.set_named("langgraph.store.n..old", item)
        await LogmemStore(mem).aput(("n",), "new", {"text": "car"})
        assert keys(await LogmemStore(mem).asearch(("n",), query="puppy")) == ["old", "new"]
    assert "Rex" not in model.seen


async def test_times_and_uuids_are_kept_as_text(embedded):
    at = datetime(2024, 3, 5, 12, 30, tzinfo=UTC)
    value = {"at": at, "in": [{"id": uuid.UUID(int=7), "day": at.date()}]}
    ours = LogmemStore(embedded)
    await ours.aput(("n",), "k", value)
    assert (await ours.aget(("n",), "k")).value == {
        "at": "2024-03-05T12:30:00+00:00",
        "in": [{"id": "00000000-0000-0000-0000-000000000007", "day": "2024-03-05"}],
    }
    assert keys(await ours.asearch(("n",), filter={"at": at})) == ["k"]


async def test_a_past_store_reads_an_item_that_has_a_ttl(embedded, tmp_path, clock):
    await LogmemStore(embedded).aput(("n",), "k", {"v": 1}, ttl=10)
    clock.advance(1)
    await admin.replay_until(embedded, datetime.now(UTC), tmp_path / "past")
    async with logmem.open(tmp_path / "past") as past:
        assert (await LogmemStore(past).aget(("n",), "k")).value == {"v": 1}


async def test_the_user_can_come_from_the_namespace(embedded):
    store = LogmemStore(embedded, user_label=1)
    await store.abatch([PutOp(("facts", user), "k", {"text": "tea"}) for user in ("ana", "bob")])
    await embedded.scope(user="ana").forget_all()
    assert await store.aget(("facts", "ana"), "k") is None
    assert keys(await store.asearch(("facts", "bob"), query="tea")) == ["k"]
    assert await store.alist_namespaces(prefix=("facts", "bob")) == [("facts", "bob")]
    with pytest.raises(logmem.InvalidInput, match="label 1"):
        await store.asearch(("facts",))


@pytest.mark.parametrize("blocking", [False, True])
async def test_the_user_can_come_from_the_config(embedded, blocking):
    def note(state):
        get_store().put(("n",), "k", state)

    async def note_later(state):
        await get_store().aput(("n",), "k", state)

    store, builder = LogmemStore(embedded, user_key="user_id"), StateGraph(dict)
    builder.add_node("note", note if blocking else note_later).add_edge(START, "note")
    graph = builder.compile(store=store)
    for user in ("ana", "bob"):
        await graph.ainvoke({"of": user}, {"configurable": {"user_id": user}})
    for user in ("ana", "bob"):
        assert (await LogmemStore(embedded.scope(user=user)).aget(("n",), "k")).value == {
            "of": user
        }
    with pytest.raises(logmem.InvalidInput, match="user_id"):
        await store.aget(("n",), "k")
