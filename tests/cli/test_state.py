import json

import pytest


def test_a_key_is_set_patched_listed_and_forgotten(cli_on_both):
    cli = cli_on_both
    (first,) = cli.rows("""state set profile '{"name": "Ana", "seat": "window"}' --user ana""")
    (second,) = cli.rows("""state patch profile '{"seat": null, "tier": "gold"}' --user ana""")
    assert second["version"] > first["version"]
    assert json.loads(cli("state get profile --user ana").stdout) == {"name": "Ana", "tier": "gold"}
    assert cli.rows("state list --user ana --prefix pro --where tier=gold") == [second]
    assert cli.rows("state list --user ana --where tier=tin") == []
    assert "no key 'profile'" in cli("state get profile", status=1).stderr

    history = cli.rows("state history profile --user ana")
    assert [(row["type"], row["value"]) for row in history] == [
        ("set", first["value"]),
        ("patched", second["value"]),
    ]
    assert "window" in cli("state history profile --user ana").stdout

    cli("state forget profile --user ana")
    cli("state forget profile --user ana", status=1)
    for line in ("state history profile", "state history profile --json", "tail --no-follow"):
        assert "window" not in cli(f"{line} --user ana").stdout


def test_a_stale_version_changes_nothing(cli):
    (entry,) = cli.rows("state set claim one --if-version 0")
    for line in ("set claim two", "patch claim {}", "forget claim"):
        cli(f"state {line} --if-version", entry["version"] + 1, status=1)
    assert cli.rows("state get claim") == [entry]


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("7", 7),
        ("null", None),
        ("gold", "gold"),
        ("01234", "01234"),
        ("7 --as text", "7"),
        ("''", ""),
    ],
)
def test_a_value_is_json_if_it_can_be(cli, words, value):
    cli(f"state set key {words}")
    assert cli.rows("state get key")[0]["value"] == value


def test_bytes_come_back_as_they_were(cli):
    cli("state set key - --as bytes", input=b"\x00\xff")
    assert cli("state get key").stdout_bytes == b"\x00\xff"
    assert cli.rows("state get key")[0]["value_base64"] == "AP8="
    assert "<2 bytes>" in cli("state list").stdout
