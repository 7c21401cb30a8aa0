"""Snapshots in S3 outlive their node, and an upload that is cut short breaks none."""

import shutil
import threading
from contextlib import ExitStack

import pytest
from e2b import Sandbox, Template

from tests.support.client import NO_POOL, Client, output
from tests.support.envd import wait_until
from tests.support.s3 import Relay
from tests.support.server import Server

SETTINGS = NO_POOL | {
    "AENV_BACKENDS__VMM": "container",
    "AENV_SNAPSHOTS__COLLECT_SECONDS": "0.2",
    "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "0",
    "AENV_PLUGINS__S3__ATTEMPTS": "2",
}
STORING_SECONDS = 200


class Node:
    """A server whose store is a bucket behind a relay."""

    def __init__(self, server, s3, bucket, relay):
        self.server, self.s3, self.bucket, self.relay = server, s3, bucket, relay
        self.client = Client(server)

    def keys(self, prefix=""):
        return set(self.s3.keys(self.bucket, prefix))

    def expect_manifests(self, count):
        wait_until(lambda: len(self.keys("manifests/")) == count, STORING_SECONDS)

    def templates(self):
        listed = self.client.http.get("/templates").json()
        return {each["templateID"]: each["names"] for each in listed}

    def snapshots(self):
        return {each["snapshotID"] for each in self.client.http.get("/snapshots").json()}

    def lose_home(self):
        self.server.kill()
        assert self.server.aenv("teardown", "--yes").returncode == 0
        shutil.rmtree(self.server.home)

    def rebuild(self, *options):
        result = self.server.aenv("catalog", "rebuild", *options)
        assert result.returncode == 0, result.stderr
        self.server.start()
        self.client = Client(self.server)  # the home has a new key
        return result.stdout

    def wait_for_collection(self):
        """Each pass reads the catalog's id once, before it deletes."""

        def passes():
            return sum(request.path.endswith("/catalog-id") for request in self.relay.requests)

        target = passes() + 3
        wait_until(lambda: passes() >= target, STORING_SECONDS)

    def stall_chunks(self, after):
        """Gives an event for when that many have passed. No later one arrives."""
        turns, has_stalled, is_over = iter(range(after)), threading.Event(), threading.Event()

        def answer(request):
            if request.method != "PUT" or "/chunks/" not in request.path:
                return self.relay.forward(request)
            if next(turns, None) is not None:
                return self.relay.forward(request)
            has_stalled.set()
            is_over.wait(STORING_SECONDS)
            return None

        def release():
            self.relay.answer = self.relay.forward
            is_over.set()

        self.relay.answer = answer
        return has_stalled, release

    def prepared_sandbox(self):
        sandbox = self.client.create(timeout=900)
        self.client.hold_state(sandbox, megabytes=12)
        return sandbox, self.client.ask(sandbox, "change")

    def expect_state(self, snapshot_id, state):
        sandbox = self.client.create(snapshot_id)
        assert self.client.ask(sandbox) == state
        sandbox.kill()


@pytest.fixture(scope="module")
def shared_node(s3):
    """One for all tests, since each new bucket takes a copy of the base image."""
    with ExitStack() as stack:
        bucket, relay = s3.make_bucket(), stack.enter_context(Relay(s3))
        server = stack.enter_context(Server(SETTINGS | s3.settings(bucket, relay.url)))
        node = Node(server, s3, bucket, relay)
        node.expect_manifests(1)
        node.wait_for_collection()
        node.base_keys = node.keys()
        yield node


@pytest.fixture
def node(shared_node):
    """Afterwards all but `base` is deleted, and must then leave the bucket."""
    node, earlier = shared_node, len(shared_node.server.log())
    yield node
    print(log := node.server.log()[earlier:])
    node.client.kill_all()
    for template, names in node.templates().items():
        if not any(name.endswith("base") for name in names):
            node.client.http.delete(f"/templates/{template}")
    for snapshot in node.snapshots():
        node.client.http.delete(f"/templates/{snapshot}")
    node.expect_manifests(1)
    wait_until(lambda: without_hints(node.keys()) == without_hints(node.base_keys))
    assert "Traceback" not in log


