"""A freeze right after a restore."""

import secrets
import shlex
import subprocess

from aenv_container import processes
from aenv_core.host.cgroups import Cgroup


def test_it_waits_for_the_restorer_to_leave_the_cgroup():
    parent = Cgroup(f"aenv-test-{secrets.token_hex(4)}")
    (cgroup := parent.child("guest")).create()
    joins = "".join(f"echo 0 > {shlex.quote(file)}; " for file in cgroup.join_files)
    script = f"{joins} sleep 600 > /dev/null & echo $!; exec sleep 0.3"
    try:
        with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as restorer:
            guest = int(restorer.stdout.readline())
            processes.wait_for_restorer(guest, cgroup)
            assert cgroup.processes() == [guest]
    finally:
        parent.remove()
