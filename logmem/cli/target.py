"""The options that say which store to open and how, and the opening itself."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import click
from msgspec.structs import replace

import logmem
from logmem.api.scoped import backend_of
from logmem.cli import arguments, output, plugins
from logmem.cli.arguments import Setting
from logmem.engine.options import MOST_SHARDS, Consistency, OnDivergence
from logmem.logs.address import KafkaSecurity
from logmem.shards.shard_set import shards_of
from logmem.transfer.columns import SCOPE_FIELDS
from logmem_projections.format.events import Scope


def _default_namespace() -> str:
    # To click an empty variable is an absent one, which would give one tenant another's data.
    return os.environ.get("LOGMEM_NAMESPACE", "default")


LOCATION = (
    Setting(
        ["--path"],
        help="The store's folder.",
        type=click.Path(),
        default=".logmem",
        show_default=True,
    ),
    Setting(
        ["--log"], help="kafka://HOST:PORT/TOPIC. Without it, the log is embedded.", metavar="URL"
    ),
    Setting(
        ["--namespace"],
        help="Namespaces share a log and nothing else.",
        type=arguments.name,
        default=_default_namespace,
    ),
    Setting(
        ["--timeout"],
        help="The longest wait for the log.",
        type=arguments.duration,
        default="10s",
        show_default=True,
    ),
    Setting(
        ["--on-divergence"],
        help="If the log has lost what was folded: refuse, rebuild, or salvage with local reads.",
        type=click.Choice(["refuse", "rebuild", "salvage"]),
        default="refuse",
        metavar="WHICH",
    ),
    Setting(
        ["--shards"],
        help="Split a Kafka log into so many, if this creates it.",
        type=click.IntRange(1, MOST_SHARDS),
        metavar="N",
    ),
    Setting(
        ["--disk-budget"],
        help="Drop idle shards once the folder is past this size, such as 20GB.",
        type=arguments.size,
    ),
    Setting(
        ["--redactor"],
        help="Runs on text before it is logged: 'secrets' or your own 'module:function'.",
        metavar="WHICH",
    ),
)
SCOPE = tuple(
    click.Option([f"--{field}"], type=arguments.name, help=f"Narrow the scope to one {field}.")
    for field in SCOPE_FIELDS
)
SHARD = click.option(
    "--shard", type=click.IntRange(min=0), metavar="N", help="Only this shard of a sharded log."
)

CONSISTENCY = click.Option(
    ["--consistency"],
    type=click.Choice(["fresh", "local"]),
    default="fresh",
    help="'local' reads what is folded already, and works while the broker is down.",
)
SHARED = click.Option(
    ["--shared"],
    is_flag=True,
    help="Also read the memories that belong to the same scope without its --agent.",
)
EMBEDDER = Setting(
    ["--embedder"],
    help="Search by meaning too: 'local', 'local:MODEL' or your own 'module:function'.",
    metavar="WHICH",
)
QUOTAS = tuple(
    Setting(
        [f"--quota-{unit}"],
        help=f"The most {unit} that each user may store.",
        type=click.IntRange(min=0),
        metavar="N",
    )
    for unit in ("memories", "bytes")
)
PURGE_AFTER = Setting(
    ["--purge-after"],
    help="Purge when the oldest forgotten data is this old, or 'never'.",
    type=arguments.duration_or_never,
    metavar="DURATION",
    default="1d",
    show_default=True,
)
PROJECTION = Setting(
    ["--projection"],
    help="A projection of your own. May be repeated.",
    metavar="MODULE:CLASS",
    multiple=True,
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Target:
    """The store and the scope that a command works on."""

    path: str
    log: str | None
    namespace: str
    timeout: float
    security: KafkaSecurity
    user: str | None = None
    agent: str | None = None
    conversation: str | None = None
    consistency: Consistency = "fresh"
    on_divergence: OnDivergence = "refuse"
    embedder: str | None = None
    redactor: str | None = None
    shards: int | None = None
    disk_budget: int | None = None
    # Only a command that stays open has this option, so no other starts a purge.
    purge_after: float | None = None
    shared: bool = False
    quota_memories: int | None = None
    quota_bytes: int | None = None
    projection: Sequence[str] = ()

    @property
    def scope(self) -> Scope:
        return Scope(self.namespace, self.user, self.agent, self.conversation)

    def shared_with(self, scope: logmem.Memory) -> list[logmem.Memory]:
        if self.shared and self.agent is None:
            raise click.UsageError("--shared needs --agent")
        team = replace(self.scope, agent=None)
        return [logmem.Memory(backend_of(scope), team)] if self.shared else []

    def open_fields(self, owned: object) -> dict[str, str | None]:
        """Whose a memory or a change is, as far as the scope does not say so already."""
        return {
            field: getattr(owned, field) for field in SCOPE_FIELDS if getattr(self, field) is None
        }

    def options(self) -> dict[str, Any]:
        """For `logmem.open`. Loads the embedder and the projections."""
        quota = logmem.Quota(memories=self.quota_memories, bytes=self.quota_bytes)
        return {
            "quota": None if quota == logmem.Quota() else quota,
            "log": self.log,
            "namespace": self.namespace,
            "timeout": self.timeout,
            "consistency": self.consistency,
            "shards": self.shards,
            "disk_budget": self.disk_budget,
            "purge_after": self.purge_after or None,
            "on_divergence": self.on_divergence,
            "embedder": None if self.embedder is None else plugins.embedder(self.embedder),
            "redactor": None if self.redactor is None else plugins.redactor(self.redactor),
            "projections": [plugins.projection(each) for each in self.projection],
            **self.security,
        }

    @asynccontextmanager
    async def open(self, *, create: bool = False, **overrides: Any) -> AsyncIterator[logmem.Memory]:
        """A handle on the chosen scope."""
        options = self.options() | overrides
        with output.progress("Catching up") as bar:
            mem = await logmem.open(self.path, create=create, progress=bar, **options)
        shards_of(backend_of(mem)).is_patient = True
        chosen = {field: name for field in SCOPE_FIELDS if (name := getattr(self, field))}
        try:
            yield mem.scope(**chosen)
        finally:
            await mem.close()
