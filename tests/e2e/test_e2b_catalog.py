"""Listing, describing and tagging templates and snapshots."""

import uuid

import pytest
from e2b import BuildException, SandboxException, Template, TemplateBuildStatus

from tests.support.client import output, succeeded


@pytest.fixture
def name():
    return f"team/{uuid.uuid4().hex}"


def build(client, reference, mark, **options):
    recipe = Template().from_template("base").set_envs({"MARK": mark})
    return Template.build(recipe, reference, **client.sdk, **options)


def mark_of(client, reference):
    return output(client.create(reference), "echo $MARK")


def drain(paginator):
    items = []
    while paginator.has_next:
        items += paginator.next_items()
    return items


def test_tags_move_between_builds_and_go(client, name):
    first, second = build(client, f"{name}:v1", "one"), build(client, f"{name}:v2", "two")

    assigned = Template.assign_tags(f"{name}:v1", ["stable", "default"], **client.sdk)
    assert (assigned.build_id, assigned.tags) == (first.build_id, ["stable", "default"])
    assert mark_of(client, name) == "one"
    Template.assign_tags(f"{name}:{second.build_id}", "default", **client.sdk)
    assert (mark_of(client, name), mark_of(client, f"{name}:stable")) == ("two", "one")

    Template.remove_tags(name, ["stable", "v1", "never"], **client.sdk)
    assert [tag.tag for tag in Template.get_tags(name, **client.sdk)] == ["default", "v2"]
    with pytest.raises(SandboxException, match="does not exist"):
        client.create(f"{name}:stable")
    assert mark_of(client, f"{name}:{first.build_id}") == "one"
    with pytest.raises(SandboxException, match="does not exist"):
        Template.assign_tags(f"{name}:v1", "again", **client.sdk)
    with pytest.raises(SandboxException, match="cannot be a tag"):
        Template.assign_tags(name, "a b", **client.sdk)


def test_a_template_is_listed_with_its_builds_and_its_use(client, name):
    good = build(client, name, "one", cpu_count=1, memory_mb=256, min_free_disk_mb=20_000)
    with pytest.raises(BuildException):
        client.build(Template().from_template("base").run_cmd("echo why; false"), name)
    succeeded(client.http.post("/v3/templates", json={"name": name}))
    sandbox = client.create(name)
    assert int(output(sandbox, "df -m --output=avail / | tail -1")) >= 20_000
    snapshot = sandbox.create_snapshot(f"{name}-saved", mode="filesystem")

    info = Template.get_info(name, **client.sdk)
    assert (info.build_count, info.spawn_count, info.build_status) == (3, 1, "error")
    assert (info.default_build.build_id, info.default_build.memory_mb) == (good.build_id, 256)
    listed = [each.names[0] for each in drain(Template.list(limit=1, **client.sdk))]
    assert (listed[0], listed[-1], len(set(listed))) == (name, "base", len(listed))
    assert snapshot.snapshot_id.partition(":")[0] not in listed

    _waiting, failed, ready = drain(Template.list_builds(name, limit=1, **client.sdk))
    assert (failed.status, failed.tags, ready.tags) == ("error", [], ["default"])
    assert drain(Template.list_builds(name, tags=["default", "x"], **client.sdk)) == [ready]
    errors = Template.list_builds(name, statuses=[TemplateBuildStatus.ERROR], **client.sdk)
    assert drain(errors) == [failed]
    assert len(succeeded(client.http.get(f"/templates/{good.template_id}"))["builds"]) == 3

    path = f"/templates/{good.template_id}/builds/{failed.build_id}"
    whole = succeeded(client.http.get(f"{path}/logs"))["logs"]
    assert "why" in [line["message"] for line in whole]
    assert succeeded(client.http.get(f"{path}/status?level=error"))["logEntries"] == whole[-1:]
    assert (
        succeeded(client.http.get(f"{path}/logs?direction=backward&limit=1"))["logs"] == whole[-1:]
    )


def test_a_template_may_have_the_name_of_a_route(client):
    build(client, "builds", "one")
    assert Template.exists("builds", **client.sdk)
    assert client.http.delete("/templates/builds").status_code == 204


def test_a_build_is_registered_once_for_an_idempotency_key(client, name):
    request = {"json": {"name": name}, "headers": {"Idempotency-Key": uuid.uuid4().hex}}
    first, second = (succeeded(client.http.post("/v3/templates", **request)) for _ in range(2))
    assert first == second


def test_a_snapshot_goes_by_its_tags_and_with_the_last(client):
    name, sandbox = uuid.uuid4().hex, client.create(memory_mb=256)
    sandbox.files.write("/tmp/mark", "one")
    sandbox.create_snapshot(f"{name}:latest", mode="filesystem")
    Template.assign_tags(f"{name}:latest", "kept", **client.sdk)
    sandbox.files.write("/tmp/mark", "two")
    sandbox.create_snapshot(f"{name}:latest", mode="filesystem")

    listed = succeeded(client.http.get("/snapshots", params={"name": name}))
    assert [each["snapshotID"] for each in listed] == [f"{name}:latest", f"{name}:kept"]
    assert succeeded(client.http.get(f"/snapshots/{name}:kept")) == listed[1] | {"hasMemory": False}
    assert (listed[1]["memoryMB"], listed[1]["sandboxID"]) == (256, sandbox.sandbox_id)
    assert client.create(f"{name}:kept").files.read("/tmp/mark") == "one"

    Template.remove_tags(name, ["kept", "latest"], **client.sdk)
    assert client.http.get(f"/v2/templates/{name}").status_code == 404
    assert client.http.get("/snapshots/base").status_code == 404
