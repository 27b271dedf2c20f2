"""What each format stored must read the same in every later version. Never change tests/format-*.

The store of format 2 began as that of format 1. It was upgraded and purged, and its log was copied
while in use, so its last records are in the journal. That of format 3 began as that of format 2.
"""

import base64
import json
import re
import shutil
import typing
from datetime import UTC, datetime
from pathlib import Path

import jsonschema
import pytest
from aiokafka import AIOKafkaProducer

import logmem
from logmem import admin
from logmem_projections.format import codec, events
from tests.support import topics

ROOT = Path(__file__).parents[2]
FORMATS = range(1, events.FORMAT + 1)
ITEM = "id content kind metadata at expires user agent conversation feedback partition offset"
ENTRY = "key value version at expires"
FACT = f"{ITEM} key valid_until sources revision"

each_format = pytest.mark.parametrize("version", FORMATS)


def fixture(version):
    return ROOT / f"tests/format-{version}"


def recorded(version):
    lines = (fixture(version) / "events.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def expected(version):
    return json.loads((fixture(version) / "answers.json").read_text())


def plain(row, fields):
    def cell(value):
        if isinstance(value, bytes):
            return {"base64": base64.b64encode(value).decode()}
        return value.isoformat() if isinstance(value, datetime) else value

    return {name: cell(getattr(row, name)) for name in fields.split()}


async def facts(bo):
    receipt, april = await bo.receipt("request-1"), datetime(2025, 4, 1, tzinfo=UTC)
    return {
        "current": [plain(item, FACT) for item in await bo.recall(limit=None)],
        "versions": [plain(item, FACT) for item in await bo.versions("home")],
        "in april": [item.id for item in await bo.recall(as_of=april)],
        "by 32-bit vector": [item.id for item in await bo.recall(vector=[1, 0.5])],
        "feedback": [plain(f, "weight note giver") for f in await bo.list_feedback("lisbon")],
        "receipt": [item.id for item in receipt.items],
        "named beside a receipt": [plain(entry, ENTRY) for entry in await bo.list_named()],
    }


async def forgetting(mem):
    cy = mem.scope(user="cy")
    return {
        "after gaps": [plain(item, FACT) for item in await cy.recall(limit=None)],
        "versions beside gaps": [
            plain(i, FACT) for key in ("home", "job", "drink") for i in await cy.versions(key)
        ],
        "session": await cy.session("c1").messages(),
        "idle session": await mem.scope(user="dee").session("idle").messages(),
        "retention": repr(await mem.retention()),
    }


async def everything(version, path, log=None):
    async with (
        logmem.open(path, log=log) as mem,
        logmem.open(path, log=log, namespace="other") as other,
    ):
        ana, chat = mem.scope(user="ana"), mem.scope(conversation="会议")
        assert (await admin.verify(mem)).differences == []
        return (
            {
                "all": [plain(item, ITEM) for item in await mem.recall(limit=None)],
                "other namespace": [plain(item, ITEM) for item in await other.recall()],
                "conversation": [item.id for item in await chat.recall()],
                "by vector": [item.id for item in await ana.recall(vector=[1, 0.5])],
                "named": [plain(entry, ENTRY) for entry in await ana.list_named()],
                "history": [plain(c, "type version value") for c in await ana.history("game")],
                "set aside": (await admin.status(mem)).projections[0].set_aside,
            }
            | (await facts(mem.scope(user="bo")) if version > 1 else {})
            | (await forgetting(mem) if version > 2 else {})
        )


@each_format
async def test_a_stored_folder_reads_the_same(version, tmp_path):
    shutil.copytree(fixture(version) / "store", tmp_path / "store")
    assert await everything(version, tmp_path / "store") == expected(version)


@each_format
async def test_a_stored_snapshot_reads_the_same(version, tmp_path):
    await admin.restore(fixture(version) / "snapshot", tmp_path / "store")
    assert await everything(version, tmp_path / "store") == expected(version)


@each_format
async def test_stored_events_read_the_same_from_kafka(version, kafka_url, tmp_path):
    servers, topic = topics.parts(kafka_url)
    await topics.create(kafka_url, {"cleanup.policy": "compact"}, partitions=2)
    ends = [0, 0]
    async with AIOKafkaProducer(bootstrap_servers=servers, acks="all") as producer:
        for line in recorded(version):
            partition = line["partition"]
            gap = [None] * (line["offset"] - ends[partition])
            for value in (*gap, json.dumps(line["event"]).encode()):
                await producer.send_and_wait(topic, value, b"%d" % ends[partition], partition)
                ends[partition] += 1
    assert await everything(version, tmp_path / "store", kafka_url) == expected(version)


def test_the_fixture_the_schema_and_the_page_cover_every_event():
    schema = json.loads((ROOT / "docs/event.schema.json").read_text())
    assert schema == codec.schema()
    draft = jsonschema.validators.validator_for(schema)
    draft.check_schema(schema)
    validator = draft(schema)
    stored = [line["event"] for version in FORMATS for line in recorded(version)]
    for event in stored:
        if len(event) > 3 or event["type"] != "remembered":  # One is for an operator to set aside.
            validator.validate(event)
    page = (ROOT / "docs/event-format.md").read_text()
    for struct in typing.get_args(events.Event):
        tag = struct.__struct_config__.tag
        assert any(event["type"] == tag for event in stored), tag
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
