"""What a stock Kafka client does, on a real broker, and against an independent client."""

import asyncio
import json
import socket
import time
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace

import aiokafka.codec
import pytest

import logmem
from logmem import admin
from logmem.logs.kafka import producer, wire
from logmem.logs.kafka.connection import Connection
from logmem.logs.kafka.settings import Settings
from logmem.runtime.timing import deadline_in
from tests.support import raw, topics
from tests.support.samples import answers, fill


def remembered(content):
    event = {"type": "remembered", "v": 1, "time": datetime.now(UTC).isoformat(), "id": content}
    return json.dumps(event | {"scope": {"namespace": "default"}, "content": content})


def produce(other, url, *contents):
    for content in contents:
        other.produce(topics.parts(url)[1], remembered(content), uuid.uuid4().hex, 0)
    assert other.flush(60) == 0


async def contents(mem):
    return sorted(item.content for item in await mem.recall(limit=None))


async def test_an_independent_client_reads_json_records_each_with_a_key_of_its_own(kafka_url):
    async with logmem.open(log=kafka_url) as mem:
        await fill(mem)
        ends = await raw.ends(mem)
    records = await asyncio.to_thread(topics.read_independently, kafka_url, ends)
    assert [record.error() for record in records] == [None] * sum(ends)
    assert len({record.key() for record in records} - {None}) == sum(ends)
    assert {json.loads(record.value())["v"] for record in records} == {1, 2, 3}


async def test_what_an_independent_client_writes_in_each_codec_is_folded(kafka_url, monkeypatch):
    written = []
    async with logmem.open(log=kafka_url, partitions=1) as mem:
        for codec in ("none", "gzip", "snappy", "lz4", "zstd"):
            other = topics.independent_producer(kafka_url, **{"compression.type": codec})
            written += (texts := [f"{codec} {n} {'again ' * 50}" for n in range(20)])
            await asyncio.to_thread(produce, other, kafka_url, *texts)
        assert await contents(mem) == sorted(written)
    monkeypatch.setattr(aiokafka.codec, "_has_cramjam", False)
    with pytest.raises(logmem.LogmemError, match="pip install cramjam"):
        await logmem.open(log=kafka_url)


async def test_a_transaction_is_folded_only_once_it_commits(kafka_url):
    other = topics.independent_producer(kafka_url, **{"transactional.id": uuid.uuid4().hex})
    async with logmem.open(log=kafka_url, partitions=1) as mem:
        await asyncio.to_thread(other.init_transactions, 120)
        for content in ("aborted", "committed", "aborted too"):
            other.begin_transaction()
            await asyncio.to_thread(produce, other, kafka_url, content)
            await mem.remember(f"during {content}")
            if content == "committed":
                with raw.with_time_left(mem, 2), pytest.raises(logmem.Unavailable):
                    await mem.count()
            end = other.commit_transaction if content == "committed" else other.abort_transaction
            await asyncio.to_thread(end, 60)
        expected = ["committed", "during aborted", "during aborted too", "during committed"]
        async with logmem.open(log=kafka_url) as newcomer:
            assert await contents(newcomer) == await contents(mem) == expected


async def test_a_quota_slows_a_handle_and_breaks_nothing(kafka_url):
    name = uuid.uuid4().hex
    await topics.limit_client(kafka_url, name, consumer_byte_rate=20_000, producer_byte_rate=20_000)
    try:
        async with (
            logmem.open(log=kafka_url, client_id=name, timeout=60) as limited,
            logmem.open(log=kafka_url) as free,
        ):
            cluster, written = limited._backend.log.topic.cluster, 0
            for writer, lane in ((free, "Poller"), (limited, "produce")):
                while not any(
                    each.muted_until and lane in repr(key)
                    for key, each in cluster._connections.items()
                ):
                    await writer.remember("x" * 10_000)
                    written += 1
                    assert written < 500
                    if writer is free:
                        assert await limited.count() == written
            await limited.remember("after the throttle")
            assert await free.count() == written + 1
    finally:
        await topics.limit_client(kafka_url, name, consumer_byte_rate=None, producer_byte_rate=None)


async def test_a_large_event_over_a_slow_link_opens(kafka_url, monkeypatch):
    async with logmem.open(log=kafka_url) as mem:
        await mem.remember("x" * 6_000_000)
    port = logmem.logs.address.parse(kafka_url).servers[0]

    async def pipe(source, sink):
        try:
            while chunk := await source.read(50_000):
                sink.write(chunk)
                await asyncio.sleep(len(chunk) / 2e6)
        finally:
            sink.close()

    async def relay(near, near_sink):
        far, far_sink = await asyncio.open_connection(*port)
        await asyncio.gather(pipe(near, far_sink), pipe(far, near_sink), return_exceptions=True)

    async with await asyncio.start_server(relay, "127.0.0.1") as link:
        slow, connect = link.sockets[0].getsockname(), Connection.__init__
        monkeypatch.setattr(
            Connection, "__init__", lambda self, _, *rest: connect(self, slow, *rest)
        )
        async with logmem.open(log=kafka_url, timeout=2) as newcomer:
            assert await newcomer.count(consistency="local") == 1


async def test_a_clock_that_the_broker_refuses_is_named(kafka_url, monkeypatch):
    limit = {"cleanup.policy": "compact", "message.timestamp.after.max.ms": "3600000"}
    await topics.create(kafka_url, limit, 1)
    async with logmem.open(log=kafka_url, timeout=600) as mem:
        fast = SimpleNamespace(time_ns=lambda: time.time_ns() + 62 * 60 * 10**9)
        with monkeypatch.context() as patch, pytest.raises(logmem.Unavailable, match="clock"):
            patch.setattr(producer, "time", fast)
            await mem.remember("from the future")
        await mem.remember("in time")
        assert await contents(mem) == ["in time"]


async def test_a_compaction_lag_of_centuries_or_none_refuses_a_purge(kafka_url):
    lag = {"cleanup.policy": "compact", "max.compaction.lag.ms": "9223372036854"}
    await topics.create(kafka_url, lag, 1)
    async with logmem.open(log=kafka_url) as mem:
        servers, name = topics.parts(kafka_url)
        command = f"--bootstrap-server {servers.split(',')[0]} --alter --topic {name} --add-config"
        with pytest.raises(logmem.InvalidInput, match=command):
            await admin.purge(mem)
        shown = await mem._backend.log.settings(deadline_in(10))
    terse = Settings(shown.topic, {"cleanup.policy": "compact"})
    terse.check_keeps_events()
    with pytest.raises(logmem.InvalidInput, match=r"has no max\.compaction\.lag\.ms"):
        terse.check_erases()


async def test_a_broker_with_no_topic_ids_serves_too(kafka_url, monkeypatch):
    monkeypatch.setattr(wire._METADATA_10, "API_VERSION", 999)
    async with logmem.open(log=kafka_url) as mem, logmem.open(log=kafka_url) as other:
        await fill(mem)
        assert await answers(other) == await answers(mem)
        assert other._backend.log.topic.id is None


async def test_connections_are_kept_alive_and_made_again(kafka_url):
    async with logmem.open(log=kafka_url) as mem:
        for expected in (1, 2, 3):
            assert await mem.increment("n") == await mem.fetch_named("n") == expected
            for connection in mem._backend.log.topic.cluster._connections.values():
                if connection.connected():
                    link = connection._writer.get_extra_info("socket")
                    assert link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                    connection.close()
