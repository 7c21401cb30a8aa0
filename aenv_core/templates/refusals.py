"""Tells those who may repeat a failed pull that its cause can pass, and how long to wait."""

from aenv_core.host.rate_limits import naming_wait
from aenv_core.images.session import BusyError
from aenv_core.model.errors import AenvError, RegistryUnavailableError


def with_asked_wait(error: AenvError) -> AenvError:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, BusyError):
            text, seconds = str(error), cause.retry_after
            return RegistryUnavailableError(naming_wait(text, seconds) if seconds else text)
        cause = cause.__cause__
    return error
