"""A broker hears of a topic after the controller does. Until then, it says that there is none."""

import pytest

import logmem
from logmem import admin
from logmem.logs.kafka import codes, wire
from tests.support import raw, topics


@pytest.fixture
def unheard(monkeypatch):
    """The names of topics that the real broker's metadata is made to lack."""
    names, metadata_in = set(), wire.metadata_in

    def lagging(response):
        found = metadata_in(response)
        if response.topics[0][1] in names:
            return found._replace(code=codes.UNKNOWN_TOPIC, topic_id=None, partitions={})
        return found

    monkeypatch.setattr(wire, "metadata_in", lagging)
    return names


async def assert_waits_for_the_broker(path, **options):
    """A busy machine may run out of time before the broker answers, so this tries until it has."""

    async def names_the_lag():
        with pytest.raises(logmem.Unavailable) as raised:
            async with logmem.open(path, timeout=1, **options) as mem:
                await admin.verify(mem)
        return "has not yet heard of the topic" in str(raised.value)

    await raw.eventually(names_the_lag)


async def test_a_new_topic_is_waited_for(kafka_url, tmp_path, unheard):
    unheard.add(topics.parts(kafka_url)[1])
    await assert_waits_for_the_broker(tmp_path, log=kafka_url)
    unheard.clear()
    async with logmem.open(tmp_path, log=kafka_url) as mem:
        assert await mem.increment("n") == 1


@pytest.mark.parametrize(
    ("folder", "options"),
    [("known", {}), ("known", {"consistency": "local"}), ("new", {"create": False})],
)
async def test_a_topic_that_exists_is_never_reported_lost(
    kafka_url, tmp_path, unheard, folder, options
):
    await (await logmem.open(tmp_path / "known", log=kafka_url)).close()
    unheard.add(topics.parts(kafka_url)[1])
    await assert_waits_for_the_broker(tmp_path / folder, log=kafka_url, **options)


async def test_a_shard_that_exists_is_never_reported_lost(kafka_url, tmp_path, unheard):
    await (await logmem.open(tmp_path, log=kafka_url, shards=2)).close()
    unheard.update(f"{topics.parts(kafka_url)[1]}-shard-{number}" for number in range(2))
    await assert_waits_for_the_broker(tmp_path, log=kafka_url)


async def test_asking_after_a_missing_topic_does_not_create_it(kafka_url):
    for _ in range(2):
        with pytest.raises(logmem.NotFound):
            await logmem.open(log=kafka_url, create=False)
    async with topics.administering(kafka_url) as (client, name):
        assert name not in await client.list_topics()
