"""Takes over the machines that an earlier server left running, and removes all else it left."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import cast

from aenv_core.catalog.sandboxes import SandboxRow
from aenv_core.interfaces.vmm import Machine, WorkerVmm
from aenv_core.machines import volume_disks
from aenv_core.machines.group import InstanceGroup, Machines
from aenv_core.machines.instance import Instance
from aenv_core.machines.instances import Instances
from aenv_core.machines.layouts import egress_of
from aenv_core.model.errors import AenvError, CorruptDataError
from aenv_core.model.machine import NetworkSlot
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.worker import ID_CHARACTERS

logger = logging.getLogger(__name__)


async def recover_instances(
    instances: Instances, rows: Sequence[SandboxRow], others: Sequence[SandboxRow]
) -> dict[str, Machines]:
    """The instances of those rows whose machines all still exist, by sandbox id.

    `others` are the other workers' rows. After a change in the number of workers, a row's machine
    and slot may have names that would make them another worker's.
    """
    running = [row for row in rows if row.machines]
    wanted = {name: index for row in running for name, index in row.machines}
    found: dict[str, Machines] = {}
    worker = instances.peers.worker
    spared = {name: index for row in others for name, index in row.machines}

    def is_own(name: str) -> bool:
        machine_id = name[:ID_CHARACTERS]
        return machine_id in wanted or (worker.owns(name) and machine_id not in spared)

    async def attach_early(row: SandboxRow) -> None:
        for index in range(len(row.machines)):
            with suppress(AenvError):  # `_take_over` reports it, if the machine still exists
                await _attach_origin(instances, row, index, early)

    async def take_over_member(row: SandboxRow, index: int) -> Instance | None:
        name, slot_index = row.machines[index]
        if (machine := machines.get(name)) and (slot := slots.get(slot_index)):
            return await _take_over(instances, machine, slot, row, index)
        if machine:
            await machine.stop()
        return None

    async def take_over(row: SandboxRow) -> None:
        members = await asyncio.gather(
            *(take_over_member(row, at) for at in range(len(row.machines)))
        )
        if whole := await _joined(instances, row, list(filter(None, members))):
            found[row.sandbox.id] = whole
            return
        for member in filter(None, members):
            await asyncio.wait([instances.end(member)])

    async with AsyncExitStack() as early:
        # A VMM can hang on a machine that waits for a block, until its file is attached again.
        await asyncio.gather(*map(attach_early, running))
        if worker.count == 1:
            machines = await instances.vmm.recover(wanted)
        else:
            machines = await cast(WorkerVmm, instances.vmm).recover_own(wanted, is_own)
        in_use = [wanted[name] for name in machines]
        slots = await instances.network.recover(in_use, spared.values())
        # All at once, since a guest may be slow to answer.
        await asyncio.gather(*map(take_over, running))
        volume = instances.snapshots.volume
        kept = {
            disk.name
            for member in (member for each in found.values() for member in each.members)
            for disk in (member.disk, *volume_disks.beside(member.disk, member.snapshot).values())
        }
        await asyncio.to_thread(volume.sweep, volume.private, kept, is_own)
    return found


async def _joined(
    instances: Instances, row: SandboxRow, members: Sequence[Instance]
) -> Machines | None:
    if len(members) < len(row.machines):
        return None
    if not row.sandbox.group:
        return members[0]
    try:
        # The last server may have died in a save.
        await instances.network.set_passing([member.slot for member in members], True)
        snapshot = await instances.snapshots.snapshot(row.snapshot_id)
    except AenvError as error:
        logger.error("Cannot take over sandbox %s: %s", row.sandbox.id, error)
        return None
    group = InstanceGroup(members, snapshot, instances.network)
    group.origin_id = members[0].origin_id
    return group


async def _attach_origin(
    instances: Instances, row: SandboxRow, index: int, held: AsyncExitStack
) -> Snapshot:
    """Attach the files that a member's machine still reads. Returns what it started from."""
    snapshots = instances.snapshots
    origin = (await snapshots.snapshot(row.origin_id or row.snapshot_id)).parts()[index]
    held.enter_context(snapshots.hold(origin))
    for file in instances.files_in_use(origin):
        with suppress(CorruptDataError):  # the machine still has a lost local file open
            await snapshots.attach(file, held)
    return origin


async def _take_over(
    instances: Instances, machine: Machine, slot: NetworkSlot, row: SandboxRow, index: int
) -> Instance | None:
    snapshots, sandbox, machine_id = instances.snapshots, row.sandbox, row.machines[index][0]
    is_frozen, group = sandbox.pause is not None, sandbox.group
    egress = sandbox.egress_in_force
    egress = egress_of(group.layouts, index, egress) if group else egress
    async with AsyncExitStack() as held:
        private = instances.hold_disk(machine_id, held)
        held.push_async_callback(instances.network.release, slot)
        try:
            snapshot = (await snapshots.snapshot(row.snapshot_id)).parts()[index]
            held.enter_context(snapshots.hold(snapshot))
            volume_disks.hold_writable(private, snapshot, held)
            origin = await _attach_origin(instances, row, index, held)
            in_use = instances.files_in_use(origin)
            cause, is_lasting = snapshots.source.failure(in_use) or (None, False)
            if is_lasting:
                raise AenvError(cause)
            # The last server may have died between a change and its record.
            await instances.network.set_egress(slot, egress, needs_gate=False)
            await (machine.freeze() if is_frozen else machine.thaw())
        except AenvError as error:
            logger.error("Cannot take over sandbox %s: %s", sandbox.id, error)
            await machine.stop()
            return None
        instance = instances.assemble(machine_id, machine, snapshot, slot, held)
    instance.is_frozen, instance.is_taken_over = is_frozen, True
    instance.note_egress(egress)
    for totals in (row.totals, *row.totals.sidecars):
        if totals.machine_id == machine_id:
            instance.oom_kills.counts = totals.oom_kills, totals.host_oom_kills
    instance.origin_id, instance.reads_from = origin.id, in_use
    instance.storage_error = sandbox.storage_error or cause
    if not is_frozen:
        instance.connect()
    return instance
