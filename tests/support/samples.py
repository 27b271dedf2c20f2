"""A store with a little of everything, and all that can be asked of it."""

from datetime import UTC, datetime

USERS = ("ana", "bo", "cy")


async def fill(mem):
    for user in USERS:
        person = mem.scope(user=user)
        for number in range(4):
            chat = person.scope(agent="support", conversation=f"{user}-{number}")
            first, second, _ = await chat.remember_many(["one", {"two": 2**70}, b"\x00three"])
            await chat.remember("dated", kind="fact", at=datetime(2020, 1, 1, tzinfo=UTC), ttl=9e6)
            await chat.remember("tagged", id="mine", metadata={"n": number}, vector=[1, 0.5])
            await person.improve(first, weight=0.1, note="useful")
            await person.improve(first, weight=-0.3)
            await person.forget(second)
        await person.set_named("profile", {"name": user, "seat": "window"}, ttl=9e6)
        await person.update_named("profile", {"seat": None, "tier": "gold"})
        await person.set_named("blob", b"\xff")
        await person.increment("game", ["score"], 5)
        await person.set_named("gone", 1)
        await person.forget_named("gone")
    await mem.scope(user="cy").forget_all()
    await mem.scope(user="cy").remember("a clean start")


async def answers(mem):
    people = [mem.scope(user=user) for user in USERS]
    chats = [mem.scope(conversation=f"{user}-1") for user in USERS]
    return [
        (await scope.recall(limit=None), await scope.count(), await scope.list_named())
        for scope in (mem, mem.scope(agent="support"), *people, *chats)
    ]
