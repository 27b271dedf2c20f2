"""What a chat message says and which tools it calls, read from the form in `format/messages.py`.

Stored messages are any JSON objects, so nothing here may trust a field's type.
"""

import json
from typing import Any

from logmem_projections.errors import InvalidInput
from logmem_projections.format.conversion import is_model
from logmem_projections.format.messages import Message as Message
from logmem_projections.format.messages import (
    common_form,
    is_pydantic_ai,
    langchain_body,
    objects_in,
    read_part,
)
from logmem_projections.format.values import as_json
from logmem_projections.rows.types import Item
from logmem_projections.search.text import text_of

MESSAGE_KIND = "message"

_TOOL_FIELDS = ("tool_calls", "function_call", "invalid_tool_calls", "tool_call_chunks")
# Endings, since Anthropic's own tools have parts such as `web_search_tool_result`.
_NOISY_PARTS = (
    *("tool_use", "tool_result", "tool_call", "function_call", "tool-call", "tool-result"),
    *("thinking", "reasoning"),
)
_SPOKEN_PARTS = ("user-prompt", "system-prompt", "text", "file")


def checked_message(message: Any, role: str = "user") -> Message:
    """A text, a dict, or a library's message object, as a dict of plain JSON."""
    if isinstance(message, str):
        message = {"role": role, "content": message}
    if hasattr(message, "model_dump") and hasattr(message, "to_dict"):
        # OpenAI's and Anthropic's. Their APIs refuse some of the nulls that a full dump has.
        message = message.to_dict(mode="json")
    if isinstance(message, dict) or is_model(message):
        message = as_json(message, "message")
    if not isinstance(message, dict):
        raise InvalidInput(f"a message must be a dict or a string, not {type(message).__name__}")
    label = message.get("role", message.get("type"))
    if not (label and isinstance(label, str)) and not is_pydantic_ai(message):
        raise InvalidInput(
            'a message needs a "role", as in {"role": "user", "content": "hi"}, '
            'or a "type" if it is LangChain\'s or an OpenAI Responses item'
        )
    return message


def message_of(item: Item) -> Message:
    """`remember` and `import` can give the kind to what is not a dict."""
    content = item.content
    return content if isinstance(content, dict) else {"role": "user", "content": text_of(content)}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def calls_in(message: Message) -> list[str]:
    """The ids of the tool calls that it makes."""
    message = common_form(message)
    if is_call_item(message):
        return [str(message.get("call_id", message.get("id")))]
    calls = objects_in(message.get("tool_calls")) or _parts(message, "tool_use")
    ids = [str(call.get("id")) for call in calls]
    return ids or [str(call.get("name")) for call in objects_in([message.get("function_call")])]


def results_in(message: Message) -> list[str]:
    """The ids of the tool calls that it answers."""
    message = common_form(message)
    if _type(message).endswith("_output"):
        # A tool search that OpenAI runs itself has a null call id, in its call and its output.
        return [str(message.get("call_id", message.get("id")))]
    if _type(message) == "mcp_approval_response":
        return [str(message.get("approval_request_id"))]
    if results := _parts(message, "tool_result"):
        return [str(part.get("tool_use_id")) for part in results]
    if message.get("role") == "tool":
        return [str(message.get("tool_call_id"))]
    return [str(message.get("name"))] if message.get("role") == "function" else []


def is_call_item(message: Message) -> bool:
    """A Responses call. Several in a row are one step, where the other shapes use one message."""
    kind = _type(message)
    return kind in ("program", "mcp_approval_request") or (
        kind.endswith("_call") and "call_id" in message
    )


def is_reasoning(message: Message) -> bool:
    return _type(message) == "reasoning"


def role_of(message: Message) -> Any:
    return common_form(message).get("role")


def is_from_user(message: Message) -> bool:
    """Anthropic sends tool results as the user, and those do not count."""
    return role_of(message) in ("user", "human") and not results_in(message)


