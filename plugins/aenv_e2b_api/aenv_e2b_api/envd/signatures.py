"""Signed file URLs, which the SDK makes from a sandbox's access token."""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Mapping

from aenv_core.model.errors import UnauthenticatedError
from aenv_e2b_api.exchange import whole_number

_FORM = re.compile(r"v1_([A-Za-z0-9+/]{42}[AEIMQUYcgkosw048])")  # 32 bytes in Base64


def wrong_signature() -> UnauthenticatedError:
    return UnauthenticatedError("the signature is wrong, or its sandbox has ended")


class Signature:
    """The signature of one download or upload: a hash of the request and of a token."""

    def __init__(self, query: Mapping[str, str], method: str) -> None:
        """Raises if no token could make the request valid."""
        if not (given := _FORM.fullmatch(query.get("signature", ""))):
            raise wrong_signature()
        expiry = query.get("signature_expiration")
        if expiry is not None and whole_number("signature_expiration", expiry) < time.time():
            raise UnauthenticatedError("signature is already expired")
        operation = "read" if method == "GET" else "write"
        before = f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"
        # Anyone can ask, so the work for each token must not grow with the request.
        self._start = hashlib.sha256(before.encode())
        self._after = "" if expiry is None else f":{expiry}"
        self._given = base64.b64decode(given[1] + "=")

    def is_by(self, token: str) -> bool:
        digest = self._start.copy()
        digest.update(f"{token}{self._after}".encode())
        return bool(token) and hmac.compare_digest(self._given, digest.digest())

    def signer_among(self, tokens: Mapping[str, str]) -> str | None:
        return next((name for name, token in tokens.items() if self.is_by(token)), None)
