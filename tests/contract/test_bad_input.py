import socket
from datetime import UTC, datetime

import pytest

import logmem
from logmem.admin import status
from tests.support import raw

MIB = 1024 * 1024


def nested(levels):
    value = 0
    for _ in range(levels):
        value = [value]
    return value


def endless():
    value = []
    value.append(value)
    return value


def exploding():
    value = [0]
    for _ in range(60):
        value = [value, value]
    return value


BAD_VALUES = [
    ({"a": [1, float("nan")]}, r"\['a'\]\[1\] is nan"),
    (float("inf"), "inf"),
    ({1: "a", "1": "b"}, "key of type int"),
    ({"a": b"x"}, r"\['a'\] is of type bytes"),
    ([{1}], "type set"),
    ((1, 2), "use a list"),
    ({"when": datetime.now(UTC)}, "isoformat"),
    (bytearray(b"x"), "type bytearray"),
    ("half \ud83d", "lone surrogate"),
    ({"\ud83d": 1}, "lone surrogate"),
    (nested(101), "100 levels"),
    (nested(5000), "100 levels"),
    (endless(), "100 levels"),
    (exploding(), "8 MiB"),
    ("x" * (8 * MIB + 1), "8 MiB"),
    ("\x00" * (2 * MIB), "limit"),
    (10**700, "store it as text"),
]


async def test_a_value_that_would_not_come_back_equal_is_refused(mem):
    before = await raw.ends(mem)
    for value, cause in BAD_VALUES:
        for call in (
            mem.remember(value),
            mem.remember_many(["fine", value]),
            mem.set_named("k", value),
            mem.update_named("k", value),
        ):
            with pytest.raises(logmem.InvalidInput, match=cause):
                await call
    assert await raw.ends(mem) == before


class Counted(list):
    walks = 0

    def __iter__(self):
        self.walks += 1
        return super().__iter__()


async def test_a_value_past_the_limit_is_refused_without_walking_all_of_it(mem):
    part, long = Counted([0] * 2000), Counted([0] * (8 * MIB + 1))
    for value in ([part] * 10_000, long):
        with pytest.raises(logmem.InvalidInput, match="8 MiB"):
            await mem.remember(value)
    assert (part.walks, long.walks) == (1, 0)


async def test_a_repeated_part_is_kept_unless_a_repeat_lies_too_deep(mem):
    part = ["x" * 2000, nested(98)]
    await mem.set_named("k", [part, part])
    assert await mem.fetch_named("k") == [part, part]
    with pytest.raises(logmem.InvalidInput, match="100 levels"):
        await mem.set_named("k", [part, [part]])


async def test_wrong_arguments_are_refused(mem):
    memory = await mem.remember("x")
    before = await raw.ends(mem)
    for call in [
        *(mem.remember("x", ttl=ttl) for ttl in (0, -1, float("nan"), 1e30, True, "60")),
        *(mem.remember("x", at=at) for at in (datetime(2024, 1, 1), "2024-01-01", 5)),
        *(mem.remember("x", id=name) for name in ("", 5, "é" * 513)),
        *(mem.remember("x", vector=v) for v in ([], [float("nan")], "abc", [[1]])),
        mem.remember("x", kind=""),
        mem.remember("x", metadata=["a"]),
        mem.remember(b"x" * 7 * MIB),
        *(mem.remember_many(items) for items in ("text", {"a": 1}, None)),
        mem.remember_many(["x"], replace=True),
        *(mem.recall(limit=limit) for limit in (-1, 1.5, "10", True)),
        mem.recall(10),
        mem.recall(before=memory),
        mem.recall(where="a"),
        mem.recall(since=datetime(2024, 1, 1)),
        mem.recall(min_score=0.5),
        mem.recall(consistency="strong"),
        mem.recall(consistency=0),
        mem.get(None),
        mem.forget(""),
        *(mem.improve(memory, weight=weight) for weight in (float("nan"), "1", 1e300, None)),
        mem.improve(memory, note=b"x"),
        *(mem.set_named(key, 1) for key in ("", None, b"k", "k" * 1025)),
        *(mem.set_named("k", 1, if_version=version) for version in (-1, "1", 1.0, True, 2**63)),
        mem.update_named("k", b"x"),
        mem.list_named(prefix=None),
    ]:
        with pytest.raises(logmem.InvalidInput):
            await call
    assert await raw.ends(mem) == before


