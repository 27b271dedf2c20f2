"""The daemon as a process, seen through its endpoints and its log."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

import logmem
from scripts.local_kafka import SASL_USER, Cluster
from tests.agents.models import stand_in_server
from tests.support import topics
from tests.support.brokers import require_local_kafka
from tests.support.raw import files_holding
from tests.support.shards import stored, users_by_shard
from tests.support.sites import PATIENCE

PLUGINS = """
class Fussy:
    name, version = "fussy", 1

    def fold(self, view, change):
        raise KeyError(change.data["content"])
"""


async def eventually(check):
    async with asyncio.timeout(120):
        while not (found := check()):
            await asyncio.sleep(0.05)
    return found


class Daemon:
    def __init__(self, folder, words, variables):
        self._output = folder / "daemon.log"
        environment = {k: v for k, v in os.environ.items() if not k.startswith("LOGMEM_")}
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "logmem", "daemon", "--listen", "0", *map(str, words)],
                cwd=folder,
                env=environment | variables,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self._output.read_text()

    def logged(self, message):
        entries = map(json.loads, self.output.split("\n")[:-1])
        return [entry for entry in entries if entry["message"] == message]

    async def logs(self, message, times=1):
        await eventually(lambda: len(self.logged(message)) >= times or self.process.poll())
        assert self.logged(message), self.output
        return self.logged(message)[-1]

    def get(self, path):
        connection = HTTPConnection(self.logged("listening")[0]["address"], timeout=30)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except ConnectionError as error:
            error.add_note(f"The daemon's log:\n{self.output}")
            raise
        finally:
            connection.close()

    def metric(self, name, **labels):
        return [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == name and sample.labels.items() >= labels.items()
        ]

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0
        assert self.logged("stopped")


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*words, **variables):
        started.append(Daemon(tmp_path, words, variables))
        return started[-1]

    yield start
    for daemon in started:
        daemon.process.kill()
        daemon.process.wait()


async def test_it_folds_for_workers_and_reports_without_content(site, start, tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    where = ["--path", site.path, *(["--log", site.log] if site.log else [])]
    daemon = start(*where, "--projection", "plugins:Fussy", "--verbosity", "debug")
    await daemon.logs("ready")
    assert daemon.logged("listening")[0]["address"].startswith("127.0.0.1:")

    async with site.open(fold=False) as mem:
        ana = mem.scope(user="walnut-user")
        await ana.remember("allergic to walnuts")
        assert await ana.increment("walnut-key") == 1
        assert [item.content for item in await ana.recall()] == ["allergic to walnuts"]
        assert mem.stats().folded == 0
        await mem._backend.log.append({0: [b"walnut junk"]}, asyncio.get_running_loop().time() + 10)
        partitions = mem._backend.partitions

    await daemon.logs("records set aside")
    await eventually(lambda: daemon.metric("logmem_halted", projection="fussy") == [1])
    await eventually(lambda: daemon.metric("logmem_lag", projection="core") == [0] * partitions)
    assert sum(daemon.metric("logmem_lag", projection="fussy")) > 0
    assert daemon.metric("logmem_set_aside_records", projection="core") == [1]
    assert daemon.metric("logmem_folded_events_total")[0] >= 3
    assert daemon.metric("logmem_size_bytes")[0] > 0
    assert (daemon.get("/healthz"), daemon.get("/readyz?x")) == ((200, "ok\n"), (200, "ready\n"))
    assert daemon.get("/other")[0] == 404
    metrics = daemon.get("/metrics")[1]
    daemon.stop()
    assert "fussy halted" in daemon.output
    assert "walnut" not in daemon.output + metrics


async def test_it_purges_on_a_schedule_beside_a_projection_that_nobody_folds(start, tmp_path):
    class Abandoned:
        name, version = "abandoned", 1

        def fold(self, view, change):
            view.put("seen", True)

    path = tmp_path / "store"
    await (await logmem.open(path, projections=[Abandoned()])).close()
    async with logmem.open(path) as mem:
        await mem.remember("allergic to walnuts", id="secret")
        daemon = start("--path", path, LOGMEM_PURGE_EVERY="0.2")
        await daemon.logs("ready")
        await daemon.logs("purged")
        await mem.forget("secret")
        # The purge under way may have begun before the memory was forgotten.
        await daemon.logs("purged", times=len(daemon.logged("purged")) + 2)
        assert daemon.metric("logmem_purged_events_total")[0] > 0
        assert daemon.metric("logmem_last_purge_timestamp_seconds")[0] > 0
        daemon.stop()
    assert not files_holding("walnuts", path)


async def test_what_waiting_cannot_mend_ends_it(start, tmp_path):
    (tmp_path / "stranger.txt").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, said in [
            (["--listen", taken.getsockname()[1]], "choose another with --listen"),
            (["--path", tmp_path], "not a logmem folder"),
        ]:
            daemon = start(*words)
            assert daemon.process.wait(60) == 1
            assert said in daemon.logged("cannot go on")[0]["error"]


@pytest.mark.timeout(600)
async def test_it_rides_out_a_restart_of_a_broker_with_tls_and_sasl(start, tmp_path):
    require_local_kafka()
    cluster = Cluster.create(tmp_path / "kafka", sasl_tls=True)
    (tmp_path / "password").write_text(cluster.password + "\n")
    variables = {
        "LOGMEM_LOG": f"kafka://{cluster.servers}/memory",
        "LOGMEM_TLS_CA": str(cluster.certificate),
        "LOGMEM_SASL_USERNAME": SASL_USER,
        "LOGMEM_TIMEOUT": str(PATIENCE),
    }

    def run(*words, password=cluster.password):
        done = subprocess.run(
            [sys.executable, "-m", "logmem", *words],
            cwd=tmp_path,
            env=os.environ | variables | {"LOGMEM_SASL_PASSWORD": password},
            capture_output=True,
            text=True,
        )
        assert password not in done.stdout + done.stderr
        return done.returncode, done.stdout + done.stderr

    words = ["--path", "host", "--timeout", "2", "--sasl-password-file", "password"]
    daemon = start(*words, **variables)
    assert (await daemon.logs("job failed"))["job"] == "open"
    assert (daemon.get("/healthz")[0], daemon.get("/readyz")[0]) == (200, 503)

    with cluster:
        await eventually(lambda: daemon.get("/readyz")[0] == 200)
        # An attempt to open that ran out of time may have folded the log's header already.
        (folded,) = daemon.metric("logmem_folded_events_total")
        assert run("remember", "before", "--path", "worker")[0] == 0
        assert run("remember", "x", "--path", "worker", password="not-the-password")[0] == 1
        await eventually(lambda: daemon.metric("logmem_folded_events_total") == [folded + 1])

        cluster.stop()
        await eventually(lambda: daemon.get("/readyz") == (503, "the log is unreachable\n"))
        assert (daemon.get("/healthz")[0], daemon.metric("logmem_log_up")) == (200, [0])
        assert run("count", "--path", "host", "--consistency", "local") == (0, "1\n")
        status, shown = run("status", "--path", "host", "--timeout", "0.3")
        assert (status, "unreachable" in shown) == (1, True)

        cluster.start()
        await eventually(lambda: daemon.get("/readyz")[0] == 200)
        assert run("remember", "after", "--path", "worker")[0] == 0
        await eventually(lambda: daemon.metric("logmem_folded_events_total") == [folded + 2])

        cluster.kill(1)
        daemon.stop()
    assert run("count", "--path", "host", "--consistency", "local") == (0, "2\n")
    assert cluster.password not in daemon.output


async def test_it_consolidates_and_rides_out_a_model_that_fails(start, tmp_path):
    async with logmem.open(tmp_path / "store") as mem:
        await mem.scope(user="ana").session("c").add_message("I live in Walnut Creek")
        with stand_in_server([401]) as (url, _):
            model = ["--model", "small", "--model-url", url, "--consolidate-every", "0.1"]
            daemon = start("--path", "store", *model)
            assert (await daemon.logs("consolidated"))["added"] == 1
            assert daemon.metric("logmem_failures_total", job="consolidate") == [1]
            daemon.stop()
        assert await mem.count(keyed=True) == 1 and "Walnut" not in daemon.output


async def test_its_purges_can_trim_history(start, tmp_path):
    async with logmem.open(tmp_path / "store") as mem:
        for value in ("old", "new"):
            await mem.set_named("k", value)
        daemon = start("--path", "store", "--purge-every", "1h", "--trim-history", "0")
        assert (await daemon.logs("purged"))["removed"]
        daemon.stop()
        assert "old" not in str(await mem.history("k")) and await mem.fetch_named("k") == "new"


async def test_it_folds_purges_and_reports_each_shard(start, kafka_url, tmp_path):
    folder, users = tmp_path / "store", users_by_shard(3)
    daemon = start("--path", folder, "--log", kafka_url, "--shards", 3, "--purge-every", "2s")
    await daemon.logs("ready")
    assert stored(folder) == [0, 1, 2]
    async with logmem.open(folder, log=kafka_url, fold=False) as mem:
        for user in users:
            await mem.scope(user=user).remember("allergic to walnuts", id="m")
        await mem.scope(user=users[2]).forget("m")
        assert await mem.count() == 2
        assert mem.stats().folded == 0

    await eventually(lambda: daemon.metric("logmem_purged_events_total") == [1])
    for shard in ("control", "0", "1", "2"):
        await eventually(lambda shard=shard: daemon.metric("logmem_lag", shard=shard) == [0])
    assert daemon.metric("logmem_shards") == [3]
    assert len(daemon.metric("logmem_shard_size_bytes")) == 3
    daemon.stop()


async def test_a_broken_shard_stops_no_other(start, kafka_url, tmp_path):
    folder, users = tmp_path / "store", users_by_shard(3)
    async with logmem.open(log=kafka_url, shards=3) as mem:
        await mem.scope(user=users[0]).remember("stays")
        await mem.scope(user=users[2]).forget(await mem.scope(user=users[2]).remember("goes"))
    await topics.delete(f"{kafka_url}-shard-1")
    daemon = start("--path", folder, "--log", kafka_url, "--purge-every", "1h")
    await daemon.logs("ready")
    await eventually(lambda: daemon.metric("logmem_purged_events_total") == [1])
    assert "cannot open shard 1" in daemon.output
    assert daemon.metric("logmem_broken_shards") == [1]
    async with logmem.open(folder, log=kafka_url, fold=False) as mem:
        assert await mem.scope(user=users[0]).count() == 1
        with pytest.raises(logmem.LogMismatch, match="should hold shard 1"):
            await mem.scope(user=users[1]).count()
    daemon.stop()
