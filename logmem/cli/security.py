"""Kafka's TLS and SASL settings. No flag takes a password, since other users can list flags."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click
from click.core import ParameterSource

from logmem.cli.arguments import Setting
from logmem.logs.address import KafkaSecurity
from logmem_projections.errors import InvalidInput

if TYPE_CHECKING:
    import ssl

_PASSWORD = "LOGMEM_SASL_PASSWORD"
_KEY_PASSWORD = "LOGMEM_TLS_KEY_PASSWORD"
_FILE = click.Path(dir_okay=False, readable=False)

OPTIONS = (
    Setting(
        ["--security-protocol"],
        help="PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL. The TLS and SASL options imply TLS.",
        type=str.upper,
        metavar="NAME",
    ),
    Setting(["--tls-ca"], help="The certificates to trust, in PEM.", type=_FILE),
    Setting(["--tls-cert"], help="This client's certificate, in PEM.", type=_FILE),
    Setting(["--tls-key"], help="Its private key, if that is in another file.", type=_FILE),
    Setting(
        ["--sasl-mechanism"],
        help="PLAIN (the default), SCRAM-SHA-256, SCRAM-SHA-512 or GSSAPI.",
        type=str.upper,
        metavar="NAME",
    ),
    Setting(["--sasl-username"], help="Who signs in.", metavar="NAME"),
    Setting(["--sasl-password-file"], help=f"Holds the password. Or set {_PASSWORD}.", type=_FILE),
    Setting(["--client-id"], help="The name that Kafka's quotas and logs go by.", metavar="NAME"),
)


def settings(ctx: click.Context, *, on_kafka: bool) -> KafkaSecurity:
    """Takes these options out of the context's parameters."""
    given = {option.name: ctx.params.pop(option.name) for option in OPTIONS if option.name}
    if not on_kafka:
        for name in given:
            if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE:
                ctx.fail(f"--{name.replace('_', '-')} is for Kafka; name the topic with --log")
        return {}
    chosen: dict[str, Any] = {
        "sasl_mechanism": given["sasl_mechanism"],
        "sasl_plain_username": given["sasl_username"],
        "sasl_plain_password": _password(given["sasl_password_file"]),
    }
    signs_in = any(value is not None for value in chosen.values())
    with_password = chosen["sasl_plain_username"] and chosen["sasl_plain_password"]
    if signs_in and given["sasl_mechanism"] != "GSSAPI" and not with_password:
        ctx.fail(f"signing in needs --sasl-username, and {_PASSWORD} or --sasl-password-file")
    chosen["ssl_context"] = tls = _tls(given["tls_ca"], given["tls_cert"], given["tls_key"])
    implied = "SASL_SSL" if signs_in else "SSL" if tls else None
    chosen["client_id"] = given["client_id"]
    chosen["security_protocol"] = given["security_protocol"] or implied
    return cast(KafkaSecurity, {name: each for name, each in chosen.items() if each is not None})


def _password(file: str | None) -> str | None:
    if file is None:
        return os.environ.get(_PASSWORD) or None
    try:
        return Path(file).read_text("utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        # Without the file's name, in case the password itself was given in its place.
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InvalidInput(f"cannot read the file of --sasl-password-file: {cause}") from None


def _tls(trusted: str | None, certificate: str | None, key: str | None) -> "ssl.SSLContext | None":
    if trusted is None and certificate is None and key is None:
        return None
    import ssl

    if certificate is None and key is not None:
        raise click.UsageError("--tls-key needs --tls-cert")
    try:
        context = ssl.create_default_context(cafile=trusted)
    except OSError as error:
        raise InvalidInput(f"cannot load {trusted} ({error}); --tls-ca takes a PEM file") from None
    if certificate is not None:
        try:
            context.load_cert_chain(certificate, key, os.environ.get(_KEY_PASSWORD, ""))
        except OSError as error:
            raise InvalidInput(
                f"cannot load {certificate} and its key ({error}); both must be PEM, "
                f"and an encrypted key needs {_KEY_PASSWORD}"
            ) from None
    return context
