"""A model behind an OpenAI-compatible endpoint, such as Ollama's, vLLM's or llama.cpp's."""

import os
from typing import Any

from logmem.agents.consolidation.protocol import REPLY_SCHEMA, BadReply
from logmem.api.sessions.messages import Message
from logmem.runtime.extras import require
from logmem_projections.errors import InvalidInput, Unavailable
from logmem_projections.format.values import check_name

API_KEY_VARIABLE = "LOGMEM_MODEL_API_KEY"

_OPENAI = "https://api.openai.com/v1"
_JSON_HEADERS = {"Accept": "application/json", "Content-Type": "application/json"}
# These blame the request, as for a prompt past the context window. Others blame the service.
_BAD_REQUEST = (400, 413, 422)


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
            return str(answer.choices[0].message.content)
        except self._openai.APIStatusError as error:
            kind = BadReply if error.status_code in _BAD_REQUEST else Unavailable
            raise kind(
                f"the model's server answered {error.status_code}; check the model's name, "
                f"{API_KEY_VARIABLE}, your quota, and that it takes a JSON schema"
            ) from None
        except self._openai.APIConnectionError:
            raise Unavailable("cannot reach the model's server; check its url") from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise Unavailable("the server's answer is no chat completion; check its url") from None
