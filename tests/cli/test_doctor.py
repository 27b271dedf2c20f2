import asyncio
import shlex
from datetime import UTC, datetime, timedelta
from pathlib import Path

import logmem
from logmem_projections.format import codec
from logmem_projections.format.events import Purging
from logmem_projections.storage import system
from tests.support import raw, topics


def mounted(monkeypatch, tmp_path, kind):
    mounts = tmp_path / "mounts"
    mounts.write_text(f"root / nfs rw 0 0\ndisk {tmp_path.resolve()} {kind} rw 0 0\n")
    monkeypatch.setattr(system, "MOUNTS", mounts)


def troubles(rows):
    return {row["check"]: row for row in rows if row["severity"] != "ok"}


def test_a_healthy_store_passes_and_a_network_disk_does_not(cli, monkeypatch, tmp_path):
    assert "no store" in cli("doctor", status=1).stderr
    cli("remember seat")
    mounted(monkeypatch, tmp_path, "ext4")
    rows = cli.rows("doctor")
    assert {"file system", "disk", "records", "clock", "lag"} <= {row["check"] for row in rows}
    assert troubles(rows).keys() <= {"disk"}
    for kind in ("nfs4", "tmpfs"):
        mounted(monkeypatch, tmp_path, kind)
        assert "fix: logmem snapshot" in cli("doctor", status=1).stdout


def test_a_new_store_is_refused_on_a_network_disk(cli, monkeypatch, tmp_path):
    mounted(monkeypatch, tmp_path, "nfs4")
    assert "choose a folder on a local disk" in cli("remember seat", status=1).stderr
    assert not Path(".logmem").exists()


def test_a_flipped_bit_in_a_folded_record_is_found_and_the_fix_saves_everything(cli):
    for text in ("window seat", "later"):
        cli("remember", text)
    cli("recall")
    (file,) = Path(".logmem/log").glob("*/data.mdb")
    file.write_bytes(file.read_bytes().replace(b"window seat", b"window seau"))
    assert "first save what is folded with `logmem export`" in cli("verify", status=1).stderr
    found = troubles(cli.rows("doctor", status=1))["records"]
    for command in found["fix"].partition(" (")[0].split(" && "):
        cli(shlex.join(shlex.split(command)[1:]))
    assert cli.contents("recall --path NEW_FOLDER") == ["later", "window seat"]


def test_each_weak_setting_of_a_topic_comes_with_its_command(cli, kafka_url):
    async def prepare():
        await topics.create(kafka_url, {"retention.ms": "-1", "max.message.bytes": "100000"}, 1)
        async with logmem.open(log=kafka_url) as mem:
            ahead = Purging(1, datetime.now(UTC) + timedelta(minutes=30))
            await raw.append(mem, 0, codec.encode(ahead))

    asyncio.run(prepare())
    found = troubles(cli.rows("doctor --log", kafka_url, status=1))
    assert (found["replication"]["severity"], found["clock"]["severity"]) == ("risk", "warning")
    assert "--bootstrap-server" in found["replication"]["fix"]
    assert "--add-config cleanup.policy=compact," in found["compaction"]["fix"]
    assert "--add-config max.message.bytes=9437184" in found["sizes"]["fix"]
    assert found["flush"]["fix"].endswith("--add-config flush.messages=1")
    asyncio.run(topics.create(f"{kafka_url}-expiring", {}, 1))
    shown = cli("doctor --path other --log", f"{kafka_url}-expiring", status=1).stdout
    assert "--add-config retention.ms=-1" in shown


def test_a_topic_that_logmem_made_on_one_broker_lacks_only_replicas(cli, kafka_url):
    cli("remember seat --log", kafka_url)
    rows = cli.rows("doctor --log", kafka_url, status=1)
    assert troubles(rows).keys() - {"disk", "file system"} == {"replication"}
    assert "cleaner" in {row["check"] for row in rows}


def test_a_broker_whose_cleaner_is_off_is_named(cli, own_cluster):
    with own_cluster(settings={"log.cleaner.enable": "false"}) as cluster:
        url = f"kafka://{cluster.servers}/memory"
        cli("remember seat --timeout 60 --log", url)
        found = troubles(cli.rows("doctor --log", url, status=1))
    assert "has log.cleaner.enable=false, so it never erases" in found["cleaner"]["message"]


def test_a_snapshot_is_verified_without_restoring_it(cli):
    cli("remember seat")
    cli("snapshot backup")
    assert "matches" in cli("verify --snapshot backup").stdout
    Path("backup/core.4.mdb").unlink()
    assert "rebuilds" in cli("verify --snapshot backup", status=1).stderr
