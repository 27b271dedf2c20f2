"""Being a member of a consumer group. Kafka finds who is in it, and picks the member that assigns.

It speaks the consumer protocol, with its own notes as user data, as Kafka Streams does. So Kafka's
tools show each member's shards. No offset is committed, since each folder has its own cursors.

Kafka stores every member's subscription and assignment in one record, of at most 1 MiB by default.
So a subscription lists no topics, which the assigner knows anyway, and the notes are compressed.
"""

import asyncio
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from logmem.logs.kafka import codes, wire
from logmem.logs.kafka.cluster import Cluster
from logmem.logs.kafka.codes import BrokerError
from logmem.logs.kafka.topic import TROUBLE
from logmem.logs.kafka.wire import Server
from logmem_projections.errors import InvalidInput, LogmemError, LogMismatch, Unavailable

# Given the members' notes: the topics of each, and a note for all of them.
Assign = Callable[[list[bytes]], tuple[list[list[str]], bytes]]

_OTHER_GENERATION, _UNKNOWN_MEMBER, _REBALANCING, _NEEDS_MEMBER_ID = 22, 25, 27, 79
_REFUSALS: dict[int, tuple[type[LogmemError], str]] = {
    -1: (
        Unavailable,
        "Kafka could not store it, as when its record is too large; see the broker's log, and "
        "raise max.message.bytes of the topic __consumer_offsets",
    ),
    23: (
        LogMismatch,
        "its members follow another log, or are another program or release; choose another",
    ),
    24: (InvalidInput, "Kafka does not allow that name; choose another"),
    26: (
        InvalidInput,
        "the session timeout is outside the broker's limits; change --session-timeout",
    ),
    30: (Unavailable, "authorisation failed; the principal needs Read on the group"),
    81: (Unavailable, "it is full; raise the broker's group.max.size"),
}
_FINDING_SECONDS = 2.0


class Membership:
    """Its calls raise one of `TROUBLE` where trying again may help."""

    def __init__(
        self,
        cluster: Cluster,
        group: str,
        protocol: str,
        partitions: int,
        session_seconds: float,
    ) -> None:
        self._cluster = cluster
        self._group = group
        self._protocol = protocol
        self._partitions = partitions
        self._session_seconds = session_seconds
        self._coordinator: Server | None = None
        self._member = ""
        self._generation = -1

    async def join(self, note: bytes, assign: Assign) -> bytes | None:
        """Take part in a rebalance, and return the assigner's note. None if another has begun."""
        session = self._session_seconds
        asking = wire.join_group(
            self._group, int(session * 1000), self._member, self._protocol, zlib.compress(note)
        )
        joined = await self._ask(asking, held=session)
        if joined.error_code in (0, _NEEDS_MEMBER_ID):
            self._member = joined.member_id
        if not self._is_current(joined.error_code):
            return None
        self._generation, shares = joined.generation_id, []
        if joined.leader_id == joined.member_id:
            notes = [zlib.decompress(wire.note_of_member(each[-1])) for each in joined.members]
            topics, shared = assign(notes)
            shared = zlib.compress(shared)
            shares = [
                (member[0], wire.assignment(own, self._partitions, shared))
                for member, own in zip(joined.members, topics, strict=True)
            ]
        asking = wire.sync_group(self._group, self._generation, self._member, shares)
        synced = await self._ask(asking, held=session)
        if not self._is_current(synced.error_code):
            return None
        return zlib.decompress(wire.note_of_assigner(synced.member_assignment))

    async def beat(self) -> bool:
        """False if the member must join again."""
        answer = await self._ask(wire.heartbeat(self._group, self._generation, self._member))
        return self._is_current(answer.error_code)

    async def leave(self) -> None:
        """So that the others need not wait out its session."""
        self._cluster.close_lane(self)  # A join that was given up on would hold up the request.
        with suppress(*TROUBLE, LogmemError):
            async with asyncio.timeout(_FINDING_SECONDS):
                if self._member:
                    await self._ask(wire.leave_group(self._group, self._member))
        self._cluster.close_lane(self)

    async def _ask(self, request: Any, held: float = 0) -> Any:
        if self._coordinator is None:
            found = await self._cluster.ask_any(
                wire.find_coordinator(self._group), _FINDING_SECONDS
            )
            self._check(found.error_code)
            self._coordinator = found.host, found.port
        try:
            return await self._cluster.send(self, self._coordinator, request, held)
        except TROUBLE:
            self._coordinator = None
            raise

    def _is_current(self, code: int) -> bool:
        if code == _UNKNOWN_MEMBER:
            self._member = ""
        if code in (_OTHER_GENERATION, _UNKNOWN_MEMBER, _REBALANCING, _NEEDS_MEMBER_ID):
            return False
        self._check(code)
        return True

    def _check(self, code: int) -> None:
        if code in _REFUSALS:
            kind, why = _REFUSALS[code]
            raise kind(f"cannot join the group {self._group!r} ({BrokerError(code)}): {why}")
        if code:
            self._coordinator = None
        codes.check(code)
