"""Phases through the Python client, on a sandbox that E2B's SDK drives."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from e2b import CommandExitException, SandboxException

from aenv_client import Verifier
from aenv_client.errors import ConflictError, InvalidRequestError
from tests.support import grading
from tests.support.client import add_busy_neighbours, fork, output
from tests.support.grading import ROOT, aenv_of
from tests.support.restarts import restart
from tests.support.server import AENV


@pytest.fixture
def aenv(client):
    with aenv_of(client) as aenv:
        yield aenv


@pytest.mark.parametrize("user", ["root", "user"])
def test_the_verifiers_folders_stay_sealed_through_a_restart_and_a_save(client, aenv, user):
    sandbox = grading.begin_grading(client, user)
    grading.expect_sealed(sandbox, user)
    sandbox.commands.run("exec sleep 600", background=True, user=user, timeout=0).disconnect()
    restart(client.server, "stop")
    grading.expect_sealed(sandbox, user)
    client.cycle(sandbox)
    grading.expect_sealed(sandbox, user)
    with pytest.raises(ConflictError):
        aenv.rollback(sandbox, "base")

    record = aenv.set_phase(sandbox, "done")
    assert [each.phase for each in record.phases] == ["agent", "verifier", "done"]
    assert [each.kind for each in record.problems if each.kind != "server_restarted"] == []
    assert (
        output(sandbox, "pgrep -fx 'sleep 600'; ls /tests; rm -r /tests", **ROOT)
        == "image\nplanted"
    )
    assert aenv.record(fork(sandbox)[0]).parent_id == sandbox.sandbox_id


def test_no_command_has_the_agents_own_powers(client):
    sandbox = client.create()
    script = """grep Cap /proc/self/status; unshare -m true || echo 1; umount /sys || echo 2
    prlimit --pid 1 --nofile=3:3 || echo 3"""
    *sets, one, two, three = output(sandbox, script, **ROOT).splitlines()
    assert {int(line.split()[1], 16) for line in sets} == {0, 0xA80425FB}  # Docker's
    assert [one, two, three] == ["1", "2", "3"]


def test_each_problem_has_its_time_phase_and_process(client, aenv):
    sandbox = client.create(metadata={"aenv.phase": "setup"})
    pids = []
    for phase in "agent", "verifier":
        began = aenv.set_phase(sandbox, phase).phases[-1].began_at
        handle = sandbox.commands.run("exec tail /dev/zero", background=True)
        with pytest.raises((CommandExitException, SandboxException)):
            handle.wait()
        output(sandbox, "true")
        pids.append(handle.pid)
    record = aenv.set_phase(sandbox, "done")
    own = [each for each in record.problems if each.kind != "starved"]
    assert [(each.kind, each.phase, each.pid) for each in own] == [
        ("out_of_memory", "agent", pids[0]),
        ("out_of_memory", "verifier", pids[1]),
    ]
    assert own[0].time < began < own[1].time
    assert "tail /dev/zero" in own[0].command


def test_a_timeout_beside_busy_neighbours_is_invalid_for_any_client(client, aenv):
    add_busy_neighbours(client)
    spinning, sleeping = client.create(), client.create()
    for sandbox, script in (spinning, "while :; do :; done"), (sleeping, "sleep 600"):
        with suppress(CommandExitException):
            # The kernel averages the waits of a process over the cores that it has used.
            core = "$(awk '/Cpus_allowed_list/ {print $2 + 0}' /proc/self/status)"
            sandbox.commands.run(f"taskset -c {core} timeout 2 bash -c '{script}'")
    record = aenv.record(spinning)
    assert (record.fault, record.verdict.causes) == ("platform", ["starved"])
    assert record.cpu_wait_seconds + record.cpu_seconds > 1.6  # it always ran or waited
    assert aenv.record(sleeping).cpu_wait_seconds < record.cpu_wait_seconds


def test_diff_lists_changes_without_the_guests_programs(client):
    sandbox = grading.expect_changes(client)
    client.pause(sandbox, "local")
    command, env = [AENV, "diff", sandbox.sandbox_id], os.environ | client.server.env
    table = subprocess.check_output([*command, "-o", "table"], env=env, text=True).splitlines()
    assert {"M /etc/bash.bashrc", "D /etc/apt/", r"A /opt/odd\n\xff"} <= set(table)
    assert len(json.loads(subprocess.check_output(command, env=env))) == len(table)
    assert client.listed() == {sandbox.sandbox_id}
    assert client.info(sandbox)["state"] == "paused"


def test_bad_requests_are_refused(client, aenv):
    sandbox = client.create()
    for phase, verifier, words in [
        ("grading", None, "phase"),
        ("agent", Verifier(), "takes no verifier"),
        ("verifier", Verifier("x" * 300_000), "exceeds"),
        ("verifier", Verifier(workdir="\0"), "workdir"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            aenv.set_phase(sandbox, phase, verifier)
    with pytest.raises(SandboxException, match=r"aenv\.phase"):
        client.create(metadata={"aenv.phase": "agent"})
    assert aenv.record(sandbox).phases == []


def test_the_manuals_episode_earns_its_reward(server):
    page = (Path(__file__).parents[2] / "docs/rewards.md").read_text()
    program = page.split("```python\n")[1].partition("```")[0]
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True 1.0\n"
