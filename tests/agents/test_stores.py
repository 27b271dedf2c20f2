import asyncio
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated

import msgspec
import pydantic
import pytest

import logmem
from logmem.agents import DocumentStore, KeyValueStore, StateStore
from tests.agents.jobs import Tally
from tests.support.processes import race
from tests.support.raw import doubtful_appends

NOON = datetime(2025, 3, 3, 12, tzinfo=UTC)
ALIKE = ["a", "a/b", "a%2Fb", "a%", "A", "ab", "a\x00"]


@dataclass
class Seat:
    row: int


class StructTrip(msgspec.Struct, rename="camel", array_like=True):
    city: str
    nights: Annotated[int, msgspec.Meta(ge=0)] = 1
    note: str | None = "none yet"
    leaves_at: datetime | None = None
    prices: dict[str, float] = {}
    seat: Seat | None = None
    photo: bytes = b""


@dataclass
class DataTrip:
    city: str
    nights: Annotated[int, msgspec.Meta(ge=0)] = 1
    note: "str | None" = "none yet"
    leaves_at: datetime | None = None
    prices: dict[str, float] = field(default_factory=dict)
    seat: Seat | None = None
    photo: bytes = b""


each_schema = pytest.mark.parametrize("Trip", [StructTrip, DataTrip])


async def test_state_is_kept_by_agent_and_session(mem):
    states, others = StateStore(mem.scope(user="ana")), StateStore(mem.scope(user="bo"))
    await others.save("planner", "s1", "bo's")
    await states.save("planner", "s2", b"\x00")
    await states.save("planner", "s1", {"step": 1, "next": None})
    await states.save("critic", "s1", [])
    assert await states.load("planner", "s1") == {"step": 1, "next": None}
    assert await states.load("planner", "s2") == b"\x00"
    assert await states.load("critic", "s2", default=5) == 5
    assert await states.sessions("planner") == ["s1", "s2"]
    assert (await states.count(), await states.count("critic")) == (3, 1)
    with pytest.raises(logmem.InvalidInput):
        await states.clear(None)
    assert await states.delete("planner", "s2") and not await states.delete("planner", "s2")
    assert await states.clear("critic") == await states.clear() == await others.count() == 1
    assert await mem.scope(user="ana").list_named() == []


@pytest.mark.unsharded
async def test_state_expires_from_its_last_save_and_is_cleaned_up(mem, clock):
    states = StateStore(mem, ttl=100)
    for session in ("stale", "saved again"):
        await states.save("a", session, 1)
    await states.save("a", "no ttl", 1, ttl=0)
    await StateStore(mem, ttl=0).save("a", "none at all", 1)
    clock.advance(60)
    await states.save("a", "saved again", 2)
    # Before anything expires, since a sweep may come at any time. The next call waits for it.
    changes = mem.watch()
    assert await states.load("a", "stale") == 1
    clock.advance(60)
    assert await states.load("a", "stale") is None
    assert await states.sessions("a") == ["no ttl", "none at all", "saved again"]
    mem._backend.sweeper.hurry()
    assert (await anext(changes)).key == "state/a/stale"
    await changes.aclose()
    with pytest.raises(logmem.InvalidInput, match="ttl"):
        StateStore(mem, ttl=-1)


async def test_names_that_look_alike_stay_apart(embedded):
    states = StateStore(embedded)
    for name in ALIKE:
        await states.save(name, "b/c", name)
        await states.save(name, "c", name)
        await KeyValueStore(embedded, name).put("b/c", name)
    for name in ALIKE:
        assert await states.sessions(name) == ["b/c", "c"]
        assert await states.load(name, "b/c") == name
        assert await KeyValueStore(embedded, name).items() == [("b/c", name)]
    with pytest.raises(logmem.InvalidInput, match="session is 8 bytes too long"):
        await states.save("a", "s" * 1024, 1)


