"""The host here is a small cgroup of the test's own, with 8,000 pids of which few are left."""

import secrets
import subprocess
import sys
from contextlib import ExitStack

import pytest

from aenv_container.pids import PidBudget, host_pids
from aenv_core.host.cgroups import Cgroup

TOTAL, EIGHTH = 8000, 1000
BOMB = """
import threading, sys
threading.stack_size(1 << 16)
made = 0
for _ in range(int(sys.argv[1])):
    try:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    except RuntimeError:
        break
    made += 1
print(made, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def host():
    host = Cgroup(f"pids-test-{secrets.token_hex(4)}")
    host.create_parent()
    yield host
    host.remove()


@pytest.fixture
def grow(host):
    """Tries to make threads in a new sandbox of a home, and says how many it got."""

    def grow(home, count, before=lambda: None):
        sandbox = home.child(secrets.token_hex(4))
        sandbox.create()
        sandbox.limit_threads(1000)
        before()
        joining = "".join(f"echo $$ > {file}; " for file in sandbox.join_files)
        command = ["sh", "-c", f'{joining}exec "$@"', "-", sys.executable, "-c", BOMB, str(count)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        processes.enter_context(process)
        return int(process.stdout.readline())

    with ExitStack() as processes:
        yield grow


def server_of(host, home, others_use):
    """Gives one turn of its upkeep."""
    home.create_parent()
    budget = PidBudget(
        home, lambda: map(home.child, home.children()), lambda: map(host.child, host.children())
    )
    return lambda used=others_use: budget.divide(TOTAL, used + host.thread_count())


def test_homes_share_what_the_host_can_spare_also_while_no_server_runs(host, grow):
    homes, others_use = [host.child("a"), host.child("b")], TOTAL - EIGHTH - 200
    for home in homes:
        turn = server_of(host, home, others_use)
        grow(home, 0, turn)
    turn()
    assert [grow(home, 1000) for home in homes] == [98, 98]
    assert others_use + host.thread_count() == TOTAL - EIGHTH


def test_a_bomb_leaves_room_for_other_sandboxes_and_its_limit_comes_back(host, grow):
    home, others_use = host.child("a"), TOTAL - 2 * EIGHTH - 600
    turn = server_of(host, home, others_use)
    assert grow(home, 1000, turn) == 599
    assert grow(home, 1000, turn) == 255
    assert grow(home, 20, turn) == 20
    server_of(host, home, 0)()
    assert {home.child(name).thread_limit() for name in home.children()} == {1000}


@pytest.mark.asyncio(loop_scope="module")
async def test_an_open_vmm_has_limited_its_home(rig):
    assert 0 < Cgroup.of_home(rig.host.instance).thread_limit() <= host_pids()[0] * 7 // 8
