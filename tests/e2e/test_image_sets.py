"""Sandboxes by the label `aenv.image`, lists of images and tasks, and fetching a batch ahead."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from e2b import Sandbox, SandboxException, Template

from aenv_client import Client as AenvClient
from tests.support import oci
from tests.support.cli import failure, run, unique
from tests.support.client import NO_POOL, Client, succeeded
from tests.support.envd import wait_until
from tests.support.registry import HttpServer, Registry, Reply
from tests.support.server import Server
from tests.support.tasks import write_task

BUSYBOX = oci.busybox_layer()
TOO_MANY = Reply(429, headers={"Retry-After": "1"})


class Hub:
    """Stands in for Docker Hub: a real registry, behind a server that a test can hold up."""

    def __init__(self, registry, front):
        self.registry, self.front = registry, front

    def push(self, text, name=None):
        """Gives the image's name, and the digest of its own layer."""
        name, own = name or f"team/{unique('app')}:1", oci.layer(oci.file("which", text))
        image = oci.Image([BUSYBOX, own])
        self.registry.push(name, image)
        return name, image.manifest().parts[-1].digest

    def asked_for(self, word):
        return sum(word in request.path for request in self.front.requests)


@pytest.fixture(scope="module")
def shared(pytestconfig):
    with Registry() as registry, HttpServer(registry.forward) as front:
        settings = NO_POOL | {
            "AENV_BACKENDS__VMM": pytestconfig.getoption("vmm"),
            "AENV_WORKERS": "2",
            "AENV_IMAGES__PLAIN_HTTP": json.dumps([front.host]),
            "AENV_IMAGES__REWRITES": json.dumps({"docker.io": front.host}),
            "AENV_IMAGES__ATTEMPTS": "1",
            "AENV_TEMPLATES__IMAGE_CHECK_SECONDS": "0",
            "AENV_PLUGINS__E2B__IMAGE_LABELS": '["image"]',
            "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "3600",
        }
        with Server(settings) as server:
            yield Hub(registry, front), Client(server)
            assert "Traceback" not in server.log()


@pytest.fixture
def hub(shared):
    hub, _ = shared
    yield hub
    hub.front.answer = hub.registry.forward


@pytest.fixture
def client(shared):
    _, client = shared
    yield client
    client.kill_all()


def which(client, name, label="aenv.image", **options):
    sandbox = Sandbox.create(metadata={label: name}, **client.sdk | options)
    try:
        return sandbox.files.read("/which")
    finally:
        sandbox.kill()


def template_names(client):
    return {each["names"][0] for each in succeeded(client.http.get("/templates"))}


def pull(client, text, *options):
    done = run("pull", "--list", "-", *options, input=text, env=client.server.env)
    return done, {row["image"]: row for row in json.loads(done.stdout)}


@contextmanager
def holding(hub, layer):
    """Holds back the layer's download until the block ends."""
    released = threading.Event()

    def answer(request):
        if layer in request.path:
            released.wait()
        return hub.registry.forward(request)

    hub.front.answer = answer
    try:
        yield
    finally:
        released.set()


def test_many_creates_pull_once_and_a_pull_outlasts_a_client_that_gives_up(hub, client):
    name, layer = hub.push("slow")
    with holding(hub, layer):
        with pytest.raises(httpx.TimeoutException):
            which(client, name, request_timeout=0.5)
        wait_until(lambda: hub.asked_for(layer))
    spellings = [name, f"docker.io/{name}"] * 3
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda each: which(client, each), spellings)) == ["slow"] * 6
    assert hub.asked_for(layer) == 1
    (template,) = (each for each in template_names(client) if name[:-2] in each)
    assert template == f"image/docker.io/{name.replace(':', '/')}"
    path = f"/v2/templates/{template.replace('/', '%2F')}"
    assert succeeded(client.http.get(path))["buildCount"] == 1


def test_a_template_comes_before_an_image_and_a_named_template_before_the_label(hub, client):
    word = unique("word")
    hub.push("image", f"library/{word}:2")
    client.build(Template().from_image(hub.push("template")[0]), word)

    assert which(client, word) == which(client, f"{word}:default", "image") == "template"
    assert which(client, f"{word}:2") == "image"
    named = client.create(word, metadata={"aenv.image": f"{word}:2"})
    assert named.files.read("/which") == "template"


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({"aenv.image": "team/unknown:1"}, "404.*image does not exist.*team/unknown:1"),
        ({"image": "Not An Image"}, "404.*does not exist.*is not an image name"),
        ({"aenv.image": ""}, "400.*aenv.image is empty"),
        ({"aenv.image": "base", "image": "other"}, "400.*name different images"),
    ],
)
def test_a_bad_name_is_an_error_and_leaves_nothing(client, labels, words):
    before = template_names(client)
    with pytest.raises(SandboxException, match=words):
        Sandbox.create(metadata=labels, **client.sdk)
    assert (template_names(client), client.listed()) == (before, set())


