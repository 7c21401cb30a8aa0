"""What is particular to saving with CRIU. The conformance suite has the rest."""

import asyncio
import os
import pickle
import signal
import struct
import subprocess
import sys
from dataclasses import replace

import pytest
import pytest_asyncio

from aenv_container.criu import dump, pack, worker
from aenv_container.criu.protobuf import decode, encode
from aenv_container.processes import anonymous_bytes
from aenv_core.host import cgroups
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.loop import attach_loop
from aenv_core.model.errors import (
    AenvError,
    CannotSaveError,
    CorruptDataError,
    DiskFullError,
    UnsupportedError,
)
from aenv_core.testing.vmm_rig import run, start_python
from aenv_core.testing.vmm_workload import PROGRAM, ask

pytestmark = pytest.mark.asyncio(loop_scope="module")

WAIT = "\nprint('ready'); __import__('signal').pause()"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def template(shared_rig):
    return await shared_rig.template("echo built > /opt/from-template; rm /usr/bin/{tar,gzip}")


@pytest_asyncio.fixture(loop_scope="module")
async def started(rig, template):
    spec = await rig.spec(template)
    return await rig.start(spec), spec


def cgroup_of(rig, spec):
    return Cgroup.of_home(rig.host.instance).child(f"container-{spec.id}")


async def clone(rig, machine, spec):
    copy = await rig.copy_of(await rig.save(machine, spec))
    await machine.thaw()
    return await rig.start(copy), copy


async def test_a_copy_is_confined_as_its_original_but_has_its_own_ids(rig, started):
    confinement = """
        grep -E 'Seccomp|Cap' /proc/self/status; nproc; ulimit -n; hostname
        cat /proc/self/oom_score_adj /proc/sys/net/ipv4/{ping_group_range,ip_unpriv*}
        cd /sys/fs/cgroup; cat memory/memory.limit_in_bytes memory.max {pids/,}pids.max 2>&1
        cut -d: -f3 /proc/self/cgroup | sort -u; cut -d' ' -f5,6 /proc/self/mountinfo | sort
        for script in 'unshare -U true' 'readlink /proc/1/fd/3' ': < /proc/1/mem' \\
            'echo 9 > $(find . -name pids.max)' 'echo 1 > /proc/sys/net/ipv4/ip_forward'
        do sh -c "$script" 2>/dev/null && exit 1; done; ls -A /dev /dev/shm
    """
    machines = [started[0], (await clone(rig, *started))[0]]
    original, copy = [await run(machine, confinement) for machine in machines]
    assert copy == original
    assert len({await run(machine, "head -1 /proc/self/uid_map") for machine in machines}) == 2


async def test_a_machine_at_its_limits_is_saved_and_restored(rig, template):
    spec = await rig.spec(template)
    spec = replace(spec, resources=replace(spec.resources, memory_mb=64), max_processes=12)
    machine = await rig.start(spec)
    cgroup = cgroup_of(rig, spec)
    await start_python(
        machine,
        """if True:
        import mmap, os, signal, time
        def left():
            v1 = os.path.exists("/sys/fs/cgroup/memory")
            name = "memory/memory.usage_in_bytes" if v1 else "memory.current"
            return (64 << 20) - int(open("/sys/fs/cgroup/" + name).read())
        try:
            while os.fork(): pass
            signal.pause()
        except BlockingIOError: pass
        heap = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)
        while left() > 1 << 20: heap.write(b"x" * 4096)
        print("ready"); signal.pause()
        """,
    )
    _, copy = await clone(rig, machine, spec)
    for each in cgroup, cgroup_of(rig, copy):
        assert (len(each.processes()), each.usage().oom_kills) == (12, 0)
        assert 64 << 20 <= each.memory_limit() <= 96 << 20
    assert cgroup.memory_limit() == 64 << 20


