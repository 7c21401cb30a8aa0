"""Real Firecracker: the conformance suite, and what only a microVM does."""

import asyncio
import hashlib
import os
import signal
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytest_asyncio

from aenv_core.model.errors import AenvError, CannotSaveError, DiskFullError, UnsupportedError
from aenv_core.model.guest import Command, Exit
from aenv_core.model.machine import Resources
from aenv_core.testing.vmm import VmmSuite
from aenv_core.testing.vmm_rig import connected, run, shell, start_python
from aenv_firecracker import memory, requests, trial
from aenv_firecracker.jail import Jail
from aenv_firecracker.probe import probe
from benchmarks.start_steps import count_steps, system_calls
from tests.support.readings import check_readings
from tests.support.rig import firecracker_settings, open_firecracker_rig

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig():
    async with open_firecracker_rig(idle_seconds=2) as rig:
        yield rig


class TestFirecracker(VmmSuite):
    generations, busy_saves = 2, 3
    large = (
        "test_a_frozen_machine_does_not_run_even_as_it_stops",
        "test_a_kept_disk_is_a_valid_lower_layer",
        "test_a_members_volume_is_in_its_copy",
        "test_a_worker_recovers_only_its_own",
        "test_an_outside_connection_outlasts_a_save_and_is_reset_in_a_copy",
        "test_damaged_memory_is_refused",
    )


@pytest_asyncio.fixture(loop_scope="module")
async def rig(shared_rig):
    yield shared_rig
    await shared_rig.stop_all()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def booted(shared_rig):
    """Saved once, since a boot takes long in the lab."""
    spec = await shared_rig.spec(await shared_rig.template("true"))
    machine = await shared_rig.start(spec)
    await run(machine, "true")
    saved = await shared_rig.save(machine, spec)
    await machine.stop()
    return saved


@pytest_asyncio.fixture(loop_scope="module")
async def clone(rig, booted):
    async def clone(saved=booted):
        spec = await rig.copy_of(saved)
        return await rig.start(spec), spec

    return clone


def process_of(machine):
    return Path("/proc", str(machine.blocking.jail.vmm.pid))


async def test_each_vm_is_jailed_and_maps_the_one_memory_file(clone, booted):
    pairs = [await clone(), await clone()]
    uids = set()
    for machine, spec in pairs:
        process = process_of(machine)
        for thread in (process / "task").iterdir():
            status = dict(line.split(":", 1) for line in (thread / "status").open())
            if not status["Name"].strip().startswith("kvm-"):  # the kernel's own
                assert (status["Seccomp"].strip(), int(status["CapEff"], 16)) == ("2", 0)
                uids.update(status["Uid"].split())
        assert spec.id in (process / "cgroup").read_text()
        assert not (process / "root/etc").exists()
        assert os.statvfs(process / "root/image").f_flag & os.ST_RDONLY
        assert (process / "ns/net").stat().st_ino == spec.network.namespace.stat().st_ino
        assert (process / "ns/pid").stat().st_ino != os.stat("/proc/self/ns/pid").st_ino
        maps = [line.split() for line in (process / "maps").open() if line.endswith("/pages\n")]
        assert {(m[1], int(m[4])) for m in maps} == {("rw-p", booted.memory["pages"].stat().st_ino)}
    assert len(uids - {"0"}) == 2


async def test_a_restore_takes_few_steps_and_does_not_poll_for_firecracker(rig, booted):
    loop, spec = asyncio.get_running_loop(), await rig.copy_of(booted)

    async def start_and_run():
        await run(await rig.start(spec), "true")

    def action():
        asyncio.run_coroutine_threadsafe(start_and_run(), loop).result()

    calls = await asyncio.to_thread(system_calls, os.getpid(), action)
    steps = count_steps(calls)
    assert (steps["programs run"], steps["requests to Firecracker"]) == (3, 1)
    assert [call for call in calls if "api.sock" in call and "ENOENT" in call] == []


