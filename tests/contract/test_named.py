import asyncio

import pytest

import logmem

# The examples of RFC 7386, Appendix A: original, patch, result.
APPENDIX_A = [
    ({"a": "b"}, {"a": "c"}, {"a": "c"}),
    ({"a": "b"}, {"b": "c"}, {"a": "b", "b": "c"}),
    ({"a": "b"}, {"a": None}, {}),
    ({"a": "b", "b": "c"}, {"a": None}, {"b": "c"}),
    ({"a": ["b"]}, {"a": "c"}, {"a": "c"}),
    ({"a": "c"}, {"a": ["b"]}, {"a": ["b"]}),
    ({"a": {"b": "c"}}, {"a": {"b": "d", "c": None}}, {"a": {"b": "d"}}),
    ({"a": [{"b": "c"}]}, {"a": [1]}, {"a": [1]}),
    (["a", "b"], ["c", "d"], ["c", "d"]),
    ({"a": "b"}, ["c"], ["c"]),
    ({"a": "foo"}, None, None),
    ({"a": "foo"}, "bar", "bar"),
    ({"e": None}, {"a": 1}, {"e": None, "a": 1}),
    ([1, 2], {"a": "b", "c": None}, {"a": "b"}),
    ({}, {"a": {"bb": {"ccc": None}}}, {"a": {"bb": {}}}),
]


def keys(entries):
    return [entry.key for entry in entries]


async def test_every_example_of_rfc_7386(mem):
    for original, patch, result in APPENDIX_A:
        await mem.set_named("k", original)
        entry = await mem.update_named("k", patch)
        assert entry.value == result
        assert await mem.fetch_entry("k") == entry


async def test_values_come_back_as_they_were(mem):
    for value in (b"", b"\x00\xff", None, False, "", {"big": 2**100}, [1.0]):
        entry = await mem.set_named("k", value)
        assert repr(await mem.fetch_named("k", default="absent")) == repr(value)
        assert await mem.fetch_entry("k") == entry
    assert await mem.fetch_named("other", default="absent") == "absent"
    assert await mem.fetch_entry("other") is None


async def test_a_key_belongs_to_the_exact_scope_that_wrote_it(mem):
    ana = mem.scope(user="ana")
    await ana.set_named("k", 1)
    for other in (mem, ana.scope(agent="a"), mem.scope(agent="ana"), mem.scope(user="Ana")):
        assert (await other.fetch_named("k"), await other.list_named()) == (None, [])
        assert await other.forget_named("k") is False


async def test_compare_and_set(site, mem):
    first = await mem.set_named("k", 1, if_version=0)
    with pytest.raises(logmem.Conflict, match=f"at version {first.version}, not absent"):
        await mem.set_named("k", 2, if_version=0)
    second = await mem.set_named("k", {"a": 1}, if_version=first.version)
    for stale in (
        mem.set_named("k", 3, if_version=first.version),
        mem.update_named("k", {"a": 3}, if_version=first.version),
        mem.forget_named("k", if_version=first.version),
    ):
        with pytest.raises(logmem.Conflict):
            await stale
    assert await mem.fetch_entry("k") == second
    assert await mem.forget_named("k", if_version=second.version)
    third = await mem.set_named("k", 1, if_version=0)
    versions = [0, first.version, second.version, third.version]
    assert len(set(versions)) == 4 and (versions == sorted(versions) or not site.shows_offsets)


async def test_each_concurrent_patch_gets_the_value_right_after_it(site, mem):
    entries = await asyncio.gather(*(mem.update_named("k", {str(n): n}) for n in range(100)))
    order = [change.version for change in await mem.history("k")]
    assert order == sorted(order) or not site.shows_offsets
    entries.sort(key=lambda entry: order.index(entry.version))
    assert [len(entry.value) for entry in entries] == list(range(1, 101))


