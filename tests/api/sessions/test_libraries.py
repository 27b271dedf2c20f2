"""Each library's own objects go in, and what a window gives is still that library's."""

import uuid

import pydantic_ai.messages as ai
import pytest
from anthropic import types as claude
from langchain_core import messages as chain
from openai.types import chat, responses
from pydantic import TypeAdapter

from logmem.agents import PromptContext, count_tokens
from tests.agents.shapes import user


def openai_chat(result):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return [
        user("Weather?"),
        chat.ChatCompletionMessage(role="assistant", content=None, tool_calls=[call]),
        {"role": "tool", "tool_call_id": "c", "content": result},
        chat.ChatCompletionMessage(role="assistant", content="Sunny"),
    ]


def openai_responses(result):
    text = responses.ResponseOutputText(type="output_text", text="Sunny", annotations=[])
    return [
        user("Weather?"),
        responses.ResponseFunctionToolCall(
            type="function_call", call_id="c", name="look", arguments="{}"
        ),
        {"type": "function_call_output", "call_id": "c", "output": result},
        responses.ResponseOutputMessage(
            id=uuid.uuid4().hex,
            type="message",
            role="assistant",
            status="completed",
            content=[text],
        ),
    ]


def anthropic(result):
    call = claude.ToolUseBlock(type="tool_use", id="c", name="look", input={})
    return [
        user("Weather?"),
        {"role": "assistant", "content": [call]},
        user([{"type": "tool_result", "tool_use_id": "c", "content": result}]),
        {"role": "assistant", "content": [claude.TextBlock(type="text", text="Sunny")]},
    ]


def langchain(result):
    return [
        chain.HumanMessage("Weather?"),
        chain.AIMessage("", tool_calls=[{"id": "c", "name": "look", "args": {}}]),
        chain.ToolMessage(result, tool_call_id="c"),
        chain.AIMessage("Sunny", response_metadata={"unread": "word " * 900}),
    ]


def pydantic_ai(result):
    return [
        ai.ModelRequest([ai.SystemPromptPart("Be brief"), ai.UserPromptPart("Weather?")]),
        ai.ModelResponse([ai.ThinkingPart("hm"), ai.ToolCallPart("look", {}, "c")]),
        ai.ModelRequest([ai.ToolReturnPart("look", {"sky": result}, "c")]),
        ai.ModelResponse([ai.TextPart("Sunny")]),
    ]


def responses_input(items):
    """A cleaned reply has no id, which the SDK's types ask for."""
    return TypeAdapter(responses.ResponseInputParam).validate_python(
        [{"id": "x"} | i for i in items]
    )


# How to make one turn, and how the library reads stored messages back.
LIBRARIES = {
    "openai chat": (
        openai_chat,
        TypeAdapter(list[chat.ChatCompletionMessageParam]).validate_python,
    ),
    "openai responses": (
        openai_responses,
        responses_input,
    ),
    "anthropic": (anthropic, TypeAdapter(list[claude.MessageParam]).validate_python),
    "langchain": (langchain, TypeAdapter(list[chain.AnyMessage]).validate_python),
    "langchain dumped": (
        lambda r: [m.model_dump() for m in langchain(r)],
        chain.convert_to_messages,
    ),
    "langchain to dict": (lambda r: chain.messages_to_dict(langchain(r)), chain.messages_from_dict),
    "pydantic ai": (pydantic_ai, ai.ModelMessagesTypeAdapter.validate_python),
}
each_library = pytest.mark.parametrize(("turn", "read"), LIBRARIES.values(), ids=LIBRARIES)


@each_library
async def test_a_call_stays_with_its_result_at_every_budget(embedded, turn, read):
    session = embedded.session("c")
    await session.add_messages(turn("clear"))
    question, _, _, answer = whole = await session.messages()
    assert len(read(whole)) == 4 and count_tokens(turn("clear")) == count_tokens(whole) < 80
    windows = [await session.window(budget) for budget in range(1, 80)]
    assert windows[-1] == whole
    assert all(each in ([answer], [question, answer], whole) for each in windows)

    await session.replace([*turn("clear")[:2], *turn("clear")[:1]])
    assert len(await session.window()) == 2


@each_library
async def test_prompts_clean_and_clip_them_and_keep_their_shape(embedded, turn, read):
    session = embedded.session("c")
    for messages in (turn("clear"), turn("clear"), turn("word " * 5000)[:3]):
        await session.add_messages(messages)
    text = await PromptContext(embedded, max_tokens=10_000).text(session=session)
    assert text.startswith(
        "user: Weather?\nassistant: Sunny\nuser: Weather?\nassistant: [calls look"
    )
    assert (
        len(read(await PromptContext(embedded, max_tokens=10_000).messages(session=session))) == 9
    )
    cut = await session.window(300, clip=True)
    assert len(read(cut)) == 3 and count_tokens(cut) <= 300 and "left out" in str(cut[2])


async def test_langchains_and_pydantic_ais_objects_come_back_equal(embedded):
    for name in ("langchain", "pydantic ai"):
        turn, read = LIBRARIES[name]
        await embedded.session(name).add_messages(given := turn("clear"))
        assert read(await embedded.session(name).messages()) == given


async def test_an_input_object_is_a_repeat_only_if_it_says_the_same(embedded):
    first, other = (ai.ModelRequest([ai.UserPromptPart(text)]) for text in ("one", "two"))
    await embedded.session("c").add_message(first)
    assert await PromptContext(embedded).text(first, session="c") == "user: one"
    assert await PromptContext(embedded).text(other, session="c") == "user: one\nuser: two"
