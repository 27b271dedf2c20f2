"""Reading a user's own projection."""

from collections.abc import Callable
from typing import Any, TypeVar

from logmem.engine.engine import Engine
from logmem.engine.follower import Follower
from logmem.engine.options import Consistency
from logmem.runtime.timing import deadline_in
from logmem_projections.fold.custom import View
from logmem_projections.fold.projector import Cursors, reached
from logmem_projections.storage.files import STORAGE_ERRORS, explained

_T = TypeVar("_T")


class Projected:
    """What a projection's fold has stored for one namespace."""

    def __init__(self, engine: Engine, follower: Follower, namespace: str) -> None:
        self._engine = engine
        self._follower = follower
        self._namespace = namespace

    async def get(
        self, key: str, default: Any = None, *, consistency: Consistency | None = None
    ) -> Any:
        return await self._read(lambda view: view.get(key, default), consistency, brief=True)

    async def items(
        self, prefix: str = "", *, consistency: Consistency | None = None
    ) -> list[tuple[str, Any]]:
        return await self._read(lambda view: view.items(prefix), consistency, brief=False)

    async def _read(
        self, query: Callable[[View], _T], consistency: Consistency | None, *, brief: bool
    ) -> _T:
        engine, follower = self._engine, self._follower
        deadline = deadline_in(engine.timeout)
        target: Cursors = await engine.target(consistency, deadline)

        def if_level() -> list[_T]:
            try:
                with follower.store.read() as txn:
                    level = reached(follower.projection.cursors(txn), target)
                    return [query(View(txn, self._namespace))] if level else []
            except STORAGE_ERRORS as error:
                raise explained(error, follower.store.folder) from None

        while True:
            follower.look()
            await follower.reach(target, deadline)
            for result in if_level() if brief else await engine.worker.run(if_level):
                return result
