"""The `sqlite` plugin's hooks. Every run of `aenv` may import this, so the rest waits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aenv_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from aenv_core.interfaces.provider import Host, Provider
    from aenv_core.interfaces.storage import SnapshotStore


@hookimpl
def aenv_snapshot_store() -> Provider[Any, Host, SnapshotStore]:
    from aenv_sqlite_store.provider import PROVIDER

    return PROVIDER
