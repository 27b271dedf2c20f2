from hypothesis import given, settings
from hypothesis import strategies as st

from logmem.shards.placement import Member, placed


def after(placement, url, copies, **changes):
    """A member that has caught up with what it was given."""
    own = frozenset(n for n, urls in enumerate(placement.holders) if url in urls)
    return Member(url, copies, own, own, own, **changes)


def slots(placement):
    return {(shard, url) for shard, urls in enumerate(placement.holders) for url in urls}


@settings(max_examples=150)
@given(st.integers(1, 40), st.integers(1, 3), st.lists(st.integers(0, 6), min_size=1, max_size=8))
def test_a_placement_is_even_and_moves_little(shards, copies, comings_and_goings):
    urls, placement = {"first"}, placed([Member("first", copies)], shards)
    for url in map(str, comings_and_goings):
        members = [after(placement, each, copies) for each in urls - {url}]
        members += [] if url in urls else [Member(url, copies)]
        before, placement, urls = placement, placed(members, shards), urls ^ {url}
        assert all(len({*each}) == min(copies, len(urls)) for each in placement.holders)
        loads = [sum(each in holders for holders in placement.holders) for each in urls]
        assert max(loads) - min(loads) <= 1
        if url in urls:  # Only the newcomer gains.
            assert {taker for _, taker in slots(placement) - slots(before)} <= {url}
        elif copies == 1:  # Nobody who stays loses.
            assert {giver for _, giver in slots(before) - slots(placement)} <= {url}
        again = placed([after(placement, each, copies) for each in urls], shards)
        assert again.holders == placement.holders == [*map(sorted, again.answering)]


def test_a_newcomer_answers_only_once_it_has_caught_up():
    old = after(placed([Member("old")], 4), "old", 1)
    joined = placed([old, Member("new")], 4)
    one, other = (n for n, urls in enumerate(joined.holders) if urls == ["new"])
    assert joined.answering == [["old"]] * 4
    halfway = Member("new", 1, frozenset([one, other]), frozenset([one]))
    old = Member("old", 1, old.assigned - {one, other}, old.warm, old.stored)
    answering = placed([old, halfway], 4).answering
    assert (answering[one], answering[other]) == (["new"], ["old"])


def test_one_that_leaves_answers_until_it_is_replaced():
    both = placed([Member("a"), Member("b")], 4)
    leaving = placed([after(both, "a", 1, is_leaving=True), after(both, "b", 1)], 4)
    assert (leaving.holders, leaving.answering) == ([["b"]] * 4, both.holders)


def test_one_that_returns_gets_back_what_it_has_stored():
    three = placed([Member(url, 2) for url in "abc"], 12)
    two = placed([after(three, url, 2) for url in "ab"], 12)
    back = Member("c", 2, stored=after(three, "c", 2).stored)
    again = placed([after(two, "a", 2), after(two, "b", 2), back], 12)
    assert after(again, "c", 2).assigned == back.stored
