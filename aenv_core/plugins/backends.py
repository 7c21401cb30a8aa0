"""The opened backends that a node runs on."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

from aenv_core.interfaces.provider import Host
from aenv_core.interfaces.scheduler import Scheduler
from aenv_core.interfaces.storage import BlockStorage, SnapshotStore
from aenv_core.interfaces.vmm import Vmm
from aenv_core.model.sandbox import LifecycleEvent
from aenv_core.plugins.selection import PluginSelection
from aenv_core.plugins.vmm_choice import VmmOffer


@dataclass(frozen=True)
class Backends:
    vmm: Vmm
    vmm_name: str
    block_storage: BlockStorage | None
    """Only the main worker has it."""
    store: SnapshotStore
    scheduler: Scheduler
    notify: Callable[[LifecycleEvent], None]
    """Tells the plugins of an event, and never raises."""


def _open_block_storage(
    selection: PluginSelection, host: Host
) -> AbstractAsyncContextManager[BlockStorage | None]:
    return selection.block_storage.open(host) if host.worker.is_main else nullcontext()


@asynccontextmanager
async def open_backends(
    selection: PluginSelection, chosen: VmmOffer, host: Host
) -> AsyncIterator[Backends]:
    async with (
        selection.store.open(host) as store,
        _open_block_storage(selection, host) as block_storage,
        selection.scheduler.open(host) as scheduler,
        chosen.open(host) as vmm,
    ):
        notify = selection.notifier(chosen)
        yield Backends(vmm, chosen.name, block_storage, store, scheduler, notify)
