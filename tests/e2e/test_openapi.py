"""schemathesis checks a real server against the description that it serves.

Both run in a network with no way out, since generated requests name any image.
"""

import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import schemathesis
from e2b import Sandbox, Template

from aenv_core.host.namespaces import entered_network
from tests.support.client import NO_POOL
from tests.support.network import Stack
from tests.support.server import Server
from tests.support.sites import forwarded

SCHEMATHESIS = Path(sys.executable).with_name("schemathesis")

# Requests that fit the schema may still ask for too much memory, an odd name or the like.
CONFIG = """
seed = 20261225
[generation]
database = "none"
max-examples = {examples}
[phases.stateful]
enabled = false
[checks.positive_data_acceptance]
expected-statuses = ["2xx", "400", "401", "403", "404", "409", "424", "429"]
[parameters]
{parameters}
"""


@pytest.fixture(scope="module")
def lone_server(server):
    """`server` has made sure of the base image, which needs the network."""
    settings = {"AENV_BACKENDS__VMM": "container", "AENV_SANDBOXES__MAX_COUNT": "8"}
    # Every pull fails here, and the waits between its attempts would take most of the test's time.
    settings["AENV_IMAGES__ATTEMPTS"] = "1"
    with ExitStack() as stack:
        network = Stack(stack)
        network.run("ip link set lo up")
        # The SDK's threads stay in the real network.
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        with entered_network(network.fd):
            lone = Server(NO_POOL | settings).__enter__()

        @stack.callback
        def close():
            with entered_network(network.fd):
                lone.close()

        stack.enter_context(forwarded(listener, network, lone.port))
        lone.url, lone.network = f"http://127.0.0.1:{listener.getsockname()[1]}", network
        yield lone
        assert "Traceback" not in lone.log()


def check(server, folder, options, headers, parameters=None, examples=5):
    lines = "\n".join(f'"path.{name}" = "{value}"' for name, value in (parameters or {}).items())
    (folder / "schemathesis.toml").write_text(CONFIG.format(examples=examples, parameters=lines))
    description = httpx.get(f"{server.url}/openapi.json", timeout=60)
    (folder / "openapi.json").write_bytes(description.content)
    url = f"http://127.0.0.1:{server.port}"
    command = [SCHEMATHESIS, "run", "openapi.json", "--url", url, "--no-color", *options]
    for name, value in headers.items():
        command += ["--header", f"{name}: {value}"]
    with entered_network(server.network.fd):
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr


def test_the_description_is_valid(lone_server):
    description = httpx.get(f"{lone_server.url}/openapi.json", timeout=60).json()
    assert schemathesis.openapi.from_dict(description).validate() is None


@pytest.mark.timeout(900)
def test_the_rest_api_follows_its_description(lone_server, tmp_path):
    sdk = lone_server.sdk
    build = Template.build(Template().from_template("base"), "checked", **sdk)
    sandbox = Sandbox.create("checked", timeout=900, lifecycle={"on_timeout": "pause"}, **sdk)
    sandbox.commands.run("true")
    known = {
        "sandboxID": sandbox.sandbox_id,
        "templateID": build.template_id,
        "alias": "checked",
        "buildID": build.build_id,
        "snapshotID": sandbox.create_snapshot(memory=False).snapshot_id,
        "hash": "0" * 64,
    }
    key = {"X-API-Key": lone_server.api_key}
    rest = ["--exclude-tag", "envd", "--exclude-tag", "proxy"]

    check(lone_server, tmp_path, [*rest, "--exclude-method", "DELETE"], key, known)
    check(lone_server, tmp_path, [*rest, "--include-method", "DELETE"], key, known)


@pytest.mark.large
def test_envd_follows_its_description(lone_server, tmp_path):
    for running in Sandbox.list(**lone_server.sdk).next_items():
        Sandbox.kill(running.sandbox_id, **lone_server.sdk)
    sandbox = Sandbox.create("base", timeout=900, **lone_server.sdk)
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    route["Connect-Timeout-Ms"] = "60000"  # a generated one of 1 ms would rightly give 504

    check(lone_server, tmp_path, ["--include-tag", "envd"], route)
