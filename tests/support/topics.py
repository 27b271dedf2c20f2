"""Administering topics with aiokafka's own admin client, as an operator would."""

from contextlib import asynccontextmanager
from pathlib import Path

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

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
