"""What holds for every command: usage, help, what is created, and how a run ends."""

import json
import os
import pty
import shlex
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import click
import pytest

from logmem.cli import main

CREATE_NOTHING = [
    *("recall", "get x", "count", "improve x", "forget x", "forget --all --user a", "export"),
    *("state get k", "state list", "state history k", "state forget k", "tail --no-follow"),
    *("status", "replay", "verify", "purge", "snapshot copy"),
]


def commands(group=main, words=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))
        else:
            yield (*words, name), command


def test_every_command_has_examples_whose_options_exist(cli):
    for words, command in commands():
        shown = cli(shlex.join(words), "--help").stdout.partition("\nExamples:\n")[2]
        assert f"logmem {' '.join(words)}" in shown
        flags = {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}
        for example in shown.splitlines():
            own = example.partition(f"logmem {' '.join(words)}")[2].split("|")[0].split()
            assert {word for word in own if word.startswith("--")} <= flags


def test_completion(cli, monkeypatch):
    assert "_LOGMEM_COMPLETE=zsh_complete" in cli("completion zsh").stdout
    monkeypatch.setattr(main, "name", "logmem")
    monkeypatch.setenv("_LOGMEM_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "logmem state get --conv")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert cli("").stdout == "plain,--conversation\n"


@pytest.mark.parametrize("line", CREATE_NOTHING)
def test_a_command_that_adds_nothing_creates_no_store(cli, line):
    assert ".logmem" in cli(line, status=1).stderr
    assert os.listdir() == []


def test_nor_does_it_create_a_topic(cli, kafka_url):
    for line in CREATE_NOTHING:
        assert kafka_url.rpartition("/")[2] in cli(line, "--log", kafka_url, status=1).stderr
    cli("remember first --log", kafka_url)
    assert cli.contents("recall --path another-host --log", kafka_url) == ["first"]


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("remember x --user ''", 2, "--user"),
        ("remember x --ttl 0", 2, "no duration above zero"),
        ("remember x --at 03/04/2025", 2, "not clearly a time"),
        ("remember x --at 999999999w", 2, "not clearly a time"),
        ("remember x --metadata source", 2, "NAME=VALUE"),
        ("remember x --metadata a=NaN", 2, "JSON cannot hold"),
        ("remember x --metadata a=1 --metadata a=2", 2, "given twice"),
        ("remember x --sasl-username ana", 2, "is for Kafka"),
        ("remember x --sasl-password secret", 2, "No such option"),
        ("recall --log kafka://127.0.0.1:1/t --sasl-mechanism oauthbearer", 2, "--sasl-token-file"),
        ("recall --log kafka://127.0.0.1:1/t --sasl-token-file absent", 1, "cannot read the file"),
        (
            "recall --log kafka://127.0.0.1:1/t --sasl-token-file t --sasl-mechanism plain",
            2,
            "not PLAIN",
        ),
        ("remember x --path ''", 1, "path"),
        ("remember x --log ''", 1, "kafka://"),
        ("remember x --as json", 1, "not JSON"),
        ("remember \udcff", 1, "not UTF-8"),
        ("state set k '{\"a\": 1'", 1, "not JSON"),
        ("state patch k gold", 1, "not JSON"),
        ("improve x --weight nan", 2, "not a number"),
        ("recall --limit -1", 2, "--limit"),
        ("forget", 2, "an ID or --all"),
        ("replay --until 1h", 2, "go together"),
        ("daemon --listen nowhere", 2, "HOST:PORT"),
    ],
)
def test_bad_input_is_explained_and_creates_nothing(cli, line, status, said):
    result = cli(line, status=status)
    assert said in result.stderr
    assert (result.stdout, os.listdir()) == ("", [])


def test_an_empty_namespace_variable_is_not_the_default_namespace(cli, monkeypatch):
    monkeypatch.setenv("LOGMEM_NAMESPACE", "")
    assert "empty" in cli("remember x", status=2).stderr


def test_a_broker_that_never_answers_is_one_line_of_error(spawn):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        process = spawn(f"remember x --timeout 0.3 --log kafka://127.0.0.1:{port}/topic", text=True)
        out, err = process.communicate()
    assert (process.returncode, out, err.count("\n")) == (1, "", 1)
    assert str(port) in err


HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e\nforged"


def on_a_terminal(spawn, line):
    ours, theirs = pty.openpty()
    process = spawn(line, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0, shown
    return shown.decode().replace("\r\n", "\n")


def test_stored_text_cannot_drive_the_terminal(cli, spawn):
    scope = ("--user", HOSTILE)
    cli("remember", HOSTILE, *scope, "--id", HOSTILE, "--kind", HOSTILE)
    cli("state set", HOSTILE, HOSTILE, *scope)
    shown = [
        cli(line, *words, *scope, *form).stdout
        for line, *words in [
            *(["recall"], ["get", HOSTILE], ["tail --no-follow"], ["export"], ["state list"]),
            *(["state get", HOSTILE], ["state history", HOSTILE]),
        ]
        for form in ([], ["--json"])
    ]
    shown.append(cli("import - --dry-run", input=json.dumps({"text": "a", HOSTILE: 1})).stdout)
    shown.append(cli("import", HOSTILE.replace("\n", ""), status=1).stderr)
    shown.append(on_a_terminal(spawn, f"get --raw {shlex.quote(HOSTILE)}").split("\x1b[K")[-1])
    for text in shown:
        assert "forged" in text
        assert not set(text) & set("\x1b\x07\x9b\r\u202e")
    assert not any("\nforged" in text for text in shown[:-1])


def test_long_work_draws_a_bar_only_on_a_terminal(cli, spawn):
    Path("rows.jsonl").write_text('{"content": "x"}\n' * 10)
    assert "Importing [" in on_a_terminal(spawn, "import rows.jsonl")
    assert cli("import rows.jsonl").stderr == ""


def test_a_closed_pipe_and_a_full_disk_end_without_a_traceback(cli, spawn):
    cli("remember x")
    reader, writer = os.pipe()
    os.close(reader)
    process = spawn("export", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == (b"", 141)
    if os.path.exists("/dev/full"):
        with open("/dev/full", "wb") as full:
            process = spawn("export", stdout=full)
        assert process.communicate()[1] == b"Error: [Errno 28] No space left on device\n"
        assert process.returncode == 1


def test_tail_follows_until_ctrl_c(cli_on_both, spawn):
    cli = cli_on_both
    cli("remember first --user ana")
    # A shell that runs the tests in the background makes its children ignore Ctrl-C.
    process = spawn(
        "tail --from-start --user ana --json",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    first = json.loads(process.stdout.readline())
    cli("remember other --user bo")
    cli("remember second --user ana")
    second = json.loads(process.stdout.readline())
    assert [first["data"]["content"], second["data"]["content"]] == ["first", "second"]
    process.send_signal(signal.SIGINT)
    assert (process.communicate(), process.returncode) == ((b"", b""), 130)
    (resumed,) = cli.rows("tail --user ana --limit 1 --after", first["position"])
    assert resumed["id"] == second["id"]


def test_an_ascii_locale_changes_nothing(cli, spawn):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert spawn("remember Café --user Zoë", env=ascii_only, stdout=subprocess.DEVNULL).wait() == 0
    (row,) = spawn("recall Café --user Zoë --json", env=ascii_only).stdout
    assert json.loads(row).items() >= {"content": "Café", "user": "Zoë"}.items()
