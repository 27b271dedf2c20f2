"""Random calls through the public API, each checked against the model.

The order of the log is the witness that calls are linearizable. A write must be in the log when it
returns, with the result that the model gives at that place. A read must show a state that the
model passed through while the read was under way.
"""

import asyncio
from contextvars import ContextVar
from datetime import timedelta
from itertools import product

import logmem
from logmem import admin
from logmem_projections.format.events import Cleared, Forgotten, Intent
from logmem_projections.format.routing import key_partition

SCOPES = [
    {"user": "ana"},
    {"user": "ana", "conversation": "c1"},
    {"user": "bo", "conversation": "c2"},
]
KEYS = ["a", "b"]
IDS = ["x", "y"]
MOST_IN_DOUBT = 6
ODDS = {
    "remember": 5,
    "assert_fact": 4,
    "derive": 3,
    "retire": 0.5,
    "revise": 2,
    "upgrade": 1,
    "replace": 1,
    "improve": 1,
    "forget": 3,
    "undo": 0.5,
    "forget_fact": 0.3,
    "forget_all": 1,
    "set": 3,
    "compare_and_set": 2,
    "patch": 3,
    "increment": 4,
    "forget_named": 2,
    "fetch": 6,
    "recall": 5,
}

# The times that the handle's clock gives out during the current call.
stamps = ContextVar("stamps", default=None)


class Violation(AssertionError):
    pass


def require(promise, what):
    if not promise:
        raise Violation(what)


