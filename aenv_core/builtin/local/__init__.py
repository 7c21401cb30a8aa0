"""The `local` block storage: whole files on this node."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aenv_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from aenv_core.interfaces.provider import Host, Provider
    from aenv_core.interfaces.storage import BlockStorage


@hookimpl
def aenv_block_storage() -> Provider[Any, Host, BlockStorage]:
    from aenv_core.builtin.local.backend import PROVIDER

    return PROVIDER
