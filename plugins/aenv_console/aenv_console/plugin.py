"""The plugin's hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aenv_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from aenv_core.interfaces.frontend import Frontend
    from aenv_core.interfaces.platform import Platform
    from aenv_core.interfaces.provider import Provider


@hookimpl
def aenv_frontend() -> Provider[Any, Platform, Frontend]:
    from aenv_console.frontend import PROVIDER

    return PROVIDER
