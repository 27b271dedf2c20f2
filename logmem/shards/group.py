"""A server's life in its group: it says what it holds, and holds what the placement says.

A rebalance stops nothing. Each server answers by the last placement that it has, and joins again
whenever a shard has caught up, so that the former holder can let go.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from logmem.logs.kafka.log import KafkaLog
from logmem.logs.kafka.membership import Membership
from logmem.logs.kafka.topic import TROUBLE
from logmem.runtime.timing import Pause, deadline_in, seconds_until
from logmem.shards.placement import Member, Placement, placed
from logmem.shards.shard_cache import ShardCache
from logmem.shards.warmer import ShardWarmer
from logmem_projections.errors import LogmemError

_BEAT_SECONDS = 1.0
_RETRY_SECONDS = 0.25
_WARNING_SECONDS = 60.0
# How long a server keeps a shard that was placed elsewhere. Others may still forward to it by the
# earlier placement, and a server that restarts soon gets the shard back.
LINGER_SECONDS = 5.0
HANDOVER_SECONDS = 15.0

logger = logging.getLogger("logmem.shards")


@dataclass(frozen=True)
class Joining:
    """`url` is where the other servers reach this one."""

    group: str
    url: str
    copies: int = 1
    session_seconds: float = 10.0


class Group:
    def __init__(self, cache: ShardCache, warmer: ShardWarmer, joining: Joining) -> None:
        log, address = cache.control.log, cache.control.options.address
        assert isinstance(log, KafkaLog) and address is not None
        self.url = joining.url
        self.placement: Placement | None = None
        self.rebalances = 0
        self._cache = cache
        self._warmer = warmer
        self._topics = [address.of_shard(number).topic for number in range(cache.count)]
        self._membership = Membership(
            log.client.cluster,
            joining.group,
            # Kafka lets in only members that have a protocol in common, so only this log's.
            # The number is that of the notes' format.
            f"logmem-2-{log.header.id}",
            log.header.partitions,
            joining.session_seconds,
        )
        self._me = Member(joining.url, joining.copies)
        self._told: Member | None = None
        self._placed = asyncio.Event()
        self._pause = Pause()
        self._drop_at: dict[int, float] = {}
        self._session_seconds = joining.session_seconds
        # While joining fails, this is when the next warning is due.
        self._warn_at: float | None = None

    @property
    def first_for(self) -> list[int]:
        """The shards whose purges and consolidation fall to this server."""
        answering = self.placement.answering if self.placement else []
        return [n for n, urls in enumerate(answering) if urls[0] == self.url]

    async def wait_for_placement(self) -> None:
        await self._placed.wait()

    async def run(self) -> None:
        """Stay in the group until cancelled. It fails only if the broker refuses the first join."""
        dropping = asyncio.create_task(self._drop_the_unwanted())
        try:
            while True:
                try:
                    pause = await self._step()
                    if self._told is not None:
                        self._warn_at = None
                except (*TROUBLE, LogmemError) as error:
                    if self.placement is None and isinstance(error, LogmemError):
                        raise
                    self._report(error)
                    pause = _RETRY_SECONDS
                await self._pause.wait(pause)
        finally:
            dropping.cancel()
            await self._membership.leave()

    async def hand_over(self) -> None:
        """Wait a while for other servers to catch up with the shards that only this one has."""
        self._me = replace(self._me, is_leaving=True)
        self._pause.cut_short()
        with suppress(TimeoutError):
            async with asyncio.timeout(HANDOVER_SECONDS):
                while not self._is_spare():
                    await asyncio.sleep(_RETRY_SECONDS / 5)

    def _report(self, error: Exception) -> None:
        """A coordinator that moves is routine, so only a refusal or a long failure is a warning."""
        cause = f"{type(error).__name__}: {error}"
        if self._warn_at is None:
            logger.info("the group's coordinator does not answer yet: %s", cause)
            is_refusal = isinstance(error, LogmemError)
            self._warn_at = deadline_in(0 if is_refusal else self._session_seconds)
        if seconds_until(self._warn_at) <= 0:
            logger.warning("the group cannot form, so no shard can move: %s", cause)
            self._warn_at = deadline_in(_WARNING_SECONDS)

    def _is_spare(self) -> bool:
        placement = self.placement
        if placement is None or not set(placement.staying) - {self.url}:
            return True
        is_known = self.url not in placement.staying
        return is_known and [self.url] not in placement.answering

    async def _step(self) -> float:
        """Take one step in the group's protocol, and return the seconds to pause afterwards."""
        cache = self._cache
        now = replace(self._me, warm=frozenset(cache.engines()))
        told = self._told
        is_known = told and (told.is_leaving, told.warm) == (now.is_leaving, now.warm)
        if is_known and await self._membership.beat():
            return _BEAT_SECONDS
        self._told = None
        now = replace(now, stored=frozenset(await cache.stored()))
        note = await self._membership.join(msgspec.json.encode(now), self._assign)
        if note is None:
            return 0
        self._told = now
        self._take(msgspec.json.decode(note, type=Placement))
        return _BEAT_SECONDS

    def _assign(self, notes: list[bytes]) -> tuple[list[list[str]], bytes]:
        members = [msgspec.json.decode(note, type=Member) for note in notes]
        if len({member.url for member in members}) < len(members):
            logger.warning("two servers advertise one address; give each its own --advertise")
        placement = placed(members, len(self._topics))
        pairs = [*zip(self._topics, placement.answering, strict=True)]
        topics = [[topic for topic, urls in pairs if urls[0] == each.url] for each in members]
        return topics, msgspec.json.encode(placement)

    def _take(self, placement: Placement) -> None:
        assigned = {n for n, urls in enumerate(placement.holders) if self.url in urls}
        answered = {n for n, urls in enumerate(placement.answering) if self.url in urls}
        if assigned != self._me.assigned:
            fields = {"shards": sorted(assigned), "servers": len(placement.staying)}
            logger.info("placed", extra={"fields": fields})
        self._me, self.placement = replace(self._me, assigned=frozenset(assigned)), placement
        self.rebalances += 1
        self._warmer.keep(assigned | answered)
        self._placed.set()

    async def _drop_the_unwanted(self) -> None:
        await self._placed.wait()
        cache = self._cache
        while True:
            await asyncio.sleep(LINGER_SECONDS / 5)
            try:
                unwanted = {*await cache.stored()} - cache.kept
                due = deadline_in(LINGER_SECONDS)
                self._drop_at = {number: self._drop_at.get(number, due) for number in unwanted}
                for number, at in self._drop_at.items():
                    is_needed = number in cache.kept or cache.is_borrowed(number)
                    if seconds_until(at) <= 0 and not is_needed:
                        await cache.drop(number, leaves_marks=False)
            except LogmemError as error:
                logger.warning("cannot drop a shard: %s", error)
