"""Scripted models for consolidation, and a local server that speaks OpenAI's protocol."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def shown_in(prompt):
    return json.loads(prompt[-1]["content"])


def decisions(*rows):
    fields = ("action", "key", "text", "sources", "until")
    return json.dumps({"decisions": [dict(zip(fields, row, strict=False)) for row in rows]})


async def moves(prompt):
    """Follows where the user lives, and dresses its answer up as models do."""
    rows = []
    for message in shown_in(prompt)["messages"]:
        if message["text"].startswith("I live in "):
            rows.append(
                ("supersede", "Home", f"Lives in {message['text'][10:]}", [message["number"]])
            )
        elif message["text"] == "I am homeless":
            rows.append(("retire", "home", None, [message["number"]]))
    return f"<think>{{hm}}</think>Here:\n```json\n{decisions(*rows)}\n```"


@contextmanager
def stand_in_server(mishaps=()):
    """Answers with each of `mishaps` in turn, and then as `moves`."""
    mishaps, requests, ended = list(mishaps), [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.headers, body))
            mishap = mishaps.pop(0) if mishaps else None
            if mishap == "slow":
                ended.wait()
            message = {"role": "assistant", "content": asyncio.run(moves(body["messages"]))}
            status, answer = 200, {"choices": [{"index": 0, "message": message}]}
            if callable(mishap):
                status, answer = mishap(body, answer)
            elif isinstance(mishap, int) or self.path != "/v1/chat/completions":
                status, answer = mishap or 404, {"error": {"message": str(body)}}
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Retry-After", "0.01")
                self.end_headers()
                self.wfile.write(b"<html>" if mishap == "html" else json.dumps(answer).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            ended.set()
            server.shutdown()