async def test_a_key_value_store_of_several_pages(embedded, clock):
    store = KeyValueStore(embedded, "cache", ttl=100)
    await embedded.set_named("profile", 1)
    await asyncio.gather(*(store.put(f"k{number:03}", number) for number in range(600)))
    await store.put("brief", 1, ttl=5)
    clock.advance(10)
    assert await store.get("brief", "gone") == "gone"
    assert await store.keys("k59") == [f"k59{digit}" for digit in range(10)]
    assert await embedded.increment(store.named_key("k007")) == await store.get("k007") == 8
    assert await store.delete("k007") and await store.count() == 599
    assert await store.clear() == 599
    assert [entry.key for entry in await embedded.list_named()] == ["profile"]


@pytest.mark.parametrize("land", [True, False], ids=["landed", "lost"])
async def test_a_retry_finishes_a_clear(mem, land):
    store = KeyValueStore(mem)
    await asyncio.gather(*(store.put(str(number), number) for number in range(300)))
    with doubtful_appends(mem, land=land), pytest.raises(logmem.OutcomeUnknown) as unknown:
        await store.clear()
    assert await unknown.value.retry() == 300 and await store.count() == 0


@each_schema
async def test_documents_keep_their_types_and_fields_are_replaced_whole(mem, Trip):
    trips = DocumentStore(mem, Trip)
    trip = Trip("Lisbon", leaves_at=NOON, prices={"a": 1, "b": 2.5}, seat=Seat(12), photo=b"\xff")
    await trips.put("t1", trip)
    await trips.put("t2", {"city": "Porto"})
    assert await trips.get("t1") == trip and await trips.get("t3") is None
    assert await trips.get_field("t1", "seat") == Seat(12)
    await trips.put_fields("t1", note=None, prices={"c": 3.0})
    await trips.put_field("t2", "nights", 3)
    assert await trips.get_fields("t1", "note", "prices") == {"note": None, "prices": {"c": 3.0}}
    assert await trips.find({"nights": 3, "city": "Porto"}) == {"t2": Trip("Porto", 3)}
    assert list(await trips.find({"leaves_at": NOON})) == list(await trips.find(limit=1)) == ["t1"]
    assert list(await trips.find({"seat": None}, limit=1)) == ["t2"]
    assert await DocumentStore(mem.scope(user="bo"), Trip).find() == {}
    assert await trips.delete("t1") and await trips.count() == await trips.clear() == 1


@each_schema
@pytest.mark.parametrize(
    "bad",
    [
        {"nights": "3"}, {"nights": True}, {"nights": 1.5}, {"nights": -1}, {"city": None},
        {"city": NOON}, {"city": b"x"}, {"city": "\ud83d"}, {"city": object()},
        {"seat": Seat("12")},
        {"prices": {"a": float("nan")}}, {"prices": {1: 1.0}}, {"leaves_at": NOON.isoformat()},
    ],
    ids=lambda bad: next(iter(bad)),
)  # fmt: skip
async def test_a_wrong_type_names_the_field_and_changes_nothing(embedded, Trip, bad):
    trips = DocumentStore(embedded, Trip)
    entry = await trips.put("t1", Trip("Lisbon"))
    fields = {"city": "Porto"} | bad
    for call in (
        trips.put("t1", Trip(**fields)),
        trips.put("t1", fields),
        trips.put_fields("t1", **fields),
        trips.find(bad),
    ):
        with pytest.raises(logmem.InvalidInput, match=rf"Trip\.{next(iter(bad))}"):
            await call
    assert await embedded.list_named() == [entry]


async def test_unknown_fields_documents_and_schemas_are_refused(embedded):
    trips = DocumentStore(embedded, DataTrip)
    for error, problem, call in [
        (logmem.NotFound, "no document", trips.put_field("t1", "nights", 2)),
        (logmem.NotFound, "no document", trips.get_field("t1", "nights")),
        (logmem.InvalidInput, "no field 'town'", trips.put("t1", {"town": "Porto"})),
        (logmem.InvalidInput, "no field 'town'", trips.find({"town": "Porto"})),
        (logmem.InvalidInput, "city", trips.put("t1", {})),
        (logmem.InvalidInput, "must be a DataTrip", trips.put("t1", Seat(1))),
    ]:
        with pytest.raises(error, match=problem):
            await call
    assert await trips.count() == 0
    with pytest.raises(logmem.InvalidInput, match="schema"):
        DocumentStore(embedded, dict)


