"""LangChain's and Pydantic AI's messages, seen as the OpenAI and Anthropic shapes are.

What is stored stays as it was given. This view is only for reading: who spoke, what was said, and
which tools were called or answered.
"""

from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

_LANGCHAIN_ROLES = {
    "human": "user",
    "ai": "assistant",
    "AIMessageChunk": "assistant",
    **{role: role for role in ("system", "tool", "function")},
}


def common_form(message: Message) -> Message:
    if "role" in message:
        return message
    if role := _LANGCHAIN_ROLES.get(str(message.get("type"))):
        body = langchain_body(message)
        calls = [*objects_in(body.get("tool_calls")), *objects_in(body.get("invalid_tool_calls"))]
        read: Message = {
            name: body[name] for name in ("content", "name", "tool_call_id") if name in body
        }
        return {"role": role, **read, "tool_calls": calls}
    if is_pydantic_ai(message):
        parts = [seen for part in objects_in(message["parts"]) for seen in _pydantic_ai(part)]
        # A request that only instructs the model, or has it try again, is not the user speaking.
        asks = any(part.get("type") != "instructions" for part in parts)
        role = "assistant" if message["kind"] == "response" else "user" if asks else "system"
        return {"role": role, "content": parts}
    return message


def langchain_body(message: Message) -> Message:
    """`messages_to_dict` puts the fields under "data"."""
    data = message.get("data")
    return data if isinstance(data, dict) and "content" not in message else message


def is_pydantic_ai(message: Message) -> bool:
    return message.get("kind") in ("request", "response") and isinstance(message.get("parts"), list)


def objects_in(value: Any) -> list[Message]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _pydantic_ai(part: Message) -> list[Message]:
    kind, content, call_id = part.get("part_kind"), part.get("content"), part.get("tool_call_id")
    if kind == "tool-call":
        name, given = part.get("tool_name"), part.get("args")
        return [{"type": "tool_use", "id": call_id, "name": name, "input": given}]
    if kind == "tool-return" or (kind == "retry-prompt" and part.get("tool_name")):
        return [{"type": "tool_result", "tool_use_id": call_id, "content": content}]
    if kind in ("user-prompt", "text", "file"):
        pieces = content if isinstance(content, list) else [content]
        return [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "file"} for p in pieces
        ]
    other = "instructions" if kind in ("system-prompt", "retry-prompt") else "thinking"
    return [{"type": other, "content": content}]
