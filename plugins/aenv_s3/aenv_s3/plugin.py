"""The plugin's hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aenv_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from aenv_core.interfaces.provider import Host, Provider
    from aenv_core.interfaces.storage import SnapshotStore


@hookimpl
def aenv_snapshot_store() -> Provider[Any, Host, SnapshotStore]:
    from aenv_s3.provider import PROVIDER

    return PROVIDER
