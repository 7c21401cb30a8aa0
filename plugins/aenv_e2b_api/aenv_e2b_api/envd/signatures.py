"""Signed file URLs, which the SDK makes from a sandbox's access token."""

import base64
import hashlib
import hmac
import time
from collections.abc import Iterable, Mapping

from aenv_core.model.errors import UnauthenticatedError
from aenv_core.model.sandbox import Sandbox
from aenv_e2b_api.exchange import whole_number


def find_signer(query: Mapping[str, str], operation: str, among: Iterable[Sandbox]) -> Sandbox:
    """The sandbox whose token signed this `read` or `write`."""
    given = query.get("signature", "").encode()
    expiry = query.get("signature_expiration")
    before = f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"
    after = "" if expiry is None else f":{expiry}"
    for sandbox in among:
        digest = hashlib.sha256(f"{before}{sandbox.access_token}{after}".encode()).digest()
        expected = b"v1_" + base64.b64encode(digest).rstrip(b"=")
        if sandbox.access_token and hmac.compare_digest(given, expected):
            if expiry is not None and whole_number("signature_expiration", expiry) < time.time():
                raise UnauthenticatedError("signature is already expired")
            return sandbox
    raise UnauthenticatedError("the signature is wrong, or its sandbox has ended")
