from pathlib import Path


def test_a_fact_goes_with_its_messages_unless_it_is_undone(cli):
    cli("remember 'I moved' --id said --user ana --conversation c1 --kind message")
    cli("remember Berlin --key home --user ana")
    for name in ("Lisbon", "Porto"):
        cli(f"remember {name} --id {name} --key home --user ana --source said")
    cli("forget Porto --undo --user ana")
    assert cli.contents("recall --keyed") == ["Lisbon"]
    assert "Would forget 3 memories" in cli("forget --fact home --user ana --dry-run").stdout
    assert "does not go with" in cli("forget --all --user ana --dry-run", status=2).stderr
    cli("forget --fact home --user ana")
    assert cli.contents("recall") == []
    assert "no fact" in cli("forget --fact home --user ana", status=1).stderr


def test_erasing_a_user_says_what_became_of_their_tokens(cli):
    cli("token create --user ana")
    assert "still has 1 token" in cli("forget --all --user ana").stdout
    assert "Revoked 1 token" in cli("forget --all --user ana --revoke").stdout
    assert cli.rows("token list") == []


def test_a_policy_that_ends_data_is_not_set_unasked(cli):
    cli("remember old --kind note --at 2020-01-01")
    assert "kind note: 1" in cli("retention set --kind note=90d", status=1).stderr
    assert "Nothing was changed" in cli("retention set --kind note=90d --dry-run").stdout
    assert cli.rows("retention show")[0]["kinds"] == {}
    assert "duration" in cli("retention set --kind note=soon", status=2).stderr.lower()
    cli("retention set --kind note=90d --yes")
    assert "90 days" in cli("retention show").stdout
    Path("old.csv").write_text("content,kind,at\nx,note,2020-01-01\n")
    for line in ("import old.csv --dry-run", "import old.csv"):
        assert "policy will end 1 memory" in cli(line).output
    cli("purge")
    assert cli.contents("recall") == []


def test_a_purge_claims_only_what_is_gone(cli, kafka_url, monkeypatch):
    monkeypatch.setenv("LOGMEM_LOG", kafka_url)
    cli("remember secret --id a")
    cli("forget a")
    assert "starts no purge" in cli("status").stdout
    said = cli("purge").stdout
    assert "Removed" not in said and "The broker holds its own" in said
    assert "cleaner has yet to run" in cli("status").stdout
