"""An agent that stops answering, and sandboxes that are only quiet."""

import os
import signal
import time

import pytest
from e2b import SandboxException

from tests.support import leaks
from tests.support.client import output


def test_only_a_sandbox_whose_agent_hangs_is_ended(make_client):
    client = make_client({"AENV_SANDBOXES__AGENT_TIMEOUT_SECONDS": "2"})
    sandbox = client.create()
    assert output(sandbox, "sleep 5; echo quiet") == "quiet"
    sandbox.commands.run("sleep 600", background=True, timeout=0)
    sandbox.pause()
    time.sleep(4)
    sandbox.connect()
    assert output(sandbox, "echo paused") == "paused"

    [agent] = leaks.init_pids(client.server.home)
    os.kill(agent, signal.SIGSTOP)
    with pytest.raises(SandboxException, match="its agent has not answered for 2 seconds"):
        sandbox.files.read("/etc/hostname")
    assert client.listed() == set()
    client.expect_machines(0)
