"""Errors that cross a plugin boundary. Each message is one line, fit to show to a user."""


class AenvError(Exception):
    """A failure with a known cause. All other errors here derive from this class."""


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
    """The sandbox never existed, belongs to another owner, or has ended."""

    def __init__(self, sandbox_id: str, cause: str | None = None) -> None:
        super().__init__(f"sandbox {sandbox_id} was not found" + (f": {cause}" if cause else ""))
        self.sandbox_id = sandbox_id


class SandboxPausedError(SandboxNotFoundError):
    """The sandbox exists, but takes no traffic until it is resumed."""

    def __init__(self, sandbox_id: str) -> None:
        super().__init__(sandbox_id, "it is paused")


class SandboxRolledBackError(SandboxNotFoundError):
    """A rollback cut the call off. The sandbox runs on, in the state that it was rolled back to."""

    def __init__(self, sandbox_id: str) -> None:
        super().__init__(sandbox_id, "it was rolled back")


class AlreadyExistsError(AenvError):
    """The key, file or folder that the call would make exists already."""


class ConflictError(AenvError):
    """The request does not fit the current state of the sandbox, template, build or node."""


class RepeatedRequestError(ConflictError):
    """An earlier request had the same `RequestKey`, so this request made nothing."""


class CannotSaveError(ConflictError):
    """The sandbox holds something that cannot be saved. The message names the process and why."""


class SaveLaterError(CannotSaveError):
    """The sandbox is in a state that it may leave if it runs a little longer."""


class PermissionDeniedError(AenvError):
    """The caller may not do this, or the sandbox's kernel refused a file operation."""


class CapacityError(AenvError):
    """The node or the sandbox has no room now. A later retry may succeed."""


class QuotaError(CapacityError):
    """The caller's key is at one of its limits, whatever room the nodes have."""


class UnavailableError(AenvError):
    """A node or the catalog cannot be reached. The request may or may not have taken effect."""


class DiskFullError(AenvError):
    """A sandbox's disk, the host's disk or the snapshot store has no space left."""


class PortClosedError(AenvError):
    """Nothing in the sandbox listens on the port."""


class ImageError(AenvError):
    """An image cannot be fetched or unpacked."""


class RegistryUnavailableError(ImageError):
    """An image's registry is busy or out of reach. A later retry may succeed."""


class CorruptDataError(AenvError):
    """Stored bytes do not match their digest or format."""
