import asyncio
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

import logmem
from logmem_projections.format.events import Scope
from logmem_projections.rows import keys
from tests.support.raw import files_holding

PROJECTIONS = """
class Counts:
    name, version = "counts", 1

    def fold(self, view, change):
        view.put("events", view.get("events", 0) + 1)


class Fussy:
    name, version = "fussy", 1

    def fold(self, view, change):
        raise KeyError(change.data["content"])
"""


def with_engine(act):
    """Reaches inside the store, to damage it."""

    async def run():
        async with logmem.open(".logmem") as mem:
            await act(mem._backend)

    asyncio.run(run())


def test_replay_verify_and_status(cli_on_both):
    cli = cli_on_both
    cli("remember one")
    cli("state set key 1")
    (replayed,) = cli.rows("replay")
    assert replayed["events"] >= 2
    assert replayed["events_per_second"] > 0
    assert "equals a fresh fold" in cli("verify").stdout
    (status,) = cli.rows("status")
    assert status["projections"][0]["cursors"] == status["ends"]
    assert status["log_id"] in cli("status").stdout
    assert cli.contents("recall") == ["one"]


def test_verify_names_a_row_that_differs_and_replay_mends_it(cli):
    cli("state set profile 1")

    async def drop_the_key(engine):
        row = keys.named_key(keys.tokens(Scope("default")).named, "profile")
        assert engine.follower.database.write(lambda txn: txn.delete(row), 5)

    with_engine(drop_the_key)
    result = cli("verify", status=1)
    assert "profile" in result.stdout
    assert "logmem replay" in result.stderr
    assert cli.rows("verify", status=1)[0]["equal"] is False
    cli("replay")
    cli("verify")
    assert cli("state get profile").stdout == "1\n"


def test_status_shows_a_record_that_was_set_aside(cli):
    cli("remember one")
    with_engine(
        lambda engine: engine.log.append({1: [b"junk"]}, asyncio.get_running_loop().time() + 5)
    )
    assert cli("status").stdout.splitlines()[-1].split()[:4] == ["core", "1", "0", "not"]


def test_a_foreign_record_that_looks_newer_can_be_set_aside(cli):
    cli("remember one")
    foreign = b'{"v":220,"type":"x","time":"2025-01-01T00:00:00Z","scope":{"namespace":"a"}}'
    with_engine(
        lambda engine: engine.log.append({1: [foreign]}, asyncio.get_running_loop().time() + 5)
    )
    cli("count", status=1)
    cli("set-aside 1 5", status=1)
    cli("set-aside 1 0")
    assert cli.contents("recall") == ["one"]


def test_projections_come_from_the_working_folder_and_halt_alone(cli):
    Path("status_projections.py").write_text(PROJECTIONS)
    cli("remember private")
    both = "--projection status_projections:Counts --projection status_projections:Fussy"
    (status,) = cli.rows(f"status {both}", status=1)
    core, counts, fussy = status["projections"]
    assert (counts["name"], counts["cursors"], counts["halted"]) == (
        "counts",
        core["cursors"],
        None,
    )
    assert "KeyError" in fussy["halted"]
    assert "private" not in cli(f"status {both}", status=1).output
    assert "has no attribute" in cli("replay --projection status_projections:No", status=1).stderr


def test_replay_until_gives_a_read_only_store_of_that_time(cli_on_both, monkeypatch):
    cli = cli_on_both
    cli("state set plan old")
    then = datetime.now(UTC).isoformat()
    cli("state set plan new")
    cli("replay --into then --until", then)
    cli("replay --into then --until", then, status=1)
    monkeypatch.delenv("LOGMEM_LOG", raising=False)
    assert cli("state get plan --raw --path then").stdout == "old"
    cli("remember x --path then", status=1)


def test_purge_erases_what_was_forgotten(cli_on_both):
    cli, folder = cli_on_both, Path(os.environ["LOGMEM_PATH"])
    cli("remember 'allergic to walnuts' --id secret")
    cli("remember kept")
    cli("forget secret")
    assert files_holding("walnuts", folder)
    assert cli.rows("purge")[0]["removed"] >= 1
    assert not files_holding("walnuts", folder)
    assert cli.contents("recall") == ["kept"]


def test_a_restored_snapshot_catches_up_if_the_log_is_shared(cli_on_both, site):
    cli = cli_on_both
    cli("remember before")
    cli("snapshot backup")
    cli("remember after")
    cli("restore backup", status=1)
    assert "not a snapshot" in cli("restore . --path new", status=1).stderr
    cli("restore backup --path new")
    assert cli.contents("recall --path new") == (["after", "before"] if site.log else ["before"])
    assert cli.contents("recall") == ["after", "before"]


def test_quotas_refuse_writes_and_usage_reports_them(cli):
    cli("remember one --user bo")
    cli("import - --user ana --quota-memories 2", input="content\na\nb\n")
    assert "quota of 2" in cli("remember c --user ana --quota-memories 2", status=1).stderr
    refused = cli("import - --user cy --quota-bytes 10", input="content\na\n", status=1)
    assert "the import stopped" in refused.stderr
    assert [(row["user"], row["memories"]) for row in cli.rows("usage")] == [("ana", 2), ("bo", 1)]
    assert "ana" not in cli("usage --user bo").stdout


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_a_keys_history_is_exported_until_it_is_trimmed(cli, format):
    cli("state set card --user ana", '{"number": "zz4111"}')
    cli("state patch card --user ana", '{"number": null}')
    cli("state set card zzbo --user bo")
    cli("state set gone zzgone --user ana")
    cli("state forget gone --user ana")
    export = f"export --user ana --format {format}"
    text = cli(f"{export} --history").stdout
    assert "zz4111" in text and text.count("zz") == 1 and "zz" not in cli(export).stdout
    assert "history are left out" in cli("import - --path copy", input=text).stderr
    assert cli("state get card --user ana --path copy").stdout == "{}\n"
    cli("purge --trim-history 1h")
    assert "zz4111" in cli(f"{export} --history").stdout
    cli("purge --trim-history 0")
    assert "zz4111" not in cli(f"{export} --history").stdout
