import asyncio
from pathlib import Path

from tests.agents.models import stand_in_server
from tests.support import raw
from tests.support.sites import Site


def test_a_fact_changes_is_corrected_and_retired(cli_on_both):
    cli = cli_on_both
    cli("remember 'I moved' --id said --user ana --conversation c")
    cli("remember 'Lives in Berlin' --key home --at 2025-01 --user ana")
    cli("remember Lisbn --key home --at 2025-06 --id new --source said --user ana")
    cli("recall lives --user ana --receipt r1")
    cli("revise new Lisbon --user ana")
    [now] = cli.rows("recall --keyed --user ana")
    assert (now["content"], now["key"], now["sources"]) == ("Lisbon", "home", ["said"])
    assert cli.contents("recall --as-of 2025-03") == ["Lives in Berlin"]
    assert cli.rows("receipt r1 --user ana")[0]["items"][0]["revised"] is True
    assert "Lisbon" in cli("receipt r1 --user ana").stdout
    assert 'since="2025-06-01">Lisbon<' in cli("profile --user ana").stdout
    assert "check the scope" in cli("retire home", status=1).stderr
    cli("retire home --user ana")
    assert cli.rows("count --keyed") == [{"count": 0}]
    assert cli.contents("versions home --user ana") == ["Lives in Berlin", "Lisbon"]
    cli("forget said")
    assert "Lisbon" not in cli("versions home --user ana").stdout


def test_forgetting_says_how_much_went(cli):
    for number, kind in enumerate("abc"):
        cli(f"remember x --user ana --kind {kind} --metadata n={number}")
    cli("state set k 1 --user ana --agent bot")
    cli("remember y --user bo")
    assert cli("scopes user").stdout == "ana\nbo\n"
    assert cli.rows("count --kind a --kind b") == [{"count": 2}]
    assert "a number with a text" in cli("count --where", 'n="1"').stderr
    assert cli("forget --all --user typo").stdout == "The scope held nothing.\n"
    assert cli("forget --where", '{"n": {"$gte": 1}}').stdout == "Forgot 2 memories.\n"
    cli("forget --where", '{"n": {"$gt3": 1}}', status=1)
    assert cli("forget --all --user ana").stdout == "Forgot 1 memory and 1 named key.\n"


def test_a_team_shares_memories_and_feedback(cli):
    cli("remember rule --user repo --id rule")
    cli("remember private --user repo --agent w2")
    assert cli.contents("recall --user repo --agent w1 --shared") == ["rule"]
    given = cli("improve rule --user repo --agent w1 --shared --weight 100").stdout.strip()
    assert cli.contents("recall --order feedback") == ["rule", "private"]
    assert [each["giver"] for each in cli.rows("feedback rule")] == ["w1"]
    assert cli.rows("feedback rule --withdraw", given) == []


def test_consolidating_with_a_server_that_fails_at_first(cli_on_both):
    cli = cli_on_both
    cli("remember 'I live in Porto' --kind message --user ana --conversation c")
    cli("consolidate", status=2)
    with stand_in_server([401]) as (url, _):
        assert "answered 401" in cli("consolidate --model m --model-url", url, status=1).output
        assert "added: 1" in cli("consolidate --model m --model-url", url).stdout
    assert cli.contents("recall --keyed") == ["Lives in Porto"]


def test_a_topic_of_format_1_takes_no_new_data_until_it_is_upgraded(cli, kafka_url, monkeypatch):
    asyncio.run(raw.create_in_format(1, Site(Path(".logmem"), kafka_url)))
    monkeypatch.setenv("LOGMEM_LOG", kafka_url)
    Path("facts.csv").write_text("content,key\n" + "plain,\n" * 9000 + "Lisbon,home\n")
    assert "Nothing was changed" in cli("upgrade --dry-run").stdout
    for line in ("remember x", "import facts.csv --map key=key", "consolidate --model m"):
        assert "logmem upgrade" in cli(line, status=1).stderr
    assert cli.rows("count") == [{"count": 0}] and cli.rows("profile") == [{"profile": ""}]
    assert "Replace every host" in cli("upgrade").stdout
    assert "already" in cli("upgrade").stdout
    cli("remember x --key k")


def test_a_past_store_says_what_it_left_out(cli):
    cli("remember secret --id a")
    cli("forget a")
    assert "now forgotten: 1" in cli("replay --until 2999 --into then").stdout
