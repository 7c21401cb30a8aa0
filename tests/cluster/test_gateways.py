"""Through either gateway, three nodes look like one server."""

import hashlib
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
from connectrpc.errors import ConnectError
from e2b import RateLimitException, Sandbox, Template
from e2b.envd.rpc import is_transport_failure
from websockets.exceptions import ConnectionClosed

from tests.support.client import (
    STATE_PORT,
    WEB_PORT,
    Client,
    fork,
    last_words,
    open_terminal,
    output,
    route,
    start_traced,
    start_web,
    succeeded,
    websocket,
)
from tests.support.cluster import Gateway
from tests.support.console import SIZE, console_terminal, terminal_path
from tests.support.envd import wait_until
from tests.support.groups import create_group, expect_pair, member, members_of, start_pair, upload
from tests.support.packets import captured
from tests.support.restarts import away, expect_every_byte, problems, restart
from tests.support.tls import TlsServer

SLOTS = 4


class TlsGateway(TlsServer, Gateway):
    pass


@pytest.fixture(scope="module")
def three(open_cluster):
    settings = {
        "AENV_SANDBOXES__MAX_COUNT": str(SLOTS),
        "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "3600",
        "AENV_CLUSTER__LOST_SECONDS": "120",
    }
    with open_cluster(3, 2, settings) as cluster:
        yield cluster


@pytest.fixture
def cluster(three):
    yield three
    three.start()
    Client(three.gateways[0]).kill_all()
    three.order("uncordon", *three.nodes.values())
    for node in three.nodes.values():
        Client(node).expect_machines(0)
    three.wait_until(lambda: not any(n["sandboxCount"] for n in three.call("GET", "/nodes").json()))
    three.refresh()


@pytest.fixture
def one(cluster):
    return Client(cluster.gateways[0])


@pytest.fixture
def other(cluster):
    return Client(cluster.gateways[1])


def test_an_episode_begun_through_one_gateway_goes_on_through_the_other(one, other):
    first = one.create(envs={"WORD": "h\u00e9llo"}, metadata={"task": "a\0b"})
    terminal = open_terminal(first)
    first.files.write("/tmp/large", content := bytes(range(256)) * 40_000)

    sandbox = Sandbox.connect(first.sandbox_id, **other.sdk)
    assert output(sandbox, "echo $WORD") == "h\u00e9llo"
    assert sandbox.files.read("/tmp/large", format="bytes") == content
    assert "42" in last_words(sandbox, terminal, "echo $((6 * 7))")
    assert other.info(sandbox)["metadata"] == {"task": "a\0b"}
    assert other.listed() == {sandbox.sandbox_id}
    assert sandbox.get_metrics()
    signed = sandbox.download_url("/tmp/large", use_signature_expiration=60)
    assert httpx.get(signed).content == content
    assert httpx.get(signed.replace("large", "other")).status_code == 401
    assert sandbox.kill()
    assert (first.kill(), first.is_running(), one.listed()) == (False, False, set())
    for path in ("/sandboxes", "/aenv/v1/records"):
        assert one.http.get(f"{path}/no%00such").status_code == 404
    (record,) = succeeded(one.http.get("/aenv/v1/records", params={"metadata": "task=a%00b"}))
    assert (record["sandboxID"], record["fault"]) == (sandbox.sandbox_id, "none")
    assert succeeded(one.http.get("/aenv/v1/records/summary"))
    assert 'aenv_nodes{status="ready"} 3.0' in one.http.get("/metrics").text


def test_streams_and_bodies_cross_as_they_come(one, other):
    sandbox = one.create()
    start_web(sandbox)
    with other.http.stream("GET", "/events", headers=route(sandbox)) as events:
        lines = filter(None, events.iter_lines())
        for number in range(3):  # each is sent only once the one before has arrived
            assert next(lines) == f"data: {number}"
            one.get(sandbox, WEB_PORT, "/tick")
        digest = one.http.put("/", content=(body := bytes(32 << 20)), headers=route(sandbox))
        assert digest.text == hashlib.sha256(body).hexdigest()
        seen = succeeded(one.http.get("/a%2Fb?q=%ff", headers={**route(sandbox), "x-odd": b"\xff"}))
        assert (seen["path"], seen["headers"]["x-odd"]) == ("/a%2Fb?q=%ff", "\xff")
        assert "x-api-key" not in seen["headers"]
        assert one.get(sandbox, 9, "/").status_code == 502
        sandbox.kill()
        with pytest.raises(httpx.RemoteProtocolError):  # it must not look finished
            list(lines)