def test_a_moved_tag_is_followed_and_an_absent_registry_stops_nothing(hub, client):
    name, _ = hub.push("old")
    old = Sandbox.create(metadata={"aenv.image": name}, **client.sdk)
    hub.push("new", name)
    assert (which(client, name), old.files.read("/which")) == ("new", "old")
    hub.front.answer = lambda _: Reply(503)
    assert which(client, name) == "new"
    template = old.get_info().template_id
    assert succeeded(client.http.get(f"/v2/templates/{template}"))["buildCount"] == 1


def test_each_key_has_its_own_templates_within_its_limit(hub, client):
    (first, layer), (second, second_layer), (broken, broken_layer) = map(hub.push, "abc")
    assert which(client, first) == "a"
    made = run("key", "create", unique("key"), "--templates", 1, env=client.server.env)
    key = made.stdout.split()[-1]

    hub.front.answer = lambda each: (
        Reply(404) if broken_layer in each.path else hub.registry.forward(each)
    )
    with pytest.raises(SandboxException, match="not found"):  # and uses up nothing
        which(client, broken, api_key=key)
    assert which(client, first, api_key=key) == "a"
    with pytest.raises(SandboxException, match="limited to 1 templates"):
        which(client, second, api_key=key)
    # The second key's pull has the registry confirm the layer, and downloads nothing.
    assert [each.method for each in hub.front.requests if layer in each.path] == ["GET", "HEAD"]
    assert not hub.asked_for(second_layer)

    private = unique("private")
    client.build(Template().from_image(first), private)
    with pytest.raises(SandboxException, match="does not exist"):
        which(client, private, api_key=key)
    with AenvClient(client.server.url, client.server.api_key) as aenv:
        assert aenv.prefetch([private], wait=True)[0].status == "ready"
    with AenvClient(client.server.url, key) as aenv:
        assert aenv.prefetch([private], wait=True)[0].status == "failed"


def test_a_list_reports_its_failures_and_a_second_run_does_only_the_rest(hub, client):
    (first, _), (second, _), late = hub.push("1"), hub.push("2"), f"team/{unique('late')}:1"
    text = f'\ufeff# a set\r\n{first} \r\n\r\n"{late}",\r\n{second}\r\n{first}\r\n'

    done, rows = pull(client, text, "--memory", 256)
    assert done.returncode == 1
    assert [row["status"] for row in rows.values()] == ["pulled", "failed", "pulled"]
    assert "does not exist" in rows[late]["error"]
    assert "2 pulled, 0 there already, 1 failed" in done.stderr

    hub.push("3", late)
    hub.front.requests.clear()
    done, rows = pull(client, text, "--memory", 256)
    assert done.returncode == 0
    assert [row["status"] for row in rows.values()] == ["reused", "pulled", "reused"]
    assert all(late[:-2] in request.path for request in hub.front.requests)
    assert Sandbox.create(metadata={"image": late}, **client.sdk).get_info().memory_mb == 256


def test_a_list_with_other_columns_is_refused_before_any_pull(hub, client):
    hub.front.requests.clear()
    line = failure("pull", "--list", "-", input="team/a:1\nteam/b:1,easy\n", env=client.server.env)
    assert "line 2: 'team/b:1,easy' is not an image's name" in line
    assert not hub.front.requests


@pytest.mark.parametrize("part", ["layer", "manifest"])
def test_a_busy_registry_is_no_fault_of_the_client_and_stops_no_list(hub, client, part):
    (name, layer), (other, _) = hub.push(unique("busy")), hub.push("other")
    word = layer if part == "layer" else name[:-2]
    hub.front.answer = lambda each: Reply(503) if word in each.path else hub.registry.forward(each)

    body = {"templateID": "base", "metadata": {"aenv.image": name}}
    reply = client.http.post("/sandboxes", json=body)
    assert (reply.status_code, reply.json()["message"].count(name)) == (503, 1)
    assert client.http.post("/aenv/v1/templates/pull", json={"image": name}).status_code == 424
    _, rows = pull(client, f"{name}\n{other}\n", "--jobs", 1)
    assert [row["status"] for row in rows.values()] == ["failed", "pulled"]
    assert "answered 503" in rows[name]["error"]


