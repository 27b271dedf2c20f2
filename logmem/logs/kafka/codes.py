"""Kafka's error codes, by what a client must do about each.

A code that is not in `PERMANENT` is tried again with fresh metadata, until the deadline. That
covers every code that the protocol guide calls retriable, and any that a later Kafka adds.
"""

from aiokafka import errors

OFFSET_OUT_OF_RANGE = 1
UNKNOWN_TOPIC = 3
NO_LEADER = 5
TOPIC_EXISTS = 36
TOO_FEW_BROKERS = 38
STALE_METADATA = 74
THROTTLED = 89
UNSTABLE = 88

TOO_LARGE = (10, 18)
# The broker no longer knows this producer's sequence, so the batch needs a new producer id.
SEQUENCE_LOST = (45, 46, 47, 49, 59, 90)
# A broker's or its policy's answer to a topic that it will not create as asked.
NOT_AS_ASKED = (37, TOO_FEW_BROKERS, 40, 42, 44)

_ACLS = (
    "authorisation failed; the principal needs Read, Write, Describe and DescribeConfigs on the "
    "topic, and Create to make it"
)
_UNSUPPORTED = "logmem needs Kafka 2.4 or later, and record format 2"

# Each comes before anything is appended, and would come again.
PERMANENT = {
    17: "the topic's name is not allowed, or collides with another; choose another",
    21: "the broker does not allow acks=all, which logmem needs",
    29: _ACLS,
    31: "authorisation failed; before Kafka 2.8 the principal needs IdempotentWrite on the cluster",
    32: (
        "this host's clock is further from the broker's than the topic's message.timestamp "
        "limits allow; correct the clock"
    ),
    35: _UNSUPPORTED,
    42: "the broker takes the request for invalid; see its log",
    43: _UNSUPPORTED,
    44: "the cluster's policy forbids it; ask its operator",
    76: "the topic's compression.type is not supported; set it to producer",
    87: "the broker's validation rejects the record; turn off schema validation for this topic",
}
# Others, even "not the leader", can come after the append.
NOT_APPENDED = (2, 19, *TOO_LARGE, *SEQUENCE_LOST, *PERMANENT)

_CAUSES = {
    TOPIC_EXISTS: "the broker has not yet heard of the topic; try again, or raise the timeout",
    STALE_METADATA: "FencedLeaderEpoch",
    75: "UnknownLeaderEpoch",
    76: "UnsupportedCompressionType",
    78: "OffsetNotAvailable",
    87: "InvalidRecord",
    UNSTABLE: "another program's transaction is still open",
    THROTTLED: "the broker is throttling this client; raise its quota",
}


class BrokerError(errors.KafkaError):  # type: ignore[misc]
    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code

    def __str__(self) -> str:
        return _CAUSES.get(self.code) or f"{errors.for_code(self.code).__name__}, {self.code}"


def check(code: int) -> None:
    if code:
        raise BrokerError(code)
