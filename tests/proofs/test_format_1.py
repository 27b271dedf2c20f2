"""What format 1 stored must read the same in every later version. Never change tests/format-1."""

import base64
import json
import re
import shutil
import typing
from datetime import datetime
from pathlib import Path

import jsonschema
from aiokafka import AIOKafkaProducer

import logmem
from logmem import admin
from logmem_projections.format import codec, events
from tests.support import topics

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/format-1"
ITEM = "id content kind metadata at expires user agent conversation feedback partition offset"
ENTRY = "key value version at expires"


def recorded():
    return [json.loads(line) for line in (FIXTURE / "events.jsonl").read_text().splitlines()]


def expected():
    return json.loads((FIXTURE / "answers.json").read_text())


def plain(row, fields):
    def cell(value):
        if isinstance(value, bytes):
            return {"base64": base64.b64encode(value).decode()}
        return value.isoformat() if isinstance(value, datetime) else value

    return {name: cell(getattr(row, name)) for name in fields.split()}


async def everything(path, log=None):
    async with (
        logmem.open(path, log=log) as mem,
        logmem.open(path, log=log, namespace="other") as other,
    ):
        ana, chat = mem.scope(user="ana"), mem.scope(conversation="会议")
        assert (await admin.verify(mem)).differences == []
        return {
            "all": [plain(item, ITEM) for item in await mem.recall(limit=None)],
            "other namespace": [plain(item, ITEM) for item in await other.recall()],
            "conversation": [item.id for item in await chat.recall()],
            "by vector": [item.id for item in await ana.recall(vector=[1, 0.5])],
            "named": [plain(entry, ENTRY) for entry in await ana.list_named()],
            "history": [plain(c, "type version value") for c in await ana.history("game")],
            "set aside": (await admin.status(mem)).projections[0].set_aside,
        }


async def test_a_store_of_format_1_reads_the_same(tmp_path):
    shutil.copytree(FIXTURE / "store", tmp_path / "store")
    assert await everything(tmp_path / "store") == expected()


async def test_a_snapshot_of_format_1_reads_the_same(tmp_path):
    await admin.restore(FIXTURE / "snapshot", tmp_path / "store")
    assert await everything(tmp_path / "store") == expected()


async def test_events_of_format_1_read_the_same_from_kafka(kafka_url, tmp_path):
    servers, topic = topics.parts(kafka_url)
    await topics.create(kafka_url, {"cleanup.policy": "compact"}, partitions=2)
    ends = [0, 0]
    async with AIOKafkaProducer(bootstrap_servers=servers, acks="all") as producer:
        for line in recorded():
            partition = line["partition"]
            gap = [None] * (line["offset"] - ends[partition])
            for value in (*gap, json.dumps(line["event"]).encode()):
                await producer.send_and_wait(topic, value, b"%d" % ends[partition], partition)
                ends[partition] += 1
    assert await everything(tmp_path / "store", kafka_url) == expected()


def test_the_fixture_the_schema_and_the_page_cover_every_event():
    schema = json.loads((ROOT / "docs/event.schema.json").read_text())
    assert schema == codec.schema()
    for line in recorded():
        jsonschema.validate(line["event"], schema)
    page = (ROOT / "docs/event-format.md").read_text()
    for struct in typing.get_args(events.Event):
        tag = struct.__struct_config__.tag
        assert any(line["event"]["type"] == tag for line in recorded())
        fields = re.search(rf"^\| `{tag}` \|(.*?)\|", page, re.MULTILINE)[1]
        own = set(struct.__struct_fields__) - {"v", "time", "scope", "retry_since"}
        assert set(re.findall(r"`(\w+)`", fields)) == own


async def test_a_plain_producer_that_follows_the_page_is_recalled(kafka_url):
    page = (ROOT / "docs/event-format.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example := {})
    servers, topic = topics.parts(kafka_url)
    async with (
        logmem.open(log=kafka_url) as mem,
        AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True) as producer,
    ):
        await producer.send_and_wait(topic, **example["memory_record"]("ana", "会议", "Hello"))
        assert [item.content for item in await mem.scope(user="ana").recall()] == ["Hello"]
