"""The one reader of chat messages, in the shapes of every major API and framework.

OpenAI's chat and Responses messages and Anthropic's are read as they are. Gemini's, Vercel's,
LangChain's and Pydantic AI's are first put in a common form, which is Anthropic's. Windows, token
counts, search, prompts and consolidation all start from that form.

What is stored stays as it was given. This view is only for reading: who spoke, what was said, and
which tools were called or answered. A stored message is any JSON, so no field's type is trusted.
"""

from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

_LANGCHAIN_ROLES = {
    "human": "user",
    "ai": "assistant",
    "AIMessageChunk": "assistant",
    **{role: role for role in ("system", "tool", "function")},
}


_ROLES = ("user", "human", "assistant", "model", "ai", "system", "developer", "tool", "function")
_GEMINI_FILES = ("inlineData", "inline_data", "fileData", "file_data")
_VERCEL_TOOL_PARTS = ("tool-call", "tool-result")


def is_chat(content: Any) -> bool:
    """Whether a memory's content is a chat message, whatever its kind."""
    if not isinstance(content, dict):
        return False
    if "role" in content:
        return content["role"] in _ROLES and ("content" in content or _has_parts(content))
    is_langchain = str(content.get("type")) in _LANGCHAIN_ROLES
    return is_pydantic_ai(content) or (is_langchain and "content" in langchain_body(content))


def common_form(message: Message) -> Message:
    """The message with a `role`, and its parts under `content`. A Responses item has no role."""
    if "role" in message:
        if _has_parts(message):
            role = "assistant" if message["role"] == "model" else message["role"] or "user"
            parts = [seen for part in message["parts"] for seen in read_part(part)]
            named = {"name": message["name"]} if "name" in message else {}
            return {"role": role, **named, "content": parts}
        content = message.get("content")
        if any(part.get("type") in _VERCEL_TOOL_PARTS for part in objects_in(content)):
            return message | {"content": [_vercel_tool(part) for part in message["content"]]}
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


def read_part(part: Any) -> list[Message]:
    """One of the `parts` of Gemini's `Content` or of Vercel's `UIMessage`, in the common form."""
    if not isinstance(part, dict):
        return [{"type": "text", "text": part}] if isinstance(part, str) else []
    return _vercel(part) if isinstance(part.get("type"), str) else _gemini(part)


def langchain_body(message: Message) -> Message:
    """`messages_to_dict` puts the fields under "data"."""
    data = message.get("data")
    return data if isinstance(data, dict) and "content" not in message else message


def is_pydantic_ai(message: Message) -> bool:
    return message.get("kind") in ("request", "response") and isinstance(message.get("parts"), list)


def objects_in(value: Any) -> list[Message]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("parts"), list) and "content" not in message


def _gemini(part: Message) -> list[Message]:
    """Its REST API spells fields in camel case, and its Python SDK with underscores."""
    for call in objects_in([part.get("functionCall"), part.get("function_call")]):
        # Ids are optional, so a response finds its call by the function's name.
        name = call.get("name")
        return [{"type": "tool_use", "id": name, "name": name, "input": call.get("args")}]
    for result in objects_in([part.get("functionResponse"), part.get("function_response")]):
        name, content = result.get("name"), result.get("response")
        return [{"type": "tool_result", "tool_use_id": name, "content": content}]
    if any(map(part.get, _GEMINI_FILES)):
        return [{"type": "file"}]
    if isinstance(text := part.get("text"), str) and not part.get("thought"):
        return [{"type": "text", "text": text}]
    # Thoughts, and the code and tools that Gemini runs itself.
    read = [value for name, value in part.items() if value and not name.startswith("thought")]
    return [{"type": "thinking", "content": read}]


def _vercel(part: Message) -> list[Message]:
    kind = part["type"]
    if kind in ("text", "file"):
        return [{"type": "text", "text": part.get("text")} if kind == "text" else {"type": kind}]
    if kind == "reasoning":
        return [{"type": "thinking", "content": part.get("text")}]
    if not (kind == "dynamic-tool" or kind.startswith("tool-")):
        return []  # Steps, sources and data are for the user interface, and reach no model.
    # One part holds both the call and its result, so no other message answers it.
    name = part.get("toolName", kind.removeprefix("tool-"))
    return [
        {"type": "server_tool_use", "name": name, "input": part.get("input")},
        {"type": "server_tool_result", "content": part.get("output", part.get("errorText"))},
    ]


def _vercel_tool(part: Any) -> Any:
    """A part of Vercel's `ModelMessage`. Only its tool traffic differs from Anthropic's."""
    if not isinstance(part, dict) or part.get("type") not in _VERCEL_TOOL_PARTS:
        return part
    call_id, output = part.get("toolCallId"), part.get("output")
    if part["type"] == "tool-call":
        given = part.get("input")
        return {"type": "tool_use", "id": call_id, "name": part.get("toolName"), "input": given}
    content = output.get("value") if isinstance(output, dict) else output
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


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
