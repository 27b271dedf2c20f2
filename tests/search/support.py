import asyncio
from datetime import UTC, datetime, timedelta
from zlib import crc32

TOPICS = [("dog", "puppy", "hound"), ("car", "vehicle", "sedan"), ("tea", "drink", "beverage")]


async def contents(scope, query=None, **options):
    return [item.content for item in await scope.recall(query, **options)]


def on(day):
    return datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=day)


async def say(scope, *texts, day=0, role="user"):
    """Each in a conversation of its own, a day after the one before."""
    for number, text in enumerate(texts, day):
        chat = scope.scope(conversation=f"{role}-{number}")
        await chat.remember({"role": role, "content": text}, kind="message", at=on(number))


def said(item):
    return item.content["content"] if isinstance(item.content, dict) else item.content


def exhausted(*arguments):
    return next(iter([]))


async def cancelled(*arguments):
    shared = asyncio.get_running_loop().create_future()
    shared.cancel()
    return await shared


class Synonyms:
    """An embedder that knows a few synonyms, and keeps the texts that it was given."""

    def __init__(self, shift=0):
        self.shift = shift
        self.seen = []
        self.down = False

    def __call__(self, texts):
        if self.down:
            raise ConnectionError("refused")
        self.seen += texts
        return [self.vector(text) for text in texts]

    def vector(self, text):
        vector = [0.0] * 256
        for word in text.lower().split():
            topic = next((n for n, words in enumerate(TOPICS) if word in words), None)
            place = 3 + crc32(word.encode()) % 251 if topic is None else topic
            vector[(place + self.shift) % 256] += 0.2 if topic is None else 1.0
        return vector
