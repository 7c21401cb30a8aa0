"""Create, connect, list, info, timeout and kill, in both generations of the API."""

import json
import os
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    Template,
)

from tests.support.envd import wait_until

OLD_PYTHON = Path(__file__).parents[2] / ".venv-e2b-old/bin/python"


@pytest.fixture
def api(server):
    with httpx.Client(base_url=server.url, headers={"x-api-key": server.api_key}) as client:
        yield client


def listed(query, **options):
    paginator, pages = Sandbox.list(query, **options), []
    while paginator.has_next:
        pages.append([info.sandbox_id for info in paginator.next_items()])
    return pages


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_info_shows_what_was_asked_for(server):
    with Sandbox.create(
        timeout=900, metadata={"job": "a"}, cpu_count=1, memory_mb=256, allow_internet_access=False
    ) as sandbox:
        info = sandbox.get_info()
        assert (info.name, info.state, info.metadata) == (
            "base",
            SandboxState.RUNNING,
            {"job": "a"},
        )
        assert (info.cpu_count, info.memory_mb, info.allow_internet_access) == (1, 256, False)
        assert abs(info.end_at - info.started_at - timedelta(seconds=900)) < timedelta(seconds=30)
        assert sandbox.get_host(80) == f"80-{sandbox.sandbox_id}.localhost:{server.port}"


def test_a_remote_client_gets_a_domain_that_needs_no_dns(server, api, sandbox):
    sandbox.files.write("page", "served")
    sandbox.commands.run("python3 -m http.server 8000", background=True)
    info = api.get(f"/sandboxes/{sandbox.sandbox_id}", headers={"host": "node.test"}).json()
    domain = info["domain"].replace("node.test", f"127.0.0.1:{server.port}")
    wait_until(
        lambda: httpx.get(f"http://8000-{sandbox.sandbox_id}.{domain}/page").text == "served"
    )


def test_envd_is_also_reached_by_host_name(server, sandbox):
    def health():
        return httpx.get(f"{server.url}/health", headers={"host": sandbox.get_host(49983)})

    assert health().status_code == 204
    sandbox.kill()
    assert (health().status_code, "was not found" in health().text) == (502, True)


def test_a_killed_sandbox_is_gone_everywhere(sandbox):
    assert sandbox.is_running()
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()
    for call in (sandbox.get_info, sandbox.connect, lambda: sandbox.set_timeout(5)):
        with pytest.raises(SandboxNotFoundException):
            call()


def test_connect_only_extends_and_set_timeout_also_shortens(sandbox):
    sandbox.files.write("mark", "here")
    assert Sandbox.connect(sandbox.sandbox_id, timeout=2000).files.read("mark") == "here"
    sandbox.connect(timeout=100)
    assert seconds_left(sandbox) > 1900
    sandbox.set_timeout(100)
    assert 0 < seconds_left(sandbox) <= 100


@pytest.mark.parametrize("seconds", [0, 1])
def test_a_sandbox_expires(sandbox, seconds):
    sandbox.set_timeout(seconds)
    wait_until(lambda: not sandbox.is_running())


def test_list_filters_orders_and_pages(server):
    labels = {"run id/é": f"a&b=c %20+{uuid.uuid4()}"}
    sandboxes = [Sandbox.create(metadata=labels | {"n": str(n)}) for n in range(5)]
    a, b, c, d, e = (sandbox.sandbox_id for sandbox in sandboxes)
    third = sandboxes[2].get_info()

    def query(**more):
        return SandboxQuery(metadata=labels, **more)

    assert listed(query(), limit=2) == [[e, d], [c, b], [a]]
    assert listed(query(), limit=3, order="asc") == [[a, b, c], [d, e]]
    assert listed(SandboxQuery(metadata=labels | {"n": "1"})) == [[b]]
    assert listed(query(started_after=third.started_at)) == [[e, d, c]]
    assert listed(query(state=[SandboxState.PAUSED])) == [[]]
    assert listed(query(state=list(SandboxState))) == [[e, d, c, b, a]]
    for template in ("base", "base:default", third.template_id):
        assert listed(query(template=template)) == [[e, d, c, b, a]]
    assert listed(query(template="other")) == [[]]

    paginator, killed = Sandbox.list(query(), limit=2), []
    while paginator.has_next:
        killed += [Sandbox.kill(info.sandbox_id) for info in paginator.next_items()]
    assert killed == [True] * 5


def test_one_idempotency_key_makes_one_sandbox(server):
    key = str(uuid.uuid4())
    with ThreadPoolExecutor() as pool:
        made = set(pool.map(lambda _: Sandbox.create(idempotency_key=key).sandbox_id, range(4)))
    (first,) = made
    with pytest.raises(SandboxException, match=r"409.*different request"):
        Sandbox.create(idempotency_key=key, timeout=5)
    Sandbox.kill(first)
    with Sandbox.create(idempotency_key=key) as second:
        assert second.sandbox_id != first


@pytest.mark.large
def test_a_full_node_says_so_and_abandoned_creates_do_not_fill_it(make_server):
    server = make_server({"AENV_SANDBOXES__MAX_COUNT": "2"})
    body = json.dumps({"templateID": "base", "timeout": 3600})
    request = (
        f"POST /v2/sandboxes HTTP/1.1\r\nhost: localhost\r\nx-api-key: {server.api_key}\r\n"
        f"content-length: {len(body)}\r\n\r\n{body}"
    )
    for _ in range(4):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            # Corked, the request and the hang-up arrive together.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
            connection.sendall(request.encode())
    options = {"api_url": server.url, "api_key": server.api_key}
    Template.build(Template().from_template("base").set_ready_cmd("sleep 3"), "slow", **options)
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(
            f"{server.url}/v2/sandboxes",
            json={"templateID": "slow", "timeout": 3600},
            headers={"x-api-key": server.api_key},
            timeout=0.5,
        )
    for _ in range(2):
        Sandbox.create(retries=10, **options)
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        Sandbox.create(retries=0, **options)