@pytest.mark.parametrize("limit", ["max_inotify_instances", "max_inotify_watches"])
async def test_a_vm_starts_on_a_host_that_is_out_of_inotify(clone, limit):
    usual = (file := Path("/proc/sys/user", limit)).read_text()
    file.write_text("0")
    try:
        machine, _ = await clone()
    finally:
        file.write_text(usual)
    assert await run(machine, "echo ok") == "ok\n"


async def test_a_trim_gives_back_deleted_files_and_keeps_the_rest(clone):
    machine, spec = await clone()
    write = "dd if=/dev/urandom of=/{} bs=1M count={} oflag=direct status=none"
    await run(machine, f"{write.format('kept', 2)}; {write.format('gone', 16)}")
    digest, before = await run(machine, "md5sum < /kept"), spec.disks.private.stat().st_blocks
    used = await machine.used_disk_bytes()
    await run(machine, "rm /gone; echo unwritten > /cached")
    assert await machine.used_disk_bytes() < used - (15 << 20)
    await machine.trim()
    # ext4 sets 2 MiB aside for small files.
    assert (before - spec.disks.private.stat().st_blocks) * 512 > 12 << 20
    await run(machine, f"{write.format('later', 1)}; echo 3 > /proc/sys/vm/drop_caches")
    assert await run(machine, "md5sum < /kept") == digest
    assert "unwritten" in await run(machine, "cat /cached")


async def test_output_is_whole_when_the_host_is_slow_to_read(clone):
    machine, _ = await clone()
    async with connected(machine.connect) as guest, asyncio.timeout(120):
        await shell(guest, "head -c 3M /dev/urandom > /dev/shm/data")
        reader, digest = (
            await guest.processes.start(Command(["cat", "/dev/shm/data"])),
            hashlib.md5(),
        )
        while not isinstance(event := await reader.read(), Exit):
            digest.update(event.data)
            time.sleep(0.1)  # blocks the loop, so that Firecracker finds the host's socket full
        assert (await shell(guest, "md5sum < /dev/shm/data")).split()[0] == digest.hexdigest()


async def test_root_has_its_own_kernel_but_not_the_agents_channel(clone):
    machine, _ = await clone()
    await run(machine, "mount -t tmpfs own /mnt; unshare -Urn true; sysctl -w kernel.pid_max=9999")
    # What Firecracker would not save, on a host that has it.
    await run(machine, "! grep -qw -e shstk -e user_shstk -e ibt /proc/cpuinfo")
    await run(machine, "kill -9 1; kill -STOP 1; kill -9 -1; test -c /dev/fuse -a -c /dev/net/tun")
    dial = """
import socket
def reaches(cid, port):
    with socket.socket(socket.AF_VSOCK) as connection: return not connection.connect_ex((cid, port))
print([reaches(cid, port) for cid in (1, 2, 3) for port in (1, 2)].count(True))"""
    assert await run(machine, f"python3 -c '{dial}'") == "0\n"


@pytest.mark.parametrize(
    ("script", "cause", "console"),
    [
        ("echo c > /proc/sysrq-trigger", "Kernel panic - not syncing: sysrq", "Call Trace"),
        ("python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x4321fedc)'", "shut itself", "aenv"),
        # Firecracker has no power switch, so it runs on.
        ("echo o > /proc/sysrq-trigger", "its kernel stopped", "Power down"),
    ],
)
async def test_a_guest_that_stops_says_why(rig, clone, script, cause, console):
    machine, spec = await clone()
    try:
        async with asyncio.timeout(60), connected(machine.connect) as guest:
            await guest.processes.start(Command(["sh", "-c", f"sleep 1; {script}"]))
    except TimeoutError:
        pytest.fail(f"the agent did not answer. The console ends: {await machine.console()}")
    async with asyncio.timeout(60):
        assert cause in await machine.wait()
    assert console in await machine.console()
    await machine.stop()
    assert rig.traces(spec) == []


