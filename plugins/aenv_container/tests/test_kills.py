"""Real kills for memory. A small parent cgroup stands in for the host."""

import secrets
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from aenv_container.kills import KillCounter
from aenv_core.host.cgroups import Cgroup

SMALL, LARGE = 32 << 20, 128 << 20


@pytest.fixture
def cgroup():
    home = Cgroup.of_home(secrets.token_hex(4))
    home.create_parent()
    try:
        home.child("guest").create()
        yield home.child("guest")
    finally:
        home.remove()


def run_out_of_memory(cgroup, *, own):
    cgroup.limit_memory(SMALL if own else LARGE)
    cgroup.parent().limit_memory(LARGE if own else SMALL)
    join = "".join(f"echo 0 > {file}; " for file in cgroup.join_files)
    command = ["sh", "-ec", join + 'exec "$@"', "-", sys.executable, "-c", f"b'x' * {2 * LARGE}"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL


def test_each_kill_goes_to_the_limit_that_caused_it(cgroup):
    causes = []
    with closing(KillCounter(cgroup)) as counter:
        for own in (True, False, False, True, False):
            run_out_of_memory(cgroup, own=own)
            causes.append(own)
            kills = counter.read()
            assert (kills.own, kills.host) == (causes.count(True), causes.count(False))
            assert kills.last_was_own == own


def test_a_later_server_goes_on_from_the_same_counts(cgroup):
    for rounds in (1, 2):
        with closing(KillCounter(cgroup)) as counter:
            for own in (True, False):
                run_out_of_memory(cgroup, own=own)
                kills = counter.read()
            assert (kills.own, kills.host) == (rounds, rounds)
