import asyncio
import logging

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewPartitions, RecordsToDelete

import logmem
from logmem import admin
from logmem.logs.kafka.topic import Creation, Topic
from tests.support import topics
from tests.support.samples import answers, fill


async def test_a_new_topic_keeps_events_for_good(kafka_url):
    await (await logmem.open(log=kafka_url, partitions=3)).close()
    settings = await topics.settings_of(kafka_url)
    assert (settings["cleanup.policy"], settings["retention.ms"]) == ("compact", "-1")
    assert settings["flush.messages"] == "1"
    async with logmem.open(log=kafka_url) as mem:
        assert (await admin.status(mem)).partitions == 3


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({}, "retention.ms=-1"),
        ({"retention.ms": "-1", "retention.bytes": "1000000"}, "retention.bytes=-1"),
        ({"cleanup.policy": "compact,delete"}, "retention.ms=-1"),
    ],
)
async def test_a_topic_that_would_drop_events_is_refused(kafka_url, settings, remedy):
    await topics.create(kafka_url, settings, partitions=1)
    with pytest.raises(logmem.InvalidInput, match=remedy):
        await logmem.open(log=kafka_url)


async def test_a_topics_lower_limit_is_the_limit(kafka_url):
    await topics.create(kafka_url, {"cleanup.policy": "compact", "max.message.bytes": "100000"})
    async with logmem.open(log=kafka_url) as mem:
        with pytest.raises(logmem.InvalidInput, match="over the limit"):
            await mem.remember("x" * 100_000)
        await mem.remember_many(["x" * 40_000] * 10)
        await asyncio.gather(*(mem.remember("x" * 99_000) for _ in range(5)))
        assert await mem.count() == 15


async def test_someone_elses_topic_is_not_written_to(kafka_url):
    servers, topic = topics.parts(kafka_url)
    await topics.create(kafka_url, {"retention.ms": "-1"})
    async with AIOKafkaProducer(bootstrap_servers=servers) as producer:
        await producer.send_and_wait(topic, b"an order", partition=3)
    with pytest.raises(logmem.LogMismatch, match="not a logmem log"):
        await logmem.open(log=kafka_url)


async def test_a_folder_refuses_any_log_but_its_own(kafka_url, tmp_path):
    view, local, other = tmp_path / "view", tmp_path / "local", f"{kafka_url}-other"
    for opening in (logmem.open(view, log=kafka_url), logmem.open(local), logmem.open(log=other)):
        await (await opening).close()
    for path, log in ((view, other), (view, f"{other}-absent"), (view, None), (local, other)):
        for consistency in ("fresh", "local"):
            with pytest.raises(logmem.LogMismatch):
                await logmem.open(path, log=log, consistency=consistency)
    assert not (view / "log").exists()


async def test_a_recreated_topic_is_noticed_by_open_handles_and_on_opening(kafka_url, tmp_path):
    async with logmem.open(tmp_path, log=kafka_url) as mem:
        await mem.remember("old")
        await mem.count()
        await topics.delete(kafka_url)
        with pytest.raises(logmem.LogMismatch):
            await logmem.open(tmp_path, log=kafka_url)
        async with logmem.open(log=kafka_url) as impostor:
            await impostor.remember_many(["new"] * 5)
            for call in (mem.count(), mem.remember("misplaced")):
                with pytest.raises(logmem.LogMismatch):
                    await call
            assert await impostor.count() == 5
        assert await mem.count(consistency="local") == 1
    with pytest.raises(logmem.LogMismatch, match="re-created"):
        await logmem.open(tmp_path, log=kafka_url)


async def test_records_deleted_before_they_were_folded_are_never_skipped(kafka_url, tmp_path):
    await topics.create(kafka_url, {"retention.ms": "-1"})
    await (await logmem.open(tmp_path / "behind", log=kafka_url)).close()
    async with logmem.open(tmp_path / "level", log=kafka_url) as mem:
        await mem.remember_many(range(10))
        newest = (await mem.recall())[0]
    async with topics.administering(kafka_url) as (client, topic):
        await client.delete_records({TopicPartition(topic, newest.partition): RecordsToDelete(5)})
    for folder in ("behind", "new"):
        with pytest.raises(logmem.LogMismatch, match="deleted"):
            await logmem.open(tmp_path / folder, log=kafka_url)
    async with logmem.open(tmp_path / "level", log=kafka_url) as mem:
        for operation in (admin.replay, admin.verify):
            with pytest.raises(logmem.LogMismatch, match="deleted"):
                await operation(mem)
        assert await mem.count() == 10


async def test_partitions_added_later_reroute_nothing(kafka_url):
    async with logmem.open(log=kafka_url) as mem:
        await fill(mem)
        async with topics.administering(kafka_url) as (client, topic):
            await client.create_partitions({topic: NewPartitions(13)})
        async with logmem.open(log=kafka_url) as later:
            await fill(later)
            assert await answers(later) == await answers(mem)
            status = await admin.status(later)
    assert (status.partitions, status.projections[0].set_aside) == (8, 0)


async def test_debug_logs_hold_no_content(kafka_url, caplog):
    with caplog.at_level(logging.DEBUG):
        async with logmem.open(log=kafka_url) as mem:
            await mem.remember("SECRET")
            await mem.recall()
    assert "ProduceRequest" in caplog.text
    assert "SECRET" not in caplog.text


async def test_the_brokers_are_counted_where_a_dry_run_passes_any_replicas(kafka_url, monkeypatch):
    real = Topic.create

    async def lenient(topic, partitions, replicas, settings, *, dry):
        if dry and replicas > 1:
            return Creation(0, None, replicas, {})
        return await real(topic, partitions, replicas, settings, dry=dry)

    monkeypatch.setattr(Topic, "create", lenient)
    await (await logmem.open(log=kafka_url)).close()
    assert (await topics.settings_of(kafka_url))["flush.messages"] == "1"
