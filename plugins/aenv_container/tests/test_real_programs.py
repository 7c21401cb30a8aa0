"""Real programs are forked twice, and then used. Each keeps a count in its memory."""

import asyncio
import hashlib
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import pytest_asyncio

from aenv_core.network.access import find_access
from aenv_core.settings.schema import Settings
from aenv_core.testing.vmm_rig import run

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(900, func_only=False)]

FILES = Path(__file__).with_name("programs")
BUILT = ("install.sh", "server.go", "Server.java")
SCRIPTS = ("server.js", "pool.py", "pages.py", "churn.lua")
WITH_LARGE_HEAPS = ("go", "redis")
ASK = "cat < /dev/tcp/127.0.0.1/7000"
# What starts each, and what uses it and prints the count.
PROGRAMS = {
    "go": ("/opt/server", ASK),
    "java": ("java -cp /opt Server", ASK),
    "node": ("node server.js", ASK),
    "multiprocessing": ("python3 pool.py", ASK),
    "postgresql": (
        "initdb -N db && pg_ctl -D db -o '-k /tmp' start && mkfifo in out"
        " && { echo 'create temp sequence s;'; cat 0<> in; } | psql -qAth /tmp postgres 1<> out",
        "[ -p out ] && psql -qAth localhost postgres -c checkpoint"
        " && echo \"select nextval('s');\" > in && head -1 out",
    ),
    "redis": (
        "redis-server",
        "redis-cli -e --eval churn.lua > /dev/null && redis-cli -e memory purge > /dev/null"
        " && redis-cli -e bgsave schedule > /dev/null"
        " && while redis-cli info | grep -q bgsave_in_progress:1; do sleep 0.05; done"
        " && redis-cli -e incr count",
    ),
    "chromium": ("python3 pages.py", ASK),
    "tmux": (
        "tmux new -d 'bash --norc'",
        "tmux new-window -d true && tmux send 'echo $((++count)) > out; tmux wait -S done' Enter"
        " && tmux wait done && cat out",
    ),
}


def writing(path, text):
    return f"printf %s {shlex.quote(text)} > {path}\n"


async def large_spec(rig, template=None):
    spec = await rig.spec(template, rig.volume.blank(4096))
    return replace(spec, resources=replace(spec.resources, cpus=2, memory_mb=1024))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def template(shared_rig):
    """A disk with the programs, which is kept in the cache for later runs."""
    rig, settings = shared_rig, Settings()
    script = "".join(writing(f"/opt/{name}", (FILES / name).read_text()) for name in BUILT)
    with rig.image.open("rb") as image:
        key = hashlib.sha256(script.encode() + image.read(4096)).hexdigest()[:16]
    kept = settings.cache_path / "tests" / f"programs-{key}.ext4"
    if not kept.exists():
        resolvers = find_access(settings, settings.home_path).resolv_conf.decode()
        machine = await rig.start(spec := await large_spec(rig))
        await run(machine, writing("/etc/resolv.conf", resolvers) + script + ". /opt/install.sh")
        await machine.stop(keep_disk=True)
        kept.parent.mkdir(exist_ok=True)
        for old in kept.parent.glob("programs-*"):
            old.unlink()
        subprocess.run(["cp", spec.disks.private, draft := kept.with_suffix(".draft")], check=True)
        draft.rename(kept)
    return kept


async def forked(rig, machine, spec):
    copy = await rig.copy_of(await rig.save(machine, spec))
    await machine.thaw()
    return await rig.start(copy), copy


async def as_user(machine, script):
    async with asyncio.timeout(200):
        return await run(machine, f"cd /tmp; runuser -u user -- bash -c {shlex.quote(script)}")


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_works_in_a_fork_of_a_fork(rig, template, name):
    start, use = PROGRAMS[name]
    machine = await rig.start(spec := await large_spec(rig, template))
    await run(machine, "".join(writing(f"/tmp/{f}", (FILES / f).read_text()) for f in SCRIPTS))
    await as_user(machine, f"({start}) < /dev/null > log 2>&1 &")
    first_use = f"until {{ {use}; }} 2> /dev/null; do sleep 0.2; done"
    assert await as_user(machine, first_use) == "1\n"
    child, spec = await forked(rig, machine, spec)
    grandchild, _ = await forked(rig, child, spec)
    for each, count in (grandchild, 2), (grandchild, 3), (child, 2), (machine, 2):
        assert await as_user(each, f"{{ {use}; }} || cat log") == f"{count}\n"
    if name in WITH_LARGE_HEAPS:
        assert grandchild.blocking.shared.inherited > 16 << 20
        later, _ = await forked(rig, child, spec)  # from only what has changed since its last save
        for count in (3, 4):
            assert await as_user(later, f"{{ {use}; }} || cat log") == f"{count}\n"
