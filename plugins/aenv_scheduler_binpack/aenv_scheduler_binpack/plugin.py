"""The plugin's hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aenv_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from aenv_core.interfaces.provider import Host, Provider
    from aenv_core.interfaces.scheduler import Scheduler


@hookimpl
def aenv_scheduler() -> Provider[Any, Host, Scheduler]:
    from aenv_scheduler_binpack.provider import PROVIDER

    return PROVIDER
