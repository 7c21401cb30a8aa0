"""What a host has after its power is cut."""

from contextlib import ExitStack

import pytest
from e2b import Sandbox

from tests.lab.vm import power
from tests.support import leaks, oci
from tests.support.client import NO_POOL, Client, output, succeeded
from tests.support.server import Server
from tests.support.tiny import give_base

SETTINGS = NO_POOL | {
    "AENV_BACKENDS__VMM": "firecracker",
    "AENV_SANDBOXES__CPUS": "1",
    "AENV_SANDBOXES__MEMORY_MB": "128",
    "AENV_SANDBOXES__DISK_MB": "64",
    "AENV_PAUSE__FROZEN_SECONDS": "3600",
    "AENV_PAUSE__COUNTED_SECONDS": "3600",
    "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "3600",
}


def start_sandboxes(server):
    give_base(server, oci.Image([oci.busybox_layer()]))
    server.start()
    client = Client(server)
    sandboxes = {}
    for state in ("running", "frozen", "store", "local"):
        sandbox = client.create(timeout=7200, request_timeout=600)
        sandboxes[state] = sandbox.sandbox_id
        output(sandbox, f"echo {state} | tee /tmp/word > /dev/shm/word", timeout=0)
        if state != "running":
            client.pause(sandbox, state)
    return sandboxes


@pytest.mark.large
def test_after_a_reboot_saved_sandboxes_resume_and_the_others_are_reported_lost():
    """In the lab this runs twice, once in each boot. A real host only loses its sandboxes."""
    notes = power.notes_of_last_boot()
    server = Server(SETTINGS | ({"AENV_HOME_PATH": notes["home"]} if notes else {}))
    with ExitStack() as stack:
        stack.callback(server.close)
        stack.callback(lambda: print(server.log()))
        if not notes:
            notes = {"home": str(server.home), "sandboxes": start_sandboxes(server)}
            if power.can_be_cut():
                power.cut(notes)
            server.kill()
            assert server.aenv("teardown", "--yes").returncode == 0
        assert leaks.remains(server.home) == []
        server.start()
        client, sandboxes = Client(server), notes["sandboxes"]
        assert client.listed() == {sandboxes["local"], sandboxes["store"]}
        for state in ("running", "frozen"):
            record = succeeded(client.http.get(f"/aenv/v1/records/{sandboxes[state]}"))
            assert (record["ending"], record["fault"]) == ("node_lost", "platform")
        for state in ("local", "store"):
            sandbox = Sandbox.connect(sandboxes[state], request_timeout=600, **client.sdk)
            assert output(sandbox, "cat /tmp/word /dev/shm/word", timeout=0).split() == [state] * 2
    assert leaks.remains(server.home) == []