async def test_a_killed_vmm_says_so_and_its_console_is_bounded_and_printable(clone):
    machine, _ = await clone()
    line = r"printf '<2>%0900d\n' 0 >/dev/kmsg"
    await run(machine, f"for i in {{1..10}}; do {line}; done; echo -e '<2>\\e[2Jlast' >/dev/kmsg")
    async with asyncio.timeout(60):
        while "last" not in await machine.console():
            await asyncio.sleep(0.1)
        os.kill(machine.blocking.jail.vmm.pid, signal.SIGKILL)
        assert "Firecracker was killed by signal 9" in await machine.wait()
    console = await machine.console()
    assert (console.isprintable(), len(console) < 2000) == (True, True)
    with pytest.raises(AenvError, match="ended"):
        await machine.freeze()


async def test_a_guest_that_stalls_cannot_be_saved_and_can_be_interrupted(clone):
    machine, _ = await clone()
    os.kill(machine.blocking.jail.vmm.pid, signal.SIGSTOP)
    machine.blocking.control.timeout_seconds = 1
    with pytest.raises(CannotSaveError, match="does not write back"):
        await machine.flush()
    machine.blocking.control.timeout_seconds = 3600
    asyncio.get_running_loop().call_later(1, machine.interrupt)
    with pytest.raises(AenvError, match="has ended"):
        await machine.flush()


async def test_a_process_that_cannot_be_frozen_does_not_stop_a_save(rig, clone):
    machine, spec = await clone()
    # A write to a frozen file system waits where the freezer cannot reach it.
    stuck = """
    truncate -s 4M /dev/shm/disk; mke2fs -q -t ext4 /dev/shm/disk; mount -o loop /dev/shm/disk /mnt
    fsfreeze -f /mnt; touch /mnt/late >/dev/null 2>&1 & until grep -q '^State:.D' /proc/$!/status
    do sleep 0.1; done; echo kept > /word"""
    await run(machine, stuck)
    copy, _ = await clone(await rig.save(machine, spec))
    await machine.thaw()
    for each in machine, copy:
        assert await run(each, "fsfreeze -u /mnt; echo more >> /word; cat /word") == "kept\nmore\n"


async def test_a_failed_boot_names_its_cause_and_leaves_nothing(rig):
    spec = await rig.spec()
    spec.disks.private.write_bytes(bytes(1 << 20))
    with pytest.raises(AenvError, match="did not start: cannot mount /private"):
        await rig.start(spec)
    with pytest.raises(UnsupportedError, match="at most 32 CPUs"):
        await rig.start(replace(spec, resources=Resources(33, 512, 1024)))
    assert rig.traces(spec) == os.listdir(rig.host.home / "firecracker/machines") == []


async def failed_probe(rig, cache, **changes):
    settings = firecracker_settings(**changes)
    (cache / "firecracker").mkdir()
    for folder in ("kernel", settings.version):
        (cache / "firecracker" / folder).symlink_to(rig.host.cache / "firecracker" / folder)
    [finding] = await asyncio.to_thread(probe, settings, replace(rig.host, cache=cache))
    assert (finding.level, os.listdir(cache / "firecracker/passed")) == ("failure", [])
    return finding.message


async def test_a_probe_guest_that_never_answers_fails_the_probe(rig, tmp_path):
    assert "did not answer" in await failed_probe(rig, tmp_path, probe_seconds=0.01)


async def test_a_probe_guest_that_dies_of_its_restore_fails_the_probe(rig, tmp_path, monkeypatch):
    def lose_pages(_source, pages):
        with open(pages, "wb") as file:
            file.truncate(128 << 20)

    monkeypatch.setattr(trial, "shutil", SimpleNamespace(copyfile=lose_pages))
    assert "ran, but not once Firecracker" in await failed_probe(rig, tmp_path)


async def test_a_snapshot_from_an_unlike_host_is_refused(rig, booted, tmp_path):
    origin, state_format, state = memory.read_state(booted.memory, booted.of.resources.memory_mb)
    other = replace(origin, features=[*origin.features, "avx9000"])
    (tmp_path / "state").write_bytes(memory.pack_state(other, state_format, state))
    spec = await rig.copy_of(replace(booted, memory={**booted.memory, "state": tmp_path / "state"}))
    with pytest.raises(UnsupportedError, match="avx9000"):
        await rig.start(spec)