async def test_the_async_sdk(server):
    label = {"run": str(uuid.uuid4())}
    sandbox = await AsyncSandbox.create(metadata=label)
    again = await AsyncSandbox.connect(sandbox.sandbox_id)
    await again.files.write("a", "text")
    assert (await sandbox.commands.run("cat ~/a")).stdout == "text"
    (info,) = await AsyncSandbox.list(SandboxQuery(metadata=label)).next_items()
    assert info.sandbox_id == sandbox.sandbox_id
    assert await sandbox.kill()


def test_sdk_2_45(server):
    assert OLD_PYTHON.exists(), "run scripts/test once: it installs the older SDK"
    script = Path(__file__).with_name("old_sdk_episode.py")
    result = subprocess.run(
        [OLD_PYTHON, "-I", script], env=os.environ | server.env, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "2.45.1\n"), result.stderr


def test_a_wrong_key_is_refused(server, sandbox):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    assert httpx.delete(f"{server.url}/sandboxes/{sandbox.sandbox_id}").status_code == 401
    assert sandbox.is_running()


@pytest.mark.parametrize("template", ["missing", "base:missing", "a/b", "é\n"])
def test_an_unknown_template_is_404(server, template):
    with pytest.raises(SandboxException, match=r"^404: .*template"):
        Sandbox.create(template)


def test_what_is_not_supported_is_named_and_harms_nothing(sandbox):
    calls = {
        "egressProxy": lambda: sandbox.update_network({"egress_proxy": {"address": "a.test:1080"}}),
        "httpsPorts": lambda: Sandbox.create(network={"https_ports": [8443]}),
    }
    for name, call in calls.items():
        with pytest.raises(SandboxException, match=f"{name}'? is not supported"):
            call()
    assert sandbox.is_running()


@pytest.mark.parametrize(
    ("target", "body", "status", "complaint"),
    [
        ("POST /v2/sandboxes", b'{"templateID":', 400, "not valid JSON"),
        ("POST /sandboxes", b"", 400, "templateID"),
        ("POST /v2/sandboxes", b'{"templateID":"base","colour":1}', 400, "colour"),
        ("POST /v2/sandboxes", b'{"templateID":"base","envVars":{"A=B":""}}', 400, "A=B"),
        ("POST /v2/sandboxes", b'{"templateID":"base","envVars":{"A":"\\u0000"}}', 400, "NUL"),
        ("POST /v2/sandboxes", b'{"templateID":"base","timeout":2000000000}', 400, "timeout"),
        ("POST /v2/sandboxes", b'{"templateID":"base","memoryMB":1}', 400, "memory"),
        ("POST /v2/sandboxes", b" " * (17 << 20), 413, "larger than"),
        ("POST /sandboxes/nope/timeout", b'{"timeout":"soon"}', 400, "timeout"),
        ("POST /sandboxes", b'{"templateID":"base","autoPauseMemory":false}', 400, "autoPause"),
        ("POST /sandboxes/nope/pause", b"", 404, "was not found"),
        ("POST /sandboxes/nope/pause", b'{"memory":"no"}', 400, "memory"),
        ("POST /sandboxes/nope/resume", b"", 404, "was not found"),
        ("POST /sandboxes/nope/fork", b'{"count":0}', 400, "count"),
        ("POST /sandboxes/nope/fork", b'{"count":101}', 400, "from 1 to 100"),
        ("POST /sandboxes/nope/snapshots", b'{"name":"a b"}', 400, "cannot name"),
        ("POST /aenv/v1/sandboxes/nope/wait", b'{"tier":"moon"}', 400, "tier"),
        ("POST /aenv/v1/sandboxes/nope/rollback", b"", 400, "snapshotID"),
        ("GET /snapshots?nextToken=x", b"", 400, "nextToken"),
        ("DELETE /templates/nope", b"", 404, "nope"),
        ("DELETE /templates/nope:", b"", 400, "empty tag"),
        ("DELETE /templates/tags", b"", 400, "tags"),
        ("GET /sandboxes/nope", b"", 404, "was not found"),
        ("GET /v2/sandboxes?limit=0", b"", 400, "limit"),
        ("GET /v2/sandboxes?nextToken=x", b"", 400, "nextToken"),
        ("GET /v2/sandboxes?nextToken=9999999999999999999-a", b"", 400, "nextToken"),
        ("GET /v2/sandboxes?state=asleep", b"", 400, "state"),
        ("GET /v2/sandboxes?startedAfter=today", b"", 400, "startedAfter"),
        ("GET /v2/sandboxes?colour=red", b"", 400, "colour"),
        ("GET /teams", b"", 501, "/teams"),
    ],
    ids=lambda value: str(value)[:40] if not isinstance(value, bytes) else "",
)
def test_bad_input_gets_a_json_error(api, target, body, status, complaint):
    response = api.request(*target.split(), content=body)
    error = response.json()
    assert (response.status_code, error["code"]) == (status, status), error
    assert complaint in error["message"]