async def test_old_and_new_schemas_share_a_store(embedded):
    Old = msgspec.defstruct("Old", [("city", str)])
    old, new = DocumentStore(embedded, Old, "trips"), DocumentStore(embedded, DataTrip, "trips")
    await old.put("t1", Old("Lisbon"))
    assert await new.find({"nights": 1}) == {"t1": DataTrip("Lisbon")}
    await new.put_field("t1", "nights", 4)
    await old.put_field("t1", "city", "Porto")
    assert await new.get("t1") == DataTrip("Porto", 4)
    with pytest.raises(logmem.InvalidInput, match="does not fit Seat"):
        await DocumentStore(embedded, Seat, "trips").get("t1")


async def test_processes_that_put_different_fields_lose_none(site):
    async with site.open() as mem:
        tallies = DocumentStore(mem, Tally)
        await tallies.put("t", Tally())
        await race(site, "tests.agents.jobs:put_own_field", 4, 15)
        assert await tallies.get("t") == Tally(15, 15, 15, 15)


async def test_a_structs_field_may_be_unset(embedded):
    class Seat(msgspec.Struct):
        row: int | msgspec.UnsetType = msgspec.UNSET

    seats = DocumentStore(embedded, Seat)
    await seats.put("s", Seat())
    assert await seats.get("s") == Seat()
    await seats.put_field("s", "row", 12)
    assert await seats.get("s") == Seat(12)


class Stop(pydantic.BaseModel):
    city: str = pydantic.Field(alias="cityName")
    nights: pydantic.PositiveInt = 1
    arrives: datetime | None = None
    code: pydantic.SecretStr | None = None


class Journey(pydantic.BaseModel):
    id: uuid.UUID
    stops: list[Stop] = []


async def test_a_pydantic_model_is_a_schema_and_its_validators_apply(embedded):
    journeys, stops = DocumentStore(embedded, Journey), DocumentStore(embedded, Stop)
    porto = Stop(cityName="Porto", arrives=datetime(2025, 3, 1, tzinfo=UTC))
    await journeys.put("j", journey := Journey(id=uuid.uuid4(), stops=[porto]))
    assert await journeys.find({"id": journey.id}) == {"j": journey}
    await stops.put("s", {"city": "Faro"})
    await stops.put_fields("s", city="Porto", arrives=porto.arrives)
    for problem, call in [
        ("at nights: .* greater than 0", stops.put_field("s", "nights", 0)),
        ("no field 'town'", stops.put("s", {"town": "Faro"})),
        ("at code: it would not come back", stops.put_field("s", "code", "1234")),
        ("must be a Stop", stops.put("s", journey)),
    ]:
        with pytest.raises(logmem.InvalidInput, match=problem):
            await call
    assert await stops.get("s") == porto


async def test_the_stores_take_the_filter_language(embedded):
    journeys, values = DocumentStore(embedded, Stop), KeyValueStore(embedded)
    for day, city in enumerate(("Faro", "Porto", "Braga"), 1):
        arrives = datetime(2025, 3, day, tzinfo=UTC)
        await journeys.put(city, {"city": city, "nights": day, "arrives": arrives})
        await values.put(city, {"stay": {"nights": day}})
    later = {"arrives": {"$gt": datetime(2025, 3, 1, tzinfo=UTC)}}
    assert [*await journeys.find(later)] == ["Braga", "Porto"]
    assert [*await journeys.find({"$or": [{"nights": 1}, later], "city": "Faro"})] == ["Faro"]
    assert [key for key, _ in await values.items(where={"stay.nights": {"$lt": 2}})] == ["Faro"]
    with pytest.raises(logmem.InvalidInput, match="no field 'town'"):
        await journeys.find({"$or": [{"town": "Faro"}]})
