"""Creating a topic that keeps events for good, and refusing one that would not."""

from aiokafka import errors
from aiokafka.protocol.admin import CreateTopicsRequest, DescribeConfigsRequest

from logmem.logs.kafka.cluster import Cluster, check
from logmem_projections.errors import InvalidInput, Unavailable

_TOPIC_RESOURCE = 2

_SETTINGS = {
    # Each record has its own key, so compaction removes only what purge has marked.
    "cleanup.policy": "compact",
    # So that nothing is lost even if someone adds the `delete` policy.
    "retention.ms": "-1",
    "retention.bytes": "-1",
    # The active segment is never compacted. This closes it at the first write after a day.
    "max.compaction.lag.ms": str(24 * 3600 * 1000),
    # Whatever the broker's default, so that reading needs no further package.
    "compression.type": "producer",
    # An 8 MiB event, and its framing.
    "max.message.bytes": str(9 * 1024 * 1024),
    # A replica that is behind would drop acknowledged writes if it led.
    "unclean.leader.election.enable": "false",
}


async def create(cluster: Cluster, partitions: int) -> None:
    replicas = min(len(cluster.brokers), 3)
    settings = {**_SETTINGS, "min.insync.replicas": "2" if replicas == 3 else "1"}
    no_placement: list[object] = []
    wanted = (cluster.topic, partitions, replicas, no_placement, list(settings.items()))
    request = CreateTopicsRequest([wanted], int(cluster.request_timeout * 900), False)
    ((_, code, message),) = (await cluster.ask_any(request)).topic_errors
    if code and code != errors.TopicAlreadyExistsError.errno:
        if errors.for_code(code).retriable or not replicas:
            check(code)
        raise Unavailable(
            f"Kafka would not create the topic of {cluster.address.url} ({message}); "
            "have it created with cleanup.policy=compact, or choose another name"
        )


async def settings_of(cluster: Cluster) -> dict[str, str]:
    request = DescribeConfigsRequest([(_TOPIC_RESOURCE, cluster.topic, None)])
    ((code, _, _, _, entries),) = (await cluster.ask_any(request)).resources
    check(code)
    return {name: value for name, value, *_ in entries}


def check_keeps_events(topic: str, settings: dict[str, str]) -> None:
    changes = []
    if "delete" in settings["cleanup.policy"]:
        limits = ("retention.ms", "retention.bytes")
        changes += [f"{name}=-1" for name in limits if int(settings[name]) >= 0]
    if settings.get("unclean.leader.election.enable") == "true":
        changes.append("unclean.leader.election.enable=false")
    if changes:
        raise InvalidInput(
            f"the settings of topic {topic} would drop events; change them with: kafka-configs.sh "
            f"--alter --topic {topic} --add-config {','.join(changes)}"
        )


def seconds_to_roll(settings: dict[str, str]) -> float:
    """The age at which the next write closes a segment."""
    return min(int(settings["segment.ms"]), int(settings["max.compaction.lag.ms"])) / 1000


def check_compacts(topic: str, settings: dict[str, str]) -> None:
    changes = []
    if "compact" not in settings["cleanup.policy"]:
        changes.append("cleanup.policy=compact")
    if int(settings["max.compaction.lag.ms"]) >= 2**62:
        changes.append(f"max.compaction.lag.ms={_SETTINGS['max.compaction.lag.ms']}")
    if changes:
        raise InvalidInput(
            f"topic {topic} might never erase a record, so nothing was purged; change that with: "
            f"kafka-configs.sh --alter --topic {topic} --add-config {','.join(changes)}"
        )
