"""Errors that cross a plugin boundary. Each message is one line, fit to show to a user."""


class AenvError(Exception):
    """A failure with a known cause."""


class SetupError(AenvError):
    """The settings, a plugin or the host stop aenv from starting. The message names the cure."""


class InvalidRequestError(AenvError):
    """The caller's input is wrong, so a retry cannot help."""


class UnsupportedError(InvalidRequestError):
    """The request names a feature that aenv or the chosen backend lacks."""


class UnauthenticatedError(AenvError):
    """The key or token is missing or wrong."""


class UnknownUserError(InvalidRequestError):
    """The sandbox has no such account or group."""


class NotFoundError(AenvError):
    """No such template, build, process, file or blob."""


class SandboxNotFoundError(NotFoundError):
    """The sandbox never existed, is someone else's, or has ended."""

    def __init__(self, sandbox_id: str, cause: str | None = None) -> None:
        super().__init__(f"sandbox {sandbox_id} was not found" + (f": {cause}" if cause else ""))
        self.sandbox_id = sandbox_id


class SandboxPausedError(SandboxNotFoundError):
    """The sandbox exists, but takes no traffic until it is resumed."""

    def __init__(self, sandbox_id: str) -> None:
        super().__init__(sandbox_id, "it is paused")


class SandboxRolledBackError(SandboxNotFoundError):
    """The sandbox runs on, but the call was made to the state that it has left."""

    def __init__(self, sandbox_id: str) -> None:
        super().__init__(sandbox_id, "it was rolled back")


class AlreadyExistsError(AenvError):
    """The thing to be made is there already."""


class ConflictError(AenvError):
    """The request does not fit the current state."""


class RepeatedRequestError(ConflictError):
    """A request with the same `RequestKey` has been done, so this one made nothing."""


class CannotSaveError(ConflictError):
    """The sandbox holds something that cannot be saved. The message names the process and why."""


class PermissionDeniedError(AenvError):
    """The caller may not do this, or the sandbox's kernel refused a file operation."""


class CapacityError(AenvError):
    """There is no room now. A later retry may succeed."""


class QuotaError(CapacityError):
    """The caller's key is at one of its limits, whatever room the nodes have."""


class UnavailableError(AenvError):
    """A node or the catalog cannot be reached. What was asked may or may not have been done."""


class DiskFullError(AenvError):
    """A sandbox's disk, or the host's, has no space left."""


class PortClosedError(AenvError):
    """Nothing in the sandbox listens on the port."""


class ImageError(AenvError):
    """An image cannot be fetched or unpacked."""


class CorruptDataError(AenvError):
    """Stored bytes do not match their digest or format."""
