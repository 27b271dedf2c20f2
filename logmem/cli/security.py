"""Kafka's TLS and SASL settings. No flag takes a password, since other users can list flags."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click
from click.core import ParameterSource

from logmem.cli import plugins
from logmem.cli.arguments import Setting
from logmem.logs.address import KafkaSecurity
from logmem_projections.errors import InvalidInput

if TYPE_CHECKING:
    import ssl

_PASSWORD = "LOGMEM_SASL_PASSWORD"
_TOKEN = "LOGMEM_SASL_TOKEN"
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
        help="PLAIN (the default), SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or GSSAPI.",
        type=str.upper,
        metavar="NAME",
    ),
    Setting(["--sasl-username"], help="Who signs in.", metavar="NAME"),
    Setting(["--sasl-password-file"], help=f"Holds the password. Or set {_PASSWORD}.", type=_FILE),
    Setting(["--sasl-token-file"], help=f"Holds the OAuth token. Or set {_TOKEN}.", type=_FILE),
    Setting(["--sasl-token-function"], help="Returns the OAuth token.", metavar="MODULE:FUNCTION"),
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
    chosen = _sign_in(given)
    signs_in = any(value is not None for value in chosen.values())
    chosen["ssl_context"] = tls = _tls(given["tls_ca"], given["tls_cert"], given["tls_key"])
    implied = "SASL_SSL" if signs_in else "SSL" if tls else None
    chosen["client_id"] = given["client_id"]
    chosen["security_protocol"] = given["security_protocol"] or implied
    return cast(KafkaSecurity, {name: each for name, each in chosen.items() if each is not None})


def _sign_in(given: dict[str, Any]) -> dict[str, Any]:
    mechanism, user = given["sasl_mechanism"], given["sasl_username"]
    token_file, token_function = given["sasl_token_file"], given["sasl_token_function"]
    has_token = token_file or token_function or (os.environ.get(_TOKEN) and not user)
    if mechanism == "OAUTHBEARER" or (mechanism is None and has_token):
        provider = _token_provider(token_file, token_function)
        return {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": provider}
    if token_file or token_function:
        raise click.UsageError(f"a token is for --sasl-mechanism OAUTHBEARER, not {mechanism}")
    file = given["sasl_password_file"]
    password = os.environ.get(_PASSWORD) or None
    if file is not None:
        password = _secret_in(file, "--sasl-password-file")
    chosen = {
        "sasl_mechanism": mechanism,
        "sasl_plain_username": user,
        "sasl_plain_password": password,
    }
    signs_in = any(value is not None for value in chosen.values())
    if signs_in and mechanism != "GSSAPI" and not (user and password):
        raise click.UsageError(
            f"signing in needs --sasl-username, and {_PASSWORD} or --sasl-password-file"
        )
    return chosen


def _token_provider(file: str | None, function: str | None) -> Any:
    if file and function:
        raise click.UsageError("pass either --sasl-token-file or --sasl-token-function")
    if function:
        return plugins.function(function, "--sasl-token-function")
    if file:
        # Tokens expire and their file is replaced, so each connection reads the file again.
        read = partial(_secret_in, file, "--sasl-token-file")
        read()
        return read
    if token := os.environ.get(_TOKEN):
        return lambda: token
    raise click.UsageError(
        f"OAUTHBEARER needs --sasl-token-file, --sasl-token-function or {_TOKEN}"
    )


def _secret_in(file: str, flag: str) -> str:
    try:
        return Path(file).read_text("utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        # Without the file's name, in case the secret itself was given in its place.
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InvalidInput(f"cannot read the file of {flag}: {cause}") from None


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
