import os

from tests.support.envd import wait_until


def test_a_shutdown_of_the_host_saves_sandboxes_and_a_restart_does_not(make_client, tmp_path):
    state, systemctl = tmp_path / "state", tmp_path / "systemctl"
    systemctl.write_text(f'#!/bin/sh\ntest "$1" = is-system-running && cat {state}\nexit 1\n')
    systemctl.chmod(0o755)
    state.write_text("degraded\n")
    client = make_client({"INVOCATION_ID": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"})
    server, sandbox = client.server, client.create(timeout=1000)
    memory = client.hold_state(sandbox)
    assert server.stop() == 0
    client.expect_machines(1)

    server.start()
    state.write_text("stopping\n")
    assert server.stop() == 0
    assert server.aenv("teardown", "--yes").returncode == 0  # as the reboot does
    server.start()
    wait_until(lambda: client.http.get("/sandboxes").json(), seconds=120)
    assert client.ask(sandbox) == memory
