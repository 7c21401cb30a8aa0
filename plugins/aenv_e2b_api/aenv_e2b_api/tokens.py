"""The check of a sandbox's access token."""

import hmac

from aenv_core.model.group import member_token, split_member_id
from aenv_core.model.sandbox import Sandbox


def opens(token: bytes, sandbox: Sandbox) -> bool:
    """A group's token also opens its sidecars."""
    own = sandbox.access_token.encode()
    derived = member_token(token.decode("latin-1"), split_member_id(sandbox.id)[1]).encode()
    return bool(token) and any(hmac.compare_digest(each, own) for each in (token, derived))
