"""Copies share their pages, and a save writes only the pages that have changed."""

import asyncio
import os
import shlex
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import pytest_asyncio

from aenv_container.criu import holders
from aenv_container.criu.images import mapped_ids
from aenv_container.criu.pack import PACK
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.tasks import poll_until
from aenv_core.model.errors import AenvError, UnsupportedError
from aenv_core.testing.vmm_rig import run, start_python

pytestmark = pytest.mark.asyncio(loop_scope="module")

MIB = 1 << 20
HEAP = (Path(__file__).with_name("programs") / "heap.py").read_text()
ASK = """import socket, sys
s = socket.socket(1); s.connect("/tmp/heap"); s.send(sys.argv[1].encode())
print(s.recv(4096).decode() or "killed", end="")"""


async def ask(machine, code="digest()"):
    return await run(machine, f"python3 -Sc {shlex.quote(ASK)} {shlex.quote(code)}")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def template(shared_rig):
    return await shared_rig.template("true")


@pytest_asyncio.fixture(loop_scope="module")
async def started(rig, template):
    spec = await rig.spec(template)
    spec = replace(spec, resources=replace(spec.resources, memory_mb=128))
    machine = await rig.start(spec)
    await start_python(machine, HEAP)
    await ask(machine, "new('a', 64)")
    yield machine, spec
    rig.vmm.containers.holders.end_unneeded(everything=True)


def cgroup(rig, name):
    return Cgroup.of_home(rig.host.instance).child(name)


def own_bytes(rig, spec):
    return cgroup(rig, f"container-{spec.id}").anonymous_bytes()


async def until_holders(rig, count):
    async with asyncio.timeout(60):
        while len(cgroup(rig, "holders").processes()) != count:
            await asyncio.sleep(0.02)


async def saved_of(rig, machine, spec):
    saved = await rig.save(machine, spec)
    await machine.thaw()
    return saved


async def copy_of(rig, saved, key="one"):
    return await rig.start(spec := await rig.copy_of(saved, key)), spec


def written(saved):
    files = (file for name, file in saved.memory.items() if name != PACK)
    return sum(file.stat().st_size for file in files if file.is_relative_to(saved.disk.parent))


async def test_copies_share_pages_until_they_write(rig, started):
    before, saved = await ask(started[0]), await saved_of(rig, *started)
    copies = await asyncio.gather(*(copy_of(rig, saved) for _ in range(3)))
    await until_holders(rig, 1)
    for machine, spec in copies:
        assert await ask(machine) == before
        assert own_bytes(rig, spec) < 16 * MIB
    (writer, spec), (dropper, _), (other, _) = copies
    await ask(writer, "fill('a', 0, 32 * MIB)")
    assert own_bytes(rig, spec) > 32 * MIB
    dropped = "heaps['a'].madvise(mmap.MADV_DONTNEED) or heaps['a'][:MIB] == bytes(MIB)"
    assert await ask(dropper, dropped) == "True"
    assert await ask(other) == await ask((await copy_of(rig, saved))[0]) == before


async def test_a_copy_has_the_mappings_of_its_original(rig, started):
    machine, _ = await copy_of(rig, await saved_of(rig, *started))
    sizes = "open('/proc/self/statm').read().split()[0]"
    assert await ask(machine, sizes) == await ask(started[0], sizes)
    flags = "[f for f in ('dc', 'hg', 'nh') if f' {f} ' in open('/proc/self/smaps').read()]"
    assert await ask(machine, flags) == await ask(started[0], flags)
    await ask(machine, "heaps['a'].resize(70 * MIB)")  # fails unless it is one mapping


async def test_sharing_stays_within_one_key(rig, started):
    saved = await saved_of(rig, *started)
    for key in "one", "two", "one":
        await copy_of(rig, saved, key)
    await until_holders(rig, 2)
    _, alone = await copy_of(rig, saved, None)
    assert own_bytes(rig, alone) > 64 * MIB
    await until_holders(rig, 2)


async def test_a_holders_death_harms_no_copy(rig, started, monkeypatch):
    def kill_holders():
        for pid in cgroup(rig, "holders").processes():
            os.kill(pid, signal.SIGKILL)

    before, saved = await ask(started[0]), await saved_of(rig, *started)
    first, spec = await copy_of(rig, saved)
    kill_holders()
    await until_holders(rig, 0)
    second, its_spec = await copy_of(rig, saved)
    assert own_bytes(rig, its_spec) < 16 * MIB
    # This restore finds its holder alive, which dies before it has forked the worker.
    monkeypatch.setattr(
        "aenv_container.criu.restore.mapped_ids", lambda *a: kill_holders() or mapped_ids(*a)
    )
    third, _ = await copy_of(rig, saved)
    monkeypatch.undo()
    fourth, _ = await copy_of(rig, await saved_of(rig, first, spec))
    assert {await ask(each) for each in (first, second, third, fourth)} == {before}


async def test_a_holder_ends_once_it_is_not_needed(rig, started, monkeypatch):
    monkeypatch.setattr(holders, "_SECONDS_WITHOUT_COPIES", 0)
    saved = await saved_of(rig, *started)
    machine, _ = await copy_of(rig, saved)
    await until_holders(rig, 1)
    await machine.stop()
    await until_holders(rig, 0)
    await copy_of(rig, saved)
    saved.memory[PACK].unlink()
    await until_holders(rig, 0)
    assert os.listdir(rig.host.home / "container/restoring") == []