def test_a_websocket_outlives_its_gateway_and_its_nodes_server(cluster, one, other):
    sandbox = one.create()
    start_web(sandbox)
    with websocket(one.server, sandbox) as connection:
        assert connection.recv() == "hello"
        node = cluster.node_of(sandbox)
        one.server.kill()
        node.kill()
        connection.send(message := "x" * 500_000)
        assert connection.recv() == message
        node.start(wait=False)
        assert other.info(sandbox)["state"] == "running"  # the gateway waits for the node


def test_output_is_neither_lost_nor_repeated_when_a_node_restarts(cluster, one):
    sandbox = one.create()
    node = cluster.node_of(sandbox)
    expect_every_byte(sandbox, [partial(restart, node), partial(restart, node, "stop")])


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_stream_that_a_gateway_cuts_is_kept_and_recorded(one, other, how):
    script = "echo early; until test -e /tmp/go; do sleep 0.05; done; echo late; touch /tmp/done"
    cut, left = one.create(), one.create()
    handles = [each.commands.run(script, background=True) for each in (cut, left)]
    assert [next(iter(handle))[0] for handle in handles] == ["early\n"] * 2
    handles[1].disconnect()
    left.files.write("/tmp/go", "")
    wait_until(lambda: left.files.exists("/tmp/done"))
    with away(one.server, how):
        wait_until(lambda: problems(other, cut) == {"server_restarted"})
        Sandbox.connect(cut.sandbox_id, **other.sdk).files.write("/tmp/go", "")
    with pytest.raises(ConnectError) as broken:
        handles[0].wait()
    assert is_transport_failure(broken.value)  # or Harbor would not read on
    assert cut.commands.connect(handles[0].pid).wait().stdout == "late\n"
    assert problems(one, left) == set()


def test_a_websocket_crosses_to_its_node_encrypted(cluster, one):
    sandbox = one.create()
    start_web(sandbox)
    node, secret = cluster.node_of(sandbox), "the-policy's-answer " * 2000
    with (
        captured(node.network, "lan") as packets,
        websocket(one.server, sandbox, **{"x-secret": "in-a-header"}) as connection,
    ):
        assert connection.recv() == "hello"
        connection.send(secret)
        assert connection.recv() == secret  # only a client masks its frames
    crossed = b"".join(packets)
    assert len(crossed) > 2 * len(secret)
    assert [word for word in (b"policy's", b"in-a-header", b"Switching") if word in crossed] == []


def test_a_websocket_closes_with_its_sandbox(one):
    sandbox = one.create()
    start_web(sandbox)
    with websocket(one.server, sandbox) as connection:
        assert connection.recv() == "hello"
        sandbox.kill()
        with pytest.raises(ConnectionClosed):
            connection.recv(timeout=60)


def test_a_private_port_takes_its_token_on_a_websocket_too(one):
    sandbox = one.create(network={"allow_public_traffic": False})
    start_web(sandbox)
    with pytest.raises(Exception, match="403"):
        websocket(one.server, sandbox)
    token = {"e2b-traffic-access-token": sandbox.traffic_access_token}
    with websocket(one.server, sandbox, **token) as connection:
        assert connection.recv() == "hello"


def test_a_template_is_built_on_any_node_and_starts_on_all(cluster, one, other, tmp_path):
    def build(client, word):
        (tmp_path / "word").write_text(word)
        template = Template(file_context_path=tmp_path).from_template("base")
        client.build(template.copy("word", "/tmp/word"), "words")

    nodes = list(cluster.nodes.values())
    for node in nodes[:2]:  # at most one of them is where the upload went
        with cluster.only_on(node):
            build(one, "first")
    with cluster.only_on(nodes[2]):
        assert other.create("words").files.read("/tmp/word") == "first"
    build(other, "second")
    for node in nodes:
        with cluster.only_on(node):
            sandbox = one.create("words")
        assert (cluster.node_of(sandbox), sandbox.files.read("/tmp/word")) == (node, "second")
    assert other.http.delete("/templates/words").is_success
    assert one.http.post("/sandboxes", json={"templateID": "words"}).status_code == 404


def test_a_snapshot_that_is_only_on_its_node_can_be_used_on_the_others(cluster, one, other):
    home, second, _ = cluster.nodes.values()
    with cluster.only_on(home):
        sandbox = one.create()
    one.hold_state(sandbox)
    saved = [(one.ask(sandbox, "change"), sandbox.create_snapshot()) for _ in range(2)]
    with cluster.only_on(second):
        copy = other.create(saved[0][1].snapshot_id)
    assert (cluster.node_of(copy), other.ask(copy)) == (second, saved[0][0])
    other.rollback(copy, saved[1][1])
    (child,) = fork(copy)
    assert one.ask(child) == saved[1][0]


