"""What logmem takes from aiokafka's private modules, so that an upgrade names what has moved."""

import ast
import inspect
from importlib import import_module
from pathlib import Path

import pytest
from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection

import logmem
from logmem.logs.kafka import codes

PACKAGE = Path(logmem.__file__).parent
ALLOWED = [PACKAGE / "logs/kafka/connection.py", PACKAGE / "logs/kafka/wire.py"]


def imports_in(file):
    return [
        (node.module, alias.name)
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("aiokafka.")
        for alias in node.names
    ]


def test_only_two_files_use_private_modules():
    files = [file for file in PACKAGE.rglob("*.py") if "aiokafka." in file.read_text()]
    public = ("aiokafka.abc", "aiokafka.errors", "aiokafka.structs", "aiokafka.coordinator.assig")
    private = [f for f in files if any(not m.startswith(public) for m, _ in imports_in(f))]
    assert sorted(private) == ALLOWED


def test_nothing_that_it_imports_has_moved():
    imported = [pair for file in ALLOWED for pair in imports_in(file)]
    assert [pair for pair in imported if not hasattr(import_module(pair[0]), pair[1])] == []


def test_the_connection_still_has_what_its_subclass_uses():
    source = inspect.getsource(AIOKafkaConnection)
    used = ("_loop", "_reader", "_requests", "_request_timeout", "_sasl_mechanism")
    called = ("_read(self_ref)", "_handle_frame(resp)", "send(SaslAuthenticateRequest(")
    assert [name for name in (*used, *called) if f"self.{name}" not in source] == []


def test_no_retriable_code_is_taken_for_permanent():
    assert [code for code in codes.PERMANENT if errors.for_code(code).retriable] == []


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"sasl_mechanism": "GSSAPI"}, "pip install gssapi"),
        ({"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": "abc"}, "a function"),
    ],
)
def test_sasl_that_cannot_work_is_named(settings, remedy, monkeypatch):
    monkeypatch.setattr("logmem.logs.address.find_spec", lambda name: None)
    with pytest.raises(logmem.LogmemError, match=remedy):
        logmem.open(log="kafka://127.0.0.1/topic", security_protocol="SASL_SSL", **settings)