class Client:
    def __init__(self, world, mem):
        self.world = world
        self.topic = world.topic
        self.random = world.random
        self.mem = mem
        # What local reads must cover: this handle's acknowledged writes.
        self.own = [0] * len(self.topic.partitions)

    async def call(self):
        (name,) = self.random.choices(list(ODDS), ODDS.values())
        scope = self.mem.scope(**self.random.choice(SCOPES))
        try:
            await getattr(self, name)(scope)
        except logmem.Unavailable:
            self.world.counts["calls refused"] += 1

    async def remember(self, scope):
        options = {"id": self.random.choice([None, *IDS]), "kind": self._kind(), "ttl": self._ttl()}
        await self._write(lambda: scope.remember(self.world.token(), **options))

    async def assert_fact(self, scope, sources=None):
        # Often a repeat, and often late.
        content = self.random.choice(["same", self.world.token()])
        at = self.random.choice([None, self.mem._backend.now() - timedelta(seconds=1)])
        options = {"at": at, "kind": self._kind(), "ttl": self._ttl(), "sources": sources}
        await self._write(lambda: scope.remember(content, key=self._fact_key(scope), **options))

    async def derive(self, scope):
        user = self.mem.scope(user=scope.user)
        if item := await self._any_memory(user):
            if self.random.random() < 0.5:
                await self.assert_fact(user, [item])
            else:
                token, ttl = self.world.token(), self._ttl()
                await self._write(lambda: user.remember(token, sources=[item], ttl=ttl))

    async def retire(self, scope):
        await self._write(lambda: scope.retire(self._fact_key(scope)))

    async def revise(self, scope):
        keeps = self.random.random() < 0.3
        if item := await self._any_memory(scope):
            await self._write(lambda: scope.revise(item, self.world.token(), keep_derived=keeps))

    async def upgrade(self, scope):
        await admin.upgrade(self.mem)

    async def replace(self, scope):
        if scope.conversation:
            new = [logmem.NewMemory(self.world.token(), id=name) for name in (IDS[0], None)]
            await self._write(lambda: scope.remember_many(new, kind="k", replace=True))

    async def improve(self, scope):
        if item := await self._any_memory(scope):
            await self._write(lambda: scope.improve(item, 1.0, self.world.token()))

    async def forget(self, scope):
        if item := await self._any_memory(scope):
            await self._write(lambda: scope.forget(item), checks_result=True)

    async def undo(self, scope):
        def undone():
            self.topic.undos.append(stamps.get())
            return scope.forget(item, undo=True)

        if item := await self._any_memory(scope):
            await self._write(undone, checks_result=True)

    async def forget_fact(self, scope):
        await self._write(lambda: scope.forget_fact(self._fact_key(scope)))

    async def forget_all(self, scope):
        await self._write(lambda: scope.forget_all(kind=self._kind()))

    async def set(self, scope, if_version=None, key=None):
        value = {"token": self.world.token()}
        options = {"ttl": self._ttl(), "if_version": if_version}
        key = key or self._key()
        await self._write(lambda: scope.set_named(key, value, **options), checks_result=True)

    async def compare_and_set(self, scope):
        entry = await scope.fetch_entry(key := self._key(), consistency="local")
        await self.set(scope, entry.version if entry else 0, key)

    async def patch(self, scope):
        patch = {
            self.random.choice(["n", "p", "q"]): self.random.choice([None, self.world.token()])
        }
        await self._write(
            lambda: scope.update_named(self._key(), patch, ttl=self._ttl()), checks_result=True
        )

    async def increment(self, scope):
        await self._write(lambda: scope.increment(self._key(), ["n"]), checks_result=True)

    async def forget_named(self, scope):
        await self._write(lambda: scope.forget_named(self._key()), checks_result=True)

    async def fetch(self, scope, consistency=None, key=None):
        key = key or self._key()
        home = key_partition(scope._scope, key, len(self.own))

        def matches(entry, number, model, now, gone):
            found = entry and (entry.value, entry.version)
            return number != home or model.fetch(scope._scope, key, now) == found

        await self._read(
            lambda level: scope.fetch_entry(key, consistency=level), matches, consistency
        )

    async def recall(self, scope, consistency=None):
        def matches(items, number, model, now, gone):
            here = [(i.id, i.content, i.offset, i.feedback) for i in items if i.partition == number]
            in_order = here[::-1] if scope.conversation else sorted(here, key=lambda i: i[2])
            return model.recall(scope._scope, now, gone) == in_order

        await self._read(
            lambda level: scope.recall(limit=None, consistency=level), matches, consistency
        )

    async def _read(self, read, matches, consistency):
        consistency = consistency or self.random.choice(["fresh", "local"])
        floors = self.topic.ends() if consistency == "fresh" else tuple(self.own)
        began = self.mem._backend.now()
        result = await read(consistency)
        moments = (began, self.mem._backend.now())
        # A withdrawal comes from another partition, which the read may have seen any part of.
        murky = any(map(int.__lt__, floors, (each.murky_until for each in self.topic.partitions)))
        must_be_gone = {} if murky else self.topic.withdrawn(floors)
        may_be_gone = self.topic.withdrawn(self.topic.ends())
        for number, partition in enumerate(self.topic.partitions):
            if floors[number] < partition.murky_until:
                continue
            models = [model for end, model in partition.states if end >= floors[number]]
            certain = {at: gap for (p, at), gap in must_be_gone.items() if p == number}
            maybe = [
                [(at, state) for state in {certain.get(at), False, gap}]
                for (p, at), gap in may_be_gone.items()
                if p == number and certain.get(at) != gap
            ]
            subsets = ({at: s for at, s in some if s is not None} for some in product(*maybe))
            require(
                len(maybe) > MOST_IN_DOUBT
                or any(
                    matches(result, number, model, now, certain | some)
                    for some in subsets
                    for model in models
                    for now in moments
                )
                or self._expired_meanwhile(models, moments),
                f"a {consistency} read gave {result}, which partition {number} never held then",
            )
        self.world.counts["reads checked"] += 1

    def _expired_meanwhile(self, models, moments):
        ends = {m.expires for model in models for m in model.memories.values() if m.expires}
        return sum(moments[0] < end <= moments[1] for end in ends) > 1

    async def _write(self, write, *, checks_result=False):
        stamps.set(stamped := [])
        attempt = write
        try:
            while True:
                try:
                    result = await attempt()
                    break
                except logmem.OutcomeUnknown as doubt:
                    if doubt.resume is None or self.random.random() < 0.15:
                        self.world.counts["calls left in doubt"] += 1
                        return
                    self.world.counts["retries"] += 1
                    await asyncio.sleep(self.random.expovariate(5))
                    attempt = doubt.retry
        except logmem.Conflict:
            result = "conflict"
        except (logmem.NotFound, logmem.LogMismatch):
            self.world.never_written.update(stamped)
            return
        except logmem.InvalidInput as error:
            # A much repeated fact's revisions can outgrow the simulated log's small batches.
            if "one atomic write" in str(error):
                self.world.never_written.update(stamped)
                return
            result = "refused"
        except logmem.Unavailable:
            self.world.never_written.update(stamped)
            raise
        self._check_write(stamped, result, checks_result)

    def _check_write(self, stamped, result, checks_result):
        if not stamped:
            require(result in (False, []), f"a write that logged nothing returned {result}")
            return
        for stamp in stamped:
            landed = self.world.landings(stamp)
            require(landed, f"a write returned {result}, and is not in the log")
            event = next(iter(landed.values()))[1]
            if isinstance(event, Cleared) and not (event.kind and event.scope.conversation):
                require(len(landed) == len(self.own), "forget_all missed a partition")
            for number, (offset, _) in landed.items():
                self.own[number] = max(self.own[number], offset + 1)
                if isinstance(event, Intent):
                    self._check_outcome(
                        number, event, result, checks_result and stamp == stamped[0]
                    )
        self.world.counts["writes checked"] += 1

    def _check_outcome(self, number, event, result, checks_result):
        partition = self.topic.partitions[number]
        # Only a call's first tombstone, of something that was there, waits for its outcome.
        waited = not isinstance(event, Forgotten) or (checks_result and result)
        if not waited and event.intent not in partition.model.decided:
            return
        require(event.intent in partition.model.decided, f"{event} returned, and never applied")
        if (number, getattr(event, "target", None)) in self.topic.withdrawn(self.topic.ends()):
            return
        offset, expected = partition.model.decided[event.intent]
        if checks_result and offset >= partition.murky_until:
            got = (result.value, result.version) if isinstance(result, logmem.Entry) else result
            require(got == expected, f"{event} returned {got}, not {expected}")

    async def _any_memory(self, scope):
        items = await scope.recall(consistency="local")
        return self.random.choice(items) if items else None

    def _key(self):
        return self.random.choice(KEYS)

    def _fact_key(self, scope):
        # Each model holds one partition, so it cannot say which conversation had the last word.
        return self._key() + (scope.conversation or "")

    def _kind(self):
        return self.random.choice([None, "k"])

    def _ttl(self):
        return self.random.choice([None, None, self.random.uniform(0.01, 1)])
