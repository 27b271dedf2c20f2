"""A namespace's retention policy."""

from typing import Any

import msgspec
from msgspec import Struct

import logmem
from logmem.client.errors import Forbidden
from logmem.server.exchange import Exchange
from logmem.server.routing import route
from logmem.server.shapes import Given, Seconds
from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import Name
from logmem_projections.query import store_wide


class Policy(Given):
    """Each age is in seconds. A field that is left out ends nothing."""

    kinds: dict[Name, Seconds] = msgspec.field(default_factory=dict)
    idle_sessions: Seconds | None = None
    checkpoints: Seconds | None = None
    receipts: Seconds | None = None


class NewPolicy(Policy):
    """One that ends data at once needs `confirm`. With `dry_run`, nothing changes."""

    confirm: bool = False
    dry_run: bool = False


class PolicyEnds(Struct):
    """How many of each the policy ends now."""

    ends: logmem.Overdue


@route("GET", "/v1/retention", "admin")
async def get_retention(exchange: Exchange) -> Policy:
    """The namespace's retention policy."""
    return Policy(**store_wide.in_seconds(await _namespace(exchange).retention()))


@route("PUT", "/v1/retention", "admin")
async def set_retention(exchange: Exchange, body: NewPolicy) -> PolicyEnds:
    """Replace the namespace's retention policy."""
    policy = store_wide.from_seconds(msgspec.structs.asdict(body))

    async def confirmed() -> Any:
        mem = _namespace(exchange)
        if not body.confirm and (ends := await mem.set_retention(policy, dry_run=True)):
            raise InvalidInput(
                f"this policy would end data at once ({ends.to_dict()}), and was not set; "
                'send it with "confirm": true'
            )
        return await mem.set_retention(policy)

    if body.dry_run:
        return PolicyEnds(await _namespace(exchange).set_retention(policy, dry_run=True))
    return PolicyEnds(await exchange.once(confirmed, store_wide.OWN))


def _namespace(exchange: Exchange) -> logmem.Memory:
    if not exchange.caller.grant.scope.is_whole_namespace():
        raise Forbidden("a policy covers a whole namespace; use an --admin token with no user")
    return logmem.Memory(exchange.store, exchange.scope)