@pytest.fixture
def snapshot_types(monkeypatch):
    """Of the saves so far. One fails, after Firecracker has made it, for each `None` at the end."""
    types, send = [], Jail.send

    def watched(jail, *sent):
        reply = send(jail, *sent)
        if sent[0].path == requests.to_save(diff=True).path:
            if types[-1:] == [None]:
                types[-1] = "failed"
                raise OSError(28, "No space left on device")
            types.append(sent[0].body["snapshot_type"])
        return reply

    monkeypatch.setattr(Jail, "send", watched)
    return types


async def test_diffs_add_up_across_a_restart_and_a_failed_save(rig, clone, snapshot_types):
    machine, spec = await clone()
    sums = "cat /dev/shm/* | md5sum"

    async def change_and_check():
        await machine.thaw()
        expected = await run(machine, f"head -c 2M /dev/urandom > $(mktemp -p /dev/shm); {sums}")
        copy, _ = await clone(await rig.save(machine, spec))
        assert await run(copy, sums) == expected
        await copy.stop()

    await change_and_check()
    machine = (await rig.reopen([spec.id]))[spec.id]
    await change_and_check()
    snapshot_types.append(None)
    with pytest.raises(DiskFullError):
        await rig.save(machine, spec)
    await change_and_check()
    assert snapshot_types == ["Diff", "Diff", "failed", "Full"]


async def test_packets_that_arrive_between_two_saves_are_in_the_second(rig, clone):
    machine, spec = await clone()
    code = "import socket, os, signal; inbox = socket.socket(2, 2); inbox.bind(('', 7000))\n"
    code += "signal.signal(10, lambda *_: open('/dev/shm/got', 'wb').write(inbox.recv(2000)))\n"
    pid = await start_python(machine, code + "print('ready'); signal.pause()")
    await rig.save(machine, spec)
    await machine.thaw()
    text = os.urandom(600).hex()
    await asyncio.create_subprocess_exec(
        "bash", "-c", f"printf {text} > /dev/udp/{spec.network.address}/7000"
    )
    await run(machine, "until grep -qv ' 00000000:00000000 \\|sl' /proc/net/udp; do sleep .1; done")
    copy, _ = await clone(await rig.save(machine, spec))
    assert (
        await run(copy, f"kill -10 {pid}; tail --pid={pid} -f /dev/null; cat /dev/shm/got") == text
    )


@pytest.mark.large
async def test_a_guest_above_3_gib_is_saved_whole(rig, booted, clone):
    spec = replace(await rig.spec(booted.of.disks.template), resources=Resources(2, 3136, 1024))
    machine = await rig.start(spec)
    expected = await run(machine, "head -c 8M /dev/urandom | tee /dev/shm/data | md5sum; nproc")
    saved = await rig.save(machine, spec)
    await machine.stop()
    copy, _ = await clone(saved)
    assert await run(copy, "md5sum < /dev/shm/data; nproc") == expected
    saved.memory["pages"].unlink()


@pytest.mark.large
async def test_freed_memory_goes_back_to_the_host_and_can_be_used_again(clone):
    machine, _ = await clone()
    held = machine.blocking.cgroup.anonymous_bytes
    kept = await run(machine, "head -c 2M /dev/urandom | tee /dev/shm/kept | md5sum")
    await run(
        machine, "fallocate -l 150M /dev/shm/a; dd if=/dev/zero of=/dev/shm/a bs=1M count=150"
    )
    full = held()
    await run(machine, "rm /dev/shm/a")
    async with asyncio.timeout(300):
        while held() > full - (100 << 20) or machine.blocking.balloon_mb:
            await asyncio.sleep(0.2)
    assert await run(machine, "fallocate -l 200M /dev/shm/a && md5sum < /dev/shm/kept") == kept


async def test_a_vm_reports_its_peak_and_what_a_freeze_holds(rig, booted):
    await check_readings(rig, await rig.copy_of(booted))
