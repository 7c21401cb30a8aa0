"""The backend with real namespaces and disks."""

import asyncio
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import pytest_asyncio

from aenv_core.host.cgroups import Cgroup
from aenv_core.model.errors import AenvError
from aenv_core.model.guest import Command
from tests.support.rig import connected, open_rig, shell

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig():
    async with open_rig() as rig:
        yield rig


def traces(rig, spec):
    served = "".join(
        path.read_text() for path in Path("/sys/block").glob("loop*/loop/backing_file")
    )
    names = [*Cgroup.of_home(rig.host.instance).children(), *served.split()]
    return [name for name in names if spec.id in name]


async def test_a_kept_disk_is_a_valid_lower_layer(rig):
    template = await rig.template(
        "rm /etc/debian_version; mv /usr/share/doc /doc; chmod 600 /etc/passwd;"
        "rm -r /etc/apt; mkdir /etc/apt; echo new > /etc/apt/only; chown 7:8 /etc/apt/only;"
        "dd if=/dev/urandom of=/gone bs=1M count=100 oflag=direct; rm /gone"
    )
    assert template.stat().st_blocks * 512 < 80 << 20
    assert subprocess.run(["e2fsck", "-fn", template], capture_output=True).returncode == 0
    machine = await rig.vmm.start(await rig.spec(template))
    async with connected(machine.connect) as guest:
        assert await shell(guest, "ls /etc/apt; stat -c %u:%g /etc/apt/only") == "only\n7:8\n"
        await shell(guest, "test ! -e /etc/debian_version -a -d /doc/bash && grep root /etc/passwd")
    await machine.stop()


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
    with pytest.raises(AenvError, match="mount the private disk"):
        await rig.vmm.start(spec)
    assert traces(rig, spec) == []


async def test_an_abandoned_start_leaves_nothing(rig):
    spec = await rig.spec()
    starting = asyncio.create_task(rig.vmm.start(spec))
    await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting])
    assert traces(rig, spec) == []


async def test_stop_ends_everything_and_can_be_repeated(rig):
    spec = await rig.spec()
    machine = await rig.vmm.start(spec)
    async with connected(machine.connect) as guest:
        await shell(guest, "setsid sleep 600 >/dev/null 2>&1 &")
    usage = await machine.usage()
    assert usage.cpu_seconds > 0
    assert usage.memory_bytes > 0
    assert traces(rig, spec)
    await asyncio.gather(machine.stop(), machine.stop())
    assert await machine.wait() == "it was stopped"
    assert traces(rig, spec) == []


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
