"""Overload, and what a server tells of its work: events, the webhook, metrics and its log."""

import base64
import json
import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice

import httpx
import pytest
from e2b import Sandbox
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.client import ONE_WORKER, home_cgroup, output, succeeded
from tests.support.envd import wait_until

SECRET = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


@pytest.fixture
def receiver():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            self.server.posts.append((status := self.server.status, body, dict(self.headers)))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posts, server.status = [], 500
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def figures(client):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(client.http.get("/metrics").text)
        for sample in family.samples
    }


def streamed(reply):
    lines = (line for line in reply.iter_lines() if line.startswith("data: "))
    return (json.loads(line.removeprefix("data: ")) for line in lines)


def test_events_stream_in_order_and_go_on_from_an_id(client):
    stream = {"accept": "text/event-stream"}
    with client.http.stream("GET", "/aenv/v1/events", headers=stream) as reply:
        sandbox = client.create(metadata={"task": "a\nb"})
        snapshot = sandbox.create_snapshot(memory=False)
        client.cycle(sandbox)
        client.rollback(sandbox, snapshot)
        sandbox.kill()
        events = list(islice(streamed(reply), 5))
    kinds = ["started", "paused", "resumed", "rolled_back", "ended"]
    assert [event["type"] for event in events] == [f"sandbox.{kind}" for kind in kinds]
    assert (events[-1]["ending"], events[-1]["metadata"]) == ("killed", {"task": "a\nb"})
    resumed = stream | {"last-event-id": events[2]["id"]}
    with client.http.stream("GET", "/aenv/v1/events", headers=resumed) as reply:
        assert list(islice(streamed(reply), 2)) == events[3:]
    page = succeeded(
        client.http.get("/aenv/v1/events", params={"after": events[0]["id"], "limit": 2})
    )
    assert (page["events"], page["cursor"]) == (events[1:3], events[2]["id"])
    for wrong in ("x", "", "999999999-1"):
        assert client.http.get("/aenv/v1/events", params={"after": wrong}).status_code == 400


@pytest.mark.large
def test_the_webhook_metrics_and_log_of_a_server_that_crashes(make_client, receiver):
    url = f"http://127.0.0.1:{receiver.server_port}/hook/{secrets.token_hex()}"
    settings = {"WEBHOOK__URL": url, "WEBHOOK__SECRET": SECRET, "METRICS_NEED_KEY": "true"}
    settings |= {"LOG_FORMAT": "json", "LOG_LEVEL": "debug"}
    client = make_client({f"AENV_{name}": value for name, value in settings.items()})
    sandbox = client.create(envs={"TOKEN": (variable := secrets.token_hex())})
    token = client.info(sandbox)["envdAccessToken"]
    sandbox.files.write("/tmp/file", "text")
    signed = sandbox.download_url("/tmp/file")
    assert httpx.get(signed).text == "text"
    client.create(timeout=1)
    wait_until(lambda: figures(client)["aenv_sandbox_problems_total", "sandbox", "timeout"] == 1)
    seen = figures(client)
    assert seen["aenv_sandboxes", "running"] == 1
    assert seen["aenv_sandbox_start_seconds_count", "boot"] == 2
    assert seen["aenv_http_requests_total", "201", "api"] == 2
    assert httpx.get(f"{client.server.url}/metrics").status_code == 401
    bearer = {"authorization": f"Bearer {client.server.api_key}"}
    assert httpx.get(f"{client.server.url}/metrics", headers=bearer).is_success

    wait_until(lambda: receiver.posts)
    sandbox.kill()
    client.server.kill()
    receiver.status = 204
    client.server.start()
    wait_until(lambda: receiver.posts[-1][0] == 204)
    _, body, headers = receiver.posts[-1]
    events = Webhook(SECRET).verify(body, headers)["events"]
    assert [event["ending"] for event in events] == [None, None, "timeout", "killed"]
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body.replace(b"timeout", b"crashed"), headers)

    log = client.server.log()
    lines = [json.loads(line) for line in log.splitlines()]
    own = [line["event"] for line in lines if line.get("sandbox") == sandbox.sandbox_id]
    assert own == ["started", "ended"]
    for secret in (client.server.api_key, SECRET, url[-20:], variable, token, signed[-20:]):
        assert secret not in log


def test_a_full_node_has_keys_take_turns_and_then_says_429(make_client):
    settings = {"MAX_COUNT": "1", "QUEUE_SECONDS": "120", "QUEUE_LENGTH": "2"}
    client = make_client(
        ONE_WORKER | {f"AENV_SANDBOXES__{name}": value for name, value in settings.items()}
    )
    keys = {"greedy": client.server.api_key}
    keys["modest"] = succeeded(client.http.post("/aenv/v1/keys", json={"name": "modest"}))["key"]
    Sandbox.create(**client.sdk | {"api_key": keys["modest"]}).kill()  # builds its base
    holder, served = client.create(), []

    def episode(name):
        sandbox = Sandbox.create(**client.sdk | {"api_key": keys[name]})
        served.append(name)
        sandbox.kill()

    with ThreadPoolExecutor() as threads:
        episodes = []
        for name in ("greedy", "greedy", "modest"):
            episodes.append(threads.submit(episode, name))
            wait_until(lambda: figures(client)["aenv_queued_starts",] == len(episodes))
        refused = client.http.post("/v2/sandboxes", json={"templateID": "base"})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "maximum number of concurrent" in refused.text
        holder.kill()
        for each in episodes:
            each.result()
    assert served == ["greedy", "modest", "greedy"]


def test_the_agent_goes_before_its_commands_also_after_a_restore(client):
    sandbox = client.create()
    for _ in range(2):
        assert output(sandbox, "cut -d ' ' -f 19 /proc/1/stat /proc/self/stat").split() == [
            "-20",
            "0",
        ]
        client.cycle(sandbox)


def test_sandboxes_start_and_save_after_their_empty_cgroups_have_gone(client):
    """On cgroup v1, systemd removes those at each reload. On v2 they stay."""

    def trim():
        for top in home_cgroup(client.server).v1.values():
            for folder, _, _ in os.walk(top, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)

    trim()
    sandbox = client.create()
    state = client.hold_state(sandbox)
    trim()
    client.cycle(sandbox)
    assert client.ask(sandbox) == state
