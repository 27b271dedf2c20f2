"""Real Apache Kafka on loopback, in KRaft mode, from Apache's jars. Needs Java 17+ and Maven.

    with Cluster.create(folder, brokers=3) as cluster:
        cluster.kill(1)
        cluster.restart(1)

All that describes a cluster is in its folder, so `Cluster.at(folder)` controls it from any
process. Brokers are numbered from 1. Standard library only: this runs before any set-up.
"""

import base64
import contextlib
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

KAFKA_VERSION = os.environ.get("LOGMEM_KAFKA_VERSION", "4.2.1")
HOST = "127.0.0.1"
SASL_USER = "logmem"
START_SECONDS = 120
STOP_SECONDS = 30

_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>logmem</groupId><artifactId>local-kafka</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_STARTED = "Kafka Server started"


class KafkaError(Exception):
    """The cluster could not be set up or controlled."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "logmem"


def missing_tools() -> list[str]:
    """The programs to install before a cluster can start."""
    needed = ["java"] if _jar_folder().is_dir() else ["java", "mvn"]
    return [tool for tool in needed if not _is_installed(tool)]


def _is_installed(tool: str) -> bool:
    """macOS has a `java` even with no Java installed, which only says so and fails."""
    if shutil.which(tool) is None:
        return False
    return tool != "java" or not subprocess.run([tool, "-version"], capture_output=True).returncode


def _jar_folder() -> Path:
    return cache_folder() / f"kafka-{KAFKA_VERSION}"


def _class_path() -> str:
    """Fetch the jars once. The folder appears whole or not at all, whoever else is fetching."""
    if missing := missing_tools():
        raise KafkaError(f"{' and '.join(missing)} not found: install Java 17 or later, and Maven")
    jars = _jar_folder()
    jars.parent.mkdir(parents=True, exist_ok=True)
    with open(jars.parent / "kafka.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.is_dir():
            with tempfile.TemporaryDirectory(dir=jars.parent) as work:
                Path(work, "pom.xml").write_text(_POM)
                _run(["mvn", "-q", "-B", _COPY_JARS, "-DoutputDirectory=libs"], cwd=Path(work))
                Path(work, "libs").rename(jars)
    return f"{jars}/*"


def _java(*arguments: str) -> list[str]:
    heap = os.environ.get("LOGMEM_KAFKA_HEAP", "512m")
    return [
        *("java", f"-Xmx{heap}", "-XX:+UseSerialGC", "-XX:-UsePerfData"),
        "-Djava.net.preferIPv4Stack=true",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",  # says when it is ready
        # A cluster's own plugins/ may hold classes that its settings name.
        *("-cp", f"{_class_path()}:plugins", *arguments),
    ]


def _run(command: list[str], cwd: Path) -> None:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise KafkaError(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-3000:]}")


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _wait(done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


@dataclass
class Cluster:
    """Brokers that are also the controllers, so of three, any one may fail."""

    folder: Path
    client_ports: list[int]
    internal_ports: list[int]
    controller_ports: list[int]
    password: str | None  # of SASL_USER, with the PLAIN mechanism; None without SASL and TLS

    @classmethod
    def create(
        cls,
        folder: Path,
        *,
        brokers: int = 1,
        port: int | None = None,
        sasl_tls: bool = False,
        settings: Mapping[str, object] | None = None,
        plugin: Path | None = None,
    ) -> Self:
        """Format a cluster in an empty folder. `start()`, or a `with` block, runs it."""
        folder = folder.resolve()
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if any(folder.iterdir()):
            raise KafkaError(f"{folder} is not empty: choose another folder, or empty it")
        free = _free_ports(3 * brokers)
        client_ports = list(range(port, port + brokers)) if port else free[0::3]
        password = secrets.token_hex(12) if sasl_tls else None
        cluster = cls(folder, client_ports, free[1::3], free[2::3], password)
        try:
            if plugin:
                _run(["javac", "-cp", _class_path(), "-d", "plugins", str(plugin)], cwd=folder)
            cluster._format(settings or {})
        except BaseException:
            shutil.rmtree(folder)  # half a cluster would make the next attempt refuse the folder
            raise
        return cluster

    @classmethod
    def at(cls, folder: Path) -> Self:
        try:
            saved = json.loads((folder / "cluster.json").read_text())
        except FileNotFoundError:
            raise KafkaError(f"there is no cluster in {folder}: start one first") from None
        return cls(folder.resolve(), **saved)

    @property
    def brokers(self) -> range:
        return range(1, len(self.client_ports) + 1)

    @property
    def servers(self) -> str:
        return ",".join(f"{HOST}:{port}" for port in self.client_ports)

    @property
    def data_dir(self) -> Path:
        """Holds every broker's segment files, each broker's in a folder named by its number."""
        return self.folder / "data"

    @property
    def certificate(self) -> Path:
        """The PEM file for clients to trust, with SASL and TLS."""
        return self.folder / "certificate.pem"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        for broker in self.brokers:
            self.kill(broker)

    def start(self, *brokers: int) -> None:
        """Start those of the brokers (default: all) that are down, and wait until they serve."""
        down = [broker for broker in brokers or self.brokers if not self.is_running(broker)]
        try:
            for broker in down:
                self._launch(broker)
            for broker in down:
                self._await_ready(broker)
        except BaseException:
            for broker in down:
                self.kill(broker)
            raise

    def stop(self, *brokers: int) -> None:
        """Shut the brokers (default: all) down cleanly, and kill one that takes too long."""
        chosen = brokers or self.brokers
        for broker in chosen:
            self._signal(broker, signal.SIGTERM)
            self._signal(broker, signal.SIGCONT)
        _wait(lambda: not any(map(self.is_running, chosen)), STOP_SECONDS)
        for broker in chosen:
            self.kill(broker)

    def kill(self, broker: int) -> None:
        self._signal(broker, signal.SIGKILL)
        if not _wait(lambda: not self.is_running(broker), STOP_SECONDS):
            raise KafkaError(f"broker {broker} outlived SIGKILL")

    def pause(self, broker: int) -> None:
        self._signal(broker, signal.SIGSTOP)

    def resume(self, broker: int) -> None:
        self._signal(broker, signal.SIGCONT)

    def restart(self, broker: int) -> None:
        self.stop(broker)
        self.start(broker)

    def is_running(self, broker: int) -> bool:
        # A broker holds the lock on its pid file for life, so a reused pid is never signalled.
        with open(self._file(broker, "pid"), "a") as pid_file:
            try:
                fcntl.flock(pid_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _file(self, broker: int, suffix: str) -> Path:
        if broker not in self.brokers:
            raise KafkaError(f"there is no broker {broker}: they are 1 to {len(self.brokers)}")
        return self.folder / f"broker-{broker}.{suffix}"

    def _signal(self, broker: int, number: signal.Signals) -> None:
        if self.is_running(broker):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(self._file(broker, "pid").read_text()), number)

    def _launch(self, broker: int) -> None:
        command = _java("kafka.Kafka", str(self._file(broker, "properties")))
        with (
            open(self._file(broker, "pid"), "w") as pid_file,
            open(self._file(broker, "log"), "w") as log,
        ):
            fcntl.flock(pid_file, fcntl.LOCK_EX)
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[pid_file.fileno()],
                start_new_session=True,
            )
            pid_file.write(str(process.pid))
        threading.Thread(target=process.wait, daemon=True).start()  # leaves no zombie

    def _await_ready(self, broker: int) -> None:
        log = self._file(broker, "log")

        def said() -> str:
            return log.read_text(errors="replace")

        _wait(lambda: _STARTED in said() or not self.is_running(broker), START_SECONDS)
        if _STARTED not in said():
            raise KafkaError(f"broker {broker} did not start; {log} ends:\n{said()[-3000:]}")

    def _format(self, settings: Mapping[str, object]) -> None:
        if self.password:
            self._make_certificate(self.password)
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        for broker in self.brokers:
            properties = self._file(broker, "properties")
            chosen = {**self._settings(broker), **settings}
            properties.write_text("".join(f"{name}={value}\n" for name, value in chosen.items()))
            # One word, because an id may begin with a dash.
            arguments = ["format", f"--cluster-id={cluster_id}", "--config", str(properties)]
            quick = "-XX:TieredStopAtLevel=1"
            _run(_java(quick, "kafka.tools.StorageTool", *arguments), cwd=self.folder)
        saved = {name: value for name, value in asdict(self).items() if name != "folder"}
        (self.folder / "cluster.json").write_text(json.dumps(saved))

    def _make_certificate(self, password: str) -> None:
        store = ["-keystore", "keys.p12", "-storepass", password, "-alias", "broker"]
        subject = ["-dname", "CN=localhost", "-ext", f"SAN=IP:{HOST},DNS:localhost"]
        key = ["-keyalg", "EC", "-validity", "365"]
        _run(["keytool", "-genkeypair", *key, *subject, *store], cwd=self.folder)
        export = ["-exportcert", "-rfc", "-file", self.certificate.name]
        _run(["keytool", *export, *store], cwd=self.folder)

    def _settings(self, broker: int) -> dict[str, object]:
        client = f"CLIENT://{HOST}:{self.client_ports[broker - 1]}"
        internal = f"INTERNAL://{HOST}:{self.internal_ports[broker - 1]}"
        controller = f"CONTROLLER://{HOST}:{self.controller_ports[broker - 1]}"
        voters = (f"{n}@{HOST}:{port}" for n, port in enumerate(self.controller_ports, 1))
        protocol = "SASL_SSL" if self.password else "PLAINTEXT"
        replicas = min(3, len(self.brokers))
        settings: dict[str, object] = {
            "node.id": broker,
            "process.roles": "broker,controller",
            "log.dirs": f"data/{broker}",
            "listeners": f"{client},{internal},{controller}",
            "advertised.listeners": f"{client},{internal}",
            "listener.security.protocol.map": (
                f"CLIENT:{protocol},INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT"
            ),
            "inter.broker.listener.name": "INTERNAL",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(voters),
            "default.replication.factor": replicas,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": replicas // 2 + 1,
            "min.insync.replicas": replicas // 2 + 1,
            "group.initial.rebalance.delay.ms": 0,
            # Tests make hundreds of topics, and each segment's indexes are mapped at this size.
            "log.index.size.max.bytes": 1 << 20,
            # Compaction, and the deletion of its leftovers, take seconds instead of minutes.
            "log.cleaner.backoff.ms": 200,
            "log.cleaner.dedupe.buffer.size": 32 << 20,
            "log.segment.delete.delay.ms": 200,
            "log.retention.check.interval.ms": 1000,
            "log.initial.task.delay.ms": 1000,
        }
        if len(self.brokers) > 1:  # notice a dead or paused broker sooner
            settings["broker.heartbeat.interval.ms"] = 500
            settings["broker.session.timeout.ms"] = 4000
            settings["replica.lag.time.max.ms"] = 5000
        if self.password:
            settings |= {
                "ssl.keystore.location": "keys.p12",
                "ssl.keystore.type": "PKCS12",
                "ssl.keystore.password": self.password,
                "sasl.enabled.mechanisms": "PLAIN",
                "listener.name.client.plain.sasl.jaas.config": (
                    "org.apache.kafka.common.security.plain.PlainLoginModule required "
                    f'user_{SASL_USER}="{self.password}";'
                ),
            }
        return settings
