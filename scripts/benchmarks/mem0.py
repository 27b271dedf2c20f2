"""Adding and searching beside mem0, with its local store, no LLM and the same embedder.

logmem embeds a memory when it is first searched for, and mem0 when it is added. So a write that is
followed by a search is the like-for-like figure.
"""

import os
import random
from pathlib import Path
from typing import Any

import logmem
from logmem.embedders import Local
from scripts.benchmarks.measuring import Report, latencies

OURS, THEIRS = "logmem", "mem0"
USERS, EACH = 5, 200

_THINGS = ["seat", "train", "hotel", "coffee", "invoice", "garden", "laptop", "concert"]
_VERBS = ["likes", "booked", "cancelled", "forgot", "ordered", "lost", "recommends", "dislikes"]
_PLACES = ["Porto", "Berlin", "Oslo", "Lisbon", "Turin", "Ghent", "Krakow", "Lyon"]


def _text(n: int) -> str:
    rng = random.Random(n)
    return f"She {rng.choice(_VERBS)} the {rng.choice(_THINGS)} in {rng.choice(_PLACES)}, day {n}."


class _SameEmbedder:
    def __init__(self, local: Local) -> None:
        self._local = local

    def embed(self, text: str, memory_action: str | None = None) -> list[float]:
        return self._local([text])[0]


def _mem0(folder: Path, local: Local) -> Any:
    os.environ |= {"MEM0_TELEMETRY": "False", "MEM0_DIR": str(folder)}
    from mem0 import Memory  # It reads those as it is imported.

    # It makes clients for a model and an embedder. Both are replaced below.
    unused = {"provider": "openai", "config": {"api_key": "unused"}}
    store = {"path": str(folder / "qdrant"), "on_disk": True, "embedding_model_dims": 384}
    memory = Memory.from_config(
        {
            "llm": unused,
            "embedder": unused,
            "vector_store": {"provider": "qdrant", "config": store},
            "history_db_path": str(folder / "history.db"),
        }
    )
    memory.llm, memory.embedding_model = None, _SameEmbedder(local)
    return memory


async def run(report: Report, folder: Path) -> None:
    local = Local()
    theirs = _mem0(folder / "mem0", local)
    async with logmem.open(folder / "logmem", embedder=local, timeout=120) as mem:

        async def we_add(n: int) -> None:
            await mem.scope(user=f"u{n % USERS}").remember(_text(n))

        async def they_add(n: int) -> None:
            theirs.add(_text(n), user_id=f"u{n % USERS}", infer=False)

        async def we_search(n: int) -> None:
            assert len(await mem.scope(user=f"u{n % USERS}").recall(_text(-n - 1))) == 10

        async def they_search(n: int) -> None:
            found = theirs.search(_text(-n - 1), top_k=10, filters={"user_id": f"u{n % USERS}"})
            assert len(found["results"]) == 10

        for n in range(USERS * EACH):
            await we_add(n)
            await they_add(n)
        for n in range(USERS):
            await we_search(n)

        def in_turn(*calls: Any, first: int) -> Any:
            async def each(n: int) -> None:
                for call in calls:
                    await call(first + n)

            return each

        for number, (title, we, they) in enumerate(
            (
                ("search", [we_search], [they_search]),
                ("add, then search", [we_add, we_search], [they_add, they_search]),
                ("add", [we_add], [they_add]),
            ),
            start=1,
        ):
            first = number * 1_000_000  # No text comes twice, so no cache helps.
            calls = {OURS: in_turn(*we, first=first), THEIRS: in_turn(*they, first=first)}
            results = report.table(f"With an embedder: {title}", await latencies(calls, 0.5))
            report.faster(f"{title}, times mem0", results[OURS], results[THEIRS], 1)
