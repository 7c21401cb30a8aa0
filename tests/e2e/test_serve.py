"""The server's process: its start, its limits and its end."""

import re
import resource
import time

import httpx
import pytest
from e2b import Sandbox

from tests.support.plugins import install_plugin
from tests.support.server import Server


def test_health_needs_no_key_and_unknown_routes_are_json(server):
    assert httpx.get(f"{server.url}/health").json() == {"status": "ok"}
    assert httpx.get(f"{server.url}/absent").json()["code"] == 404


def test_the_log_names_the_vmm_and_the_keys_file_but_not_the_key(server):
    assert re.search(r"Sandboxes run on the vmm '\w+'", server.log())
    assert str(server.home / "secrets/api-key") in server.log()
    assert server.api_key not in server.log()


def test_the_homes_files_are_roots_alone(server, sandbox):
    assert [path for path in server.home.iterdir() if _is_open_to_others(path)] == []
    assert [path for path in server.home.glob("volume/*") if _is_open_to_others(path)] == []


def _is_open_to_others(path):
    return path.stat().st_mode & 0o077 and not path.is_mount()


def test_doctor_passes_and_teardown_refuses_while_serving(server, sandbox):
    doctor = server.aenv("doctor")
    assert doctor.returncode == 0, doctor.stdout
    assert f"process {server.pid}" in server.aenv("teardown", "--yes").stderr
    assert sandbox.commands.run("echo alive").stdout == "alive\n"


def test_sigterm_waits_for_no_stream_and_stops_no_sandbox(make_server):
    server = make_server()
    key = server.api_key
    sandbox = Sandbox.create("base", **server.sdk)
    sleeper = sandbox.commands.run("sleep 600", background=True, timeout=0)
    assert server.stop() == 0
    assert "Traceback" not in server.log()

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    try:
        server.start()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(server.pid, resource.RLIMIT_NOFILE)[0] == min(hard, 2**20)
    assert server.api_key == key
    again = Sandbox.connect(sandbox.sandbox_id, **server.sdk)
    assert sleeper.pid in [process.pid for process in again.commands.list()]


def test_a_given_key_works_and_a_failing_observer_harms_no_sandbox(make_server, tmp_path):
    install_plugin(tmp_path, "failing", "@hookimpl\ndef aenv_lifecycle_event(event): 1 / 0")
    server = make_server(
        env={
            "PYTHONPATH": str(tmp_path),
            "AENV_BACKENDS__OBSERVERS": "failing",
            "AENV_API_KEY": "e2b_0123",
        }
    )
    sandbox = Sandbox.create("base", **server.sdk)
    assert sandbox.commands.run("echo alive").stdout == "alive\n"
    assert sandbox.kill()
    assert "'failing' failed on a lifecycle event" in server.log()
    assert not (server.home / "secrets/api-key").exists()


def test_sigterm_ends_a_start_that_hangs(tmp_path):
    install_plugin(
        tmp_path,
        "stuck",
        """
        import asyncio
        from contextlib import asynccontextmanager

        @asynccontextmanager
        async def hang(settings, host):
            print("hanging", flush=True)
            try:
                yield await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.1)
                print("cleaned up", flush=True)

        @hookimpl
        def aenv_scheduler(): return provider(open=hang)
        """,
    )
    server = Server({"PYTHONPATH": str(tmp_path), "AENV_BACKENDS__SCHEDULER": "stuck"})
    try:
        server.start(wait=False)
        deadline = time.monotonic() + 60
        while "hanging" not in server.log():
            if time.monotonic() > deadline:
                pytest.fail(server.log())
            time.sleep(0.05)
        assert server.stop() == 0
        assert "cleaned up" in server.log()
    finally:
        server.close()
