"""Keeps a registry's `Retry-After` in the message of a failed pull, for those who repeat it."""

from aenv_core.host.rate_limits import naming_wait
from aenv_core.images.session import BusyError
from aenv_core.model.errors import AenvError, ImageError


def with_asked_wait(error: AenvError) -> AenvError:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, BusyError) and cause.retry_after:
            return ImageError(naming_wait(str(error), cause.retry_after))
        cause = cause.__cause__
    return error
