"""Building a prompt from the input, the last turns and retrieved snippets, within a budget."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from logmem.agents import one_user, retrieval
from logmem.agents.profile import Facts, facts_for, profile_of
from logmem.agents.retrieval import Found, Retriever
from logmem.api import arguments, calls
from logmem.api.arguments import Duration
from logmem.api.memory import Memory
from logmem.api.memory_reads import record_receipt
from logmem.api.scoped import ScopedHandle, backend_of
from logmem.api.sessions import windows
from logmem.api.sessions.clipping import clipped
from logmem.api.sessions.messages import (
    Message,
    checked_message,
    is_from_user,
    said_in,
    transcript_line,
    turns_of,
    without_tool_noise,
)
from logmem.api.sessions.session import Session, Sessions, part_of
from logmem.api.sessions.tokens import counting_with, tokens_in
from logmem.api.sessions.windows import Block
from logmem.runtime.timing import call_began, call_begun_at
from logmem_projections.errors import InvalidInput
from logmem_projections.format.messages import common_form
from logmem_projections.rows.types import Item

_T = TypeVar("_T")
# A short snippet takes about this many tokens, with its tags and its date.
_TOKENS_PER_SNIPPET = 26
# The share of the snippets' room that is kept back for the user's facts, if she has that many.
_FOR_FACTS = 0.4


class _Draft(Struct):
    """A prompt's parts, in order. `steps` are what has followed the input: mostly tool use.

    `more_facts` is the block of those that fill the room which the snippets left. `facts` are the
    memories in it and in the profile. `owner` is the scope that they come from.
    """

    owner: Memory
    system: list[Message]
    earlier: list[Block]
    snippets: list[Found]
    input: Message
    steps: list[Block]
    profile: str = ""
    more_facts: str = ""
    facts: list[Item] = []

    def data(self) -> str:
        blocks = [retrieval.quoted(self.snippets) if self.snippets else "", self.more_facts]
        return "\n\n".join(filter(None, blocks))

    def messages(self) -> list[Message]:
        # As the user's, since a system message would lend the snippets its authority.
        data = [{"role": "user", "content": text} for text in [self.data()] if text]
        # The profile comes before all that changes, so that a provider can cache it.
        opening = [*self.system, *[{"role": "user", "content": self.profile}] * bool(self.profile)]
        return windows.joined([opening, *self.earlier, data, [self.input], *self.steps])

    def text(self) -> str:
        sections = [
            "".join(map(said_in, self.system)),
            self.profile,
            self.data(),
            _lines(windows.joined([*self.earlier, [self.input], *self.steps])),
        ]
        return "\n\n".join(filter(None, sections))

    def memories(self) -> list[Item]:
        return [*[each.item for each in self.snippets if each.item], *self.facts]

    async def recorded(self, receipt: str | None, prompt: _T) -> _T:
        if receipt is None:
            return prompt
        query = said_in(self.input).strip()
        return await record_receipt(self.owner, receipt, query, self.memories(), prompt)


class PromptContext:
    """Retrieval is off until you pass `search_memory=True`, `retrievers`, or both.

    A prompt draws on one user: the handle's, or else the only one in its session. `all_users`
    lifts that rule, for an operator's prompts.

    `cleaner` takes the messages of one older turn and returns those to keep; None keeps all.
    """

    def __init__(
        self,
        mem: Memory,
        *,
        system: str | None = None,
        max_tokens: int = 4096,
        turns: int = 10,
        search_memory: bool = False,
        retrievers: Sequence[Retriever] = (),
        top: int | None = None,
        min_score: float | None = None,
        retriever_timeout: Duration = 10,
        cleaner: Callable[[list[Message]], list[Message]] | None = without_tool_noise,
        counter: Any = None,
        clip: bool = False,
        profile_tokens: int = 0,
        shared: Sequence[ScopedHandle] = (),
        all_users: bool = False,
    ) -> None:
        if not isinstance(system, str | None):
            raise InvalidInput(f"system must be a string, not {type(system).__name__}")
        if not isinstance(retrievers, list | tuple):
            raise InvalidInput(f"retrievers must be a list, not {type(retrievers).__name__}")
        if min_score is not None:
            arguments.check_score(min_score, "min_score")
        self._mem = calls.checked_memory(mem)
        self._system = system
        self._max_tokens = arguments.checked_size(max_tokens, "max_tokens")
        self._turns = arguments.checked_size(turns, "turns")
        self._search_memory = search_memory
        self._retrievers = [calls.checked_function(each, "a retriever") for each in retrievers]
        self._top = retrieval.MOST_RESULTS if top is None else arguments.checked_size(top, "top")
        self._min_score = min_score
        self._timeout = arguments.duration(retriever_timeout, "retriever_timeout").total_seconds()
        self._cleaner = list if cleaner is None else calls.checked_function(cleaner, "cleaner")
        self._count = counting_with(counter)
        self._clip = clip
        self._profile_tokens = arguments.checked_size(profile_tokens, "profile_tokens")
        if not isinstance(shared, list | tuple) or not all(
            isinstance(each, ScopedHandle) and backend_of(each).clock is backend_of(mem).clock
            for each in shared
        ):
            raise InvalidInput("shared must be a list of handles of the same open store")
        self._shared = shared
        self._all_users = one_user.checked_flag(all_users)

    async def profile(self, max_tokens: int = 1000) -> str:
        """The current facts as one block, or "". If not all fit, it says how many did not."""
        max_tokens = arguments.checked_size(max_tokens, "max_tokens")
        facts = await facts_for(self._mem, self._shared, max_tokens)
        return profile_of(facts, max_tokens, self._count)[0]

    async def messages(
        self,
        input: Message | str | None = None,
        *,
        session: Session | str | None = None,
        receipt: str | None = None,
    ) -> list[Message]:
        """A prompt for a chat API. With no `input`, it carries on the session's last turn.

        `receipt` is an id under which to record the memories that the prompt shows.
        """
        count = cache(self._count)  # A draft is measured several times, mostly unchanged.

        def size(message: Message) -> int:
            return tokens_in(message, count)

        draft = await self._draft(input, session, size, lambda d: sum(map(size, d.messages())))
        return await draft.recorded(receipt, draft.messages())

    async def text(
        self,
        input: Message | str | None = None,
        *,
        session: Session | str | None = None,
        receipt: str | None = None,
    ) -> str:
        """The same as one text, with the turns as a transcript."""
        draft = await self._text_draft(input, session)
        return await draft.recorded(receipt, draft.text())

    async def memories(
        self, input: Message | str | None = None, *, session: Session | str | None = None
    ) -> list[Item]:
        """The facts and the retrieved memories that `text` would show, such as to measure it."""
        return (await self._text_draft(input, session)).memories()

    async def _text_draft(
        self, input: Message | str | None, session: Session | str | None
    ) -> _Draft:
        def size(message: Message) -> int:
            return self._count(transcript_line(message) + "\n")

        count = cache(self._count)
        return await self._draft(input, session, size, lambda d: count(d.text()))

    async def _draft(
        self,
        input: Message | str | None,
        session: Session | str | None,
        size: Callable[[Message], int],
        total: Callable[[_Draft], int],
    ) -> _Draft:
        """`size` guides the cuts, and `total` has the last word: a text is not its parts' sum."""
        if session is not None and not isinstance(session, Session):
            session = Sessions(self._mem).session(session)
        given = None if input is None else checked_message(input)
        if given is not None and not is_from_user(given):
            raise InvalidInput(
                "the input must be the user's; add other messages to the session, "
                "and then build with no input"
            )
        # These reads share one timeout. The retrievers have their own.
        with call_begun_at(call_began()):
            session = session and await self._own_part(session)
            earlier, asked, steps = await self._history(given, session, size)
            # This check follows the read, so it also sees a user who has only just written.
            searched = await self._owner(session)
            facts = await self._facts(searched)
        system = [{"role": "system", "content": self._system}] if self._system else []
        draft = _Draft(searched, system, [], [], asked, steps[-1:])
        draft.profile, draft.facts = profile_of(facts, self._profile_tokens, self._count)
        if self._clip:
            draft.input, *step = clipped(
                [asked, *windows.joined(steps[-1:])],
                lambda cut: (
                    total(replace(draft, input=cut[0], steps=[cut[1:]])) <= self._max_tokens
                ),
            )
            steps[-1:] = draft.steps = [step] if step else []
        if (needed := total(draft)) > self._max_tokens:
            raise InvalidInput(
                f"the system text, the profile, the input and any newest tool result take "
                f"{needed:,} tokens, and max_tokens is {self._max_tokens:,}; "
                "raise it, or pass clip=True"
            )
        room, optional = self._max_tokens - needed, earlier + steps[:-1]
        # Snippets may take half of the room, or whatever more the history has no use for.
        assured = windows.joined(windows.newest_within(optional, room // 2, size))
        allowance = self._max_tokens - min(room // 2, sum(map(size, windows.joined(optional))))
        shown = [*assured, *windows.joined(steps), asked]
        if (query := said_in(asked).strip()) and self._top:
            found = await self._retrieve(searched, query, shown, draft.facts, allowance - needed)
            self._fill(draft, query, found, facts, lambda: allowance - total(draft))
        kept = len(windows.newest_within(optional, self._max_tokens - total(draft), size))
        for start in range(len(optional) - kept, len(optional) + 1):
            draft.earlier = windows.from_first_user(earlier[start:]) if start else earlier
            draft.steps = steps[max(0, start - len(earlier)) :]
            if total(draft) <= self._max_tokens:
                break
        return draft

    async def _own_part(self, session: Session) -> Session:
        """The messages of the handle's user alone, if the session has other users' too."""
        user = self._mem.user
        if self._all_users or user is None or session.user is not None:
            return session
        others = await one_user.users_of_session(session.memory) - {user}
        return part_of(session, user) if others else session

    async def _owner(self, session: Session | None) -> Memory:
        """The scope whose memories and facts the prompt may show."""
        mem = self._mem
        if self._all_users:
            return mem
        if session is not None and (users := await one_user.users_of_session(session.memory)):
            if len(users) > 1:
                raise one_user.shared_session_error(
                    session.memory,
                    "pass session=mem.scope(user=...).session(id), or for a chat that they are "
                    "all in, all_users=True",
                )
            return mem.scope(user=users.pop())
        if mem.user is None and (self._search_memory or self._profile_tokens):
            await one_user.check_no_users(mem)
        return mem

    async def _history(
        self, given: Message | None, session: Session | None, size: Callable[[Message], int]
    ) -> tuple[list[Block], Message, list[Block]]:
        """The cleaned turns before the input, the input, and what has followed it."""
        for limit in windows.growing_reads():
            recent = [] if session is None else await session.messages(limit)
            complete, recent = len(recent) < limit, retrieval.without_blocks(recent)
            if given is not None:
                repeated = recent and _says_the_same(recent[-1], given)
                recent = [*(recent[:-1] if repeated else recent), given]
            spoken = [index for index, message in enumerate(recent) if is_from_user(message)]
            if not spoken:
                if complete:
                    raise InvalidInput("there is no input; pass one, or a session that has one")
                continue
            turns = turns_of(recent[: spoken[-1]])
            last = turns[max(0, len(turns) - self._turns) :]
            cleaned = windows.joined([*map(self._clean, last[:-1]), *last[-1:]])
            # With the input after them, so that a call left unanswered counts as abandoned.
            earlier = windows.blocks_of([*cleaned, recent[spoken[-1]]])[:-1]
            full = len(windows.newest_within(earlier, self._max_tokens, size)) < len(earlier)
            if complete or full or len(turns) > self._turns:
                break
        # A prompt is for sending, so a call that still waits for its result has no place in it.
        steps = windows.blocks_of([*recent[spoken[-1] + 1 :], recent[spoken[-1]]])[:-1]
        return earlier, recent[spoken[-1]], steps

    def _clean(self, turn: list[Message]) -> list[Message]:
        kept = self._cleaner(turn)
        messages = list(kept) if isinstance(kept, Iterable) else None
        if messages is None or not all(isinstance(each, dict) for each in messages):
            raise InvalidInput(
                "the cleaner must be a sync function that returns a list of messages"
            )
        return messages

    async def _facts(self, mem: Memory) -> Facts:
        """For the profile, and for the room that a search of memory leaves."""
        tokens = self._max_tokens if self._search_memory and self._top else self._profile_tokens
        return await facts_for(mem, self._shared, tokens) if tokens else Facts([])

    async def _retrieve(
        self, mem: Memory, query: str, shown: list[Message], facts: list[Item], room: int
    ) -> list[Found]:
        given = self._min_score
        retrievers = [(r, retrieval.STRONG if given is None else given) for r in self._retrievers]
        if self._search_memory:
            least = retrieval.WEAK if given is None else given
            search = retrieval.memory_retriever(
                mem, self._shared, least, shown, facts, room, all_users=self._all_users
            )
            retrievers.append((search, least))
        limit = min(self._top, max(room, 0) // _TOKENS_PER_SNIPPET + 5)
        users = None if self._all_users else {each.user for each in (mem, *self._shared)}
        return await retrieval.retrieve(retrievers, query, limit, self._timeout, users)

    def _fill(
        self, draft: _Draft, query: str, found: list[Found], facts: Facts, left: Callable[[], int]
    ) -> None:
        """Give the draft its snippets, and then facts, for as long as it has tokens `left`."""
        # The analyser is loaded only by programs that retrieve.
        from logmem.agents import subjects

        def size(snippet: Found) -> int:
            return self._count(retrieval.line_of(snippet) + "\n")

        # A fact that was found and gets no room may have a later word, so it is not filled in.
        placed = [*draft.facts, *[each.item for each in found if each.item and each.item.key]]
        places = {(each.partition, each.offset, each.id) for each in placed}
        others = [f for f in facts.items if (f.partition, f.offset, f.id) not in places]
        facts = Facts(others if self._search_memory else [], facts.complete)
        room = left() - self._count(retrieval.quoted([]))
        taken = []
        if found:
            kept_back = self._count(profile_of(facts, int(_FOR_FACTS * room), self._count)[0])
            taken = subjects.chosen(found, query, size, room, kept_back, self._top)
        draft.snippets = subjects.in_reading_order(taken)
        while (spare := left()) < 0 and taken:
            while spare < 0 and taken:
                spare += max(size(taken.pop()), 1)
            draft.snippets = subjects.in_reading_order(taken)
        while facts.items:
            draft.more_facts, shown = profile_of(facts, spare, self._count)
            if not shown or (over := -left()) <= 0:
                draft.facts = [*draft.facts, *shown]
                break
            spare -= over


def _says_the_same(stored: Message, given: Message) -> bool:
    """Whether the caller has put the input in the session already."""
    contents = [common_form(message).get("content") for message in (stored, given)]
    return is_from_user(stored) and contents[0] == contents[1]


def _lines(messages: list[Message]) -> str:
    return "\n".join(filter(None, map(transcript_line, messages)))