@pytest.mark.parametrize("size", ["--memory=99999999", "--cpu=9999"])
def test_a_refused_size_stops_a_list(client, size):
    done, rows = pull(client, "team/a:1\nteam/b:1\n", size)
    assert (done.returncode, rows) == (1, {})
    assert "0 failed, 2 left" in done.stderr


def refuse_once(hub, *words):
    """Has the first request that names each word answered with 429."""
    left = set(words)

    def answer(request):
        met = {word for word in left.copy() if word in request.path}
        left.difference_update(met)
        return TOO_MANY if met else hub.registry.forward(request)

    hub.front.answer = answer
    return left


def test_a_list_waits_out_a_rate_limit(hub, client):
    (first, _), (second, layer) = hub.push("4"), hub.push("5")
    unmet = refuse_once(hub, first[:-2], layer)
    done, rows = pull(client, f"{first}\n{second}\n")
    assert (done.returncode, unmet) == (0, set())
    assert [row["status"] for row in rows.values()] == ["pulled", "pulled"]


def test_tasks_build_takes_a_list_and_waits_out_a_rate_limit(hub, client, tmp_path):
    name, _ = hub.push("task")
    for task in "set/wanted", "set/other":
        write_task(tmp_path / task, dockerfile=f"FROM {name}\n")
    unmet, env = refuse_once(hub, name[:-2]), client.server.env
    build = "tasks", "build", tmp_path, "--no-harbor", "--list", "-"

    done = run(*build, input="set\\wanted\\\r\n", env=env)
    assert (done.returncode, unmet) == (0, set()), done.stdout
    assert "for the registry's rate limit" in done.stderr
    assert [row["task"] for row in json.loads(done.stdout)] == ["set/wanted"]
    done = run(*build, input=f"{tmp_path}/set/wanted/\n", env=env)
    assert [row["task"] for row in json.loads(done.stdout)] == ["set/wanted"]
    assert "is no task" in failure(*build, input="/set/wanted", env=env)
    assert "line 2: 'gone' is no task" in failure(*build, input="set/other\ngone", env=env)


def test_a_batch_is_fetched_ahead(hub, client):
    name, layer = hub.push("ahead")
    names = [name, "team/unknown:1", "base"]
    with AenvClient(client.server.url, client.server.api_key) as aenv:
        assert aenv.prefetch(names)[0].status == "pending"
        results = aenv.prefetch(names, wait=True)
    assert [each.status for each in results] == ["ready", "failed", "ready"]
    assert "does not exist" in results[1].problem
    hub.front.answer = lambda _: Reply(503)
    assert (which(client, name), hub.asked_for(layer)) == ("ahead", 1)


def begin_pull(client, name, **size):
    body = {"image": name, "waitSeconds": 0, **size}
    assert succeeded(client.http.post("/aenv/v1/templates/pull", json=body))["status"] == "pending"


def test_a_create_during_a_pull_keeps_the_size_that_the_pull_asked_for(hub, client):
    name, layer = hub.push("sized")
    with ThreadPoolExecutor(1) as threads:
        with holding(hub, layer):
            begin_pull(client, name, memoryMB=256)
            wait_until(lambda: hub.asked_for(layer))
            looks = hub.asked_for(name[:-2])
            joined = threads.submit(Sandbox.create, metadata={"aenv.image": name}, **client.sdk)
            wait_until(lambda: hub.asked_for(name[:-2]) > looks)
        assert joined.result().get_info().memory_mb == 256


@pytest.mark.parametrize("refusal", [Reply(503), TOO_MANY], ids=["503", "429"])
def test_a_moved_tag_whose_layers_cannot_be_fetched_stops_nothing(hub, client, refusal):
    name, _ = hub.push("old")
    assert which(client, name) == "old"
    _, layer = hub.push(new := unique("new"), name)
    hub.front.answer = lambda each: refusal if layer in each.path else hub.registry.forward(each)
    assert (which(client, name), hub.asked_for(layer)) == ("old", 1)
    hub.front.answer = hub.registry.forward
    wait_until(lambda: which(client, name) == new)


def test_a_pull_that_a_crash_cuts_short_leaves_no_template(hub, client):
    (name, layer), own = hub.push("cut"), f"image/{unique('own')}"
    before = template_names(client)
    with holding(hub, layer):
        begin_pull(client, name)
        wait_until(lambda: hub.asked_for(layer))
        Template.build_in_background(Template().from_image(name), own, **client.sdk)
        client.server.kill()
    client.server.start()
    assert template_names(client) == before | {own}
    assert which(client, name) == "cut"
