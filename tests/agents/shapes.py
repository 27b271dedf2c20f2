"""One step of tool use, in each API's shape: the calls' messages, and the results'."""


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chat(ids, text="sunny"):
    made = [
        {"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
        for id in ids
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": text} for id in ids]
    return [{"role": "assistant", "content": None, "tool_calls": made}], results


def responses(ids, text="sunny"):
    made = [
        {"type": "function_call", "call_id": id, "name": "look", "arguments": "{}"} for id in ids
    ]
    return made, [{"type": "function_call_output", "call_id": id, "output": text} for id in ids]


def anthropic(ids, text="sunny"):
    made = [{"type": "tool_use", "id": id, "name": "look", "input": {}} for id in ids]
    results = [{"type": "tool_result", "tool_use_id": id, "content": text} for id in ids]
    return [{"role": "assistant", "content": made}], [
        {"role": "user", "content": [each]} for each in results
    ]


SHAPES = [chat, responses, anthropic]


def ids_in(messages):
    """The ids called and those answered, read without the product's help."""
    called, answered = [], []
    for message in messages:
        parts = message["content"] if isinstance(message.get("content"), list) else [message]
        called += [call["id"] for call in message.get("tool_calls", [])]
        for part in parts:
            if part.get("type") in ("tool_use", "function_call"):
                called.append(part.get("call_id") or part["id"])
            elif (
                found := part.get("tool_use_id") or part.get("tool_call_id") or part.get("call_id")
            ):
                assert found in called, "a result without its call"
                answered.append(found)
    return called, answered
