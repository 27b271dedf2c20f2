"""A model behind an OpenAI-compatible endpoint, such as Ollama's, vLLM's or llama.cpp's."""

import os
import re
from typing import Any

from logmem.agents.consolidation.asking import Refused
from logmem.agents.consolidation.replies import REPLY_SCHEMA, BadReply, Reply, TooLong
from logmem.api.sessions.messages import Message
from logmem.runtime.extras import require
from logmem_projections.errors import InvalidInput, LogmemError, Unavailable
from logmem_projections.format.values import check_name

API_KEY_VARIABLE = "LOGMEM_MODEL_API_KEY"

_OPENAI = "https://api.openai.com/v1"
_JSON_HEADERS = {"Accept": "application/json", "Content-Type": "application/json"}
# These blame the request. Other statuses blame the service.
_BAD_REQUEST = (400, 413, 422)
# How OpenAI, vLLM, llama.cpp and Ollama each say that a prompt is past the model's context.
_PAST_THE_CONTEXT = re.compile(
    r"context_length_exceeded|maximum context length|maximum model length|exceed_context_size"
    r"|exceeds the (?:available )?context"
)
_BLAMES_THE_MESSAGES = ("content_filter", "invalid_prompt", "content_policy_violation")


class OpenAICompatible:
    """`options`, such as `temperature`, go into each request. One of None is left out of it."""

    def __init__(
        self,
        model: str,
        *,
        url: str = _OPENAI,
        api_key: str | None = None,
        retries: int = 3,
        **options: Any,
    ) -> None:
        self._openai = require("openai", "consolidation")
        if not isinstance(url, str) or not url.startswith(("http://", "https://")):
            raise InvalidInput("the model's url must be like http://localhost:11434/v1")
        is_openai = url.rstrip("/") == _OPENAI
        theirs = os.environ.get("OPENAI_API_KEY") if is_openai else None
        key = api_key or os.environ.get(API_KEY_VARIABLE) or theirs or "none"
        self._client = self._openai.AsyncOpenAI
        if not is_openai:
            # The SDK makes headers from OPENAI_ variables, which are meant for OpenAI alone.
            # Replacing all of its headers also covers any variable that a later SDK adds.
            headers = _JSON_HEADERS | {"Authorization": f"Bearer {key}"}
            self._client = type("Client", (self._client,), {"default_headers": headers})
        self._settings = {"base_url": url, "api_key": key, "max_retries": retries}
        schema = {"name": "decisions", "strict": True, "schema": REPLY_SCHEMA}
        options = {"response_format": {"type": "json_schema", "json_schema": schema}} | options
        self._options = {name: value for name, value in options.items() if value is not None}
        self._model = check_name(model, "model")

    async def __call__(self, messages: list[Message]) -> str:
        """The client waits out a 429 as the server asks. An error leaves out the server's words."""
        try:
            async with self._client(**self._settings) as client:
                answer = await client.chat.completions.create(
                    model=self._model, messages=messages, extra_body=self._options
                )
            return _reply_in(answer)
        except self._openai.APIStatusError as error:
            raise self._error_for(error) from None
        except self._openai.APIConnectionError:
            raise Unavailable("cannot reach the model's server; check its url") from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise Unavailable("the server's answer is no chat completion; check its url") from None

    def _error_for(self, error: Any) -> LogmemError:
        """The server's own words may quote a message, so only logmem's options are repeated."""
        status, said = error.status_code, str(error.body)
        answered = f"the model's server answered {status}"
        if status == 413 or (status in (*_BAD_REQUEST, 500) and _PAST_THE_CONTEXT.search(said)):
            return TooLong(f"{answered}, since the prompt is past the model's context")
        if status not in _BAD_REQUEST:
            return Unavailable(
                f"{answered}; check the model's name, {API_KEY_VARIABLE} and your quota"
            )
        if error.code in _BLAMES_THE_MESSAGES:
            return BadReply(f"{answered}, since its filter refuses a message")
        named = [name for name in self._options if name in said]
        about = f" about {' or '.join(named)}" if named else ""
        return Refused(
            f"{answered}{about}; leave out an option that it does not take, and if it takes no "
            "JSON schema, pass response_format=None (--no-json-schema)"
        )


def _reply_in(answer: Any) -> Reply:
    if len(answer.choices) == 0:
        raise BadReply("the model's server gave no answer, as some do when they filter a message")
    choice = answer.choices[0]
    if choice.finish_reason == "length":
        raise TooLong("the model's reply was cut short")
    if not isinstance(choice.message.content, str):
        raise BadReply("the model gave no text, as when it refuses")
    reply = Reply(choice.message.content)
    if answer.usage is not None:
        reply.prompt_tokens = answer.usage.prompt_tokens
        reply.completion_tokens = answer.usage.completion_tokens
    return reply
