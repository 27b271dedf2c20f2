import subprocess
import sys

import pytest

from tests.support.shards import stored, users_by_shard

USERS = users_by_shard(3)


def test_a_store_is_resharded_and_then_operated(cli, kafka_url, tmp_path, monkeypatch):
    for user in USERS:
        cli(f"remember zz{user} --user {user} --id m")
    assert "has no shards" in cli("shard --user ana", status=1).stderr
    assert "with --shards" in cli(f"reshard --to-log {kafka_url}", status=2).stderr
    assert "Verified 3 memories" in cli(f"reshard --to-log {kafka_url} --shards 3").stdout
    monkeypatch.setenv("LOGMEM_LOG", kafka_url)
    monkeypatch.setenv("LOGMEM_PATH", str(tmp_path / "host"))
    assert cli(f"shard --user {USERS[2]}").stdout == "2\n"
    assert cli.contents(f"recall --user {USERS[2]}") == [f"zz{USERS[2]}"]
    cli(f"remember later --user {USERS[2]} --path {tmp_path / 'other'}")
    (status,) = cli.rows("status")
    assert [(each["shard"], each["projections"][0]["lag"]) for each in status["held"]] == [(2, [0])]
    assert "shard  folded" in cli("status").stdout.lower()
    assert cli.rows("status --shard 1")[0]["shard"] == 1
    assert "shard 1: " in cli("doctor --shard 1", status=1).stdout  # One broker is a risk.
    assert "from 0 to 2" in cli("doctor --shard 3", status=1).stderr
    cli(f"forget m --user {USERS[2]}")
    assert cli.rows("purge")[0]["removed"] == 1
    assert cli.rows("verify")[0]["equal"] and cli.rows("replay --shard 2")[0]["events"]
    cli("snapshot backup --shard 2")
    assert stored(tmp_path / "host") == [1, 2]
    assert len(cli.contents("recall --disk-budget 1kB")) == 3
    assert len(stored(tmp_path / "host")) < 3


def test_a_soft_limit_on_open_files_is_raised_and_a_hard_one_named(cli, kafka_url):
    cli(f"remember fox --user ana --log {kafka_url} --shards 12")

    def search(limit):
        limited = ["bash", "-c", f'ulimit {limit} 64; exec "$@"', "-", sys.executable]
        words = ["-m", "logmem", "recall", "--log", kafka_url]
        return subprocess.run([*limited, *words], capture_output=True, text=True)

    assert "with `ulimit -n`" in search("-n").stderr
    assert "ana" in search("-Sn").stdout


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("serve --group g", "name it with --log"),
        ("serve --copies 2", "need --group"),
        ("serve --log kafka://127.0.0.1/t --group g --listen 0", "add --advertise"),
        ("recall --disk-budget much", "like 500MB"),
        ("recall --shards 0", "--shards"),
    ],
)
def test_wrong_usage_names_the_remedy(cli, line, remedy):
    assert remedy in cli(line, status=2).stderr