async def test_an_answer_that_left_the_bounded_records_is_found_in_the_log(site, mem):
    await mem.set_named("k", {"bulk": "x" * 1_500_000})
    entries = await asyncio.gather(*(mem.update_named("k", {str(n): n}) for n in range(6)))
    sizes = [len(entry.value) for entry in entries]
    assert (sizes if site.shows_offsets else sorted(sizes)) == [2, 3, 4, 5, 6, 7]


async def test_bytes_cannot_be_patched(mem):
    entry = await mem.set_named("k", b"raw")
    with pytest.raises(logmem.InvalidInput, match="holds bytes"):
        await mem.update_named("k", {"a": 1})
    assert await mem.fetch_entry("k") == entry


async def test_a_patch_keeps_the_ttl_and_a_set_replaces_it(mem, clock):
    for key in "ab":
        entry = await mem.set_named(key, {"old": 1}, ttl=60)
    assert (await mem.update_named("b", {"more": 1})).expires == entry.expires
    await mem.set_named("a", "kept")
    clock.advance(61)
    assert keys(await mem.list_named()) == ["a"]
    assert await mem.fetch_entry("b") is None
    assert (await mem.update_named("b", {"new": 1}, if_version=0)).value == {"new": 1}


async def test_listing_is_in_key_order_and_pages_both_ways(mem):
    long = "p" * 300
    names = sorted(["pro", "profile", "pro\x00", "prö", "q", *(long + c for c in "zyxw")])
    for name in reversed(names):
        await mem.set_named(name, {"long": len(name) > 99})
    assert keys(await mem.list_named()) == names
    assert keys(await mem.list_named(prefix="pro")) == ["pro", "pro\x00", "profile"]
    assert keys(await mem.list_named(prefix=long + "x")) == [long + "x"]
    assert keys(await mem.list_named(after=long + "x", limit=3)) == names[2:5]
    assert keys(await mem.list_named(after=long + "y", reverse=True)) == names[1::-1]
    assert keys(await mem.find_named(where={"long": True}, limit=2)) == names[:2]


async def test_path_operations(mem):
    await mem.set_at("game", ["level", "name"], "cave")
    assert await mem.increment("game", ["score"], 5) == 5
    assert await mem.append_at("game", ["moves"], "north") == 1
    assert await mem.update_at("game", ["score"], lambda score: score * 2) == 10
    entry = await mem.set_at("game", ("moves", -1), None)
    assert entry.value == {"level": {"name": "cave"}, "score": 10, "moves": [None]}
    assert await mem.fetch_at("game", ["level", "name"]) == "cave"
    assert await mem.fetch_at("game", ["moves", 3], default="none") == "none"
    assert await mem.fetch_at("absent", ["a"]) is None

    async def later(old):
        return [*old, 1]

    assert await mem.update_at("new", [], later, default=[]) == [1]


async def test_a_path_operation_that_does_not_fit_changes_nothing(mem):
    entry = await mem.set_named("k", {"name": "x", "flag": True, "list": [], "huge": 1e308})
    for call, cause in [
        (mem.increment("k", ["name"]), "cannot increment a string"),
        (mem.increment("k", ["flag"]), "cannot increment a boolean"),
        (mem.increment("k", ["huge"], 1e308), "too large"),
        (mem.increment("k", ["n"], "1"), "must be a number"),
        (mem.set_at("k", ["name", "inner"], 1), "meets a string"),
        (mem.set_at("k", ["list", 0], 1), "past the end"),
        (mem.set_at("k", "name", 1), "must be a list"),
        (mem.set_at("k", ["a"] * 100, [1]), "100 levels"),
        (mem.append_at("k", ["name"], 1), "cannot append"),
        (mem.fetch_at("k", ["name", 0]), "meets a string"),
        (mem.update_at("k", ["name"], lambda _: float("nan")), "nan"),
    ]:
        with pytest.raises(logmem.InvalidInput, match=cause):
            await call
    assert await mem.fetch_entry("k") == entry
