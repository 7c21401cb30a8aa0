"""Several API keys on one real server: what each can reach, its limits, and its end."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import (
    AuthenticationException,
    BuildException,
    RateLimitException,
    Sandbox,
    Secret,
    Template,
)

from aenv_e2b_api.rest.routing import all_routes
from tests.support.cli import aenv, failure, rows, run, unique
from tests.support.client import output, succeeded
from tests.support.envd import wait_until
from tests.support.groups import member

KEYS = "/aenv/v1/keys"
IMAGE = "localhost/aenv-base"
DIGEST = "ab" * 32
EMPTY_TAR = bytes(1024)


class Caller(httpx.Client):
    def __init__(self, server, secret, name="admin"):
        super().__init__(base_url=server.url, headers={"x-api-key": secret}, timeout=120)
        self.name, self.secret = name, secret
        self.sdk = server.sdk | {"api_key": secret}
        self.env = server.env | {"E2B_API_KEY": secret}

    def start(self, template="base", **body):
        return self.post("/v2/sandboxes", json={"templateID": template, "timeout": 300, **body})

    def started(self, template="base", **body):
        return succeeded(self.start(template, **body))["sandboxID"]

    def sandboxes(self):
        return {each["sandboxID"]: each for each in succeeded(self.get("/v2/sandboxes"))}

    def use(self):
        (own,) = succeeded(self.get(KEYS))
        return own["use"]

    def at_once(self, paths, **body):
        with ThreadPoolExecutor(len(paths)) as threads:
            return list(threads.map(lambda path: self.post(path, json=body), paths))


def statuses(replies):
    return sorted(reply.status_code for reply in replies)


@pytest.fixture(scope="module")
def admin(unpooled_server):
    with Caller(unpooled_server, unpooled_server.api_key) as admin:
        yield admin


@pytest.fixture(scope="module")
def team(unpooled_server, admin):
    """Two keys for all tests, since each new key waits for a `base` of its own."""
    made = [succeeded(admin.post(KEYS, json={"name": unique("key")})) for _ in range(2)]
    first, second = (Caller(unpooled_server, key["key"], key["name"]) for key in made)
    with first, second:
        yield first, second


@pytest.fixture
def keys(client, admin, team):
    """Afterwards they are valid, unlimited and without sandboxes, and nothing has leaked."""
    yield team
    for key in team:
        succeeded(admin.post(f"{KEYS}/{key.name}/revoke", json={"killSandboxes": True}))
        limit(admin, key)
        key.secret = succeeded(admin.post(f"{KEYS}/{key.name}/rotate"))["key"]
        key.headers["x-api-key"] = key.sdk["api_key"] = key.env["E2B_API_KEY"] = key.secret


@pytest.fixture
def alice(keys):
    return keys[0]


@pytest.fixture
def bob(keys):
    return keys[1]


def limit(admin, key, **limits):
    succeeded(admin.put(f"{KEYS}/{key.name}/limits", json=limits))


def test_a_secret_is_shown_once_and_stored_nowhere(unpooled_server, admin):
    name = unique("key")
    reply = admin.post(KEYS, json={"name": name, "limits": {"memoryMB": 512}})
    assert (reply.status_code, reply.headers["cache-control"]) == (201, "no-store")
    made = reply.json()
    secret = made.pop("key")
    assert re.fullmatch("e2b_[0-9a-f]{40}", secret)
    assert made["limits"] == {"sandboxes": None, "cpus": None, "memoryMB": 512, "templates": None}
    assert made in succeeded(admin.get(KEYS))
    with Caller(unpooled_server, secret) as key:
        assert succeeded(key.get(KEYS)) == [made]

    catalog = b"".join(path.read_bytes() for path in unpooled_server.home.glob("catalog.db*"))
    assert name.encode() in catalog
    assert secret[4:].encode() not in catalog
    assert bytes.fromhex(secret[4:]) not in catalog
    assert secret[4:] not in unpooled_server.log()


def test_bad_requests_about_keys_get_clear_errors(admin, alice):
    for line, body, status, complaint in [
        ("POST ", {"name": alice.name}, 409, "exists"),
        ("POST ", {"name": "admin"}, 400, "the server's own key"),
        ("POST ", {"name": "Two Words"}, 400, "cannot name a key"),
        ("POST ", {"name": "a", "limits": {"cpus": -1}}, 400, "limits.cpus"),
        ("POST ", {"name": "a", "limits": {"gpus": 1}}, 400, "limits.gpus"),
        ("POST /admin/revoke", {}, 400, "the server's own key"),
        ("POST /admin/rotate", {}, 400, "the server's own key"),
        ("POST /nobody/revoke", {"killSandboxes": True}, 404, "'nobody' was not found"),
        ("POST /nobody/rotate", {}, 404, "'nobody' was not found"),
        ("PUT /nobody/limits", {}, 404, "'nobody' was not found"),
        (f"PUT /{alice.name}/limits", None, 400, "no body"),
    ]:
        method, path = line.split(" ")
        reply = admin.request(method, KEYS + path, json=body)
        assert reply.status_code == status, (line, reply.text)
        assert complaint in reply.json()["message"]


# Every route is in one of these sets, or else must answer 404 to a stranger.
LISTINGS = {
    "GET /sandboxes",
    "GET /v2/sandboxes",
    "GET /sandboxes/metrics",
    "GET /snapshots",
    "DELETE /snapshots",
    "GET /templates",
    "GET /v2/templates",
    "GET /aenv/v1/keys",
    "GET /aenv/v1/records",
    "GET /aenv/v1/records/summary",
    "GET /aenv/v1/runs/summary",
    "GET /aenv/v1/events",
    "GET /aenv/v1/recordings",
    "GET /secrets",
    "GET /volumes",
    *(f"POST /aenv/v1/runs/{action}" for action in ("pause", "resume", "kill")),
}
NAMING_NOTHING = {"GET /openapi.json", "POST /sandboxes-cold", "POST /v3/templates"}
NAMING_NOTHING |= {"POST /secrets", "POST /volumes", "PUT /aenv/v1/recordings/{name}/archive"}
NAMING_NOTHING |= {"POST /aenv/v1/templates/pull", "POST /aenv/v1/templates/prefetch"}
SIGNED = {"PUT /templates/{templateID}/files/{hash}"}


def takes_a_token(line):
    return "/volumecontent/" in line


def is_for_admins(line):
    return re.search("/(nodes|keys)", line) and line not in LISTINGS


def call(caller, route, things, volume_token=None):
    """With a valid body and query, which name `things` wherever they can."""
    values = things | {
        "sandbox_ids": things["sandboxID"],
        "target": things["alias"],
        "tags": ["default"],
        "timeout": 60,
        "value": "changed",
        "tier": "local",
        "path": "/",
        "readOnly": True,
        "phase": "agent",
        "dockerfile": "FROM scratch",
        "status": "cordoned",
        "metadata": {"run": "shared"},
        "members": [member("main"), member("other", templateID=things["alias"])],
    }

    def required(message):
        fields = message.model_fields.items()
        return {(key := f.alias or name): values[key] for name, f in fields if f.is_required()}

    body = route.body and required(route.body)
    if route.body and "from_template" in route.body.model_fields:
        body["fromTemplate"] = "base"
    path = route.path.format_map(values)
    query = required(route.query) | ({"after": "0"} if path.endswith("/events") else {})
    headers = {"authorization": f"Bearer {volume_token}"} if takes_a_token(path) else {}
    return caller.request(route.method, path, params=query, json=body, headers=headers)


@pytest.fixture
def things(alice):
    """What the routes' parameters can name, all of it Alice's."""
    name = unique("template")
    build = succeeded(alice.post("/v3/templates", json={"name": name}))
    path = "/templates/{templateID}/builds/{buildID}".format_map(build)
    # Only such a build has a command to show.
    recipe = {"dockerfile": f"FROM {IMAGE}", "runEntrypoint": False}
    alice.post(f"/aenv/v1{path}", json=recipe).raise_for_status()
    wait_until(lambda: succeeded(alice.get(f"{path}/status"))["status"] == "ready", 120)
    sandbox = Sandbox.create(name, metadata={"run": "shared"}, **alice.sdk)
    Sandbox.create(name, metadata={"aenv.packages": f"record:{name}"}, **alice.sdk).kill()
    return {
        "volumeID": succeeded(alice.post("/volumes", json={"name": name, "sizeMB": 64}))[
            "volumeID"
        ],
        "secretID": Secret.create(name, "value", **alice.sdk).secret_id,
        "sandboxID": sandbox.sandbox_id,
        "templateID": build["templateID"],
        "alias": name,
        "name": name,
        "buildID": build["buildID"],
        "snapshotID": sandbox.create_snapshot(memory=False).snapshot_id,
        "hash": DIGEST,
    }


def test_no_route_shows_or_changes_what_is_anothers(admin, alice, bob, things):
    routes = {f"{route.method} {route.path}": route for route in all_routes()}
    assert routes.keys() >= LISTINGS | NAMING_NOTHING | SIGNED
    marks = [things[each].partition(":")[0] for each in ("sandboxID", "templateID", "snapshotID")]
    marks.append(things["name"])
    before = alice.sandboxes()
    own_volume = succeeded(bob.post("/volumes", json={"name": unique("own"), "sizeMB": 64}))

    for line, route in routes.items():
        if line in NAMING_NOTHING | SIGNED or is_for_admins(line):
            continue
        for stranger in bob, admin:
            reply = call(stranger, route, things, own_volume["token"])
            if takes_a_token(line):
                assert reply.status_code == 401, (line, reply.text)
            elif line in LISTINGS:
                assert reply.status_code == 200, (line, reply.text)
                assert not [mark for mark in marks if mark in reply.text], line
            else:
                assert reply.status_code == 404, (line, reply.text)

    assert alice.sandboxes() == before
    for line, route in routes.items():
        if line in NAMING_NOTHING or is_for_admins(line) or takes_a_token(line):
            continue
        if route.method == "GET":
            reply = call(alice, route, things)
            assert reply.is_success, (line, reply.text)
            assert line not in LISTINGS or any(m in reply.text for m in [*marks, alice.name]), line

    # An ended sandbox's log is kept for a while.
    logs = f"/v2/sandboxes/{things['sandboxID']}/logs"
    alice.delete(f"/sandboxes/{things['sandboxID']}").raise_for_status()
    for path in (logs, f"/aenv/v1/records/{things['sandboxID']}"):
        assert (alice.get(path).status_code, bob.get(path).status_code) == (200, 404)


def test_what_is_ones_own_leads_to_nothing_of_anothers(alice, bob, things):
    own = Sandbox.create("base", **bob.sdk)
    exact = f"{things['templateID']}:{things['buildID']}"
    for reference in things["alias"], things["snapshotID"], exact, f"base:{things['buildID']}":
        assert bob.start(reference).status_code == 404
        rollback = f"/aenv/v1/sandboxes/{own.sandbox_id}/rollback"
        assert bob.post(rollback, json={"snapshotID": reference}).status_code == 404
        tagging = {"target": reference, "tags": ["taken"]}
        assert bob.post("/templates/tags", json=tagging).status_code == 404
        with pytest.raises(BuildException, match=r"not found|does not exist"):
            Template.build(Template().from_template(reference), "derived", **bob.sdk)

    route = {"E2b-Sandbox-Id": things["sandboxID"], "X-Access-Token": own._envd_access_token}
    assert bob.get("/files", params={"path": "/etc/passwd"}, headers=route).status_code == 401

    for name in things["alias"], things["templateID"]:
        made = succeeded(bob.post("/v3/templates", json={"name": name}))
        assert made["templateID"] != things["templateID"]
        assert bob.get(f"/templates/{name}/builds/{things['buildID']}/logs").status_code == 404
        bob.delete(f"/templates/{made['templateID']}").raise_for_status()
    assert alice.get(f"/templates/aliases/{things['alias']}").status_code == 200


def test_a_sidecar_is_its_groups_owners(alice, bob):
    group = succeeded(alice.post("/aenv/v1/groups", json={"members": [member("a"), member("b")]}))
    names = {"sandboxID": group["members"][1]["sandboxID"], "templateID": "base"}
    names |= {"alias": "base", "snapshotID": "base"}
    for route in all_routes():
        if "{sandboxID}" in route.path:
            reply = call(bob, route, names)
            assert reply.status_code == 404, (route.path, reply.text)


def test_an_idempotency_key_is_ones_own(alice, bob):
    request = {"json": {"templateID": "base"}, "headers": {"Idempotency-Key": unique("same")}}
    first, second = (succeeded(key.post("/v2/sandboxes", **request)) for key in (alice, bob))
    assert first["sandboxID"] != second["sandboxID"]
    assert first["templateID"] != second["templateID"], "each key has a base of its own"


def test_uploads_and_the_build_cache_are_ones_own(alice, bob):
    def stamp(key, name):
        template = Template().from_image(IMAGE)
        template = template.run_cmd("cat /proc/sys/kernel/random/uuid > /stamp", user="root")
        Template.build(template, name, **key.sdk)
        return output(Sandbox.create(name, **key.sdk), "cat /stamp")

    assert stamp(alice, "stamped") == stamp(alice, "again") != stamp(bob, "stamped")

    path = f"/templates/stamped/files/{DIGEST}"
    url = succeeded(alice.get(path))["url"]
    assert httpx.put(url.replace(alice.name, bob.name), content=EMPTY_TAR).status_code == 401
    httpx.put(url, content=EMPTY_TAR).raise_for_status()
    assert [succeeded(key.get(path))["present"] for key in (alice, bob)] == [True, False]


def test_only_admins_manage_keys_and_nodes(unpooled_server, admin, alice):
    (node,) = succeeded(admin.get("/nodes"))
    things = {"name": alice.name, "nodeID": node["id"], "sandboxID": "", "alias": ""}
    guarded = [route for route in all_routes() if is_for_admins(f"{route.method} {route.path}")]
    assert guarded
    for route in guarded:
        reply = call(alice, route, things)
        assert reply.status_code == 403, (route.path, reply.text)
        assert "admin key" in reply.json()["message"]

    made = succeeded(admin.post(KEYS, json={"name": unique("key"), "admin": True}))
    with Caller(unpooled_server, made["key"]) as deputy:
        assert succeeded(deputy.get(f"/nodes/{node['id']}"))["status"] == "ready"
        limit(deputy, alice, cpus=1)
        succeeded(deputy.post(f"{KEYS}/{made['name']}/revoke", json={"killSandboxes": True}))
        assert deputy.get("/nodes").status_code == 401


def test_a_limit_holds_under_concurrent_creates_forks_and_resumes(admin, alice, bob):
    limit(admin, alice, sandboxes=3)
    replies = alice.at_once(["/v2/sandboxes"] * 8, templateID="base", timeout=300)
    assert statuses(replies) == [201] * 3 + [429] * 5
    with pytest.raises(RateLimitException, match=r"limited to 3 .* maximum number of concurrent"):
        Sandbox.create("base", **alice.sdk, request_timeout=1)
    assert bob.start().status_code == 201

    parent, *paused = alice.sandboxes()
    for each in paused:
        alice.post(f"/sandboxes/{each}/pause").raise_for_status()
    assert alice.use()["sandboxes"] == 1
    limit(admin, alice, sandboxes=2)
    replies = alice.at_once([f"/sandboxes/{each}/resume" for each in paused], timeout=300)
    assert statuses(replies) == [201, 429]
    states = sorted(each["state"] for each in alice.sandboxes().values())
    assert states == ["paused", "running", "running"]

    limit(admin, alice, sandboxes=4)
    replies = alice.at_once([f"/sandboxes/{parent}/fork"] * 2, count=3, timeout=300)
    assert set(statuses(replies)) <= {201, 429}
    results = [result for reply in replies if reply.is_success for result in reply.json()]
    assert sum("sandbox" in result for result in results) == 2
    assert {result["error"]["code"] for result in results if "error" in result} == {429}
    assert alice.use()["sandboxes"] == 4


def test_limits_on_size_hold_under_concurrent_resizes(admin, alice):
    ids = [alice.started(cpuCount=1, memoryMB=128) for _ in range(3)]
    paths = [f"/v2/sandboxes/{each}/connect" for each in ids]
    limit(admin, alice, cpus=4, memoryMB=512)

    assert statuses(alice.at_once(paths, memoryMB=256)) == [200, 429, 429]
    assert statuses(alice.at_once(paths, cpuCount=2)) == [200, 429, 429]
    assert (alice.use()["cpus"], alice.use()["memoryMB"]) == (4, 512)
    assert sorted(each["memoryMB"] for each in alice.sandboxes().values()) == [128, 128, 256]

    never = alice.start(cpuCount=1, memoryMB=1024)
    assert never.status_code == 403, "a client would wait for ever on a 429"
    assert "limited to 512 MB of memory" in never.text
    limit(admin, alice, sandboxes=0)
    assert [each["state"] for each in alice.sandboxes().values()] == ["running"] * 3


def test_an_image_and_a_wake_are_no_way_round_a_limit(unpooled_server, admin, alice):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sleeper = Sandbox.create("base", lifecycle=lifecycle, **alice.sdk)
    sleeper.pause()
    alice.started()
    limit(admin, alice, sandboxes=1)

    assert alice.post("/sandboxes-cold", json={"image": IMAGE}).status_code == 429
    route = {"E2b-Sandbox-Id": sleeper.sandbox_id, "E2b-Sandbox-Port": "8000"}
    reply = httpx.get(unpooled_server.url, headers=route)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    assert alice.use()["sandboxes"] == 1


def test_the_limit_on_templates_counts_snapshots(admin, alice):
    sandbox = alice.started()
    limit(admin, alice, templates=alice.use()["templates"] + 1)
    replies = alice.at_once([f"/sandboxes/{sandbox}/snapshots"] * 3, memory=False)
    assert statuses(replies) == [201, 403, 403]
    refusal = alice.post("/v3/templates", json={"name": "one-more"})
    assert (refusal.status_code, "delete some" in refusal.text) == (403, True)

    (taken,) = (reply.json()["snapshotID"] for reply in replies if reply.is_success)
    alice.delete(f"/templates/{taken}").raise_for_status()
    assert alice.post("/v3/templates", json={"name": "one-more"}).status_code == 202


def test_a_revoked_key_starts_nothing_and_a_rotated_one_has_its_things(
    unpooled_server, admin, alice, bob
):
    running, other = Sandbox.create("base", **alice.sdk), bob.started()
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sleeper = Sandbox.create("base", lifecycle=lifecycle, **alice.sdk)
    sleeper.pause()

    assert succeeded(admin.post(f"{KEYS}/{alice.name}/revoke"))["revokedAt"]
    assert alice.get("/v2/sandboxes").status_code == 401
    assert output(running, "echo on") == "on"
    with pytest.raises(AuthenticationException, match="revoked"):
        sleeper.commands.run("true")

    rotated = succeeded(admin.post(f"{KEYS}/{alice.name}/rotate"))
    assert rotated["revokedAt"] is None
    assert alice.get("/v2/sandboxes").status_code == 401
    with Caller(unpooled_server, rotated["key"]) as renewed:
        assert renewed.sandboxes().keys() == {running.sandbox_id, sleeper.sandbox_id}

    revoked = succeeded(admin.post(f"{KEYS}/{alice.name}/revoke", json={"killSandboxes": True}))
    assert revoked["use"]["sandboxes"] == 0
    assert not running.is_running()
    with Caller(unpooled_server, admin.post(f"{KEYS}/{alice.name}/rotate").json()["key"]) as last:
        assert not last.sandboxes()
    assert bob.sandboxes().keys() == {other}


def test_the_key_commands(admin, alice):
    name = unique("key")
    secret = aenv("key", "create", name, "--sandboxes", 0, "--cpus", 8, env=admin.env).strip()
    own = admin.env | {"E2B_API_KEY": secret}
    aenv("key", "limit", name, "--cpus", "none", "--memory", 512, env=admin.env)
    (row,) = rows("key", "ls", env=own)
    assert row["limits"] == {"sandboxes": 0, "cpus": None, "memoryMB": 512, "templates": None}
    table = aenv("key", "list", "-o", "table", env=admin.env)
    assert re.search(rf"^{name} +no +0/0 +0 +0/512 +0 ", table, re.MULTILINE)
    assert "admin key" in failure("key", "limit", name, "--cpus", 9, env=own)
    assert "--cpus" in failure("key", "limit", name, "--cpus", "many", env=admin.env, status=2)

    assert aenv("key", "rotate", name, env=admin.env).startswith("e2b_")
    assert "refused the key" in failure("key", "list", env=own)

    alice.started()
    assert "--kill-sandboxes" in run("key", "revoke", alice.name, env=admin.env).stderr
    result = run("key", "revoke", alice.name, "--kill-sandboxes", env=admin.env)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_single_server_is_one_node_that_cannot_be_drained(admin, alice):
    alice.started(cpuCount=1, memoryMB=128)
    (node,) = rows("node", "list", env=admin.env)
    assert (node["status"], node["mode"], node["sandboxCount"]) == ("ready", "active", 1)
    assert node["metrics"]["allocatedMemoryBytes"] == 128 << 20
    table = aenv("node", "show", node["id"], "-o", "table", env=admin.env)
    assert re.search(r"^BACKEND +container$", table, re.MULTILINE)
    assert "only a cluster's gateway" in failure("node", "drain", node["id"], env=admin.env)
    assert "'elsewhere' was not found" in failure("node", "remove", "elsewhere", env=admin.env)
