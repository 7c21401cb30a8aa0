"""An Idempotency-Key outlasts the server that saw it."""

import json
import socket
import sqlite3
import uuid
from contextlib import closing

from tests.support.client import succeeded
from tests.support.envd import wait_until


def begin(client, path, body, key):
    """Sends a call, and reads no reply."""
    text = json.dumps(body)
    connection = socket.create_connection(("127.0.0.1", client.server.port))
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nx-api-key: {client.server.api_key}\r\nhost: localhost\r\n"
        f"idempotency-key: {key}\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
    )
    return connection


def post(client, path, body, key):
    return client.http.post(path, content=json.dumps(body), headers={"idempotency-key": key})


def test_each_call_gives_its_first_reply_after_a_restart(client):
    parent, key = client.create().sandbox_id, uuid.uuid4().hex
    calls = {
        "/v2/sandboxes": {"templateID": "base"},
        f"/sandboxes/{parent}/fork": {"count": 2},
        f"/sandboxes/{parent}/snapshots": {},
        "/v3/templates": {"name": key},
    }

    def replies():
        return [succeeded(post(client, *call, key)) for call in calls.items()]

    first = created, children, snapshot, _ = replies()
    client.http.delete(f"/sandboxes/{parent}")
    made = client.listed()
    client.server.stop()
    client.server.start()
    assert replies() == first
    assert client.listed() == made
    assert post(client, "/v2/sandboxes", {"templateID": "other"}, key).status_code == 409

    for sandbox in (created, children[0]["sandbox"]):
        client.http.delete(f"/sandboxes/{sandbox['sandboxID']}")
    again, (ended, alive), *_ = replies()
    assert again["sandboxID"] != created["sandboxID"]
    assert (ended["error"]["code"], alive) == (404, children[1])
    for name in (key, snapshot["snapshotID"]):
        assert client.http.delete(f"/templates/{name}").is_success


def test_a_crash_before_the_reply_leaves_no_spare_sandbox(client):
    parent, key = client.create().sandbox_id, uuid.uuid4().hex
    create = "/v2/sandboxes", {"templateID": "base"}, key
    fork = f"/sandboxes/{parent}/fork", {"count": 12}, key

    def rows():
        with closing(sqlite3.connect(client.server.home / "catalog.db")) as catalog:
            return {row[0] for row in catalog.execute("SELECT id FROM sandboxes")}

    with begin(client, *create):
        wait_until(lambda: len(rows()) == 2)
        (created,) = rows() - {parent}
        with begin(client, *fork):
            wait_until(lambda: len(rows()) > 2)
            client.server.kill()
    client.server.start()
    assert succeeded(post(client, *create))["sandboxID"] == created
    children = {each["sandbox"]["sandboxID"] for each in succeeded(post(client, *fork))}
    assert len(children) == 12
    assert client.listed() == {parent, created, *children}
