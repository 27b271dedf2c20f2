import pytest

from logmem.agents import PromptContext, count_tokens

PICTURE = "iVBORw0KGgo" * 80_000


def gemini(call, response):
    return [
        {"role": "user", "parts": [{"text": "Weather in Porto?"}]},
        {
            "role": "model",
            "parts": [{call: {"name": "look", "args": {}}, "thoughtSignature": PICTURE}],
        },
        {
            "role": "user",
            "parts": [{response: {"name": "look", "response": {"sky": "sunny " * 300}}}],
        },
        {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "It is sunny"}]},
    ]


def between(*steps):
    asked = {"role": "user", "content": "Weather in Porto?"}
    return [asked, *steps, {"role": "assistant", "content": "It is sunny"}]


LONG = "sunny " * 300
VERCEL_CALL = {"toolCallId": "1", "toolName": "look"}
TURNS = {
    "gemini": gemini("functionCall", "functionResponse"),
    "gemini's python": gemini("function_call", "function_response"),
    "vercel": between(
        {"role": "assistant", "content": [{"type": "tool-call", **VERCEL_CALL, "input": {}}]},
        {
            "role": "tool",
            "content": [
                {"type": "tool-result", **VERCEL_CALL, "output": {"type": "text", "value": LONG}}
            ],
        },
    ),
    "tool search": between(
        {"type": "tool_search_call", "call_id": "1", "arguments": LONG},
        {"type": "tool_search_output", "call_id": "1", "tools": []},
    ),
    "hosted tool search": between(
        {"type": "tool_search_call", "id": "a", "call_id": None, "arguments": LONG},
        {"type": "tool_search_output", "id": "b", "call_id": None, "tools": []},
    ),
    "approval": between(
        {"type": "mcp_approval_request", "id": "1", "arguments": LONG},
        {"type": "mcp_approval_response", "approval_request_id": "1", "approve": True},
    ),
}


@pytest.mark.parametrize("turn", TURNS.values(), ids=TURNS)
async def test_no_window_parts_a_call_from_its_result(embedded, turn):
    session = embedded.session("c")
    await session.add_messages(turn)
    assert await session.window(10_000) == turn
    for budget in range(10, 700, 15):
        window = await session.window(budget)
        assert (turn[1] in window) == (turn[2] in window), budget


@pytest.mark.parametrize("name", ["gemini", "vercel"])
async def test_a_long_result_is_clipped_in_its_own_shape(embedded, name):
    session = embedded.session("c")
    await session.add_messages(TURNS[name][:3])
    window = await session.window(150, clip=True)
    assert window[:2] == TURNS[name][:2] and count_tokens(window) <= 150


@pytest.mark.parametrize(
    "message",
    [
        {"type": "image_generation_call", "id": "1", "result": PICTURE},
        {"type": "reasoning", "summary": [], "encrypted_content": PICTURE},
        {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": PICTURE}}]},
        {"role": "user", "parts": [{"type": "file", "url": f"data:image/png;base64,{PICTURE}"}]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": PICTURE}]},
        {"role": "assistant", "content": [{"type": "thinking", "signature": PICTURE}]},
    ],
    ids=range(6),
)
def test_pictures_and_encrypted_fields_are_not_counted_as_text(message):
    assert count_tokens(message) < 1100


async def test_turns_with_parts_are_shown_in_a_text_prompt(embedded):
    session = embedded.scope(user="ana").session("c")
    tool = {"type": "tool-look", "state": "output-available", "input": {}, "output": "rain"}
    reply = [{"type": "step-start"}, tool, {"type": "text", "text": "Take a coat"}]
    await session.add_messages([*TURNS["gemini"], {"id": "m", "role": "assistant", "parts": reply}])
    text = await PromptContext(embedded).text("Thanks", session=session)
    for line in ("user: Weather in Porto?", "assistant: It is sunny", "assistant: Take a coat"):
        assert line in text
    assert "Hm" not in text
