"""Administering topics with aiokafka's own admin client, as an operator would."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import confluent_kafka
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.types import Float64

from logmem.logs import address
from logmem.logs.kafka import wire
from logmem.logs.kafka.connection import Connection
from tests.support.raw import eventually

# The cleaner takes a record only from a segment that is no longer the active one.
EAGER_CLEANING = {
    "cleanup.policy": "compact",
    "max.compaction.lag.ms": "200",
    "min.cleanable.dirty.ratio": "0.0",
    "max.message.bytes": "9437184",
}


def parts(url):
    return url.removeprefix("kafka://").split("/")


@asynccontextmanager
async def administering(url):
    servers, topic = parts(url)
    client = AIOKafkaAdminClient(bootstrap_servers=servers)
    await client.start()
    try:
        yield client, topic
    finally:
        await client.close()


async def create(url, settings, partitions=8):
    async with administering(url) as (client, topic):

        async def created():
            made = await client.create_topics([NewTopic(topic, partitions, 1, None, settings)])
            return made.topic_errors[0][1] == 0

        await eventually(created)
        await eventually(lambda: _is_listed(client, topic, True))


async def create_eager(url, partitions=1, shards=0):
    """Topics whose cleaner erases within a second or so."""
    for name in (url, *(f"{url}-shard-{number}" for number in range(shards))):
        await create(name, EAGER_CLEANING, partitions)


async def delete(url):
    async with administering(url) as (client, topic):
        await client.delete_topics([topic])
        await eventually(lambda: _is_listed(client, topic, False))


async def settings_of(url):
    async with administering(url) as (client, topic):
        (answer,) = await client.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    return {name: value for name, value, *_ in answer.resources[0][4]}


def partition_folders(broker, url):
    return list(Path(broker.data_dir).glob(f"*/{parts(url)[1]}-*"))


async def _is_listed(client, topic, wanted):
    return (topic in await client.list_topics()) == wanted


def independent_producer(url, **settings):
    """librdkafka's, which shares no code with logmem's."""
    return confluent_kafka.Producer({"bootstrap.servers": parts(url)[0], **settings})


def read_independently(url, ends):
    servers, topic = parts(url)
    settings = {"bootstrap.servers": servers, "group.id": "unused", "enable.auto.commit": False}
    consumer = confluent_kafka.Consumer(settings | {"check.crcs": True, "fetch.wait.max.ms": 10})
    consumer.assign([confluent_kafka.TopicPartition(topic, p, 0) for p in range(len(ends))])
    try:
        return consumer.consume(sum(ends), timeout=60)
    finally:
        consumer.close()


async def limit_client(url, client_id, **quotas):
    """aiokafka's admin client has no AlterClientQuotas. A quota of None is removed."""
    text = wire._TEXT
    entity = wire._rows(text, text)
    request = wire._api(
        "AlterClientQuotas", 49, 0,
        wire._fields(wire._rows(entity, wire._rows(text, Float64, wire.Boolean)), wire.Boolean),
        wire._fields(wire.Int32, entries=wire._rows(wire.Int16, text, entity)),
    )  # fmt: skip
    changes = [(name, rate or 0, rate is None) for name, rate in quotas.items()]
    connection = Connection(address.parse(url).servers[0], 30, {})
    await connection.open()
    try:
        asked = wire._Request(request([([("client-id", client_id)], changes)], False))
        assert (await connection.ask(asked)).entries[0][0] == 0
    finally:
        connection.close()


async def put_back_with_two_records(url):
    """As a cluster that is restored from a backup, whose leader epochs begin again."""
    kept = await asyncio.to_thread(read_independently, url, [2])
    await delete(url)
    await create(url, {"cleanup.policy": "compact", "max.compaction.lag.ms": "86400000"}, 1)
    other = independent_producer(url)
    for record in kept:
        other.produce(parts(url)[1], record.value(), record.key(), 0)
    assert await asyncio.to_thread(other.flush, 60) == 0
