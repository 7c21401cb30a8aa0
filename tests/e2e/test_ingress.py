"""Who reaches a sandbox's ports, by which addresses, and what the sandbox sees of a request."""

import httpx
import pytest
from e2b import Sandbox
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.client import WEB_PORT, fork, route, start_web

TOKEN = "e2b-traffic-access-token"


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


def greeting(server, path, headers):
    url = f"ws://127.0.0.1:{server.port}{path}"
    with connect(url, additional_headers=headers, proxy=None, open_timeout=60) as connection:
        return connection.recv(60)


def test_private_traffic_needs_the_token_even_to_wake_the_sandbox(server, http):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    with Sandbox.create(network={"allow_public_traffic": False}, lifecycle=lifecycle) as sandbox:
        start_web(sandbox)
        (child,) = fork(sandbox)
        token = {TOKEN: sandbox.traffic_access_token}
        with child:
            assert http.get("/", headers=route(child) | token).status_code == 403
            assert http.get(
                "/", headers=route(child) | {TOKEN: child.traffic_access_token}
            ).is_success
        sandbox.pause()
        for headers, complaint in [
            ({}, f"Token header '{TOKEN}' is missing"),
            ({"x-api-key": server.api_key}, "is missing"),
            ({TOKEN: "wrong"}, "is invalid"),
        ]:
            reply = http.get("/", headers=route(sandbox) | headers)
            assert reply.status_code == reply.json()["code"] == 403
            assert complaint in reply.json()["message"]
            with pytest.raises(InvalidStatus, match="403"):
                greeting(server, "/ws", route(sandbox) | headers)
        assert http.get("/", headers={"host": sandbox.get_host(WEB_PORT)}).status_code == 403
        info = sandbox.get_info()
        assert (info.state, info.network["allow_public_traffic"]) == ("paused", False)

        assert TOKEN not in http.get("/", headers=route(sandbox) | token).json()["headers"]
        assert greeting(server, "/ws", route(sandbox) | token) == "hello"
        assert Sandbox.connect(sandbox.sandbox_id).traffic_access_token == token[TOKEN]


def test_a_masked_host_and_hidden_loopback_ports(http):
    network = {"mask_request_host": "app.test:${PORT}", "expose_localhost_ports": False}
    with Sandbox.create(network=network) as sandbox:
        assert sandbox.get_info().network.items() >= network.items()
        host = sandbox.get_host(WEB_PORT)
        start_web(sandbox, "127.0.0.1")
        assert "port is not open" in http.get("/", headers={"host": host}).text
        start_web(sandbox, "169.254.77.2")
        seen = http.get("/", headers={"host": host}).json()["headers"]
        assert (seen["host"], seen["x-forwarded-host"]) == (f"app.test:{WEB_PORT}", host)


def test_agentenvs_addresses(server, http, sandbox):
    start_web(sandbox)
    theirs = {"x-agentenv-sandbox-id": sandbox.sandbox_id, "x-agentenv-target-port": str(WEB_PORT)}
    for headers in (theirs, route(sandbox)):
        for asked, path in [
            ("/proxy", "/"),
            ("/proxy/a%2Fb?q=1", "/a%2Fb?q=1"),
            ("/proxy/proxy/x", "/proxy/x"),
            ("/proxying", "/proxying"),
        ]:
            seen = http.get(asked, headers=headers).json()
            assert seen["path"] == path
            assert not any("sandbox" in name or "agentenv" in name for name in seen["headers"])
    by_name = {"host": sandbox.get_host(WEB_PORT)}
    assert http.get("/proxy/x", headers=by_name).json()["path"] == "/proxy/x"
    assert greeting(server, "/proxy/ws", theirs) == "hello"
    unnamed = http.get("/proxy/x")
    assert (unnamed.status_code, "x-agentenv-sandbox-id" in unnamed.text) == (400, True)

    assert http.get(
        "/proxy/health", headers=theirs | {"x-agentenv-target-port": "49983"}
    ).is_success
    prefixed = Sandbox.connect(sandbox.sandbox_id, sandbox_url=f"{server.url}/proxy")
    prefixed.commands.run("echo kept > /tmp/note")
    assert httpx.get(prefixed.download_url("/tmp/note")).text == "kept\n"


def test_a_sandbox_sees_its_own_keys_but_never_the_platforms(server, http, sandbox):
    start_web(sandbox)
    for key, is_seen in [(server.api_key, False), ("its-own", True)]:
        credentials = {"x-api-key": key, "authorization": f"Bearer {key}"}
        seen = http.get("/", headers=route(sandbox) | credentials).json()["headers"]
        assert [name in seen for name in credentials] == [is_seen, is_seen]