def test_a_burst_fills_every_node_and_the_rest_are_told_to_wait(cluster, one, other):
    def create(number):
        return (one, other)[number % 2].http.post("/v2/sandboxes", json={"templateID": "base"})

    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(create, range(3 * SLOTS)))
    for number in range(3 * SLOTS):
        is_full = sum(reply.is_success for reply in replies) == 3 * SLOTS
        replies.append(create(number))
        if is_full:  # one refusal is enough, since each first waits for room
            break
    placed = [reply.json()["clientID"] for reply in replies if reply.is_success]
    assert sorted(placed) == sorted([*cluster.nodes] * SLOTS)
    assert {reply.status_code for reply in replies} == {201, 429}
    assert "maximum number of concurrent" in replies[-1].text
    huge = one.http.post("/sandboxes", json={"templateID": "base", "memoryMB": 1 << 30})
    assert (huge.status_code, "the largest node" in huge.text) == (400, True)


def test_a_gateway_holds_a_create_until_another_has_made_room(cluster, one):
    patient = cluster.make_gateway({"AENV_SANDBOXES__QUEUE_SECONDS": "120"})
    with cluster.only_on(cluster.nodes["node-0"]), patient, ThreadPoolExecutor(1) as thread:
        cluster.gateways.remove(patient)
        client, full = Client(patient), [one.create() for _ in range(SLOTS)]
        waiting = thread.submit(client.http.post, "/v2/sandboxes", json={"templateID": "base"})
        cluster.wait_until(lambda: "aenv_queued_starts 1.0" in client.http.get("/metrics").text)
        full[0].kill()
        assert waiting.result().status_code == 201


def test_a_paused_sandbox_resumes_elsewhere_if_its_node_is_full(cluster, one, other):
    node, waking = cluster.nodes["node-0"], {"on_timeout": "pause", "auto_resume": True}
    with cluster.only_on(node):
        sandbox = one.create(lifecycle=waking)
        state, snapshot = one.hold_state(sandbox), sandbox.create_snapshot()
        woken, rolled_back = fork(sandbox, 2)
        for each in (sandbox, woken, rolled_back):
            one.pause(each, "local")
        for _ in range(SLOTS):
            one.create()
        assert other.post(sandbox, "connect").status_code == 429
        assert other.get(woken, STATE_PORT, "/show").status_code == 429
    assert other.post(sandbox, "connect").status_code == 201
    other.rollback(rolled_back, snapshot)
    for each in (sandbox, woken, rolled_back):
        assert (one.ask(each), cluster.node_of(each) is node) == (state, False)


def test_frozen_sandboxes_give_way_as_on_a_single_server(cluster, one):
    with cluster.only_on(cluster.nodes["node-0"]):
        for _ in range(SLOTS):
            one.create().pause()
        assert output(one.create(), "echo room") == "room"


def test_a_drain_moves_everything_and_a_caller_notices_nothing(cluster, one, other):
    node = cluster.nodes["node-1"]
    with cluster.only_on(node):
        busy, idle, paused = (one.create(timeout=1000) for _ in range(3))
    states = [one.hold_state(sandbox) for sandbox in (idle, paused)]
    snapshot = idle.create_snapshot()
    one.hold_state(busy)
    paused.pause()

    with ThreadPoolExecutor(1) as thread:
        command = ["node", "drain", node.name]
        draining = thread.submit(other.server.aenv, *command, env=other.server.env)
        changes = 0
        while not draining.done():
            assert one.ask(busy, "change")["changes"] == (changes := changes + 1)
    assert draining.result().returncode == 0, draining.result().stderr
    assert cluster.states()[node.name] == "drained"
    node.disconnect()  # switched off, it does not close the connections that gateways keep
    try:
        assert one.http.get(f"/sandboxes/{idle.sandbox_id}", timeout=60).is_success
    finally:
        node.reconnect()
    node.lose_power()

    cluster.wait_until(lambda: len(other.http.get("/sandboxes").json()) == 2)  # unasked
    assert other.info(paused)["state"] == "paused"
    paused.connect()
    assert [other.ask(idle), other.ask(paused)] == states
    assert other.ask(other.create(snapshot.snapshot_id)) == states[0]
    problems = succeeded(one.http.get(f"/aenv/v1/records/{idle.sandbox_id}"))["problems"]
    assert [problem["kind"] for problem in problems] == ["displaced"]
    info = idle.get_info()
    assert (info.end_at - info.started_at).total_seconds() >= 1000
    cluster.start()
    cluster.wait_until(lambda: cluster.states()[node.name] == "drained")  # the order has lasted


