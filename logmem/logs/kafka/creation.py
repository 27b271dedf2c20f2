"""Creating a topic that keeps events for good, as nearly as the cluster allows.

Managed services refuse some settings, so each is tried in a dry run before the topic is made.
"""

import logging

from logmem.logs.kafka import codes
from logmem.logs.kafka.settings import DAY_MS, SAFE_REPLICAS
from logmem.logs.kafka.topic import CLUSTER_DEFAULT, Creation, Topic
from logmem_projections.errors import Unavailable

_MIB = 1024 * 1024
_IMPOSSIBLE_REPLICAS = 2**15 - 1

# Each setting's values, the best first, and what it costs to have less.
_SETTINGS: dict[str, tuple[tuple[object, ...], str | None]] = {
    # Each record has its own key, so compaction removes only what purge has marked.
    "cleanup.policy": (("compact",), "purge cannot erase from this topic"),
    # So that nothing is lost even if someone adds the `delete` policy.
    "retention.ms": ((-1,), None),
    "retention.bytes": ((-1,), None),
    # The active segment is never compacted. This closes it at the first write after so long.
    "max.compaction.lag.ms": ((DAY_MS, 7 * DAY_MS), "erasure takes longer, or purge is refused"),
    # Whatever the broker's default, so that reading needs no further package.
    "compression.type": (("producer",), None),
    # An 8 MiB event, and its framing.
    "max.message.bytes": ((9 * _MIB, 8 * _MIB, 2 * _MIB), "the largest event is smaller"),
    # A replica that is behind would drop acknowledged writes if it led.
    "unclean.leader.election.enable": (("false",), None),
}

logger = logging.getLogger("logmem.kafka")


async def create(topic: Topic, partitions: int) -> None:
    async def ask(replicas: int, settings: dict[str, str], dry: bool = True) -> Creation:
        return await topic.create(partitions, replicas, settings, dry=dry)

    def refused(answer: Creation) -> Unavailable:
        return Unavailable(
            f"Kafka would not create the topic of {topic.url} ({answer.message}); bring its "
            "brokers up, or have the topic created with cleanup.policy=compact and "
            f"max.compaction.lag.ms={DAY_MS}"
        )

    default = await ask(CLUSTER_DEFAULT, {})
    if default.code == codes.TOO_FEW_BROKERS:
        raise refused(default)
    replicas, most = max(default.replicas, 1), SAFE_REPLICAS
    # Metadata leaves out a broker that is down, though Kafka can place a replica on it. So the
    # count of brokers decides only on a cluster whose dry run passes any number of replicas.
    brokers = len(topic.cluster.brokers)
    if brokers < most and not (await ask(_IMPOSSIBLE_REPLICAS, {})).code:
        most = brokers
    for more in range(most, replicas, -1):
        if (await ask(more, {})).code in (0, codes.TOPIC_EXISTS):
            replicas = more
            break
    options = dict(_SETTINGS)
    # Without DescribeConfigs the default is not shown, and a majority is then no weaker.
    majority = replicas // 2 + 1 if replicas >= SAFE_REPLICAS else 0
    if int(default.settings.get("min.insync.replicas") or 0) < majority:
        options["min.insync.replicas"] = (majority,), "one broker's loss may lose writes"
    if replicas == 1:
        # Kafka counts on other replicas in place of syncing its disk, and here there are none.
        options["flush.messages"] = (1,), "a power cut may lose acknowledged writes"

    best = {name: str(values[0]) for name, (values, _) in options.items()}
    made, chosen = await ask(replicas, best, dry=False), best
    if made.code in codes.NOT_AS_ASKED:
        chosen = {}
        for name, (values, _) in options.items():
            for value in map(str, values):
                if not (await ask(replicas, chosen | {name: value})).code:
                    chosen[name] = value
                    break
        made = await ask(replicas, chosen, dry=False)
    if made.code in codes.NOT_AS_ASKED:
        raise refused(made)
    for name, (_, cost) in options.items():
        if not made.code and cost and chosen.get(name) != best[name]:
            got = chosen.get(name, "the cluster's default")
            logger.warning("Kafka refused %s=%s, so it is %s: %s", name, best[name], got, cost)
