"""The conversations in ChatGPT's and Claude's data exports, as sessions.

A conversation is a tree, since editing or regenerating a message starts a branch. Only the branch
that the person last saw is read. Messages keep the export's ids, so a later export adds only what
is new. Neither format is documented, so no field's type is trusted.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeAlias

from logmem.api.sessions.messages import MESSAGE_KIND
from logmem.transfer.columns import MARKER

_Object: TypeAlias = dict[str, Any]
Skipped: TypeAlias = Counter[str]

_OTHER_BRANCH = "messages that were edited or regenerated"
_NO_TEXT = "messages with no text"
_TOOLS = "tool calls, tool results and reasoning"
_MEDIA = "pictures, sounds and files, whose content the export does not give as text"
# ChatGPT draws citations and other widgets from runs of private-use characters.
_MARKERS = re.compile(" ?\ue200[^\ue200\ue201]*\ue201|[\ue200-\ue206]")
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"')


def product_of(value: object) -> str | None:
    """Whose export a JSON value is one conversation of, if anyone's."""
    if not isinstance(value, dict):
        return None
    # A conversation that is damaged, or was never loaded, lacks its messages and has the rest.
    if isinstance(value.get("mapping"), dict) or value.keys() >= {"title", "create_time"}:
        return "ChatGPT"
    is_claudes = value.keys() >= {"uuid", "name", "created_at", "account"}
    return "Claude" if is_claudes or isinstance(value.get("chat_messages"), list) else None


def rows_of(conversation: _Object, skipped: Skipped) -> Iterator[_Object]:
    product = product_of(conversation)
    read = _chatgpt_messages if product == "ChatGPT" else _claude_messages
    name = _first(conversation, "conversation_id", "id", "uuid")
    about = {"source": str(product).lower()}
    if title := _text(_first(conversation, "title", "name")):
        about["title"] = title
    at, rows = _first(conversation, "create_time", "created_at"), 0
    if name is None:
        skipped["conversations with no id"] += 1
        return
    for message_id, role, text, said_at in read(conversation, skipped):
        if not text.strip():
            skipped[_NO_TEXT] += 1
            continue
        at, rows = said_at or at, rows + 1
        yield {
            MARKER: "memory",
            "id": message_id,
            "conversation": name,
            "kind": MESSAGE_KIND,
            "content": {"role": role, "content": text},
            "metadata": dict(about),
            "at": at,
        }
    if not rows:
        skipped["conversations with no messages"] += 1


def _chatgpt_messages(chat: _Object, skipped: Skipped) -> Iterator[tuple[Any, str, str, Any]]:
    nodes = {name: _object(node) for name, node in _object(chat.get("mapping")).items()}
    last = chat.get("current_node")
    if not (isinstance(last, str) and last in nodes):
        parents = {str(node.get("parent")) for node in nodes.values()}
        leaves = [name for name in reversed(nodes) if name not in parents]
        last = max(leaves, key=lambda name: _seconds(nodes[name]), default=None)
    branch = _branch(nodes, last, "parent")
    if others := sum(bool(node.get("message")) for n, node in nodes.items() if n not in branch):
        skipped[_OTHER_BRANCH] += others
    for name, node in branch.items():
        if not (message := _object(node.get("message"))):
            continue
        role = _text(_object(message.get("author")).get("role")).strip().lower()
        content = _object(message.get("content"))
        about = _object(message.get("metadata"))
        if role == "system" or about.get("is_visually_hidden_from_conversation"):
            skipped["system messages and custom instructions"] += 1
        elif (
            role not in ("user", "assistant")
            or message.get("recipient") not in (None, "all")
            or content.get("content_type") in ("thoughts", "reasoning_recap")
        ):
            skipped[_TOOLS] += 1
        else:
            # A spoken part carries its transcript as "text".
            parts = _list(content.get("parts")) or [content.get("text") or ""]
            texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
            if media := texts.count(None):
                skipped[_MEDIA] += media
            text = _MARKERS.sub(_shown_for, "\n".join(filter(None, map(_text, texts))))
            yield name, role, text, message.get("create_time")


def _shown_for(marker: re.Match[str]) -> str:
    """An entity's marker stands for its name in the sentence. A citation stands for nothing."""
    entity = _ENTITY.search(marker[0])
    return marker[0][: marker[0].index("\ue200")] + entity[1] if entity else ""


def _claude_messages(chat: _Object, skipped: Skipped) -> Iterator[tuple[Any, str, str, Any]]:
    messages = [*map(_object, _list(chat.get("chat_messages")))]
    nodes = {str(message.get("uuid")): message for message in messages}
    # Older exports name no parents, and are one branch.
    if any(_text(message.get("parent_message_uuid")) in nodes for message in messages):
        last = str(chat.get("current_leaf_message_uuid"))
        last = last if last in nodes else str(messages[-1].get("uuid"))
        messages = [*_branch(nodes, last, "parent_message_uuid").values()]
        if len(messages) < len(nodes):
            skipped[_OTHER_BRANCH] += len(nodes) - len(messages)
    for message in messages:
        # The plain "text" field mixes in reasoning, and placeholders for tools.
        parts = [*map(_object, _list(message.get("content")))]
        said = [part for part in parts if part.get("type") in ("text", "voice_note")]
        texts = [part.get("text") for part in (said if parts else [message])]
        attached = [*map(_object, _list(message.get("attachments")))]
        texts += [each.get("extracted_content") for each in attached]
        if len(said) < len(parts):
            skipped[_TOOLS] += len(parts) - len(said)
        if (media := len(_list(message.get("files"))) - len(attached)) > 0:
            skipped[_MEDIA] += media
        role = "user" if message.get("sender") in ("human", "user") else "assistant"
        text = "\n\n".join(filter(None, map(_text, texts)))
        yield message.get("uuid"), role, text, message.get("created_at")


def _branch(nodes: dict[str, _Object], last: object, parent: str) -> dict[str, _Object]:
    """From the root down to `last`."""
    path: dict[str, _Object] = {}
    while isinstance(last, str) and last in nodes and last not in path:
        path[last] = nodes[last]
        last = nodes[last].get(parent)
    return dict(reversed(path.items()))


def _seconds(node: _Object) -> float:
    time = _object(node.get("message")).get("create_time")
    return time if isinstance(time, int | float) else 0


def _first(members: _Object, *names: str) -> Any:
    return next(filter(None, map(members.get, names)), None)


def _object(value: object) -> _Object:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _text(value: object) -> str:
    """A reply that was cut short may end in half a character, which the person cannot mend."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""
