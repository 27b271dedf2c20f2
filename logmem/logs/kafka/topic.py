"""Who leads each partition of one topic, and retries that end at a deadline.

Every read names the leader epoch that this client knows, so a broker refuses it once leadership has
moved (KIP-320). A new epoch, or a leader that had to be connected to again, begins a new *term* of
that partition. Within a term its records only grow. Across terms a broker may have lost some, which
engine/divergence.py then checks.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple, TypeVar

from aiokafka import errors

from logmem.logs.address import Address
from logmem.logs.kafka import codes, wire
from logmem.logs.kafka.cluster import Cluster
from logmem.logs.kafka.codes import BrokerError
from logmem.logs.kafka.wire import Metadata, PartitionInfo, Server
from logmem_projections.errors import LogmemError, LogMismatch, Unavailable

_T = TypeVar("_T")

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
_METADATA_SECONDS = 2.0
CLUSTER_DEFAULT = -1
_NOT_SIGNED_IN = (
    errors.SaslAuthenticationFailed,
    errors.UnsupportedSaslMechanismError,
    errors.IllegalSaslStateError,
    ssl.SSLCertVerificationError,
)
TROUBLE = (errors.KafkaError, OSError, EOFError, wire.BrokerTooOld)


class TopicAbsent(errors.KafkaError):  # type: ignore[misc]
    pass


class Creation(NamedTuple):
    """The controller's answer to a request for a topic."""

    code: int
    message: str | None
    replicas: int
    settings: dict[str, str]


def is_permanent(error: BaseException) -> bool:
    if isinstance(error, BrokerError):
        return error.code in codes.PERMANENT
    return isinstance(error, (*_NOT_SIGNED_IN, wire.BrokerTooOld))