async def test_a_sparse_heap_stays_sparse_and_a_full_one_can_be_dropped(rig, started):
    code = """if True:
        import mmap, signal
        sparse, _, full = (mmap.mmap(-1, 32 << 20, mmap.MAP_PRIVATE, prot) for prot in (3, 0, 3))
        sparse[0] = 1; full.write(b"x" * len(full))
        def drop(*_):
            kept = full[-1]; full.madvise(mmap.MADV_DONTNEED)
            open("/result", "w").write(f"{kept} {full[-1]}")
        signal.signal(signal.SIGUSR1, drop)"""
    pid = await start_python(started[0], code + "\n        " + WAIT.strip())
    machine, spec = await clone(rig, *started)
    assert 32 << 20 < anonymous_bytes(cgroup_of(rig, spec)) < 48 << 20
    script = f"kill -USR1 {pid}; until [ -s /result ]; do sleep 0.01; done; cat /result"
    assert await run(machine, script) == "120 0"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (
            "import socket; s = socket.socket(16, 3)\n"
            "s.send(bytes([17, 0, 0, 0, 18, 0, 1, 3]) + bytes(9))  # list the links",
            "netlink socket with unread data",
        ),
        (
            "import os; f = open('/big', 'wb', 0); f.write(bytes(2 << 20)); os.unlink('/big')",
            "deleted file /big",
        ),
        ("import ctypes; assert ctypes.CDLL(None).mq_open(b'/q', 0o102, 0o600, 0) > 0", "queue"),
        (
            "import ctypes, threading, time\n"
            "def go_on():\n"
            "    while 'zombie' not in open('/proc/self/status').read(): pass\n"
            "    print('ready'); time.sleep(600)\n"
            "threading.Thread(target=go_on).start()\n"
            "ctypes.CDLL(None).pthread_exit(0)",
            "main thread has ended",
        ),
    ],
)
async def test_what_cannot_be_saved_is_named(rig, started, monkeypatch, code, reason):
    monkeypatch.setattr(dump, "_GHOST_LIMIT", 1 << 20)
    machine, spec = started
    pid = await start_python(machine, code + WAIT)
    with pytest.raises(CannotSaveError, match=rf"process python3 \(pid {pid}\) .*{reason}"):
        await rig.save(machine, spec)
    assert not cgroup_of(rig, spec).is_thawed()
    await machine.thaw()
    await run(machine, f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done")
    await clone(rig, machine, spec)


async def test_what_could_not_be_restored_is_not_saved(rig, started):
    adopting = "import ctypes, os; ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER\n"
    adopting += "os.system(\"setsid sh -c 'sleep 600 &'\")"
    pid = await start_python(started[0], adopting + WAIT)
    with pytest.raises(
        CannotSaveError, match=rf"another session, and python3 \(pid {pid}\) adopted"
    ):
        await rig.save(*started)


async def test_orphans_and_what_a_package_upgrade_leaves_are_restored(rig, started):
    script = """
        exec >/dev/null 2>&1; setsid sh -c 'sleep 600 &'; bash -mc 'sleep 600 | sleep 600 &'
        mkdir /gone; (cd /gone; exec sleep 600 3</etc/debian_version) & echo $! > /pid
        until grep -q sleep /proc/$!/comm; do :; done; kill -STOP $!
        rm -r /gone /etc/debian_version; cp /usr/bin/sleep /new; mv /new /usr/bin/sleep
    """
    await run(started[0], script)
    machine, _ = await clone(rig, *await clone(rig, *started))
    state = "cut -d' ' -f1-6 /proc/[0-9]*/stat | grep sleep; cat /proc/$(</pid)/fd/3"
    assert await run(machine, state) == await run(started[0], state)


@pytest.mark.parametrize("size", [8 << 10, 20 << 20])
async def test_a_deleted_file_on_a_full_private_disk_is_restored(rig, started, size):
    code = f"import os; f = open('/gone', 'wb', 0); f.write(b'x' * {size}); os.unlink('/gone')"
    pid = await start_python(started[0], code + WAIT)
    await run(started[0], "fallocate -l 2G /fill; cat /dev/zero >> /more; true")
    machine, _ = await clone(rig, *started)
    assert await run(machine, f"wc -c < /proc/{pid}/fd/3") == f"{size}\n"


@pytest.mark.parametrize("room", ["4k", "256k", "8m"])
async def test_a_full_disk_harms_nothing(rig, started, tmp_path, room):
    machine, spec = started
    await start_python(machine, PROGRAM, "user")
    before = await ask(spec)
    subprocess.run(["mount", "-ttmpfs", f"-osize={room}", "aenv-test", tmp_path], check=True)
    try:
        await machine.freeze()
        with pytest.raises(DiskFullError):
            await machine.save(rig.volume.private / f"{spec.id}-copy", tmp_path)
    finally:
        subprocess.run(["umount", tmp_path], check=True)
    await machine.thaw()
    assert (await ask(spec))["state"] == before["state"]


async def test_a_changed_byte_in_the_pack_is_found(rig, started):
    saved = await rig.save(*started)
    file = saved.memory[pack.PACK]
    whole = file.read_bytes()
    for at in 0, 8, 12, 20, 24, 4096, whole.rindex(b"members"):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(CorruptDataError):
            await rig.start(copy := await rig.copy_of(saved))
        assert rig.traces(copy) == []
    rig.vmm.containers.holders.end_unneeded(everything=True)
    assert os.listdir(rig.host.home / "container/restoring") == []


async def test_memory_restores_from_block_devices(rig, started):
    await start_python(started[0], PROGRAM, "user")
    before, saved = await ask(started[1]), await rig.save(*started)
    loops = {name: attach_loop(file, read_only=True) for name, file in saved.memory.items()}
    copy = await rig.copy_of(replace(saved, memory={name: loops[name].path for name in loops}))
    try:
        await rig.start(copy)
    finally:
        for loop in loops.values():
            loop.close()
    assert (await ask(copy))["state"] == before["state"]


async def test_memory_from_a_cpu_with_more_features_is_refused(rig, started):
    def with_every_feature(message, path):
        if not path:
            return encode((n, 0xFFFFFFFF if n == 6 else value) for n, value in decode(message))
        return encode((n, with_every_feature(value, path[1:])) for n, value in decode(message))

    saved = await rig.save(*started)
    folder = saved.disk.with_name("changed")
    folder.mkdir()
    pack.unpack(saved.memory, folder)
    image = (folder / "cpuinfo.img").read_bytes()
    entry = with_every_feature(image[12:], [1])
    (folder / "cpuinfo.img").write_bytes(image[:8] + struct.pack("=I", len(entry)) + entry)
    memory = {name: folder / name for name in pack.pack(folder, has_tcp=False)}
    with pytest.raises(UnsupportedError, match="saved on a CPU"):
        await rig.start(copy := await rig.copy_of(replace(saved, memory=memory)))
    assert rig.traces(copy) == []


async def test_a_machine_ends_if_criu_dies_inside_it(rig, started, monkeypatch):
    def kill_criu(*_):
        for pid in Cgroup.of_home(rig.host.instance).child("savers").processes():
            os.kill(pid, signal.SIGKILL)

    monkeypatch.setattr("aenv_container.container.clone", kill_criu)
    with pytest.raises(AenvError, match="CRIU died"):
        await rig.save(*started)
    assert await started[0].wait()


async def test_a_stuck_restore_is_given_up(rig, started, monkeypatch):
    def stop_criu(*_):
        for pid in cgroup_of(rig, copy).processes():
            os.kill(pid, signal.SIGSTOP)

    copy = await rig.copy_of(await rig.save(*started))
    monkeypatch.setattr(worker, "seconds_for", lambda _: 1)
    monkeypatch.setattr("aenv_container.criu.restore.plug_veth", stop_criu)
    with pytest.raises(AenvError, match="did not finish"):
        await rig.start(copy)
    assert rig.traces(copy) == []


DYING_SERVER = """
import os, pickle, sys
from aenv_container.containers import Containers
from aenv_container.criu import worker
from aenv_container.criu.self_test import working_criu
from aenv_container.settings import ContainerSettings
host, name, folder, last_step = pickle.load(sys.stdin.buffer)
exchange = worker._exchange
def die_at_last_step(link, request, on_step, deadline):
    return exchange(link, request, lambda step, _: step == last_step and os._exit(9), deadline)
worker._exchange = die_at_last_step
containers = Containers(host, working_criu(ContainerSettings(), host), merge_memory=False)
container = containers.recover([name])[name]
container.freeze()
container.save(folder / "disk", folder)
"""


@pytest.mark.parametrize("step", ["pre-dump", "network-lock", "post-dump", "network-unlock"])
async def test_a_machine_is_whole_after_its_server_died_saving_it(rig, started, tmp_path, step):
    machine, spec = started
    await start_python(machine, PROGRAM, "user")
    before = await ask(spec)
    task = pickle.dumps((rig.host, spec.id, tmp_path, step))
    assert subprocess.run([sys.executable, "-c", DYING_SERVER], input=task).returncode == 9
    machine = (await rig.reopen([spec.id]))[spec.id]
    assert cgroup_of(rig, spec).memory_limit() == spec.resources.memory_mb << 20
    _, copy = await clone(rig, machine, spec)
    for answer in await asyncio.gather(ask(spec), ask(copy)):
        assert answer["state"] == before["state"]


async def test_a_host_without_cgroup_v2_freezes_with_v1(rig, template, monkeypatch):
    """On a host with only v2 this repeats what other tests do."""
    found = cgroups.hierarchies()
    monkeypatch.setattr(
        cgroups, "hierarchies", lambda: replace(found, v2=None) if found.v1 else found
    )
    await rig.reopen()
    try:
        machine = await rig.start(spec := await rig.spec(template))
        await start_python(machine, PROGRAM, "user")
        before = await ask(spec)
        restored, copy = await clone(rig, machine, spec)
        assert (await ask(copy))["state"] == before["state"]
        await asyncio.gather(machine.freeze(), restored.freeze())
        await machine.stop()
        await rig.reopen()
        assert Cgroup.of_home(rig.host.instance).children() == {
            "gate",
            "holders",
            "savers",
            "sizers",
        }
    finally:
        monkeypatch.undo()
        await rig.reopen()


async def test_criu_has_left_a_copy_when_its_restore_returns(rig, started):
    original = len(cgroup_of(rig, started[1]).processes())
    for _ in range(5):
        _, copy = await clone(rig, *started)
        assert len(cgroup_of(rig, copy).processes()) == original