def test_a_group_starts_from_what_lies_on_other_nodes(cluster, one, other):
    first, second, third = cluster.nodes.values()
    with cluster.only_on(first):
        source = one.create()
    source.files.write("/tmp/word", "prepared")
    prepared = source.create_snapshot().snapshot_id
    given = {"volume": "given", "path": "/given"}
    members = member("main", cpuCount=0.5), member("web", templateID=prepared, volumes=[given])
    files = {"given": upload(one, note="uploaded")}
    for node in second, third:  # at most one of them is where the upload went
        with cluster.only_on(node):
            main, web = create_group(other, *members, volumeFiles=files, metadata={"task": "a"})
        assert cluster.node_of(web) is node
        assert output(web, "cat /tmp/word /given/note") == "prepareduploaded"

    start_web(web)
    assert [one.get(each, WEB_PORT, "/").status_code for each in (web, main)] == [200, 502]
    assert httpx.get(web.download_url("/tmp/word")).text == "prepared"
    assert one.post(web, "pause").status_code == 400
    assert one.http.get(f"/sandboxes/{main.sandbox_id}02").status_code == 404

    (result,) = succeeded(one.post(main, "fork", metadata={"task": "b"}))
    copy, its_web = members_of(other, result["sandbox"]["sandboxID"])
    assert [other.info(each)["metadata"]["task"] for each in (main, copy)] == ["a", "b"]
    with websocket(other.server, its_web) as connection:
        assert connection.recv() == "hello"
    copy.kill()
    record = succeeded(one.http.get(f"/aenv/v1/records/{its_web.sandbox_id}"))
    assert (record["task"], record["cpuLimit"]) == ("b", 0.5)
    assert [each["name"] for each in record["members"]] == ["main", "web"]


def test_a_drain_moves_a_group_with_its_open_connection(cluster, one, other):
    main, db = start_pair(one)
    node = cluster.node_of(main)
    log = expect_pair(one, main.sandbox_id, 0, ["first"])
    cluster.order("drain", node)
    cluster.wait_until(lambda: cluster.states()[node.name] == "drained")
    Client(node).expect_machines(0)
    assert output(db, "hostname") == "db"  # a sidecar's id finds the new node too
    assert cluster.node_of(main) is not node
    expect_pair(other, main.sandbox_id, 1, log)
    assert problems(other, main) == {"displaced"}


def test_a_sandbox_that_cannot_be_saved_holds_up_the_drain_and_runs_on(cluster, one):
    sandbox = one.create()
    start_traced(sandbox)
    node = cluster.node_of(sandbox)
    cluster.order("drain", node)
    problem = lambda: cluster.call("GET", f"/nodes/{node.name}").json()["problem"]  # noqa: E731
    cluster.wait_until(problem)
    assert (sandbox.sandbox_id in problem(), cluster.states()[node.name]) == (True, "draining")
    assert output(sandbox, "echo alive") == "alive"


def test_a_node_that_drains_as_it_stops_loses_nothing(cluster, one):
    node = cluster.nodes["node-2"]
    node.stop()
    node.settings["AENV_SANDBOXES__ON_STOP"] = "drain"
    cluster.start()
    del node.settings["AENV_SANDBOXES__ON_STOP"]
    with cluster.only_on(node):
        sandbox = one.create()
    state = one.hold_state(sandbox)
    assert node.stop() == 0
    assert (one.ask(sandbox), cluster.states()[node.name]) == (state, "silent")
    cluster.start()
    assert cluster.states()[node.name] == "ready"


def test_a_key_and_its_limits_hold_on_all_gateways_and_nodes(cluster, one, other):
    request = {"name": "team", "limits": {"sandboxes": 2}}
    key = succeeded(one.http.post("/aenv/v1/keys", json=request))["key"]
    headers, foreign = {"x-api-key": key}, one.create()

    def create(number):
        client = (other, one)[number % 2]
        return client.http.post("/v2/sandboxes", json={"templateID": "base"}, headers=headers)

    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(create, range(6)))
    assert sorted(reply.status_code for reply in replies) == [201] * 2 + [429] * 4
    with pytest.raises(RateLimitException, match="limited to 2"):
        Sandbox.create(**other.sdk | {"api_key": key})
    own = {reply.json()["sandboxID"] for reply in replies if reply.is_success}
    for client in (one, other):
        assert {
            s["sandboxID"] for s in client.http.get("/sandboxes", headers=headers).json()
        } == own
        assert client.http.get("/nodes", headers=headers).status_code == 403
        for method in ("GET", "DELETE"):
            path = f"/sandboxes/{foreign.sandbox_id}"
            assert client.http.request(method, path, headers=headers).status_code == 404
    for sandbox_id in own:
        other.http.delete(f"/sandboxes/{sandbox_id}", headers=headers).raise_for_status()
    one.http.post("/aenv/v1/keys/team/revoke").raise_for_status()
    cluster.wait_until(lambda: other.http.get("/sandboxes", headers=headers).status_code == 401)


