"""No call crosses a scope or a namespace, whatever the names."""

import asyncio
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import logmem
from logmem.transfer import export_to

LONG = "a" * 1000
AWKWARD = [
    *("a", "A", "aa", "a/b", "a:b", "a%", "a_", "a-", "a.b", "a ", "a\x00", "\x00", "\x01a", "*"),
    *("1:a", "None", "é", "e\u0301", "a" * 28, "a" * 29, LONG, LONG + "b", LONG + "c"),
]
FIELDS = ("user", "agent", "conversation")


@st.composite
def tenancies(draw):
    """A few names, used in every role, so that they meet in each way that they could."""
    names = st.sampled_from(draw(st.lists(st.sampled_from(AWKWARD), min_size=2, max_size=3)))
    scope = st.dictionaries(st.sampled_from(FIELDS), names)
    tenants = st.lists(st.tuples(names, scope), min_size=3, max_size=7, unique_by=repr_of)
    return draw(tenants), draw(names)


def repr_of(tenant):
    return tenant[0], *map(tenant[1].get, FIELDS)


def covers(tenant, other):
    return tenant[0] == other[0] and tenant[1].items() <= other[1].items()


async def check_reads(scope, me, visible, tenants, shared):
    def numbers(contents):
        return sorted(int(content.split()[1]) for content in contents)

    assert numbers(item.content for item in await scope.recall(limit=None)) == visible
    assert numbers(item.content for item in await scope.recall("secret", limit=None)) == visible
    assert numbers(i.content for i in await scope.recall(vector=[1, 0], limit=None)) == visible
    assert await scope.count() == await scope.count(kind=shared) == len(visible)
    for number in range(len(tenants)):
        assert (await scope.get(f"id{number}") is not None) == (number in visible)
    assert [entry.value for entry in await scope.list_named()] == [f"secret {me}"]
    assert [change.value for change in await scope.history(shared)] == [f"secret {me}"]
    changes = scope.watch("start", follow=False)
    carried = [change.data.get("content") or change.data["value"] async for change in changes]
    assert numbers(carried) == sorted(visible * 2)
    await export_to(scope, exported := io.StringIO())
    rows = map(json.loads, exported.getvalue().splitlines())
    assert numbers(row.get("content") or row["value"] for row in rows) == sorted(visible * 2)


async def check_isolation(path, tenants, shared):
    handles = {namespace: await logmem.open(path, namespace=namespace) for namespace, _ in tenants}
    try:
        scopes = [handles[namespace].scope(**names) for namespace, names in tenants]
        items = []
        for number, scope in enumerate(scopes):
            await scope.remember(f"secret {number}", id=f"id{number}", kind=shared, vector=[1, 0])
            await scope.set_named(shared, f"secret {number}")
            items.append(await scope.get(f"id{number}"))
        for me, scope in enumerate(scopes):
            visible = [n for n, other in enumerate(tenants) if covers(tenants[me], other)]
            await check_reads(scope, me, visible, tenants, shared)
            for item in (item for n, item in enumerate(items) if n not in visible):
                for handle in (item, item.id):
                    assert not await scope.get(handle)
                    assert not await scope.forget(handle)
                    with pytest.raises(logmem.NotFound):
                        await scope.improve(handle)
        await scopes[0].forget_all(everything=True)
        for scope, tenant, item in zip(scopes, tenants, items, strict=True):
            spared = not covers(tenants[0], tenant)
            assert await scope.get(item) == (item if spared else None)
            assert await scope.fetch_named(shared) == (item.content if spared else None)
    finally:
        for handle in handles.values():
            await handle.close()


def test_no_call_crosses_a_scope_or_a_namespace(tmp_path_factory, sized):
    @settings(max_examples=sized(40, 1000))
    @given(tenancies())
    def check(tenancy):
        asyncio.run(check_isolation(tmp_path_factory.mktemp("store"), *tenancy))

    check()
