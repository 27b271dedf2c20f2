"""The Kafka log beside bare aiokafka, on one real broker."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

import msgspec
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

import logmem
from scripts.benchmarks.contenders import USERS, Logmem
from scripts.benchmarks.measuring import VALUE, Report, latencies, rates
from scripts.local_kafka import Cluster

OURS, BARE = "logmem", "bare aiokafka"
PARTITIONS = [TopicPartition("bare", number) for number in range(8)]


async def run(report: Report, folder: Path) -> None:
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        servers = stack.enter_context(Cluster.create(folder / "kafka")).servers
        url = f"kafka://{servers}/memory"
        ours = Logmem(await enter(logmem.open(folder / "host", log=url, timeout=60)))
        embedded = Logmem(await enter(logmem.open(folder / "embedded")))
        await asyncio.gather(ours.load(), embedded.load())
        await _create_topic(servers)
        producer = await enter(
            AIOKafkaProducer(bootstrap_servers=servers, acks="all", enable_idempotence=True)
        )
        # With nothing assigned it runs no long poll, which its requests would wait behind.
        asker = await enter(AIOKafkaConsumer(bootstrap_servers=servers))

        def produce(n: int):
            value = msgspec.json.encode({"user": f"u{n}", "content": VALUE})
            return producer.send_and_wait("bare", value, partition=n % len(PARTITIONS))

        writers = {OURS: ours.write, BARE: produce}
        await rates(writers, {}, 0.5)  # The broker's JVM needs warming, for both alike.
        many = report.table("Kafka: writes from 64 tasks", await rates(writers, {OURS: ours.fetch}))
        report.faster("Kafka writes, times bare aiokafka", many[OURS], many[BARE], 0.75)

        readers = {
            "fresh read": ours.fetch,
            "bare end-offset request": lambda _: asker.end_offsets(PARTITIONS),
            "local read": lambda n: ours.users[n % USERS].fetch_named(
                "profile", consistency="local"
            ),
            "embedded read": embedded.fetch,
        }
        fresh, request, local, near = report.table(
            "Kafka: reads", await latencies(readers)
        ).values()
        report.within("fresh read, times an end-offset request", fresh.cost / request.cost, 1.3)
        report.within("local read, times the embedded read", local.cost / near.cost, 1.2)

        other = await enter(logmem.open(folder / "other-host", log=url, timeout=60))
        changes = other.watch()
        consumer = await enter(AIOKafkaConsumer(bootstrap_servers=servers))
        consumer.assign(PARTITIONS)
        await consumer.seek_to_end()

        async def watched(n: int) -> None:
            memory, change = await asyncio.gather(ours.write(n), anext(changes))
            assert change.id == memory

        async def consumed(n: int) -> None:
            sent, record = await asyncio.gather(produce(n), consumer.getone())
            assert record.offset == sent.offset

        seen = await latencies({OURS: watched, BARE: consumed}, 0.5)
        report.table("Kafka: a write seen by another worker", seen)
        report.within(
            "write to watch, times produce to consume", seen[OURS].cost / seen[BARE].cost, 2
        )


async def _create_topic(servers: str) -> None:
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    await admin.start()
    # logmem has a topic with one replica synced before each acknowledgement, so this one is too.
    synced = {"flush.messages": "1"}
    await admin.create_topics([NewTopic("bare", len(PARTITIONS), 1, topic_configs=synced)])
    await admin.close()
    await asyncio.sleep(1)