def test_a_gateway_with_a_certificate_of_its_own(cluster, one):
    sandbox = one.create()
    start_web(sandbox)
    with TlsGateway(cluster.settings | {"AENV_TLS__NAMES": "localhost"}) as gateway:
        trust = ssl.create_default_context(cadata=gateway.aenv("authority").stdout)
        with httpx.Client(verify=trust, trust_env=False, timeout=60) as https:
            url = f"https://127.0.0.1:{gateway.port}/sandboxes/{sandbox.sandbox_id}"
            domain = succeeded(https.get(url, headers={"x-api-key": cluster.api_key}))["domain"]
            page = https.get(f"https://{WEB_PORT}-{sandbox.sandbox_id}.{domain}/page")
            assert page.json()["path"] == "/page"


def test_nodes_and_gateways_need_the_same_secret(cluster, one):
    sandbox, node = one.create(), cluster.nodes["node-0"]
    plain = httpx.get(f"http://{node.address}:8001/sandboxes", headers=one.http.headers)
    assert (plain.status_code, "call a gateway" in plain.text) == (403, True)
    with socket.create_connection((node.address, 8001)) as connection:
        connection.sendall(b"aenv1t" + bytes(32))  # no ticket of its own
        assert connection.recv(100) == b""

    stranger = cluster.make_gateway(
        {"AENV_CLUSTER__SECRET": "x" * 32, "AENV_CLUSTER__LOST_SECONDS": "4"}
    )
    with stranger:
        cluster.gateways.remove(stranger)
        refused = Client(stranger).http.get(f"/sandboxes/{sandbox.sandbox_id}")
    assert (refused.status_code, "cluster.secret" in refused.text) == (503, True)


def test_the_console_and_its_terminal_work_through_either_gateway(one, other):
    sandbox = one.create()
    key = succeeded(one.http.post("/aenv/v1/keys", json={"name": "onlooker"}))["key"]
    refused = one.http.post(terminal_path(sandbox), json=SIZE, headers={"x-api-key": key})
    assert refused.status_code == 404
    with console_terminal(one.http, sandbox) as terminal:
        terminal.http = other.http
        assert "42" in terminal.last_words("echo $((6 * 7))")
    with console_terminal(one.http, sandbox):
        assert sandbox.commands.list()
    wait_until(lambda: not sandbox.commands.list())

    assert len(succeeded(other.http.get("/console/api/nodes"))["nodes"]) == 3
    shown = succeeded(other.http.get(f"/console/api/sandboxes/{sandbox.sandbox_id}"))
    assert shown["live"]["samples"]
    assert any("bash" in line["message"] for line in shown["log"])

    start_web(sandbox)
    page = one.get(sandbox, WEB_PORT, "/console")
    assert page.headers["content-security-policy"] == "sandbox; default-src 'none'"
    assert (page.headers["cache-control"], page.json()["path"]) == ("no-store", "/console")
    worker = one.http.get("/worker.js", headers=route(sandbox) | {"service-worker": "script"})
    assert worker.status_code == 403
    own = one.http.get("/", headers={"host": f"{WEB_PORT}-{sandbox.sandbox_id}.localhost"})
    assert (own.status_code, "content-security-policy" in own.headers) == (200, False)


def test_a_request_with_a_key_is_done_once_through_either_gateway(one, other):
    def both(path, **body):
        def post(client):
            return client.http.post(path, json=body, headers={"idempotency-key": "both"})

        with ThreadPoolExecutor() as threads:
            first, second = map(succeeded, threads.map(post, (one, other)))
        return first, second

    first, second = both("/v2/sandboxes", templateID="base")
    assert first["sandboxID"] == second["sandboxID"]
    path = f"/sandboxes/{first['sandboxID']}"
    (first,), (second,) = both(f"{path}/fork")
    assert first["sandbox"]["sandboxID"] == second["sandbox"]["sandboxID"]
    assert len(one.listed()) == 2
    for call, name in ((f"{path}/snapshots", "taken-once"), ("/v3/templates", "built-once")):
        first, second = both(call, name=name)
        assert first == second
        assert one.http.delete(f"/templates/{name}").is_success