async def test_shared_pages_count_towards_a_copys_limit(rig, started):
    saved = await saved_of(rig, *started)
    machine, _ = await copy_of(rig, saved)
    assert 64 * MIB < (await machine.measure()).memory_bytes < 100 * MIB
    available = await run(machine, "awk '/MemAvailable/ { print $2 }' /proc/meminfo")
    assert int(available) << 10 < 64 * MIB
    # 64 and 80 MiB are more than the limit, though the copy's own 80 are not.
    assert await ask(machine, "new('b', 80) or __import__('time').sleep(60)") == "killed"
    reading = await machine.measure()
    assert (reading.oom_kills, reading.host_oom_kills) == (1, 0)


async def test_the_sizer_kills_nobody_for_a_process_that_has_died(rig, template):
    """A large limit and few shared pages: the hog dies while the sizer still counts its pages."""
    spec = await rig.spec(template)
    spec = replace(spec, resources=replace(spec.resources, memory_mb=768))
    await start_python(parent := await rig.start(spec), HEAP)
    await ask(parent, "new('a', 8)")
    machine, own = await copy_of(rig, await saved_of(rig, parent, spec))
    before = await ask(machine)
    for _ in range(8):
        with pytest.raises(AssertionError):
            await run(machine, "exec python3 -Sc 'b\"1\" * 2**31'")
        # Until the hog's pages are freed, the kernel itself would kill for the next command.
        await poll_until(lambda: own_bytes(rig, own) <= 64 * MIB)
    assert await ask(machine) == before
    rig.vmm.containers.holders.end_unneeded(everything=True)


async def test_a_copy_that_does_not_grow_is_never_killed(rig, started):
    """Its processes then map more than the limit between them, and own all that it shared."""
    await ask(started[0], "new('b', 24)")
    machine, _ = await copy_of(rig, await saved_of(rig, *started))
    await ask(machine, "fill('a', 0, 64 * MIB) or fill('b', 0, 24 * MIB)")
    await ask(machine, "[os.fork() or os._exit(libc.sleep(1)) for _ in range(4)]")
    await ask(machine, "[os.wait() for _ in range(4)]")
    assert (await machine.measure()).oom_kills == 0


async def test_a_later_save_writes_only_what_has_changed(rig, started):
    machine, spec = started
    assert written(await saved_of(rig, machine, spec)) > 64 * MIB
    for key in "one", None:
        await ask(machine, "fill('a', 5 * MIB, 8 * MIB)")
        saved = await saved_of(rig, machine, spec)
        assert 3 * MIB < written(saved) < 12 * MIB
        before = await ask(machine)
        machine, spec = await copy_of(rig, saved, key)
        assert await ask(machine) == before
    assert written(await saved_of(rig, machine, spec)) < 12 * MIB


async def test_copies_of_successive_saves_share_what_has_not_changed(rig, started):
    def held():
        return cgroup(rig, "holders").anonymous_bytes()

    await copy_of(rig, await saved_of(rig, *started))
    before = held()
    await ask(started[0], "fill('a', 5 * MIB, 8 * MIB)")
    saved = await saved_of(rig, *started)
    await copy_of(rig, saved)
    assert held() - before < 16 * MIB
    await copy_of(rig, saved, "another key")
    assert held() - before > 64 * MIB


@pytest.mark.parametrize("keys", [["one"], pytest.param(["one", None], marks=pytest.mark.large)])
async def test_a_long_line_of_saves_misses_no_change(rig, started, keys):
    machine, spec = started
    await ask(machine, "new('a', 16) or new('b', 12) or new('c', 12)")
    for seed in range(14):
        await ask(
            machine, f"disturb({seed}) or fill('a', {seed} % 6 * MIB, ({seed} % 6 + 1) * MIB)"
        )
        before, saved = await ask(machine), await saved_of(rig, machine, spec)
        assert len(saved.memory) <= 10
        copy = await copy_of(rig, saved, keys[seed % len(keys)])
        assert await ask(copy[0]) == before, seed
        if seed % 5 == 4:
            copy, (machine, spec) = (machine, spec), copy
        await copy[0].stop()


@pytest.mark.parametrize("mishap", ["failed save", "lost file", "restart"])
async def test_a_save_after_a_mishap_misses_no_change(rig, started, monkeypatch, mishap):
    def fail(*_):
        raise OSError("no room")

    machine, spec = started
    first = await saved_of(rig, machine, spec)
    await ask(machine, "disturb(1)")
    if mishap == "failed save":
        monkeypatch.setattr("aenv_container.container.clone", fail)
        with pytest.raises(AenvError, match="no room"):
            await rig.save(machine, spec)
        monkeypatch.undo()
        await machine.thaw()
    elif mishap == "lost file":
        for name in first.memory.keys() - {PACK}:
            first.memory.pop(name).unlink()
    else:
        machine = (await rig.reopen([spec.id]))[spec.id]
    await ask(machine, "disturb(2)")
    copy, _ = await copy_of(rig, await saved_of(rig, machine, spec))
    assert await ask(copy) == await ask(machine)


async def test_another_build_of_criu_refuses_a_save_with_areas(rig, started, monkeypatch):
    saved = await saved_of(rig, *started)
    monkeypatch.setattr("aenv_container.criu.self_test.has_patches", lambda _: False)
    await rig.reopen()
    try:
        with pytest.raises(UnsupportedError, match="own build of CRIU"):
            await copy_of(rig, saved)
    finally:
        monkeypatch.undo()
        await rig.reopen()
