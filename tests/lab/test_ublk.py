"""Block storage over ublk, and both kinds of sandbox on its devices."""

import asyncio
import errno
import subprocess
from contextlib import ExitStack
from dataclasses import replace

import pytest

from aenv_core.model.errors import CorruptDataError
from aenv_core.testing.vmm_rig import run
from aenv_firecracker.memory import PAGES_FORMAT
from aenv_overlaybd.link import ENDED
from aenv_overlaybd.server.ublk_control import devices_of
from tests.support.blocks import CHUNK, DiskSource, Source, read, temporary_home, until
from tests.support.rig import open_firecracker_rig, open_rig


@pytest.fixture(scope="module")
def home():
    subprocess.run(["modprobe", "-a", "ublk_drv", "fuse"], check=True)
    with temporary_home() as home:
        yield home
    assert devices_of(home.host.instance) == []


async def test_a_device_through_errors_a_restart_a_crash_and_its_release(home):
    source = Source(format="ext4")
    async with home.open() as storage:
        paths = await asyncio.gather(*(storage.attach(source.file, source) for _ in range(3)))
        (path,) = set(paths)
        assert path.is_block_device()
        assert not source.reads, "the kernel looked for partitions"
        with pytest.raises(PermissionError), path.open("r+b", buffering=0) as device:
            device.write(bytes(4096))
        source.failures = [CorruptDataError("garbled")] * 100
        with pytest.raises(OSError, match="Input/output"):
            await read(path, 1)
        await until(lambda: ("garbled", False) in source.reports)
        source.failures.clear(), source.reads.clear()
        assert await read(path, 2) == source.part(2)
    assert await read(path, 2) == source.part(2)
    waiting = asyncio.create_task(asyncio.to_thread(path.read_bytes))
    async with home.open(idle_seconds=0) as storage:
        assert await storage.attach(source.file, source) == path
        assert await waiting == source.content
        assert list(source.reads.values()) == [1] * 8

        stalled = Source("stalled", format="ext4")
        stalled.allowed.clear()
        waiting = asyncio.create_task(read(await storage.attach(stalled.file, stalled)))
        await until(lambda: stalled.reads)
        with ExitStack() as held:
            held.enter_context(path.open("rb"))  # as a sandbox that is still being ended
            home.crash()
            (outcome,) = await asyncio.gather(waiting, return_exceptions=True)
            assert outcome == b"" or outcome.errno == errno.EIO  # a dead device has no length
            await until(lambda: (ENDED, True) in source.reports)
            path = await storage.attach(source.file, source)
        assert len(devices_of(home.host.instance)) == 1
        assert await read(path, 5) == source.part(5)
        await storage.release(source.file), await storage.release(source.file)
        await until(lambda: not devices_of(home.host.instance))


@pytest.mark.large
async def test_a_microvm_and_a_container_run_from_a_device(home):
    async def start(rig, path):
        spec = await rig.spec()
        size = replace(spec.resources, memory_mb=128)
        spec = replace(spec, resources=size, disks=replace(spec.disks, image=path))
        machine = await rig.start(spec)
        assert "Debian" in await run(machine, "echo kept > /dev/shm/word && cat /etc/os-release")
        return machine, spec

    async with home.open(devices="ublk") as storage, open_firecracker_rig() as microvms:
        disk = DiskSource(microvms.image)
        path = await storage.attach(disk.file, disk)
        assert path.name.startswith("ublkb")
        async with open_rig() as containers:
            await start(containers, path)
        saved = await microvms.save(*await start(microvms, path))
        await microvms.stop_all()

        pages = DiskSource(saved.memory["pages"], PAGES_FORMAT)
        memory = {**saved.memory, "pages": await storage.attach(pages.file, pages)}
        copy = await microvms.start(await microvms.copy_of(replace(saved, memory=memory)))
        assert await run(copy, "cat /dev/shm/word") == "kept\n"
        assert 0 < len(pages.reads) * CHUNK < pages.file.size
        await microvms.stop_all()
        await storage.release(disk.file), await storage.release(pages.file)
    assert disk.reports == pages.reports == []
