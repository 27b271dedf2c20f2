"""What `doctor` asks of a Kafka topic."""

from collections.abc import Iterator

from logmem.admin.findings import Finding
from logmem.logs.kafka.settings import DAY_MS, Settings
from logmem_projections.format.codec import MAX_RECORD_BYTES


def findings_in(settings: Settings) -> Iterator[Finding]:
    yield from _replication(settings)
    if changes := settings.changes_to_keep_events():
        yield Finding("retention", "risk", "the topic may drop events", settings.command(changes))
    else:
        yield Finding("retention", "ok", "events are kept for good")
    if changes := settings.changes_to_erase():
        message = "the cleaner might never erase a record, so purge is refused"
        yield Finding("compaction", "warning", message, settings.command(changes))
    else:
        days = settings.number("max.compaction.lag.ms", 0) / DAY_MS
        yield Finding("compaction", "ok", f"a purged record's segment closes in {days:.3g} d")
    if settings.message_bytes < MAX_RECORD_BYTES:
        message = f"the topic takes no event over about {settings.message_bytes:,} bytes"
        fix = settings.command([f"max.message.bytes={9 * 2**20}"])
        yield Finding("sizes", "warning", message, fix)
    else:
        yield Finding("sizes", "ok", "the topic takes events of 8 MiB")


def cleaner_findings(stopped: dict[int, list[str] | None]) -> Iterator[Finding]:
    for broker, causes in stopped.items():
        if causes:
            message = f"broker {broker} has {causes[0]}, so it never erases what is purged"
            fix = f"remove {' and '.join(causes)} from that broker's settings, and restart it"
            yield Finding("cleaner", "warning", message, fix)
    if hidden := [str(broker) for broker, causes in stopped.items() if causes is None]:
        message = f"cannot tell whether the cleaner runs on broker {', '.join(hidden)}"
        fix = "run doctor with DescribeConfigs on the cluster, or ask about log.cleaner.enable"
        yield Finding("cleaner", "warning", message, fix)
    elif not any(stopped.values()):
        yield Finding("cleaner", "ok", "every broker has its cleaner turned on")


def _replication(settings: Settings) -> Iterator[Finding]:
    partitions = settings.topic.partitions
    if weakness := settings.weakness():
        cause, fix = weakness
        yield Finding("replication", "risk", f"{cause}, so one broker's loss may lose writes", fix)
    else:
        yield Finding("replication", "ok", f"each partition has {settings.replicas} replicas")
    if settings.replicas == 1 and settings.number("flush.messages", 0) != 1:
        message = "the only replica acknowledges a write before syncing it, so a power cut loses it"
        yield Finding("flush", "risk", message, settings.command(["flush.messages=1"]))
    if behind := sorted(
        number for number, p in partitions.items() if not p.leader or p.in_sync < p.replicas
    ):
        message = f"a leader or a replica is missing in partitions {', '.join(map(str, behind))}"
        fix = f"start the brokers that are down, as shown by: {settings.describing_command}"
        yield Finding("replication", "warning", message, fix)