async def test_values_just_inside_the_limits_are_kept(mem):
    for value in (nested(100), "x" * (8 * MIB - 400)):
        assert (await mem.get(await mem.remember(value))).content == value
        await mem.set_named("k" * 99, value)
        assert await mem.fetch_named("k" * 99) == value
    assert (await status(mem)).projections[0].set_aside == 0


async def test_a_named_value_cannot_grow_past_the_limit(mem):
    entry = await mem.update_named("k", {"a": "x" * 5 * MIB})
    with pytest.raises(logmem.InvalidInput, match="8 MiB"):
        await mem.update_named("k", {"b": "x" * 4 * MIB})
    with pytest.raises(logmem.InvalidInput, match="8 MiB"):
        await mem.append_at("k", ["b"], "x" * 4 * MIB)
    assert await mem.fetch_entry("k") == entry


async def test_a_scope_only_narrows(embedded):
    ana = embedded.scope(user="ana")
    assert ana.scope(user="ana", agent="a").agent == "a"
    with pytest.raises(logmem.ScopeError):
        ana.scope(user="bob")
    for name in (None, "", 7.0, True, "x" * 1025):
        with pytest.raises(logmem.InvalidInput, match="agent"):
            ana.scope(agent=name)


@pytest.mark.parametrize(
    "options",
    [
        *({"path": path} for path in (None, "", " ", 5, "a\x00b", "kafka://host/topic")),
        *({"log": log} for log in ("", "redis://a/b", "kafka://a:9092", "kafka:///t", 5)),
        *({"log": f"kafka://a:9092/{topic}"} for topic in ("a b", "a/b", "..", "t" * 250)),
        {"log": "kafka://a:99999/t"},
        {"log": "kafka://a/t", "security_protocol": "TLS"},
        {"log": "kafka://a/t", "sasl_plain_password": "hunter2"},
        {"log": "kafka://ana:hunter2@a/t"},
        {"sasl_plain_password": "hunter2"},
        *({"timeout": timeout} for timeout in (0, None, float("inf"), float("nan"), "5")),
        {"namespace": ""},
        {"consistency": "strong"},
        {"partitions": 0},
        {"embedder": "model"},
        {"projections": [object()]},
        {"timeot": 5},
    ],
)
def test_bad_options_are_refused_before_anything_opens(options):
    with pytest.raises(logmem.InvalidInput) as refusal:
        logmem.open(**options)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("stranger", ["notes.txt", "log/app.log", "projection/map.py", "log"])
async def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, stranger):
    (tmp_path / stranger).parent.mkdir(exist_ok=True)
    (tmp_path / stranger).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for path in (tmp_path, tmp_path / stranger, tmp_path / stranger / "below"):
        with pytest.raises(logmem.InvalidInput, match="folder"):
            await logmem.open(path)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
async def test_an_unreachable_broker_is_named_and_nothing_is_created(tmp_path, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        log = f"kafka://127.0.0.1:{server.getsockname()[1]}/topic"
        with pytest.raises(logmem.Unavailable, match=log):
            await logmem.open(tmp_path / "store", log=log, timeout=0.3)
    assert not (tmp_path / "store").exists()


async def test_a_bytearray_is_not_taken_for_a_list_of_numbers(embedded):
    for raw_bytes in (bytearray(b"ab"), memoryview(b"ab")):
        with pytest.raises(logmem.InvalidInput, match="takes a list"):
            await embedded.remember_many(raw_bytes)
    assert await embedded.count() == 0


async def test_reverse_is_read_as_any_other_flag_is(embedded):
    await embedded.set_named("a", 1)
    await embedded.set_named("b", 2)
    assert [entry.key for entry in await embedded.list_named(reverse=None)] == ["a", "b"]


def test_a_path_that_no_file_system_can_spell_is_refused():
    with pytest.raises(logmem.InvalidInput, match="must name a folder"):
        logmem.open("half \ud83d")
