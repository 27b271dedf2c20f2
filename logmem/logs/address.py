"""Where a Kafka log is, and how to sign in. Nothing here repeats a password."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypedDict

from logmem.runtime.extras import MissingExtra
from logmem_projections.errors import InvalidInput

if TYPE_CHECKING:
    import ssl

_FORM = "use kafka://HOST:PORT[,HOST:PORT...]/TOPIC"
_SERVER = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]+))(?::([0-9]{1,5}))?")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_WITH_PASSWORD = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_MECHANISMS = (*_WITH_PASSWORD, "OAUTHBEARER", "GSSAPI")


class KafkaSecurity(TypedDict, total=False):
    """Named as in aiokafka."""

    client_id: str
    security_protocol: str
    ssl_context: "ssl.SSLContext"
    sasl_mechanism: str
    sasl_plain_username: str
    sasl_plain_password: str
    sasl_oauth_token_provider: Any
    sasl_kerberos_service_name: str
    sasl_kerberos_domain_name: str


@dataclass(frozen=True)
class Address:
    servers: tuple[tuple[str, int], ...]
    topic: str
    url: str

    def of_shard(self, number: int) -> "Address":
        return parse(f"{self.url}-shard-{number}")


def parse(url: object) -> Address:
    if not isinstance(url, str):
        raise InvalidInput(f"log must be a string, not {type(url).__name__}; {_FORM}")
    if re.search(r"[@?=#]", url):
        raise InvalidInput(
            f"the log address may hold no credentials or options; {_FORM}, and pass "
            "sasl_plain_username and sasl_plain_password separately"
        )
    scheme, _, rest = url.partition("://")
    if scheme != "kafka":
        raise InvalidInput(f"the log address {url!r} does not start with kafka://; {_FORM}")
    hosts, _, topic = rest.partition("/")
    if not _TOPIC.fullmatch(topic) or topic in (".", ".."):
        raise InvalidInput(
            f"{topic!r} is not a topic name, which is 1 to 249 letters, digits, dots, "
            f"underscores and hyphens; {_FORM}"
        )
    return Address(tuple(_server(host) for host in hosts.split(",")), topic, url)


def checked_security(given: KafkaSecurity) -> dict[str, Any]:
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if not isinstance(name := settings.get("client_id", ""), str) or len(name) > 255:
        raise InvalidInput("client_id must be a string of at most 255 characters")
    protocol = settings.setdefault("security_protocol", "PLAINTEXT")
    if protocol not in _PROTOCOLS:
        raise InvalidInput(f"security_protocol must be one of {', '.join(_PROTOCOLS)}")
    if protocol.endswith("SSL"):
        import ssl

        if not isinstance(settings.get("ssl_context"), ssl.SSLContext | None):
            raise InvalidInput("ssl_context must be an ssl.SSLContext")
        settings["ssl_context"] = settings.get("ssl_context") or ssl.create_default_context()
    elif "ssl_context" in settings:
        raise InvalidInput("ssl_context would be ignored; set security_protocol to SSL or SASL_SSL")
    if protocol.startswith("SASL"):
        _check_sasl(settings)
    elif any(name.startswith("sasl_") for name in settings):
        raise InvalidInput("the SASL settings would be ignored; set security_protocol to SASL_SSL")
    return settings


def _check_sasl(settings: dict[str, Any]) -> None:
    mechanism = settings.setdefault("sasl_mechanism", "PLAIN")
    if mechanism not in _MECHANISMS:
        raise InvalidInput(f"sasl_mechanism must be one of {', '.join(_MECHANISMS)}")
    if mechanism in _WITH_PASSWORD:
        for name in ("sasl_plain_username", "sasl_plain_password"):
            if not isinstance(settings.get(name), str):
                raise InvalidInput(f"{mechanism} needs {name}, as a string")
    elif mechanism == "OAUTHBEARER":
        provider = settings.get("sasl_oauth_token_provider")
        if not callable(getattr(provider, "token", provider)):
            raise InvalidInput(
                "OAUTHBEARER needs sasl_oauth_token_provider: a function that returns a token, "
                "or an object with such a token() method"
            )
    elif find_spec("gssapi") is None:
        raise MissingExtra("GSSAPI needs Kerberos's libraries, and then: pip install gssapi")


def _server(text: str) -> tuple[str, int]:
    match = _SERVER.fullmatch(text.strip())
    if match is None or not 0 < (port := int(match[3] or 9092)) < 65536:
        raise InvalidInput(f"{text!r} is not a broker's host and port; {_FORM}")
    return match[1] or match[2], port
