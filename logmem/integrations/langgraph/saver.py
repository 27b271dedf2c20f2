"""LangGraph's checkpointer. It serializes in the caller's thread; checkpoints.py does the rest."""

import builtins
from collections.abc import AsyncIterator, Iterator, Sequence
from copy import copy
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from logmem import InvalidInput, Memory
from logmem.agents import checkpoints
from logmem.agents.checkpoints import Loaded
from logmem.integrations.bridge import Bridge, Handle
from logmem.integrations.langgraph import chat
from logmem_projections.format.checkpoints import Place, Row, Typed, deltas_in, superseded
from logmem_projections.format.values import check_json, check_name

_Rows = list[Row]


class _OwnedThread(str):
    """LangGraph copies only this id into a subgraph's config, so it carries its user along."""

    user: str


class LogmemSaver(BaseCheckpointSaver[int]):
    """With `user_key`, each call works in the scope of the user that its config names there.

    With `messages_key`, the messages under that key of the state are also the user's session.
    """

    def __init__(
        self,
        memory: Handle,
        *,
        serde: SerializerProtocol | None = None,
        user_key: str | None = None,
        messages_key: str | None = None,
    ) -> None:
        super().__init__(serde=serde)
        self._whole = Bridge(memory)
        self._user_key = None if user_key is None else check_name(user_key, "user_key")
        self._messages_key = (
            None if messages_key is None else check_name(messages_key, "messages_key")
        )

    def for_user(self, user: str) -> Self:
        """A saver for one user, for the calls that take no config, such as `delete_thread`."""
        saver = copy(self)
        vars(saver).update(_whole=self._whole.for_user(user), _user_key=None)
        return saver

    def _bridge(self, config: RunnableConfig | None = None) -> Bridge:
        if self._user_key is None:
            return self._whole
        given = (config or {}).get("configurable", {})
        if (user := given.get(self._user_key)) is None:
            user = getattr(given.get("thread_id"), "user", None)
        if user is None:
            raise InvalidInput(
                f'this call names no user; put {self._user_key!r} in the config\'s "configurable", '
                "or call it on saver.for_user(...)"
            )
        return self._whole.for_user(user)

    def _config(self, place: Place, bridge: Bridge) -> RunnableConfig:
        names = ("thread_id", "checkpoint_ns", "checkpoint_id")
        given: dict[str, Any] = dict(zip(names, place, strict=True))
        if self._user_key is not None:
            thread = given["thread_id"] = _OwnedThread(place.thread)
            thread.user = given[self._user_key] = str(bridge.user)
        return {"configurable": given}

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        bridge = self._bridge(config)
        loaded = bridge.block(checkpoints.get, _place(config))
        return loaded and self._tuple(loaded, bridge)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        bridge = self._bridge(config)
        loaded = await bridge.run(checkpoints.get, _place(config))
        return loaded and self._tuple(loaded, bridge)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        bridge = self._bridge(config)
        for row in bridge.block(self._select, config, filter, before, limit):
            if loaded := bridge.block(checkpoints.load, row):
                yield self._tuple(loaded, bridge)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        bridge = self._bridge(config)
        for row in await bridge.run(self._select, config, filter, before, limit):
            if loaded := await bridge.run(checkpoints.load, row):
                yield self._tuple(loaded, bridge)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        bridge = self._bridge(config)
        row, values = self._row(config, checkpoint, metadata)
        bridge.block(
            _put, row, values, self._chat(row.place, checkpoint["channel_values"], new_versions)
        )
        return self._config(row.place, bridge)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        bridge = self._bridge(config)
        row, values = self._row(config, checkpoint, metadata)
        await bridge.run(
            _put, row, values, self._chat(row.place, checkpoint["channel_values"], new_versions)
        )
        return self._config(row.place, bridge)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        values = self._numbered(writes)
        self._bridge(config).block(
            checkpoints.put_writes, _place(config), task_id, task_path, values
        )

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        values = self._numbered(writes)
        await self._bridge(config).run(
            checkpoints.put_writes, _place(config), task_id, task_path, values
        )

    def delete_thread(self, thread_id: str) -> None:
        self._bridge().block(chat.delete_thread, _thread(thread_id))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._bridge().run(chat.delete_thread, _thread(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self._bridge().block(self._delete_for_runs, run_ids)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._bridge().run(self._delete_for_runs, run_ids)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source, target = _thread(source_thread_id), _thread(target_thread_id)
        self._bridge().block(checkpoints.copy_thread, source, target)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source, target = _thread(source_thread_id), _thread(target_thread_id)
        await self._bridge().run(checkpoints.copy_thread, source, target)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self._bridge().block(self._prune, thread_ids, strategy)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._bridge().run(self._prune, thread_ids, strategy)

    def get_next_version(self, current: Any, channel: None) -> Any:
        if isinstance(current, str):  # The thread was copied from one of LangGraph's own savers.
            return f"{int(current.partition('.')[0]) + 1:032}"
        return super().get_next_version(current, channel)

    def _row(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> tuple[Row, dict[str, Typed]]:
        dump, parent = self.serde.dumps_typed, _place(config)
        row = Row(
            parent._replace(id=checkpoint["id"]),
            parent.id or None,
            dump({**checkpoint, "channel_values": {}}),
            dump(get_checkpoint_metadata(config, metadata)),
            deltas=deltas_in(checkpoint, metadata),
        )
        return row, {name: dump(value) for name, value in checkpoint["channel_values"].items()}

    def _chat(self, place: Place, state: dict[str, Any], changed: ChannelVersions) -> chat.Chat:
        """A subgraph's messages are left out. Those that it returns reach its parent's state."""
        key = self._messages_key
        return chat.chat_in(state, key) if key and key in changed and not place.namespace else {}

    def _numbered(self, writes: Sequence[tuple[str, Any]]) -> builtins.list[tuple[int, str, Typed]]:
        return [
            (WRITES_IDX_MAP.get(channel, number), channel, self.serde.dumps_typed(value))
            for number, (channel, value) in enumerate(writes)
        ]

    def _tuple(self, loaded: Loaded, bridge: Bridge) -> CheckpointTuple:
        load, row = self.serde.loads_typed, loaded.row
        checkpoint = load(row.shell)
        checkpoint["channel_values"] = {name: load(value) for name, value in loaded.values.items()}
        return CheckpointTuple(
            self._config(row.place, bridge),
            checkpoint,
            load(row.metadata),
            self._config(row.place._replace(id=row.parent), bridge) if row.parent else None,
            [(write.task, write.channel, load(write.value)) for write in loaded.writes],
        )

    async def _select(
        self,
        mem: Memory,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> _Rows:
        given = (config or {}).get("configurable", {})
        thread = _thread(given["thread_id"]) if "thread_id" in given else None
        only, end = given.get("checkpoint_id"), get_checkpoint_id(before) if before else None

        def admits(row: Row) -> bool:
            if (only and row.place.id != only) or (end and row.place.id >= end):
                return False
            metadata = self.serde.loads_typed(row.metadata) if filter else {}
            return all(metadata.get(name) == value for name, value in (filter or {}).items())

        if limit is not None and limit <= 0:
            return []
        return await checkpoints.select(mem, thread, given.get("checkpoint_ns"), admits, limit)

    async def _delete_for_runs(self, mem: Memory, run_ids: Sequence[str]) -> None:
        runs = set(map(str, _several(run_ids, "run_ids")))

        def is_theirs(row: Row) -> bool:
            run = self.serde.loads_typed(row.metadata).get("run_id")
            return run is not None and str(run) in runs

        found = await checkpoints.select(mem, None, None, is_theirs) if runs else []
        for thread in {row.place.thread for row in found}:
            await checkpoints.delete(mem, thread, lambda rows: [*filter(is_theirs, rows)])

    async def _prune(self, mem: Memory, thread_ids: Sequence[str], strategy: str) -> None:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidInput(f'strategy must be "keep_latest" or "delete", not {strategy!r:.60}')
        for thread in [*map(_thread, _several(thread_ids, "thread_ids"))]:
            if strategy == "delete":
                await chat.delete_thread(mem, thread)
            else:
                await checkpoints.delete(mem, thread, self._superseded)

    def _superseded(self, rows: _Rows) -> _Rows:
        load = self.serde.loads_typed
        return superseded(rows, (), lambda row: deltas_in(load(row.shell), load(row.metadata)))


async def _put(mem: Memory, row: Row, values: dict[str, Typed], messages: chat.Chat) -> None:
    await checkpoints.put(mem, row, values)
    if messages:
        await chat.keep(mem, row.place.thread, messages)


def _thread(thread_id: object) -> str:
    if thread_id is None:
        raise InvalidInput('there is no thread_id; pass {"configurable": {"thread_id": ...}}')
    check_json(str(thread_id), "thread_id")
    return str(thread_id)


def _several(ids: Sequence[str], what: str) -> Sequence[str]:
    if isinstance(ids, str):
        raise InvalidInput(f"{what} must be a list of ids, not one string")
    return ids


def _place(config: RunnableConfig) -> Place:
    given = config.get("configurable", {})
    namespace, checkpoint_id = given.get("checkpoint_ns") or "", given.get("checkpoint_id") or ""
    return Place(_thread(given.get("thread_id")), namespace, str(checkpoint_id))
