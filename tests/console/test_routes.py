"""What the console's routes refuse, and what they keep back."""

import httpx
import pytest

from tests.support.client import WEB_PORT, output, start_web, succeeded
from tests.support.console import SIZE, console_terminal, terminal_path
from tests.support.envd import wait_until

LISTS = ["key", "summary", "records", "sandboxes", "nodes", "templates"]


def test_the_page_takes_no_key_and_allows_no_frame_or_foreign_source(client):
    headers = httpx.get(f"{client.server.url}/console", trust_env=False).raise_for_status().headers
    policy = dict(rule.split(" ", 1) for rule in headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}
    assert "set-cookie" not in headers


def test_every_route_needs_the_key_and_the_owner(client, sandbox, other_key):
    template = succeeded(client.http.get("/console/api/templates/base"))
    items = [
        f"sandboxes/{sandbox.sandbox_id}",
        f"templates/{template['id']}",
        f"builds/{template['builds'][0]['id']}",
    ]
    for path in LISTS + items:
        assert client.http.get(f"/console/api/{path}").is_success
        assert client.http.get(f"/console/api/{path}", headers={"x-api-key": ""}).status_code == 401
    other = {"x-api-key": other_key}
    for path in items:
        assert client.http.get(f"/console/api/{path}", headers=other).status_code == 404
    assert client.http.get("/console/api/nodes", headers=other).status_code == 403

    with console_terminal(client.http, sandbox) as terminal:
        for path in (terminal_path(sandbox), f"{terminal.path}/input", f"{terminal.path}/size"):
            for key, status in (("", 401), (other_key, 404)):
                reply = client.http.post(path, json=SIZE, headers={"x-api-key": key})
                assert reply.status_code == status
        assert "24 80" in terminal.last_words("stty size")


def test_no_reply_holds_a_sandboxs_variables_or_token(client, sandbox):
    token = client.info(sandbox)["envdAccessToken"]
    for path in ("sandboxes", f"sandboxes/{sandbox.sandbox_id}"):
        text = client.http.get(f"/console/api/{path}").text
        assert sandbox.sandbox_id in text
        assert "swordfish" not in text
        assert token not in text


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("api/summary?label=run", 400, "name=value"),
        ("api/summary?since=-1", 400, "since"),
        (f"api/summary?since={10**30}", 400, "since"),
        ("api/records?fault=mine", 400, "fault"),
        ("api/records?token=x", 400, "Token"),
        ("api/templates?offset=x", 400, "offset"),
        ("api/sandboxes/%00", 404, "no route"),
        ("%2e%2e/assets.py", 404, "no route"),
    ],
)
def test_bad_input_is_explained(client, path, status, words):
    reply = client.http.get(f"/console/{path}")
    assert (reply.status_code, words in reply.json()["message"]) == (status, True), reply.text


def test_terminals_are_limited_in_count_size_and_input(client, sandbox):
    path = terminal_path(sandbox)
    assert client.http.post(path, json={"columns": 0, "rows": 24}).status_code == 400
    assert client.http.post(f"{path}/1/input", content="x").status_code == 404
    with console_terminal(client.http, sandbox) as first, console_terminal(client.http, sandbox):
        assert client.http.post(path, json=SIZE).status_code == 429
        assert client.http.post(f"{first.path}/input", content="x" * 70_000).status_code == 400
    wait_until(lambda: not sandbox.commands.list())
    with console_terminal(client.http, sandbox) as again:
        assert "42" in again.last_words("echo $((6 * 7))")


def test_a_shell_that_misses_one_hang_up_still_ends(client, sandbox):
    line = """exec sh -c 'trap "trap - HUP" HUP; while :; do sleep 0.1; done'\n"""
    with console_terminal(client.http, sandbox) as terminal:
        client.http.post(f"{terminal.path}/input", content=line).raise_for_status()
        wait_until(lambda: output(sandbox, "pgrep -x sleep; true"))
    wait_until(lambda: not sandbox.commands.list())


def test_looking_wakes_no_sandbox(client):
    with client.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.pause()
        assert "paused" in client.http.post(terminal_path(sandbox), json=SIZE).json()["message"]
        shown = succeeded(client.http.get(f"/console/api/sandboxes/{sandbox.sandbox_id}"))
        assert shown["live"]["state"] == client.info(sandbox)["state"] == "paused"


def test_a_sandbox_keeps_its_own_path_of_that_name(client, sandbox):
    start_web(sandbox)
    for path in ("/console", terminal_path(sandbox)):
        assert "x-frame-options" not in client.get(sandbox, WEB_PORT, path).headers