def said_in(message: Message) -> str:
    """Its text, without tool traffic or media."""
    message = common_form(message)
    return "" if message.get("role") in ("tool", "function") else _text(message.get("content"))


def tool_traffic_in(message: Message) -> tuple[list[str], list[str]]:
    """The tool calls that it makes, each as its name and arguments, and the results that it has."""
    message = common_form(message)
    calls = [call.get("function", call) for call in objects_in(message.get("tool_calls"))]
    calls += [message] if is_call_item(message) else [message.get("function_call")]
    spelt = []
    for call in objects_in(calls) or _parts(message, "tool_use", "server_tool_use"):
        given = call.get("arguments", call.get("input", call.get("args", "")))
        spelt.append(f"{call.get('name', 'a tool')} {as_text(given)}")
    results = [message.get("content")] if message.get("role") in ("tool", "function") else []
    results += [message.get("output")]
    results += [p.get("content") for p in _parts(message, "tool_result", "server_tool_result")]
    return spelt, [text for each in results if (text := _text(each))]


def transcript_line(message: Message) -> str:
    """Later lines are indented, so that no text can pass for another speaker's."""
    calls, results = tool_traffic_in(message)
    texts = [said_in(message), *results, *(f"[calls {call}]" for call in calls)]
    speaker = "tool" if results_in(message) else role_of(message) or "assistant"
    body = "\n".join(filter(None, texts))
    return "\n  ".join(f"{speaker}: {body}".splitlines()) if body else ""


def turns_of(messages: list[Message]) -> list[list[Message]]:
    """A turn begins where `turn_id` changes or, lacking those, where the user speaks."""
    turns: list[list[Message]] = []
    current = None
    for message in messages:
        turn_id = message.get("turn_id")
        labelled = turn_id is not None and current is not None
        if not turns or (turn_id != current if labelled else is_from_user(message)):
            turns.append([])
            current = None
        turns[-1].append(message)
        current = current if turn_id is None else turn_id
    return turns


def without_tool_noise(turn: list[Message]) -> list[Message]:
    """What people and the model said, without calls, results or reasoning."""
    spoken = (m for m in turn if role_of(m) not in ("tool", "function") and not is_reasoning(m))
    return [clean for message in spoken if (clean := _cleaned(message))]


def _cleaned(message: Message) -> Message | None:
    if "role" not in message and is_pydantic_ai(message):
        parts = [p for p in objects_in(message["parts"]) if p.get("part_kind") in _SPOKEN_PARTS]
        return message | {"parts": parts} if parts else None
    if "role" in message and "content" not in message and isinstance(message.get("parts"), list):
        parts = [p for p in message["parts"] if read_part(p) and not _is_noise(read_part(p)[0])]
        return message | {"parts": parts} if parts else None
    if "role" not in message and (body := langchain_body(message)) is not message:
        inner = _cleaned(body)
        return inner and message | {"data": inner}
    clean = {name: value for name, value in message.items() if name not in _TOOL_FIELDS}
    if _type(message) == "message":
        # Responses refuses an item's id without the reasoning that led to it.
        clean.pop("id", None)
    if isinstance(extra := clean.get("additional_kwargs"), dict):  # LangChain's copy of the calls.
        clean["additional_kwargs"] = {n: v for n, v in extra.items() if n not in _TOOL_FIELDS}
    if isinstance(content := clean.get("content"), list):
        clean["content"] = [part for part in content if not _is_noise(part)]
    return clean if clean.get("content") else None


def _is_noise(part: Any) -> bool:
    return isinstance(part, dict) and _type(part).endswith(_NOISY_PARTS)


def _type(part: Message) -> str:
    return str(part.get("type", ""))


def _parts(message: Message, *wanted: str) -> list[Message]:
    return [part for part in objects_in(message.get("content")) if _type(part) in wanted]


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    return "\n".join(text for text in texts if isinstance(text, str))
