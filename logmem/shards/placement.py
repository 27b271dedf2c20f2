"""Which servers hold which shards. The group's assigner works this out from its members' notes.

Any server may fold any shard, so a placement that is out of date costs a retry, and nothing more.
"""

from collections.abc import Sequence
from hashlib import sha256

from msgspec import Struct


class Member(Struct, frozen=True):
    """A server of the group.

    Its `warm` shards have caught up, and its `stored` ones have a folder.
    """

    url: str
    copies: int = 1
    assigned: frozenset[int] = frozenset()
    warm: frozenset[int] = frozenset()
    stored: frozenset[int] = frozenset()
    is_leaving: bool = False


class Placement(Struct):
    """For each shard, who is to hold it, and who answers for it meanwhile, in order of choice."""

    staying: list[str]
    holders: list[list[str]]
    answering: list[list[str]]


def placed(members: Sequence[Member], shards: int) -> Placement:
    """Spread the shards evenly, to within one, and move no shard that need not move."""
    by_url = {member.url: member for member in sorted(members, key=lambda member: member.url)}
    staying = [url for url, member in by_url.items() if not member.is_leaving]
    hosts = {url: by_url[url] for url in staying} or by_url
    copies = min(max(member.copies for member in hosts.values()), len(hosts))
    held = _filled(hosts, shards, copies)
    _even_out(held, hosts)
    holders = [[url for url in hosts if shard in held[url]] for shard in range(shards)]
    answering = [_answering(shard, urls, by_url) for shard, urls in enumerate(holders)]
    return Placement(staying, holders, answering)


def _cost(member: Member, shard: int) -> int:
    """How much work it is for that server to take the shard on."""
    return (
        (shard not in member.warm) + (shard not in member.stored) + (shard not in member.assigned)
    )


def _filled(hosts: dict[str, Member], shards: int, copies: int) -> dict[str, set[int]]:
    held: dict[str, set[int]] = {url: set() for url in hosts}
    lacking = []
    for shard in range(shards):
        claims = [url for url, member in hosts.items() if shard in member.assigned]
        claims.sort(key=lambda url: (_cost(hosts[url], shard), len(held[url])))
        for url in claims[:copies]:
            held[url].add(shard)
        lacking += [shard] * (copies - len(claims))
    for shard in lacking:
        free = (url for url in hosts if shard not in held[url])
        held[min(free, key=lambda url: (_cost(hosts[url], shard), len(held[url])))].add(shard)
    return held


def _even_out(held: dict[str, set[int]], hosts: dict[str, Member]) -> None:
    def cost_of(move: tuple[str, str, int]) -> tuple[int, int]:
        giver, taker, shard = move
        return _cost(hosts[taker], shard) - _cost(hosts[giver], shard), _rank(shard, taker)

    while True:
        most, least = max(map(len, held.values())), min(map(len, held.values()))
        if most - least <= 1:
            return
        giver = min(
            (url for url in held if len(held[url]) == most),
            key=lambda url: len(held[url] & hosts[url].assigned),
        )
        takers = (url for url in held if len(held[url]) == least)
        moves = ((giver, taker, shard) for taker in takers for shard in held[giver] - held[taker])
        _, taker, shard = min(moves, key=cost_of)
        held[giver].remove(shard)
        held[taker].add(shard)


def _answering(shard: int, holders: list[str], members: dict[str, Member]) -> list[str]:
    """A shard's former servers go on answering until every new one has caught up."""
    warm = [url for url, member in members.items() if shard in member.warm]
    urls = holders if set(holders) <= set(warm) else warm or holders
    return sorted(urls, key=lambda url: (url not in holders, _rank(shard, url)))


def _rank(shard: int, url: str) -> int:
    """A tie-breaker that every server computes alike, and that differs for each shard."""
    return int.from_bytes(sha256(f"{shard} {url}".encode()).digest()[:8])
