"""Calling the model: the budgets of calls and tokens, and noticing a context that is too small.

Some servers cut a long prompt to their context and say nothing, as Ollama does. The only sign is a
`prompt_tokens` well below what was sent, which is also how a more frugal tokenizer looks. So the
prompt is shortened and sent again: a tokenizer gives the same ratio as before, and a cut does not.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from logmem.agents.consolidation.replies import BadReply, Reply, TooLong
from logmem.api import calls
from logmem.api.sessions.messages import Message
from logmem.api.sessions.tokens import count_tokens, estimate
from logmem.runtime.callbacks import call_hook
from logmem_projections.errors import LogmemError, Unavailable

# So many failures in a row mean that the model is down.
_MOST_FAILURES = 3
_SHRINK = 0.7
_USUAL_CONTEXTS = (1024, 2048, 4096, 8192, 16384, 32768)
_NEAR = 8


class Refused(Unavailable):
    """The server refused the request, and did not say that the messages were the cause."""


class ModelFailed(Exception):
    """Its text says nothing that could quote a message."""


class Asker:
    """`max_tokens` bounds a prompt. It shrinks during a run if need be, but not below `fewest`."""

    def __init__(
        self, model: Callable[[list[Message]], Any], timeout: float, most: int, fewest: int
    ) -> None:
        self._model = model
        self._timeout = timeout
        self._most, self._fewest = most, fewest
        self._has_answered = False
        # How many tokens the server counts for each that logmem estimates.
        self._ratio = 1.0
        self.begin_run(None)

    def begin_run(self, max_calls: int | None) -> None:
        self.max_tokens = self._most
        self.calls = self.tokens = self._failures = 0
        self._max_calls = max_calls
        # The ratio that looked like a cut, and the limit before that.
        self._suspected: tuple[float, int] | None = None

    @property
    def is_spent(self) -> bool:
        """Whether this run may make no more calls."""
        is_over = self._max_calls is not None and self.calls >= self._max_calls
        return is_over or self._failures >= _MOST_FAILURES

    async def ask(self, prompt: list[Message]) -> object:
        """Raises `TooLong` only if it has lowered `max_tokens`, so that a retry may do better."""
        sent = count_tokens(prompt)
        self.calls += 1
        try:
            async with asyncio.timeout(self._timeout):
                reply = await call_hook(self._model, prompt)
        except TooLong as error:
            raise self._shrunk(sent, str(error)) from None
        except BadReply:
            self.tokens += sent
            raise
        except Refused as error:
            # Options that have worked before are not the cause, so the messages must be.
            if self._has_answered:
                raise BadReply(str(error)) from None
            self._failures = _MOST_FAILURES
            raise ModelFailed(f"the model failed: {error}") from None
        except Exception as error:
            self._failures += 1
            calls.logger.debug("why the model failed", exc_info=True)
            cause = str(error) if isinstance(error, LogmemError) else type(error).__name__
            raise ModelFailed(f"the model failed: {cause}") from None
        self._failures, self._has_answered = 0, True
        counted = reply if isinstance(reply, Reply) else Reply()
        written = estimate(reply) if isinstance(reply, str) else 0
        self.tokens += (counted.prompt_tokens or sent) + (counted.completion_tokens or written)
        if (read := counted.prompt_tokens) and self._was_cut(sent, read):
            raise self._shrunk(min(sent, read), f"the model's server read only {read:,} tokens")
        return reply

    def _was_cut(self, sent: int, read: int) -> bool:
        ratio = read / sent
        is_full = any(abs(read - context) <= _NEAR for context in _USUAL_CONTEXTS)
        if read < _USUAL_CONTEXTS[0] - _NEAR or not (is_full or ratio < 0.8 * self._ratio):
            return False
        if self._suspected and not is_full and abs(ratio / self._suspected[0] - 1) < 0.1:
            self._ratio, self.max_tokens, self._suspected = ratio, self._suspected[1], None
            return False
        self._suspected = ratio, self.max_tokens
        return True

    def _shrunk(self, size: int, reason: str) -> BadReply:
        if (limit := int(size * _SHRINK)) < self._fewest:
            return BadReply(f"{reason}; give the model a larger context")
        self.max_tokens = min(self.max_tokens, limit)
        return TooLong(reason)
