"""Connections to one topic's brokers, and retries that end at a deadline.

This stands on aiokafka's connections, protocol and record codecs, not on its producer and
consumer. Its idempotent producer cannot be stopped while a broker is down and cannot say whether
a write was sent; its consumer asks for end offsets behind its own long poll, and hides where a
batch ends; and both can create a topic by merely naming it.
"""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, TypeVar

from aiokafka import errors
from aiokafka.conn import create_conn
from aiokafka.protocol.metadata import MetadataRequest

from logmem.logs.address import Address
from logmem_projections.errors import LogmemError, LogMismatch, Unavailable

_T = TypeVar("_T")
Server = tuple[str, int]

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
_METADATA_PATIENCE = 2.0
_REFUSALS = (
    errors.SaslAuthenticationFailed,
    errors.UnsupportedSaslMechanismError,
    errors.IllegalSaslStateError,
    errors.TopicAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    ssl.SSLCertVerificationError,
)
TROUBLE = (errors.KafkaError, OSError, EOFError)


class TopicAbsent(errors.KafkaError):  # type: ignore[misc]
    pass


def _without_payloads(record: logging.LogRecord) -> bool:
    """At DEBUG, aiokafka logs whole requests and responses: passwords and memories included."""
    if str(record.msg).startswith(("Request to", "Response from")) and record.args:
        *rest, message = record.args
        record.args = (*rest, type(message).__name__)
    return True


logging.getLogger("aiokafka.conn").addFilter(_without_payloads)


def check(code: int) -> None:
    if code:
        raise errors.for_code(code)()


class Cluster:
    def __init__(self, address: Address, security: dict[str, Any], timeout: float) -> None:
        self.address = address
        self.topic = address.topic
        self.brokers: list[Server] = []
        self.leaders: dict[int, Server | None] = {}
        # Counts failures, so that callers can tell when to look at the cluster afresh.
        self.upsets = 0
        # Short enough to leave time for another broker when one hangs.
        self.request_timeout = min(max(timeout / 3, 2.0), 10.0)
        self._security = security
        self._connections: dict[tuple[Hashable, Server], Any] = {}
        self._turn = 0
        self._closed = False

    async def send(self, lane: Hashable, server: Server, request: Any) -> Any:
        """A broker answers one connection's requests in turn, so each use has its own `lane`."""
        return await self.send_on(await self.connection(lane, server), request)

    async def connection(self, lane: Hashable, server: Server) -> Any:
        known = self._connections.get((lane, server))
        if known is not None and known.connected():
            return known
        made = await create_conn(
            *server,
            client_id="logmem",
            request_timeout_ms=int(self.request_timeout * 1000),
            **self._security,
        )
        known = self._connections.get((lane, server))
        if self._closed:
            made.close()
            raise Unavailable("this handle is closed; open the store again")
        if known is not None and known.connected():
            made.close()  # Another task connected meanwhile.
            return known
        if known is not None:
            known.close()
        self._connections[lane, server] = made
        return made

    async def send_on(self, connection: Any, request: Any) -> Any:
        try:
            return await connection.send(request)
        except TimeoutError:
            connection.close()
            raise

    async def ask_any(self, request: Any, patience: float | None = None) -> Any:
        """Ask one broker, and a different one next time if it fails."""
        servers = list(dict.fromkeys([*self.address.servers, *self.brokers]))
        try:
            async with asyncio.timeout(patience):
                return await self.send("control", servers[self._turn % len(servers)], request)
        except BaseException:
            self._turn += 1
            raise

    async def refresh(self) -> None:
        request = MetadataRequest([self.topic], allow_auto_topic_creation=False)
        patience = _METADATA_PATIENCE if self.brokers else None
        response = await self.ask_any(request, patience)
        servers = {node: (host, port) for node, host, port, *_ in response.brokers}
        self.brokers = list(servers.values())
        ((code, _, _, partitions),) = response.topics
        if code == errors.UnknownTopicOrPartitionError.errno:
            self._turn += 1
            raise TopicAbsent
        check(code)
        self.leaders = {number: servers.get(leader) for _, number, leader, *_ in partitions}

    def by_leader(self, partitions: Iterable[int]) -> dict[Server, list[int]]:
        groups: dict[Server, list[int]] = {}
        for partition in partitions:
            if (leader := self.leaders.get(partition)) is None:
                raise errors.LeaderNotAvailableError
            groups.setdefault(leader, []).append(partition)
        return groups

    async def persist(self, attempt: Callable[[], Awaitable[_T]], deadline: float) -> _T:
        """Repeat `attempt` through the cluster's troubles, until `deadline`."""
        pause = _FIRST_PAUSE
        last: BaseException = TimeoutError()
        try:
            async with asyncio.timeout_at(deadline):
                while True:
                    try:
                        return await attempt()
                    except _REFUSALS as refusal:
                        raise self.explained(refusal) from None
                    except TROUBLE as trouble:
                        last = trouble
                        self.upsets += 1
                    await asyncio.sleep(pause)
                    pause = min(pause * 2, _LONGEST_PAUSE)
        except TimeoutError:
            self.upsets += 1
            raise self.explained(last) from None

    def explained(self, error: BaseException) -> LogmemError:
        if isinstance(error, TopicAbsent):
            return LogMismatch(
                f"the topic of {self.address.url} no longer exists; if it is gone for good, "
                "export what this folder holds with local consistency, and import it into a new log"
            )
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, _REFUSALS):
            return Unavailable(
                f"authentication or authorisation failed at {self.address.url} ({cause}); "
                "check the user name, password, certificates and the topic's ACLs"
            )
        return Unavailable(
            f"Kafka at {self.address.url} did not answer in time ({cause}); check that the "
            "brokers are up, and that the address and security_protocol are right"
        )

    def close_lane(self, lane: Hashable) -> None:
        for key in [key for key in self._connections if key[0] == lane]:
            self._connections.pop(key).close()

    def close(self) -> None:
        self._closed = True
        while self._connections:
            self._connections.popitem()[1].close()


async def all_of(requests: list[Awaitable[_T]]) -> list[_T]:
    """As gather, but no request outlives a failure, and a lone one needs no task."""
    if len(requests) == 1:
        return [await requests[0]]
    results = await asyncio.gather(*requests, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results  # type: ignore[return-value]
