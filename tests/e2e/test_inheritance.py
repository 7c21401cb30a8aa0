"""What a caller does not name is taken from the sandbox or snapshot that it starts from."""

import uuid
from datetime import UTC, datetime

import pytest
from e2b import Template

from tests.support.client import succeeded

EVERYTHING = "0.0.0.0/0"
PRIVATE = {"allow_public_traffic": False, "expose_localhost_ports": False}


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def rules(client, sandbox_id):
    info = succeeded(client.http.get(f"/sandboxes/{sandbox_id}"))
    return {"internet": info["allowInternetAccess"], **info["network"]}


def rules_from(client, template, path="/v2/sandboxes", **options):
    made = succeeded(client.http.post(path, json={"templateID": template, **options}))
    found = rules(client, made["sandboxID"])
    assert bool(made["trafficAccessToken"]) != found["allowPublicTraffic"]
    return found


def test_children_and_resumed_sandboxes_have_the_sandboxs_timeout(client):
    def expect(sandbox, seconds):
        assert seconds_left(sandbox) == pytest.approx(seconds, abs=250)

    parent = client.create(timeout=1000)
    expect(*parent.fork(), 1000)
    parent.set_timeout(2000)
    expect(*parent.fork(), 2000)
    expect(*parent.fork(timeout=400), 400)
    parent.pause()
    expect(*parent.fork(), 2000)
    expect(parent.connect(), 2000)
    parent.pause()
    expect(parent.connect(timeout=400), 400)


def test_a_snapshot_keeps_its_sandboxs_network_rules(client):
    network = PRIVATE | {"allow_out": ["192.0.2.1"]}
    sandbox = client.create(allow_internet_access=False, network=network)
    closed, snapshot = rules(client, sandbox.sandbox_id), sandbox.create_snapshot().snapshot_id
    assert rules(client, client.create(snapshot).sandbox_id) == closed
    unasked = {"allow_internet_access": True, "network": {"allowPublicTraffic": True}}
    assert rules_from(client, snapshot, "/sandboxes", **unasked) == closed
    assert rules_from(client, snapshot, "/sandboxes", network={"denyOut": []})["internet"]
    client.build(Template().from_template(snapshot).run_cmd("true"), built := uuid.uuid4().hex)
    assert rules_from(client, built) == closed

    for change in ({"allowOut": ["192.0.2.2"]}, {"allowPublicTraffic": True}):
        assert rules_from(client, snapshot, network=change) == closed | change
    assert rules_from(client, snapshot, allow_internet_access=True) == {
        "internet": True,
        "allowPublicTraffic": False,
        "exposeLocalhostPorts": False,
    }


def test_a_snapshot_has_the_rules_of_its_moment_and_a_rollback_keeps_the_sandboxs(client):
    sandbox = client.create()
    before = sandbox.create_snapshot()
    client.pause(sandbox, "local")
    sandbox.update_network({"deny_out": [EVERYTHING]})
    assert rules_from(client, sandbox.create_snapshot().snapshot_id)["denyOut"] == [EVERYTHING]
    assert "denyOut" not in rules_from(client, before.snapshot_id)
    client.rollback(sandbox, before)
    assert rules(client, sandbox.sandbox_id)["denyOut"] == [EVERYTHING]
