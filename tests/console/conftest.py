"""One real server and one Chromium. Any error or foreign request of a page fails its test."""

import os
import shutil
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright

from aenv_core.host.namespaces import entered_network
from tests.support.browser import Bridge
from tests.support.client import NO_POOL, Client, succeeded
from tests.support.network import Stack
from tests.support.server import Server

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost",
]
_PATIENCE_MILLISECONDS = 30_000


@pytest.fixture(scope="session")
def client():
    with Server(NO_POOL | {"AENV_BACKENDS__VMM": "container"}) as server:
        yield Client(server)
        assert "Traceback" not in server.log(), server.log()


@pytest.fixture
def sandbox(client):
    with client.create(metadata={"task": "live"}, envs={"SECRET": "swordfish"}) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def other_key(client):
    return succeeded(client.http.post("/aenv/v1/keys", json={"name": "other"}))["key"]


@pytest.fixture(scope="session")
def browser_network():
    """Chromium fails its waiting requests whenever an address of its host comes or goes.

    Every sandbox of every server on this host brings one, so the browser has its own network.
    """
    with ExitStack() as cleanup:
        network = Stack(cleanup)
        network.run("ip link set lo up")
        yield network


@pytest.fixture(scope="session")
def bridge(browser_network, client):
    port = client.server.port
    with closing(Bridge(browser_network.listen(port, address="127.0.0.1"), port)) as bridge:
        yield bridge


@pytest.fixture(scope="session")
def browser(browser_network, bridge):
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install chromium, or name a Chromium or Chrome in CHROMIUM"
    expect.set_options(timeout=_PATIENCE_MILLISECONDS)
    with ExitStack() as cleanup:
        with entered_network(browser_network.fd):
            playwright = cleanup.enter_context(sync_playwright())
        yield playwright.chromium.launch(executable_path=program, args=_OFFLINE)


@pytest.fixture
def context(browser, client):
    with browser.new_context(base_url=client.server.url, timezone_id="Asia/Kolkata") as context:
        yield context


@pytest.fixture
def expected_errors():
    """Words of the errors that a page may log. Chromium logs each refusal of the server."""
    return ["responded with a status of 4"]


@pytest.fixture
def page(context, client, expected_errors):
    errors, requests = [], []
    context.on("weberror", lambda failure: errors.append(str(failure.error)))
    context.on("console", lambda line: line.type == "error" and errors.append(line.text))
    context.on("request", lambda request: requests.append(request.url))
    yield context.new_page()
    for tab in context.pages:
        tab.goto("about:blank")  # as a user leaves, which closes a terminal
    assert not [error for error in errors if not any(each in error for each in expected_errors)]
    assert all(url.startswith(f"{client.server.url}/console") for url in requests)


@pytest.fixture
def visit(page, client):
    def visit(address="", key=None, tab=page):
        tab.goto(f"/console#/{address}")
        tab.get_by_label("API key").fill(key or client.server.api_key)
        tab.keyboard.press("Enter")
        return tab

    return visit
