"""What a topic's settings mean for its events, and the commands that change them."""

from logmem.logs.kafka import codes, wire
from logmem.logs.kafka.topic import TROUBLE, Topic
from logmem_projections.errors import InvalidInput

DAY_MS = 24 * 3600 * 1000
SAFE_REPLICAS = 3
_KAFKAS_MESSAGE_BYTES = 1024 * 1024
# Kafka spells "never" as 2**63 - 1, and Redpanda as 292 years.
_LONGEST_ERASURE_MS = 366 * DAY_MS
# Either of these settings of a broker turns compaction off.
_NO_CLEANER = {"log.cleaner.enable": "false", "log.cleaner.threads": "0"}


async def stopped_cleaners(topic: Topic) -> dict[int, list[str] | None]:
    """For each broker, the settings that stop its cleaner, or None if it does not show them."""
    cluster = topic.cluster
    found: dict[int, list[str] | None] = {}
    for node, host, port, _ in (await cluster.ask_any(wire.metadata(topic.name))).brokers:
        request = wire.describe_broker(node, [*_NO_CLEANER])
        try:
            ((code, *_, entries),) = (
                await cluster.send("control", (host, port), request)
            ).resources
        except TROUBLE:
            found[node] = None
            continue
        off = [
            f"{name}={value}" for name, value, *_ in entries if (name, value) in _NO_CLEANER.items()
        ]
        found[node] = off if entries and not code else None
    return found


class Settings:
    """A managed service may leave out any of them."""

    def __init__(self, topic: Topic, values: dict[str, str]) -> None:
        self.topic = topic
        self.values = values

    @classmethod
    async def of(cls, topic: Topic) -> "Settings":
        response = await topic.cluster.ask_any(wire.describe_settings(topic.name))
        ((code, _, _, _, entries),) = response.resources
        codes.check(code)
        return cls(topic, {name: value for name, value, *_ in entries if value is not None})

    def number(self, name: str, default: int) -> int:
        try:
            return int(self.values[name])
        except (KeyError, ValueError):
            return default

    @property
    def message_bytes(self) -> int:
        return self.number("max.message.bytes", _KAFKAS_MESSAGE_BYTES)

    @property
    def replicas(self) -> int:
        return min(partition.replicas for partition in self.topic.partitions.values())

    @property
    def min_in_sync(self) -> int | None:
        return self.number("min.insync.replicas", 0) or None

    @property
    def seconds_to_roll(self) -> float:
        """The age at which the next write closes a segment."""
        ages = (self.number(name, 2**62) for name in ("segment.ms", "max.compaction.lag.ms"))
        return min(ages) / 1000

    def changes_to_keep_events(self) -> list[str]:
        changes = []
        if "delete" in self.values.get("cleanup.policy", "delete"):
            limits = (("retention.ms", 0), ("retention.bytes", -1))
            changes += [f"{name}=-1" for name, unsaid in limits if self.number(name, unsaid) >= 0]
        if self.values.get("unclean.leader.election.enable") == "true":
            changes.append("unclean.leader.election.enable=false")
        return changes

    def changes_to_erase(self) -> list[str]:
        changes = []
        if "compact" not in self.values.get("cleanup.policy", ""):
            changes.append("cleanup.policy=compact")
        if self.number("max.compaction.lag.ms", 2**62) > _LONGEST_ERASURE_MS:
            changes.append(f"max.compaction.lag.ms={DAY_MS}")
        return changes

    def weakness(self) -> tuple[str, str] | None:
        """How one broker's loss could lose an acknowledged write, and the remedy."""
        topic = self.topic
        if self.replicas == 1:
            cause = f"topic {topic.name} has one replica"
        elif self.min_in_sync == 1:
            cause = f"topic {topic.name} acknowledges a write that only one replica has"
        else:
            return None
        if self.replicas >= SAFE_REPLICAS:
            return cause, self.command(["min.insync.replicas=2"])
        return cause, (
            f"put each partition on three brokers with: kafka-reassign-partitions.sh "
            f"{self._servers} --execute --reassignment-json-file PLAN; then: "
            f"{self.command(['min.insync.replicas=2'])}"
        )

    def command(self, changes: list[str]) -> str:
        return (
            f"kafka-configs.sh {self._servers} --alter --topic {self.topic.name} "
            f"--add-config {','.join(changes)}"
        )

    @property
    def describing_command(self) -> str:
        return f"kafka-topics.sh {self._servers} --describe --topic {self.topic.name}"

    def check_keeps_events(self) -> None:
        if changes := self.changes_to_keep_events():
            raise InvalidInput(
                f"the settings of topic {self.topic.name} would drop events; change them with: "
                f"{self.command(changes)}"
            )

    def check_erases(self) -> None:
        if changes := self.changes_to_erase():
            unbounded = "max.compaction.lag.ms" not in self.values
            raise InvalidInput(
                f"topic {self.topic.name} might never erase a record, so nothing was purged; "
                + (
                    "this broker has no max.compaction.lag.ms, so export the store, import it "
                    "into a new topic and delete this one"
                    if unbounded
                    else f"change that with: {self.command(changes)}"
                )
            )

    @property
    def _servers(self) -> str:
        hosts = self.topic.url.removeprefix("kafka://").partition("/")[0]
        _, port = self.topic.cluster.servers[0]
        first = hosts.split(",")[0].strip()
        return f"--bootstrap-server {first if first.endswith(f':{port}') else f'{first}:{port}'}"