def without_hints(keys):
    return {key for key in keys if not key.startswith("hints/")}


@pytest.mark.parametrize(
    "block_storage", ["local", pytest.param("overlaybd", marks=pytest.mark.large)]
)
def test_a_lost_home_is_rebuilt_from_the_bucket(node, block_storage):
    node.client.build(Template().from_template("base").run_cmd("echo built > ~/mark"), "app:v1")
    Template.assign_tags("app:v1", ["stable"], **node.client.sdk)
    sandbox, saved = node.prepared_sandbox()
    sandbox.update_network({"deny_out": ["192.0.2.0/24"]})
    snapshot = sandbox.create_snapshot(name="saved").snapshot_id
    paused = node.client.ask(sandbox, "change")
    node.client.pause(sandbox, "store")
    wait_until(lambda: any(key.endswith(".1") for key in node.keys("manifests/")), STORING_SECONDS)
    node.expect_manifests(4)
    templates, keys = node.templates(), node.keys()

    node.lose_home()
    node.server.settings["AENV_BACKENDS__BLOCK_STORAGE"] = block_storage
    assert "templates: 2, snapshots: 1, paused sandboxes: 1" in node.rebuild("--prune")
    assert (node.templates(), node.snapshots()) == (templates, {snapshot})
    node.wait_for_collection()
    assert node.keys() == keys

    node.expect_state("saved", saved)
    copy = node.client.create("saved")
    assert node.client.info(copy)["network"]["denyOut"] == ["192.0.2.0/24"]
    copy.kill()
    assert node.client.ask(Sandbox.connect(sandbox.sandbox_id, **node.client.sdk)) == paused
    assert output(node.client.create("app:stable"), "cat ~/mark") == "built"


@pytest.mark.large
def test_a_server_that_is_killed_during_an_upload_finishes_it(node):
    sandbox, state = node.prepared_sandbox()
    has_stalled, release = node.stall_chunks(after=3)
    snapshot = sandbox.create_snapshot().snapshot_id
    assert has_stalled.wait(STORING_SECONDS)
    node.server.kill()
    release()
    assert len(node.keys("manifests/")) == 1

    # With no room for copies, a start has only the bucket to go by.
    node.server.settings["AENV_SNAPSHOTS__MAX_LOCAL_MB"] = "0"
    node.server.start()
    del node.server.settings["AENV_SNAPSHOTS__MAX_LOCAL_MB"]
    assert node.snapshots() == {snapshot}
    node.expect_manifests(2)
    new = {key.removeprefix("files/") for key in node.keys("files/") - node.base_keys}
    wait_until(lambda: not any((node.server.home / "volume/files" / name).exists() for name in new))
    node.expect_state(snapshot, state)
    node.server.stop()
    node.server.start()


def test_s3_dies_during_an_upload_and_then_the_home_is_lost(node, s3):
    sandbox, whole = node.prepared_sandbox()
    first = sandbox.create_snapshot().snapshot_id
    node.expect_manifests(2)
    sandbox.commands.run("head -c 8M /dev/urandom > ~/more")
    state = node.client.ask(sandbox, "change")
    chunks = node.keys("chunks/")
    has_stalled, release = node.stall_chunks(after=3)
    second = sandbox.create_snapshot().snapshot_id
    assert has_stalled.wait(STORING_SECONDS)
    wait_until(lambda: node.keys("chunks/") - chunks)
    s3.kill()
    try:
        release()
        wait_until(lambda: "is only on this node: the S3 bucket" in node.server.log())
        assert node.snapshots() == {first, second}
        node.expect_state(second, state)
        node.lose_home()
    finally:
        s3.start()

    assert "Blobs that nothing uses" in node.rebuild("--prune")
    assert node.snapshots() == {first}
    node.wait_for_collection()
    node.expect_state(first, whole)
