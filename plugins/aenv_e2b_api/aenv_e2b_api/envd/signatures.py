"""Signed file URLs, which the SDK makes from a sandbox's access token."""

import base64
import hashlib
import hmac
import time
from collections.abc import Mapping

from aenv_core.model.errors import UnauthenticatedError
from aenv_e2b_api.exchange import whole_number

_MAX_EXPIRY_LENGTH = 64


def find_signer(query: Mapping[str, str], method: str, tokens: Mapping[str, str]) -> str:
    """The id of the sandbox whose token signed this download or upload."""
    operation = "read" if method == "GET" else "write"
    given = query.get("signature", "").encode()
    expiry = query.get("signature_expiration")
    before = f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"
    after = "" if expiry is None else f":{expiry}"
    # Anyone can ask, so the work for each sandbox must not grow with the request.
    start = hashlib.sha256(before.encode())
    for sandbox_id, token in tokens.items() if len(after) <= _MAX_EXPIRY_LENGTH else ():
        digest = start.copy()
        digest.update(f"{token}{after}".encode())
        expected = b"v1_" + base64.b64encode(digest.digest()).rstrip(b"=")
        if token and hmac.compare_digest(given, expected):
            if expiry is not None and whole_number("signature_expiration", expiry) < time.time():
                raise UnauthenticatedError("signature is already expired")
            return sandbox_id
    raise UnauthenticatedError("the signature is wrong, or its sandbox has ended")
