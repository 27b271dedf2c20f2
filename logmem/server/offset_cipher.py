"""Makes offsets opaque. In the clear they would count other tenants' writes.

A version or an offset has to stay a number, so it goes through a keyed permutation. Anything longer
is encrypted. The key depends on the log and its epoch, so after a restore or a reshard an old
version matches nothing, and an old cursor is refused.
"""

import binascii
import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from logmem_projections.format.codec import encode_json
from logmem_projections.format.events import Scope

# An encrypted number has two halves of 26 bits, so that JavaScript reads it exactly.
_HALF = 26
_MASK = (1 << _HALF) - 1
_ROUNDS = 8
# A number that this cipher did not make decrypts to this offset. No log is so long.
_NOWHERE = 1 << 2 * _HALF


class OffsetCipher:
    def __init__(self, secret: bytes, log: str) -> None:
        self._key = hmac.digest(secret, log.encode(), "sha512")
        self._cipher = AESSIV(hmac.digest(self._key, b"cipher", "sha512"))
        self.epoch = self.digest("epoch")[:8]
        self._permuted = lru_cache(maxsize=16384)(self._permute)

    def digest(self, *parts: object) -> str:
        return blake2b(encode_json(parts), key=self._key, digest_size=16).hexdigest()

    def version(self, scope: Scope, key: str, version: int) -> int:
        """Encrypt a key's version. The version 0, which means absent, stays as it is."""
        return version and self._permuted((scope, key), version, False) + 1

    def real_version(self, scope: Scope, key: str, sealed: int) -> int:
        return sealed and (self._permuted((scope, key), sealed - 1, True) or _NOWHERE)

    def offset(self, scope: Scope, offset: int) -> int:
        return self._permuted(_stream_of(scope), offset, False)

    def real_offset(self, scope: Scope, sealed: int) -> int:
        return self._permuted(_stream_of(scope), sealed, True)

    def wrap(self, purpose: bytes, plain: bytes) -> bytes:
        return self._cipher.encrypt(plain, [purpose])

    def unwrap(self, purpose: bytes, sealed: bytes) -> bytes | None:
        try:
            return self._cipher.decrypt(sealed, [purpose])
        except (InvalidTag, ValueError):
            return None

    def to_text(self, purpose: bytes, plain: bytes) -> str:
        return urlsafe_b64encode(self.wrap(purpose, plain)).rstrip(b"=").decode()

    def from_text(self, purpose: bytes, text: str) -> bytes | None:
        try:
            return self.unwrap(purpose, urlsafe_b64decode(text.encode() + b"=="))
        except binascii.Error:
            return None

    def _permute(self, tweak: tuple[Any, ...], number: int, backwards: bool) -> int:
        """A Feistel network. Each tweak has a permutation of its own."""
        if not 0 <= number < _NOWHERE:
            return _NOWHERE
        keyed = blake2b(encode_json(tweak), key=self._key, digest_size=4, person=b"permute")
        left, right = number >> _HALF, number & _MASK
        for turn in reversed(range(_ROUNDS)) if backwards else range(_ROUNDS):
            mixer = keyed.copy()
            mixer.update((turn << _HALF | right).to_bytes(4))
            left, right = right, left ^ int.from_bytes(mixer.digest()) & _MASK
        return right << _HALF | left


def _stream_of(scope: Scope) -> tuple[str | None, ...]:
    """The tweak for one user's memories in one partition. A conversation's agents share it."""
    agent = None if scope.conversation else scope.agent
    return scope.namespace, scope.user, agent, scope.conversation