class Topic:
    def __init__(self, cluster: Cluster, address: Address) -> None:
        self.cluster = cluster
        self.name = address.topic
        self.url = address.url
        self.id: tuple[int, int] | None = None
        self.controller: Server | None = None
        self.partitions: dict[int, PartitionInfo] = {}
        # One for each partition that events are routed to, once that is known.
        self.terms: tuple[int, ...] = ()
        # Counts failures, so that callers can tell when to look at the cluster afresh.
        self.failures = 0
        cluster.on_reconnect.append(self._reconnected)

    async def refresh(self, known_epochs: dict[int, int] | None = None) -> None:
        """A broker that is cut off reports old epochs, so lower ones need every broker's word."""
        cluster, request = self.cluster, wire.metadata(self.name)
        patience = _METADATA_SECONDS if cluster.brokers else None
        found = wire.metadata_in(await cluster.ask_any(request, patience))
        cluster.brokers, self.controller = found.brokers, found.controller
        if found.code == codes.UNKNOWN_TOPIC:
            cluster.try_another()
            raise BrokerError(codes.TOPIC_EXISTS) if await self._exists() else TopicAbsent
        codes.check(found.code)
        least = {number: each.epoch for number, each in self.partitions.items()}
        least |= known_epochs or {}
        if _is_behind(found, least):
            cluster.try_another()
            found = await self._newest_of_all(found, least)
        before, self.partitions, self.id = self.partitions, found.partitions, found.topic_id
        self.begin_terms(
            number
            for number, now in found.partitions.items()
            if number in before and before[number][:2] != now[:2]
        )

    async def create(
        self, partitions: int, replicas: int, settings: dict[str, str], *, dry: bool
    ) -> Creation:
        cluster = self.cluster
        wait_ms = int(cluster.request_timeout * 900)
        request = wire.create_topic(self.name, partitions, replicas, settings, wait_ms, dry)
        asking = (
            cluster.send("control", self.controller, request)
            if self.controller
            else cluster.ask_any(request)
        )
        ((_, code, message, _, replicas, found),) = (await asking).topics
        if code not in (0, codes.TOPIC_EXISTS, *codes.NOT_AS_ASKED):
            raise BrokerError(code)
        return Creation(code, message, replicas, {name: value for name, value, *_ in found or ()})

    def leader_of(self, partition: int) -> Server:
        if partition not in self.partitions or not (leader := self.partitions[partition].leader):
            raise BrokerError(codes.NO_LEADER)
        return leader

    def by_leader(self, partitions: Iterable[int]) -> dict[Server, list[int]]:
        groups: dict[Server, list[int]] = {}
        for partition in partitions:
            groups.setdefault(self.leader_of(partition), []).append(partition)
        return groups

    def epoch_of(self, partition: int) -> int:
        return self.partitions[partition].epoch if partition in self.partitions else -1

    def begin_terms(self, partitions: Iterable[int]) -> None:
        if changed := set(partitions):
            self.terms = tuple(term + (p in changed) for p, term in enumerate(self.terms))

    async def persist(self, attempt: Callable[[], Awaitable[_T]], deadline: float) -> _T:
        """Repeat `attempt` through the cluster's troubles, until `deadline`."""
        pause = _FIRST_PAUSE
        last: BaseException = TimeoutError()
        try:
            async with asyncio.timeout_at(deadline):
                while True:
                    try:
                        return await attempt()
                    except TROUBLE as trouble:
                        if is_permanent(trouble):
                            raise self.explained(trouble) from None
                        last = trouble
                        self.failures += 1
                    await asyncio.sleep(pause)
                    pause = min(pause * 2, _LONGEST_PAUSE)
        except TimeoutError:
            self.failures += 1
            raise self.explained(last) from None

    def explained(self, error: BaseException) -> LogmemError:
        if isinstance(error, TopicAbsent):
            return LogMismatch(
                f"the topic of {self.url} no longer exists; if it is gone for good, "
                "export what this folder holds with local consistency, and import it into a new log"
            )
        if isinstance(error, wire.BrokerTooOld):
            return Unavailable(f"Kafka at {self.url} lacks {error}; use Kafka 2.4 or later")
        if isinstance(error, TimeoutError) and self.cluster.is_throttled():
            error = BrokerError(codes.THROTTLED)
        if not isinstance(error, BrokerError):
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        elif remedy := codes.PERMANENT.get(error.code):
            return Unavailable(f"Kafka at {self.url} refused ({error}): {remedy}")
        elif error.code in (codes.THROTTLED, codes.UNSTABLE, codes.TOPIC_EXISTS):
            return Unavailable(f"Kafka at {self.url} did not answer in time: {error}")
        else:
            cause = str(error)
        if isinstance(error, _NOT_SIGNED_IN):
            return Unavailable(
                f"authentication failed at {self.url} ({cause}); "
                "check the user name, password, token and certificates"
            )
        return Unavailable(
            f"Kafka at {self.url} did not answer in time ({cause}); check that the "
            "brokers are up, and that the address and security_protocol are right"
        )

    def close(self) -> None:
        if self._reconnected in self.cluster.on_reconnect:
            self.cluster.on_reconnect.remove(self._reconnected)

    async def _exists(self) -> bool:
        """A broker's metadata lags the controller's, so ask that, by a dry run of creating it."""
        try:
            answer = await self.create(1, CLUSTER_DEFAULT, {}, dry=True)
        except TROUBLE as trouble:
            if is_permanent(trouble):
                return False  # This principal may not ask, so the broker's word stands.
            raise
        return answer.code == codes.TOPIC_EXISTS

    async def _newest_of_all(self, first: Metadata, least: dict[int, int]) -> Metadata:
        request = wire.metadata(self.name)
        asked = [self.cluster.send("control", server, request) for server in first.brokers]
        answers = await asyncio.gather(*asked, return_exceptions=True)
        known = [wire.metadata_in(each) for each in answers if not isinstance(each, BaseException)]
        newest = max([first, *known], key=lambda m: sum(p.epoch for p in m.partitions.values()))
        if _is_behind(newest, least) and len(known) < len(answers):
            raise BrokerError(codes.STALE_METADATA)
        return newest

    def _reconnected(self, server: Server) -> None:
        self.failures += 1
        self.begin_terms(p for p, each in self.partitions.items() if each.leader == server)


def _is_behind(found: Metadata, least: dict[int, int]) -> bool:
    return any(each.epoch < least.get(number, -1) for number, each in found.partitions.items())
