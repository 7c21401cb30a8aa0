"""Turns errors into the statuses and words that E2B's clients recognise."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from aenv_core.model import errors
from aenv_e2b_api.exchange import ClientGoneError, Exchange, Headers, StatusError, encode_json

logger = logging.getLogger(__name__)

# Only if an error has these words does Harbor wait for room, instead of failing the trial.
_AT_CAPACITY = "maximum number of concurrent"
_RETRY = ((b"retry-after", b"1"),)


class Error(TypedDict):
    code: int
    message: str


class DeadlineError(Exception):
    """An envd call's `Connect-Timeout-Ms` has passed."""


class ErrorReply(NamedTuple):
    """How an error is answered, over plain HTTP (`body`) or in an envd RPC (`rpc_body`)."""

    status: int
    rpc_code: str
    message: str
    headers: Headers = ()

    @property
    def body(self) -> Error:
        return {"code": self.status, "message": self.message}

    @property
    def rpc_body(self) -> dict[str, str]:
        return {"code": self.rpc_code, "message": self.message}


_KINDS: dict[type, tuple[int, str]] = {
    errors.InvalidRequestError: (400, "invalid_argument"),
    errors.ImageError: (400, "invalid_argument"),
    errors.UnauthenticatedError: (401, "unauthenticated"),
    errors.PermissionDeniedError: (403, "permission_denied"),
    errors.NotFoundError: (404, "not_found"),
    errors.AlreadyExistsError: (409, "already_exists"),
    errors.ConflictError: (409, "failed_precondition"),
    # Not 409, which from a pause tells the SDK that the sandbox is paused already.
    errors.CannotSaveError: (422, "failed_precondition"),
    errors.CapacityError: (429, "resource_exhausted"),
    errors.UnavailableError: (503, "unavailable"),
    errors.RegistryUnavailableError: (503, "unavailable"),
    DeadlineError: (504, "deadline_exceeded"),
    # Not resource_exhausted, which the SDK reports as a rate limit and Harbor retries.
    errors.DiskFullError: (507, "failed_precondition"),
}


def api_failure(error: Exception) -> ErrorReply:
    """The reply to an error in a call to the REST API."""
    failure = _failure(error)
    if not isinstance(error, errors.CapacityError) or _AT_CAPACITY in failure.message:
        return failure
    if isinstance(error, errors.QuotaError):
        return failure._replace(message=f"{error} (this sets its {_AT_CAPACITY} sandboxes)")
    return failure._replace(message=f"the {_AT_CAPACITY} sandboxes is reached: {error}")


def sandbox_failure(error: Exception) -> ErrorReply:
    """The reply to an error in a sandbox's traffic, where 404 means a missing file or process."""
    match error:
        case errors.SandboxPausedError() | errors.SandboxRolledBackError():
            return ErrorReply(502, "unavailable", str(error))
        case errors.SandboxNotFoundError():
            ending = "the sandbox was killed or reached its end of life"
            return ErrorReply(502, "unavailable", f"{error} ({ending})")
        case errors.PortClosedError():
            return ErrorReply(502, "unavailable", f"the sandbox's port is not open: {error}")
        case errors.UnknownUserError():
            return ErrorReply(401, "unauthenticated", str(error))
    return _failure(error)


def _failure(error: Exception) -> ErrorReply:
    if isinstance(error, StatusError):
        return ErrorReply(error.status, "invalid_argument", str(error), error.headers)
    for kind in type(error).__mro__:
        if kind in _KINDS:
            status, rpc_code = _KINDS[kind]
            return ErrorReply(status, rpc_code, str(error), _RETRY if status in (429, 503) else ())
    if isinstance(error, errors.AenvError):
        logger.error("A request failed: %s", error)
        return ErrorReply(500, "internal", str(error))
    logger.error("A request failed unexpectedly", exc_info=error)
    return ErrorReply(500, "internal", "internal error: the server's log has the details")


async def send_error(
    exchange: Exchange, error: Exception, describe: Callable[[Exception], ErrorReply]
) -> None:
    """Answer with the error. A reply that has begun is left unfinished, which cuts it off."""
    if isinstance(error, ClientGoneError):
        return
    failure = describe(error)
    if not exchange.started:
        await exchange.reply(failure.status, failure.body, failure.headers)


def sandbox_refusal(error: errors.AenvError) -> ASGIApp:
    """The reply to a request that could not be passed to its sandbox."""
    failure = sandbox_failure(error)
    status = 502 if failure.status == 500 else failure.status
    body = encode_json(failure._replace(status=status).body)
    headers = {name.decode(): value.decode() for name, value in failure.headers}
    return Response(body, status, headers, media_type="application/json")
