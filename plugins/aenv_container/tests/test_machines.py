"""The backend with real namespaces and disks."""

import asyncio
import os
import subprocess
from dataclasses import replace

import pytest

from aenv_core.model.errors import CorruptDataError
from aenv_core.model.guest import Command
from aenv_core.testing.vmm_rig import connected, run, shell

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_an_image_cannot_redirect_the_mounts(rig, tmp_path):
    tree, outside, image = tmp_path / "tree", tmp_path / "outside", tmp_path / "image"
    tree.mkdir()
    outside.mkdir(0o777)
    for name in ("dev", "proc", "sys"):
        (tree / name).symlink_to(outside)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-b4096", "-d", tree, image, "8M"], check=True)
    spec = await rig.spec()
    machine = await rig.vmm.start(replace(spec, disks=replace(spec.disks, image=image)))
    async with connected(machine.connect) as guest:
        assert (await guest.files.stat("/dev")).symlink_target is None
        assert (await guest.files.stat("/proc/1/status")).owner
    await machine.stop()
    assert os.listdir(outside) == []


async def test_a_failed_start_names_its_cause_and_leaves_nothing(rig):
    spec = await rig.spec()
    spec.disks.private.write_bytes(bytes(1 << 20))
    with pytest.raises(CorruptDataError, match="mount the private disk"):
        await rig.vmm.start(spec)
    assert rig.traces(spec) == []


async def test_a_replaced_disk_is_not_taken_for_the_one_in_use(rig):
    path, other = [await rig.template(f"echo {word} > /word") for word in ("old", "new")]
    first = await rig.start(await rig.spec(path))
    other.replace(path)
    second = await rig.start(await rig.spec(path))
    assert [await run(machine, "cat /word") for machine in (first, second)] == ["old\n", "new\n"]


async def test_busy_sandboxes_on_one_core_are_moved_apart(rig, monkeypatch):
    cores = sorted(os.sched_getaffinity(0))
    specs = [await rig.spec() for _ in range(len(cores) + 1)]
    machines = [await rig.vmm.start(spec) for spec in specs]
    ticks = iter(range(100, 10**9, 100))

    def one_full_core():
        """The real figures depend on what else the host runs."""
        now = next(ticks)
        return {core: (0 if core == cores[0] else now, now) for core in cores}

    monkeypatch.setattr("aenv_container.cores._core_ticks", one_full_core)
    async with connected(machines[0].connect) as first, connected(machines[-1].connect) as last:

        async def distinct_pins():
            return len({await shell(guest, "taskset -p 1") for guest in (first, last)})

        assert await distinct_pins() == 1
        for guest in (first, last):
            await guest.processes.start(Command(["sh", "-c", "while :; do :; done"]))
        async with asyncio.timeout(30):
            while await distinct_pins() < min(2, len(cores)):
                await asyncio.sleep(0.2)
    await asyncio.gather(*(machine.stop() for machine in machines))
