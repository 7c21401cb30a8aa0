"""Who may reach a sandbox's port, and what the sandbox sees of the request."""

import hmac

from starlette.types import Scope

from aenv_core.interfaces.platform import Platform
from aenv_core.model.errors import PermissionDeniedError, UnauthenticatedError
from aenv_core.model.sandbox import Sandbox
from aenv_e2b_api.addressing import Address
from aenv_e2b_api.interpreter import INTERPRETER_PORT, with_sandbox_header

_TOKEN_HEADER = b"e2b-traffic-access-token"
_SECURED = "Sandbox is secured with traffic access token."


async def admit(platform: Platform, address: Address, scope: Scope) -> Scope:
    """Check a request for a sandbox's port, and return it without the caller's tokens and keys."""
    sandbox = await platform.sandboxes.find(address.sandbox_id)
    fields = dict(scope["headers"])
    if not sandbox.ingress.is_public:
        _check_token(sandbox, fields.get(_TOKEN_HEADER))
    headers = [
        (name, value)
        for name, value in scope["headers"]
        if name != _TOKEN_HEADER and not await _is_api_key(platform, name, value)
    ]
    if mask := sandbox.ingress.host_mask:
        headers = [field for field in headers if field[0] not in (b"host", b"x-forwarded-host")]
        headers.append((b"host", mask.replace("${PORT}", str(address.port)).encode()))
        if host := fields.get(b"host"):
            headers.append((b"x-forwarded-host", host))
    request = {**address.inner_request(scope), "headers": headers}
    return with_sandbox_header(request, sandbox) if address.port == INTERPRETER_PORT else request


def _check_token(sandbox: Sandbox, token: bytes | None) -> None:
    header = _TOKEN_HEADER.decode()
    if not token:
        raise PermissionDeniedError(f"{_SECURED} Token header '{header}' is missing")
    if not hmac.compare_digest(token, sandbox.traffic_token.encode()):
        raise PermissionDeniedError(f"{_SECURED} Provided token in header '{header}' is invalid")


async def _is_api_key(platform: Platform, name: bytes, value: bytes) -> bool:
    """Only a valid key is removed: another value may be meant for the sandbox's own server."""
    if name not in (b"x-api-key", b"authorization"):
        return False
    try:
        await platform.authenticate(value.strip().rpartition(b" ")[2].decode("latin-1"))
    except UnauthenticatedError:
        return False
    return True
