"""Clusters that are short of a broker, or as strict as a managed service. All need `--long`."""

import asyncio
import base64
import json
import os
import ssl
import subprocess
import sys
import time
from pathlib import Path

import pytest
from confluent_kafka import admin as kafka_admin

import logmem
from logmem import admin
from logmem_projections.format.events import Scope
from logmem_projections.format.routing import key_partition, memory_partition
from scripts.local_kafka import HOST, SASL_USER
from tests.support import raw, topics

pytestmark = pytest.mark.timeout(600)

SECURITY = "org.apache.kafka.common.security"
STRICT = {
    "create.topic.policy.class.name": "ManagedPolicy",
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
    "connections.max.reauth.ms": 1500,
    "sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
    "listener.name.client.oauthbearer.sasl.jaas.config": (
        f"{SECURITY}.oauthbearer.OAuthBearerLoginModule required "
        'unsecuredLoginStringClaim_sub="broker";'
    ),
}


def allow(cluster, *operations):
    """Over the brokers' own listener, where everyone is a super user."""
    client = kafka_admin.AdminClient({"bootstrap.servers": f"{HOST}:{cluster.internal_ports[0]}"})
    topic = kafka_admin.ResourceType.TOPIC, "memory", kafka_admin.ResourcePatternType.PREFIXED
    allowed = kafka_admin.AclPermissionType.ALLOW
    rules = [
        kafka_admin.AclBinding(*topic, f"User:{SASL_USER}", "*", operation, allowed)
        for operation in operations
    ]
    for done in client.create_acls(rules).values():
        done.result()


def unsigned_token():
    claims = {"sub": SASL_USER, "iat": int(time.time()) - 5, "exp": int(time.time()) + 600}
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)


async def test_a_managed_service_with_refused_settings_acls_and_sessions(
    own_cluster, caplog, tmp_path
):
    policy = Path(__file__).parents[1] / "support/ManagedPolicy.java"
    cluster = own_cluster(sasl_tls=True, settings=STRICT, plugin=policy)
    tls = {
        "log": f"kafka://{cluster.servers}/memory",
        "timeout": 60,
        "security_protocol": "SASL_SSL",
        "ssl_context": ssl.create_default_context(cafile=cluster.certificate),
    }
    plain = tls | {"sasl_plain_username": SASL_USER, "sasl_plain_password": cluster.password}
    may = kafka_admin.AclOperation

    async def opened():
        try:
            return await logmem.open(**plain)
        except logmem.Unavailable:
            return None

    with cluster:
        for operations in ([may.DESCRIBE], [may.READ, may.WRITE, may.CREATE]):
            await asyncio.to_thread(allow, cluster, *operations)
            with pytest.raises(logmem.Unavailable, match="needs Read, Write, Describe and Desc"):
                await logmem.open(**plain | {"log": f"{tls['log']}-{len(operations)}"})
        await asyncio.to_thread(allow, cluster, may.DESCRIBE_CONFIGS)
        async with await raw.eventually(opened) as mem:
            assert "max.message.bytes=9437184, so it is 2097152" in caplog.text
            assert "max.compaction.lag.ms=86400000, so it is 604800000" in caplog.text
            with pytest.raises(logmem.InvalidInput, match="over the limit"):
                await mem.remember("x" * 2**21)
            await mem.forget(await mem.remember("x" * 2_000_000))
            assert (await admin.purge(mem)).removed == 1

            topic = mem._backend.log.topic
            failures, used = topic.failures, set()
            while len(used) < 4:
                await mem.increment("n")
                used |= {
                    c for (n, _), c in topic.cluster._connections.items() if n == ("produce", 0)
                }
                await asyncio.sleep(0.02)
            assert topic.failures == failures  # No session was left to run out.
            total = await mem.fetch_named("n")

        oauth = tls | {"sasl_mechanism": "OAUTHBEARER"}
        async with logmem.open(**oauth, sasl_oauth_token_provider=unsigned_token) as mem:
            assert await mem.fetch_named("n") == total
            (cleaner,) = [each for each in await admin.doctor(mem) if each.check == "cleaner"]
            assert "cannot tell" in cleaner.message
        (tmp_path / "token").write_text(f"{unsigned_token()}\n")
        (tmp_path / "source.py").write_text(f"def token(): return {unsigned_token()!r}")
        command = [sys.executable, "-m", "logmem", "state", "get", "n", "--log", tls["log"]]
        for name, source in {
            "LOGMEM_SASL_TOKEN": unsigned_token(),
            "LOGMEM_SASL_TOKEN_FILE": "token",
            "LOGMEM_SASL_TOKEN_FUNCTION": "source:token",
        }.items():
            variables = os.environ | {name: source, "LOGMEM_TLS_CA": str(cluster.certificate)}
            run = subprocess.check_output
            assert int(await asyncio.to_thread(run, command, cwd=tmp_path, env=variables)) == total
        for provider, cause in ((lambda: "a.b.", "refused the token"), (lambda: 1 / 0, "Zero")):
            with pytest.raises(logmem.Unavailable, match=f"authentication failed.*{cause}"):
                await logmem.open(**oauth, sasl_oauth_token_provider=provider)


async def test_a_cluster_with_one_of_three_brokers_down(own_cluster, caplog):
    with own_cluster(brokers=3) as cluster:
        url = f"kafka://{cluster.servers}/unreplicated"
        await topics.create(url, {"cleanup.policy": "compact", "min.insync.replicas": "1"}, 6)
        async with logmem.open(log=url, timeout=60) as writer, logmem.open(log=url) as reader:
            assert "has one replica" in caplog.text
            topic = reader._backend.log.topic
            doomed = topic.leader_of(0)
            down = [p for p in range(6) if topic.leader_of(p) == doomed]
            broker = cluster.client_ports.index(doomed[1]) + 1
            names = [str(n) for n in range(40)]
            key = next(n for n in names if key_partition(Scope("default"), n, 6) not in down)
            lost = next(n for n in names if key_partition(Scope("default"), n, 6) in down)
            chat = next(
                n
                for n in names
                if memory_partition(Scope("default", conversation=n), 6) not in down
            )
            await writer.set_named(lost, "waiting")
            await asyncio.to_thread(cluster.kill, broker)

            async def is_noticed():
                return topic.partitions[0].leader is None

            await raw.eventually(is_noticed)
            for n in range(1, 4):
                assert await writer.increment(key) == await reader.fetch_named(key) == n
                await writer.scope(conversation=chat).remember(n)
                assert await reader.scope(conversation=chat).count() == n
            refused = await asyncio.gather(
                reader.fetch_named(lost), reader.count(), return_exceptions=True
            )
            assert [type(error) for error in refused] == [logmem.Unavailable] * 2

            new = f"kafka://{cluster.servers}/made-meanwhile"
            async with logmem.open(log=new, timeout=60) as mem:
                assert mem._backend.log.topic.partitions[0].replicas == 3
                found = {(f.check, f.severity) for f in await admin.doctor(mem)}
                assert ("replication", "warning") in found and ("replication", "ok") in found
            await asyncio.to_thread(cluster.start, broker)
            assert (await topics.settings_of(new))["min.insync.replicas"] == "2"
            assert await writer.count() == 3
            assert await reader.fetch_named(lost) == "waiting"
