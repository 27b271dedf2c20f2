from pathlib import Path

import pytest


def test_a_memory_is_remembered_improved_and_forgotten(cli_on_both):
    cli = cli_on_both
    seat = cli("remember 'Prefers window seats' --user ana --kind fact").stdout.strip()
    cli("remember 'Likes tea' --user ana")
    cli("remember 'Needs an aisle seat' --user bo")
    assert cli.contents("recall --user ana") == ["Likes tea", "Prefers window seats"]
    assert cli.contents("recall 'which seat?' --user ana") == ["Prefers window seats"]

    cli("improve --user ana --weight -1.5 --note stale", seat)
    (row,) = cli.rows("get", seat)
    assert (row["id"], row["kind"], row["user"], row["feedback"]) == (seat, "fact", "ana", -1.5)

    for verb in ("get", "improve", "forget"):
        cli(f"{verb} --user bo", seat, status=1)
    assert cli.rows("forget --user ana", seat) == [{"id": seat, "forgotten": True}]
    assert cli("count --user ana").stdout == "1\n"


def test_filters_and_paging(cli):
    for day in range(1, 13):
        cli(f"remember m{day} --id {day} --at 2025-03-{day:02} --metadata odd={day % 2}")
    assert len(cli.rows("recall")) == 10
    assert len(cli.rows("recall --all")) == 12
    assert cli.contents("recall -n 2 --before 11") == ["m10", "m9"]
    assert cli.contents("recall -n 2 --oldest-first") == ["m1", "m2"]
    assert cli.contents("recall --where odd=1 --since 2025-03-03 --until 2025-03-07") == [
        "m5",
        "m3",
    ]
    assert cli.contents("""recall --where 'odd="1"'""") == []
    assert cli.rows("count --since 1h") == [{"count": 0}]


@pytest.mark.parametrize(
    ("form", "given", "shown", "raw"),
    [
        ("text", b'{"a": 1}\n', {"content": '{"a": 1}'}, b'{"a": 1}'),
        ("json", b'\xef\xbb\xbf{"a": 1}\r\n', {"content": {"a": 1}}, b'{"a":1}'),
        ("bytes", b"\x00\xff\n", {"content_base64": "AP8K"}, b"\x00\xff\n"),
    ],
)
def test_content_from_standard_input_keeps_its_type(cli, form, given, shown, raw):
    cli(f"remember - --id x --as {form}", input=given)
    assert cli.rows("get x")[0].items() >= shown.items()
    assert cli("get x --raw").stdout_bytes == raw


def test_a_table_leaves_out_what_the_scope_says_and_what_is_empty(cli):
    cli("remember 会议 --id 会 --user ana --agent bot --at 2025-03-03T09:00:00+01:00")
    cli("remember two --id second --user ana --at 2025-03-04")
    assert cli("recall --user ana").stdout.splitlines() == [
        "ID      AT                    AGENT  CONTENT",
        "second  2025-03-04 00:00:00Z         two",
        "会      2025-03-03 08:00:00Z  bot    会议",
    ]


def test_forgetting_a_scope_leaves_the_others(cli):
    cli("remember a --user ana")
    cli("remember b --user bo")
    cli("remember c --namespace other")
    cli("forget --all", status=2)
    cli("forget --all --everything --user ana", status=2)
    cli("forget --all --user ana")
    assert cli.contents("recall") == ["b"]
    cli("forget --all --everything")
    assert cli.contents("recall") == []
    assert cli.contents("recall --namespace other") == ["c"]


def test_an_embedder_of_ones_own_finds_by_meaning(cli):
    Path("drinks_embedder.py").write_text(
        "def embed(texts):\n"
        "    return [[1.0, 0.0] if 'tea' in t or 'drink' in t else [0.0, 1.0] for t in texts]\n"
    )
    cli("remember 'Likes tea'")
    cli("remember 'Has a dog'")
    assert cli.contents("recall drink") == []
    assert cli.contents("recall drink -n 1 --embedder drinks_embedder:embed") == ["Likes tea"]


@pytest.mark.parametrize(
    ("which", "said"),
    [("local:.", "model.onnx is missing"), ("nowhere:embed", "No module"), ("x", "takes local")],
)
def test_a_wrong_embedder_is_explained(cli, which, said):
    cli("remember x")
    assert said in cli("recall x --embedder", which, status=1).stderr


def test_a_time_with_no_zone_is_in_the_users_time_zone(cli):
    cli("remember Breakfast --at 2026-02-28T22:00Z")
    for since in ("2026-03-01", "2026-03", "2026-03-01T06:00"):
        assert cli.contents("recall --timezone Asia/Tokyo --since", since) == ["Breakfast"]
        assert cli.contents("recall --timezone Asia/Tokyo --until", since) == []
        assert cli.contents("recall --since", since) == []
    assert cli.contents("recall --timezone Asia/Tokyo --since 2026-03-01T00:00Z") == []
