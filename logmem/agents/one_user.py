"""Checks that keep what a model reads to one user's data.

A handle that names no user reads the memories of every user below it. That suits an operator's
`recall`, but text that reaches a model is repeated to whoever is talking to it. So prompts and
adapters make one of these checks whenever their handle names no user.
"""

from logmem.api.handle import Handle
from logmem.api.memory import Memory
from logmem.api.sessions.listing import KINDS, newest_of_each
from logmem.engine.options import Consistency
from logmem_projections.errors import InvalidInput, ScopeError


def checked_flag(all_users: bool) -> bool:
    """Only a bool will do, so that the text "false" from a setting cannot turn the checks off."""
    if not isinstance(all_users, bool):
        raise InvalidInput(f"all_users must be True or False, not {all_users!r:.60}")
    return all_users


async def users_of_session(
    chat: Handle, kinds: tuple[str, ...] = KINDS, consistency: Consistency | None = None
) -> set[str]:
    """The users who have written to a conversation, or at least two of them if there are more."""
    if chat.user is not None:
        return {chat.user}
    # One of the three may stand for the messages that belong to no user.
    newest = await newest_of_each(chat, 3, kinds, consistency)
    return {item.user for item in newest if item.user is not None}


def shared_session_error(chat: Handle, remedy: str) -> ScopeError:
    return ScopeError(
        f"more than one user has messages in the session {chat.conversation!r:.80}, and each "
        f"would see the others'; {remedy}"
    )


def no_owner_error() -> ScopeError:
    return ScopeError(
        "this scope holds users' data, and neither the handle nor the session says whose "
        "prompt this is; pass session=mem.scope(user=...).session(id), or build the context "
        "on mem.scope(user=...). For an operator's prompt across users, pass all_users=True"
    )


async def check_no_users(mem: Memory) -> None:
    """For a prompt that could be anyone's, and so may draw on no user's memories."""
    if await mem.list_scopes("user", limit=1):
        raise no_owner_error()


async def check_one_user(mem: Memory, remedy: str) -> None:
    if mem.user is None and len(await mem.list_scopes("user", limit=2)) > 1:
        raise ScopeError(f"this scope names no user, and holds several users' data; {remedy}")
