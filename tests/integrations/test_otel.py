import inspect

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import logmem
from logmem.integrations import otel


@pytest.fixture
def provider():
    yield TracerProvider()
    otel.uninstrument()


@pytest.fixture
def spans(provider):
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel.instrument(provider)
    return exporter.get_finished_spans


async def test_each_call_is_one_span_with_nothing_of_the_users_in_it(spans):
    async with logmem.open(namespace="SECRET") as mem:
        scope = mem.scope(user="SECRET", agent="SECRET", conversation="SECRET")
        await scope.remember("SECRET", id="SECRET", kind="SECRET", metadata={"SECRET": 1})
        await scope.recall("SECRET")
        await scope.forget("SECRET")
        with pytest.raises(logmem.Conflict, match="SECRET"):
            await scope.set_named("SECRET", "SECRET", if_version=7)
    _, recall, _, failed, _ = spans()
    assert [span.name for span in spans()] == [
        f"logmem.{name}" for name in ("remember", "recall", "forget", "set_named", "close")
    ]
    assert recall.attributes["db.response.returned_rows"] == 1
    assert (failed.attributes["error.type"], failed.status.is_ok) == ("Conflict", False)
    assert not any("SECRET" in span.to_json() for span in spans())


def test_a_blocking_call_is_a_child_of_its_callers_span(blocking, provider, spans):
    with provider.get_tracer("app").start_as_current_span("request"):
        blocking.remember("x")
    child, parent = spans()
    assert child.parent.span_id == parent.context.span_id


def test_switching_it_off_leaves_the_very_same_methods(provider):
    before = inspect.getmembers(logmem.Memory, inspect.isfunction)
    otel.instrument(provider)
    otel.instrument(provider)
    assert logmem.Memory.remember.__wrapped__ is dict(before)["remember"]
    otel.uninstrument()
    assert inspect.getmembers(logmem.Memory, inspect.isfunction) == before
