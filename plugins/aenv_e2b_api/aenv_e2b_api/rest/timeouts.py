"""The timeout of a fork or a resume whose caller names none."""

from datetime import UTC, datetime

from aenv_core.model.sandbox import Sandbox


def own_timeout(sandbox: Sandbox) -> float:
    """The one that it was created with, or what it has left if it was given longer since."""
    now = sandbox.pause.since if sandbox.pause else datetime.now(UTC)
    return max(sandbox.timeout_seconds, int((sandbox.expires_at - now).total_seconds()))


def resume_timeout(sandbox: Sandbox, usual: float) -> float:
    return max(usual, own_timeout(sandbox)) if sandbox.pause else usual
