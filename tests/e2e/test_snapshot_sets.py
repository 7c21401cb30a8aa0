"""Snapshots that expire, and that are listed and deleted by label."""

from datetime import timedelta

import pytest
from e2b import Sandbox, SandboxException

from aenv_client import Client
from aenv_client.errors import InvalidRequestError
from tests.support.cli import aenv, rows, run, unique
from tests.support.envd import wait_until


@pytest.fixture
def api(server):
    with Client() as api:
        yield api


def ids(snapshots):
    return [each.snapshot_id for each in snapshots]


def test_snapshots_are_deleted_by_their_own_labels_and_their_sandbox_s(api, server):
    label, name = {"run": unique("run")}, unique("checkpoint")
    other_key = aenv("key", "create", unique("key")).split()[-1]
    with Sandbox.create(metadata=label | {"step": "0"}) as sandbox:
        by_sdk = sandbox.create_snapshot()
        first = api.snapshot(sandbox, f"{name}:1", labels={"step": "1 & ü"}, memory=False)
        second = api.snapshot(sandbox, f"{name}:2", labels={"step": "2"}, memory=False)
    assert (first.labels, first.expires_at) == (label | {"step": "1 & ü"}, None)
    assert ids(api.snapshots(labels=label)) == ids([second, first, by_sdk])
    assert ids(api.snapshots(labels=first.labels)) == ids([first])

    with Client(server.url, other_key) as other:
        assert (other.snapshots(labels=label), other.delete_snapshots(label)) == ([], 0)
    with pytest.raises(InvalidRequestError):
        api.delete_snapshots({})
    assert run("snapshot", "rm").returncode == 2
    assert api.delete_snapshots(first.labels) == 1
    with Sandbox.create(second.snapshot_id) as copy:
        option = f"--label=run={label['run']}"
        assert [row["snapshotID"] for row in rows("snapshot", "ls", option)] == ids(
            [second, by_sdk]
        )
        assert aenv("snapshot", "rm", option) == "Deleted 2 snapshots\n"
        assert copy.commands.run("echo on").stdout == "on\n"
    with pytest.raises(SandboxException, match=f"template '{name}' was not found"):
        Sandbox.create(second.snapshot_id)


def test_a_snapshot_expires_and_its_successor_under_the_name_does_not(api, sandbox):
    name = unique("checkpoint")
    aenv("snapshot", "create", sandbox.sandbox_id, "--name", f"{name}:long", "--retention", 3600)
    api.snapshot(sandbox, f"{name}:kept", retention_seconds=1, memory=False)
    api.snapshot(sandbox, f"{name}:kept", memory=False)
    api.snapshot(sandbox, f"{name}:brief", retention_seconds=1, memory=False)

    wait_until(lambda: f"{name}:brief" not in ids(api.snapshots(name)))
    kept, long = api.snapshots(name)
    assert (kept.snapshot_id, kept.expires_at) == (f"{name}:kept", None)
    assert abs(long.expires_at - long.created_at - timedelta(hours=1)) < timedelta(minutes=1)
    aenv("template", "delete", name)
