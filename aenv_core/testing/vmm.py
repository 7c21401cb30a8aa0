"""The conformance suite for VMMs. Its rig needs root, and the base image or a way to build that.

@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig():
    async with open_rig(PROVIDER, settings) as rig:
        yield rig

class TestMyVmm(VmmSuite):
    pass
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import pytest
import pytest_asyncio

from aenv_core.host import changes
from aenv_core.host.retries import retry
from aenv_core.interfaces.vmm import (
    BlankMachine,
    BlankVmm,
    LayeredMachine,
    Machine,
    MemberMachine,
    SharingMachine,
    TrimmableMachine,
    WorkerVmm,
)
from aenv_core.model.errors import AenvError, CannotSaveError, CorruptDataError
from aenv_core.model.group import Mount, address_of
from aenv_core.model.guest import Command, TerminalSize
from aenv_core.model.machine import MachineSpec, Membership
from aenv_core.testing.vmm_rig import Rig, connected, read_to_exit, run, start_python
from aenv_core.testing.vmm_workload import PROGRAM, ask

T = TypeVar("T")

_TRACED = """
import ctypes, os, time
if not (child := os.fork()): time.sleep(600)
assert ctypes.CDLL(None).ptrace(0x4206, child, 0, 0) == 0  # PTRACE_SEIZE
print("ready"); time.sleep(600)
"""
_READING_ATTEMPTS = 20


@pytest.mark.asyncio(loop_scope="module")
class BasicVmmSuite:
    """The tests that need no Linux in the guest. They call every method of the VMM role.

    Their guests run only `echo`, `cat` and `sleep`. The fixture `shared_rig` is yours to provide.
    """

    _daemon_script = "sleep infinity &"

    @pytest_asyncio.fixture(loop_scope="module")
    async def rig(self, shared_rig: Rig) -> AsyncIterator[Rig]:
        yield shared_rig
        await shared_rig.stop_all()

    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def template(cls, shared_rig: Rig) -> Path:
        """A template disk. It is built once, since machines only read it and a boot is slow."""
        return await shared_rig.template("echo built > /opt/from-template")

    @pytest.fixture
    def saves_memory(self, rig: Rig) -> None:
        """Fails on a host that cannot save memory. Override this for a VMM that never can."""
        assert not rig.vmm.capabilities.cannot_save_memory

    async def _fill_memory(self, machine: Machine) -> None:
        await run(machine, "echo something > /dev/shm/held")

    @pytest.mark.usefixtures("saves_memory")
    async def test_a_members_volume_is_in_its_copy(self, rig: Rig, template: Path) -> None:
        machine = await rig.start(spec := await rig.spec(template))
        if not isinstance(machine, MemberMachine):
            pytest.skip("this VMM runs no groups")
        await machine.join(address_of(0), "first")
        for path in "/mnt/early", "/mnt/data":
            await machine.mount(Mount(path, "data"), spec.disks.private)
        await machine.unmount("/mnt/early")
        await run(machine, "echo kept > /mnt/data/word")

        copy_spec = await rig.copy_of(await rig.save(machine, spec))
        membership = Membership(address_of(0), {"data": copy_spec.disks.private})
        copy = await rig.start(replace(copy_spec, membership=membership))
        reading = asyncio.create_task(run(copy, "cat /mnt/data/word"))
        assert not (await asyncio.wait([reading], timeout=0.2))[0], "it was not restored frozen"
        await copy.thaw()
        assert await reading == "kept\n"

    async def test_an_abandoned_start_leaves_nothing(self, rig: Rig) -> None:
        spec = await rig.spec()
        starting = asyncio.create_task(rig.start(spec))
        await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
        assert rig.traces(spec) == []

    @pytest.mark.parametrize("frozen", [False, True])
    async def test_stop_ends_everything_and_can_be_repeated(self, rig: Rig, frozen: bool) -> None:
        machine = await rig.start(spec := await rig.spec())
        await run(machine, self._daemon_script)
        usage = await machine.usage()
        assert min(usage.cpu_seconds, usage.memory_bytes, usage.unsaved_bytes) > 0
        if frozen:
            await machine.freeze()
        await asyncio.gather(machine.stop(), machine.stop())
        assert await machine.wait()
        assert rig.traces(spec) == []
        with pytest.raises(AenvError):
            await machine.freeze()

    async def test_a_machine_tells_its_state_and_can_be_interrupted(
        self, rig: Rig, template: Path
    ) -> None:
        began = time.monotonic()
        machine = await rig.start(spec := await rig.spec(template))
        await run(machine, "echo kept > /mark")
        await machine.flush()
        reading = await _patiently(machine.measure)
        assert 0 < reading.memory_bytes < spec.resources.memory_mb << 20
        assert not await machine.has_lost_writes()
        assert (await machine.console()).isprintable()
        if isinstance(machine, TrimmableMachine):
            assert 0 < await _patiently(machine.used_disk_bytes) < reading.disk_total_bytes
            await machine.trim()
        if isinstance(machine, SharingMachine):
            machine.favour(True)
            assert 0 <= machine.cpu_wait_seconds() < time.monotonic() - began
            machine.favour(False)
        assert await run(machine, "cat /mark /opt/from-template") == "kept\nbuilt\n"
        if isinstance(machine, LayeredMachine):
            await run(machine, "echo changed > /opt/from-template")
            found = changes.changes_in(await machine.read_layers(changes.to_list(0)))
            files = {each.path: (each.type, each.size) for each in found}
            assert (files["/mark"], files["/opt/from-template"]) == (("added", 5), ("modified", 8))
        # The core interrupts a call that holds up a stop. Either may win, but the call must end.
        flushing = asyncio.create_task(machine.flush())
        await asyncio.sleep(0)
        machine.interrupt()
        with suppress(AenvError):
            await flushing
        await machine.stop()
        assert await machine.wait()
        assert rig.traces(spec) == []
        assert (await machine.console()).isprintable()
        assert not await machine.has_lost_writes()

    @pytest.mark.usefixtures("saves_memory")
    async def test_a_copy_has_the_memory_and_disk_of_the_moment_of_the_save(
        self, rig: Rig, template: Path
    ) -> None:
        machine = await rig.start(spec := await rig.spec(template))
        await run(machine, "echo disk > /mark; echo memory > /dev/shm/mark")
        if rig.vmm.capabilities.resizes:
            larger = replace(spec.resources, memory_mb=2 * spec.resources.memory_mb)
            await machine.resize(larger)
            spec = replace(spec, resources=larger)
        await machine.freeze()  # `rig.save` freezes the machine again, which must be harmless
        saved = await rig.save(machine, spec)
        await machine.thaw()
        await run(machine, "echo later > /mark; echo later > /dev/shm/mark")
        copy = await rig.start(await rig.copy_of(saved))
        assert await run(copy, "cat /mark /dev/shm/mark") == "disk\nmemory\n"
        await run(copy, "echo copy > /mark; echo copy > /dev/shm/mark")
        assert await run(machine, "cat /mark /dev/shm/mark") == "later\nlater\n"

    @pytest.mark.usefixtures("saves_memory")
    async def test_damaged_memory_is_refused(self, rig: Rig, template: Path) -> None:
        machine = await rig.start(spec := await rig.spec(template))
        await self._fill_memory(machine)
        saved = await rig.save(machine, spec)
        short, absent = saved.disk.with_name("short"), saved.disk.with_name("absent")
        for name, file in saved.memory.items():
            short.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
            for damaged in short, absent:
                copy = await rig.copy_of(replace(saved, memory={**saved.memory, name: damaged}))
                with pytest.raises(CorruptDataError):
                    await rig.start(copy)
                assert rig.traces(copy) == []

    @pytest.mark.usefixtures("saves_memory")
    async def test_each_save_of_a_series_has_its_own_moment(self, rig: Rig, template: Path) -> None:
        machine, saves = await rig.start(spec := await rig.spec(template)), []
        await self._fill_memory(machine)
        for word in ("first", "second"):
            await run(machine, f"echo {word} > /dev/shm/mark")
            saves.append(await rig.save(machine, spec))
            await machine.thaw()
        copies = [await rig.start(await rig.copy_of(saved)) for saved in saves]
        assert [await run(copy, "cat /dev/shm/mark") for copy in copies] == ["first\n", "second\n"]

    @pytest.mark.usefixtures("saves_memory")
    async def test_a_blank_becomes_its_templates_machine(self, rig: Rig, template: Path) -> None:
        if not isinstance(rig.vmm, BlankVmm):
            pytest.skip("this VMM has no blanks")
        used, unused, forgotten = specs = [await rig.spec(template) for _ in range(3)]
        blanks = [await rig.start_blank(spec) for spec in specs]
        assert isinstance(blanks[0], BlankMachine)
        await blanks[0].give_disks(rig.image, template)
        await run(blanks[0], "echo kept > /mark")
        await blanks[1].stop()
        await _until_gone(rig, [unused])
        machine = (await rig.reopen([used.id]))[used.id]
        copy = await rig.start(await rig.copy_of(await rig.save(machine, used)))
        assert await run(copy, "cat /mark /opt/from-template") == "kept\nbuilt\n"
        await _until_gone(rig, [forgotten])

    async def test_a_worker_recovers_only_its_own(self, rig: Rig) -> None:
        if not isinstance(rig.vmm, WorkerVmm):
            pytest.skip("this VMM runs in one worker")
        wanted, unwanted, others = specs = [await rig.spec() for _ in range(3)]
        for spec in specs:
            await run(await rig.start(spec), "echo kept > /dev/shm/mark")
        found = await rig.reopen([wanted.id], lambda name: not name.startswith(others.id))
        assert found.keys() == {wanted.id}
        await _until_gone(rig, [unwanted])
        machine = (await rig.reopen([others.id]))[others.id]
        assert await run(machine, "cat /dev/shm/mark") == "kept\n"

    async def test_recovery_keeps_the_wanted_and_ends_the_rest(self, rig: Rig) -> None:
        specs = [await rig.spec() for _ in range(4)]
        machines = [await rig.start(spec) for spec in specs]
        for machine, spec in zip(machines, specs, strict=True):
            await run(machine, f"echo {spec.id} > /dev/shm/id")
        await machines[1].freeze()
        await machines[3].freeze()
        found = await rig.reopen([specs[0].id, specs[1].id, "unknown"])
        assert found.keys() == {specs[0].id, specs[1].id}
        for name, machine in found.items():
            await machine.thaw()
            assert await run(machine, "cat /dev/shm/id") == f"{name}\n"
            await machine.stop()
        await _until_gone(rig, specs)


class VmmSuite(BasicVmmSuite):
    """The whole suite, for a VMM that runs Linux."""

    generations = 3
    busy_saves = 8
    """Lower these two where a save takes long."""
    _daemon_script = "setsid sleep 600 >/dev/null 2>&1 &"

    async def _fill_memory(self, machine: Machine) -> None:
        await start_python(
            machine, "heap = b'x' * (20 << 20); print('ready'); __import__('signal').pause()"
        )

    @pytest.mark.usefixtures("saves_memory")
    async def test_an_images_disks_stack_in_order(self, rig: Rig, template: Path) -> None:
        if (most := rig.vmm.capabilities.max_image_disks) < 3:
            pytest.skip("this VMM stacks too few disks")
        scripts = [f"echo {n} > top; echo {n} > own-{n}" for n in range(most - 2)]
        scripts.append("mkdir etc; mknod etc/debian_version c 0 0")
        look = "cat /top /own-0 /opt/from-template; test ! -e /etc/debian_version"
        wanted = f"{most - 3}\n0\nbuilt\n"
        machine = await rig.start(spec := await rig.stacked(await rig.spec(template), scripts))
        copy = await rig.start(await rig.copy_of(await rig.save(machine, spec)))
        assert await run(copy, look) == wanted
        if isinstance(copy, LayeredMachine):
            await run(copy, "echo changed | tee /own-0 /etc/debian_version /etc/shells")
            found = changes.changes_in(await copy.read_layers(changes.to_list(0)))
            types = {each.path: each.type for each in found}
            paths = "/own-0", "/etc/shells", "/etc/debian_version"
            assert [types[path] for path in paths] == ["modified", "modified", "added"]
        building = await rig.spec()
        stack = replace(spec.disks, template=None, private=building.disks.private)
        assert await run(await rig.start(replace(building, disks=stack)), "cat /own-0") == "0\n"
        if isinstance(rig.vmm, BlankVmm):
            blank = await rig.start_blank(await rig.spec())
            assert isinstance(blank, BlankMachine)
            await blank.give_disks(stack.image, template, *stack.below_image)
            assert await run(blank, look) == wanted

    async def test_a_kept_disk_is_a_valid_lower_layer(self, rig: Rig) -> None:
        template = await rig.template(
            "rm /etc/debian_version; mv /usr/share/doc /doc; chmod 600 /etc/passwd;"
            "rm -r /etc/apt; mkdir /etc/apt; echo new > /etc/apt/only; chown 7:8 /etc/apt/only;"
            "dd if=/dev/urandom of=/gone bs=1M count=100 oflag=direct; rm /gone"
        )
        assert template.stat().st_blocks * 512 < 80 << 20
        await _check_file_system(template)
        machine = await rig.start(await rig.spec(template))
        assert await run(machine, "ls /etc/apt; stat -c %u:%g /etc/apt/only") == "only\n7:8\n"
        await run(machine, "test ! -e /etc/debian_version -a -d /doc/bash && grep root /etc/passwd")

    async def test_it_measures_what_the_guest_uses(self, rig: Rig, template: Path) -> None:
        machine = await rig.start(spec := await rig.spec(template))
        before = await _patiently(machine.measure)
        await run(
            machine, "head -c 8M /dev/zero >/data && head -c 24M /dev/zero >/dev/shm/held && sync"
        )
        after = await _patiently(machine.measure)
        assert after.cpu_seconds > before.cpu_seconds
        assert 8 << 20 <= after.disk_bytes - before.disk_bytes < 9 << 20
        assert after.disk_bytes < after.disk_total_bytes <= spec.resources.disk_mb << 20
        assert 16 << 20 < after.memory_bytes - before.memory_bytes < 48 << 20
        assert after.cache_bytes >= 8 << 20
        if isinstance(machine, TrimmableMachine):
            used, taken = (
                await _patiently(machine.used_disk_bytes),
                spec.disks.private.stat().st_blocks,
            )
            await run(machine, "rm /data && sync")
            assert used - await _patiently(machine.used_disk_bytes) >= 7 << 20
            await machine.trim()
            assert (taken - spec.disks.private.stat().st_blocks) * 512 >= 4 << 20

    async def test_memory_that_a_resize_adds_can_be_used(self, rig: Rig) -> None:
        if not rig.vmm.capabilities.resizes:
            pytest.skip("this VMM sets a machine's size only when it boots")
        machine = await rig.start(spec := await rig.spec())
        size = spec.resources.memory_mb
        await machine.resize(replace(spec.resources, memory_mb=2 * size))
        fill = f"python3 -c 'print(len(b\"x\" * ({size + 64} << 20)) >> 20)'"
        assert int(await run(machine, fill)) == size + 64

    async def test_a_frozen_machine_does_not_run_even_as_it_stops(
        self, rig: Rig, template: Path
    ) -> None:
        machine = await rig.start(spec := await rig.spec(template))
        await start_python(
            machine, "print('ready')\nwhile True: print(end='x', file=open('/count', 'a'))"
        )
        await machine.freeze()
        await machine.thaw()
        await machine.thaw()
        await run(machine, "n=$(wc -c </count); until [ $(wc -c </count) != $n ]; do :; done")
        await machine.flush()
        await machine.freeze()
        saved = await rig.save(machine, spec, memory=False)
        await asyncio.sleep(0.2)
        await machine.stop(keep_disk=True)
        await _check_file_system(saved.disk)
        disks = saved.disk, spec.disks.private
        copies = [await rig.start(await rig.spec(template, disk)) for disk in disks]
        at_save, at_stop = [await run(copy, "wc -c </count") for copy in copies]
        assert at_save == at_stop

    @pytest.mark.usefixtures("saves_memory")
    async def test_all_state_survives_generations_of_clones(self, rig: Rig, template: Path) -> None:
        machine = await rig.start(spec := await rig.spec(template))
        await start_python(machine, PROGRAM, "user")
        async with connected(machine.connect) as guest:
            bash = Command(["bash"], user="user", terminal=TerminalSize(80, 24))
            terminal = (await guest.processes.start(bash)).pid
            await guest.processes.write(terminal, b"kept=42\n")
        before = await ask(spec)
        for _ in range(self.generations):
            saved = await rig.save(machine, spec)
            await machine.thaw()
            specs = [spec, *[await rig.copy_of(saved) for _ in range(3)]]
            machines = [machine, *await asyncio.gather(*map(rig.start, specs[1:]))]
            earliest = time.time()
            async with connected(machines[-1].connect) as guest:
                await guest.ping()
            answers = await asyncio.gather(*map(ask, specs))
            for answer in answers:
                changed = answer["state"].items() ^ before["state"].items()
                assert not changed, changed
                assert answer["asked"] == before["asked"] + 1
                assert answer["monotonic"] > before["monotonic"]
            assert earliest - 1 < answers[-1]["wall"] < time.time() + 1
            assert len({answer["random"] for answer in answers}) == len(answers)
            await asyncio.gather(*(other.stop() for other in machines[:-1]))
            machine, spec, before = machines[-1], specs[-1], answers[-1]
        async with connected(machine.connect) as guest:
            reader = await guest.processes.attach(terminal)
            await guest.processes.write(terminal, b"exit $kept\n")
            assert (await read_to_exit(reader))[1].code == 42

    @pytest.mark.usefixtures("saves_memory")
    async def test_a_busy_machine_can_always_be_saved(self, rig: Rig, template: Path) -> None:
        machine = await rig.start(spec := await rig.spec(template))
        spawning = "import subprocess; print('ready')\nwhile True: subprocess.check_call('true')"
        pid = await start_python(machine, spawning)
        for _ in range(self.busy_saves):
            saved = await rig.save(machine, spec)
            await machine.stop()
            machine = await rig.start(spec := await rig.copy_of(saved))
            await run(machine, f"sleep 0.02; kill -0 {pid}")

    @pytest.mark.usefixtures("saves_memory")
    async def test_an_outside_connection_outlasts_a_save_and_is_reset_in_a_copy(
        self, rig: Rig, template: Path
    ) -> None:
        machine = await rig.start(spec := await rig.spec(template))
        await start_python(
            machine,
            "import socket; server = socket.create_server(('', 7000)); print('ready')\n"
            "peer = server.accept()[0]\n"
            "try:\n"
            "    while True: peer.sendall(peer.recv(1 << 16))\n"
            "except ConnectionError: open('/reset', 'w')",
        )
        reader, writer = await asyncio.open_connection(str(spec.network.address), 7000)
        data = bytes(range(256)) * 40_000
        writer.write(data)
        first = await reader.readexactly(1)
        saved = await rig.save(machine, spec)
        await machine.thaw()
        assert first + await reader.readexactly(len(data) - 1) == data
        for each in saved, await rig.save(machine, spec):  # busy, then idle
            copy = await rig.start(await rig.copy_of(each))
            await run(copy, "timeout 60 sh -c 'until [ -e /reset ]; do sleep 0.02; done'")
        writer.close()

    @pytest.mark.usefixtures("saves_memory")
    async def test_a_traced_process_is_saved_or_named(self, rig: Rig, template: Path) -> None:
        machine = await rig.start(spec := await rig.spec(template))
        tracer = await start_python(machine, _TRACED)
        machines = [machine]
        try:
            machines.append(await rig.start(await rig.copy_of(await rig.save(machine, spec))))
        except CannotSaveError as error:
            refusal = str(error)
        assert len(machines) == 2 or f"python3 (pid {tracer + 1})" in refusal
        await machine.thaw()
        for each in machines:
            await run(each, f"grep -x 'TracerPid:.{tracer}' /proc/{tracer + 1}/status")


async def _check_file_system(disk: Path) -> None:
    checker = await asyncio.create_subprocess_exec("e2fsck", "-fn", disk)
    assert await checker.wait() == 0


async def _patiently(ask_guest: Callable[[], Awaitable[T]]) -> T:
    """Asks again after a failure, since a slow host may not hear from the guest in time."""
    return await retry(ask_guest, [0] * _READING_ATTEMPTS, lambda e: isinstance(e, AenvError))


async def _until_gone(rig: Rig, specs: Sequence[MachineSpec]) -> None:
    async with asyncio.timeout(60):
        while any(map(rig.traces, specs)):  # noqa: ASYNC110 (the kernel sends no notice)
            await asyncio.sleep(0.02)
