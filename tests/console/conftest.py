"""One real server and one Chromium. Any error or foreign request of a page fails its test."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.client import NO_POOL, Client, succeeded
from tests.support.server import Server

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_PATIENCE_MILLISECONDS = 30_000


@pytest.fixture(scope="session")
def client():
    settings = {
        "AENV_BACKENDS__VMM": "container",
        "AENV_PLUGINS__CONSOLE__MAX_TERMINALS_PER_KEY": "2",
    }
    with Server(NO_POOL | settings) as server:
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
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install chromium, or name a Chromium or Chrome in CHROMIUM"
    expect.set_options(timeout=_PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_OFFLINE)


@pytest.fixture
def page(browser, client):
    with browser.new_context(base_url=client.server.url) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    # Chromium logs each refusal of the server too.
    assert not [error for error in errors if "responded with a status of 4" not in error]
    assert all(url.startswith(f"{client.server.url}/console") for url in requests)


@pytest.fixture
def visit(page, client):
    def visit(address="", key=None):
        page.goto(f"/console#/{address}")
        page.get_by_label("API key").fill(key or client.server.api_key)
        page.keyboard.press("Enter")
        return page

    return visit
