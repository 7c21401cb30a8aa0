"""The `spread` scheduler: the least loaded node first."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aenv_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from aenv_core.interfaces.provider import Host, Provider
    from aenv_core.interfaces.scheduler import Scheduler


@hookimpl
def aenv_scheduler() -> Provider[Any, Host, Scheduler]:
    from aenv_core.builtin.spread.backend import PROVIDER

    return PROVIDER
