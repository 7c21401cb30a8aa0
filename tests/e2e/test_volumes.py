"""Volumes on one node, through E2B's SDK."""

import os
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from e2b import CommandExitException, NotFoundException, SandboxException, Volume, VolumeException

from tests.support import cli, groups, volumes
from tests.support.client import Client, home_cgroup, output, succeeded
from tests.support.envd import wait_until
from tests.support.volumes import describe, mount, mount_read_only, new_volume


@pytest.fixture(scope="module")
def shared_client(unpooled_server):
    """Looks for leaks only once, since that waits for the idle editors to end."""
    client, earlier = Client(unpooled_server), len(unpooled_server.log())
    yield client
    client.expect_machines(0)
    assert "Traceback" not in unpooled_server.log()[earlier:]


@pytest.fixture
def client(shared_client):
    with volumes.pointed_at(shared_client.server):
        yield shared_client
    shared_client.kill_all()


def content(client, volume, method, route, token=None, **options):
    headers = {"authorization": f"Bearer {token or volume.token}"}
    return client.http.request(
        method, f"/volumecontent/{volume.volume_id}/{route}", headers=headers, **options
    )


def kill_machines(server):
    home = home_cgroup(server)
    for name in home.children():
        if name.startswith(("container-", "firecracker-")):
            for pid in home.child(name).processes():
                try:
                    os.kill(pid, signal.SIGKILL)
                except ProcessLookupError:
                    continue


def test_the_sdk_makes_lists_and_destroys_volumes(client):
    volume = Volume.create("made-by-sdk", **client.sdk)
    with pytest.raises(VolumeException, match="409: volume made-by-sdk exists"):
        Volume.create("made-by-sdk", **client.sdk)
    assert (volume.volume_id, "made-by-sdk") in [
        (each.volume_id, each.name) for each in Volume.list(**client.sdk)
    ]
    with pytest.raises(VolumeException, match="exists"):
        Volume.create(volume.volume_id, **client.sdk)
    assert volume.list("/") == []
    assert Volume.destroy(volume.volume_id, **client.sdk)
    assert not Volume.destroy(volume.volume_id, **client.sdk)
    with pytest.raises(SandboxException, match="volume 'made-by-sdk' was not found"):
        mount(client, volume)


def test_the_content_api_keeps_files_owners_and_modes(client):
    volume, large = new_volume(client), os.urandom(3 << 20)
    made = volume.write_file("/a/b/é ?.bin", large, force=True, uid=5, mode=0o640)
    assert (made.name, made.size, made.uid, made.gid, made.mode) == (
        "é ?.bin",
        3 << 20,
        5,
        1000,
        0o640,
    )
    assert volume.read_file("a/b/../b/é ?.bin", format="bytes") == large
    assert volume.write_file("/empty", "").mode == 0o666
    assert volume.read_file("/empty") == ""
    assert volume.make_dir("/a/c", mode=0o700).type == "directory"
    assert volume.make_dir("/a/c", force=True).mode == 0o700
    changed = volume.update_metadata("/a/c", gid=9)
    assert (changed.uid, changed.gid, changed.mode) == (1000, 9, 0o700)
    assert [each.path for each in volume.list("/", depth=2)] == ["/a", "/a/b", "/a/c", "/empty"]
    volume.remove("/a")
    assert (volume.exists("/a"), volume.exists("/empty")) == (False, True)
    assert not volume.exists("/empty/below")
    with mount(client, volume) as writer:
        output(writer, "touch -d 2400-01-01 /data/empty")
        assert writer.files.get_info("/data/empty").modified_time.year == 2262
    assert volume.get_info("/empty").mtime.year == 2262


def test_a_refused_change_leaves_the_volume_as_it_was(client):
    volume = new_volume(client)
    volume.write_file("/kept", "kept")
    volume.write_file("/half", b"\1" * (40 << 20))
    for change, words in [
        (lambda: volume.write_file("/kept", "other"), "409.*already exists"),
        (lambda: volume.write_file("/kept", b"\1" * (40 << 20), force=True), "507"),
        (lambda: volume.write_file("/kept/below", "", force=True), "409.*already exists"),
        (lambda: volume.write_file("/new", "", mode=0o10000), "400.*mode"),
        (lambda: volume.write_file("/nul\0", ""), "400.*no path"),
        (lambda: volume.remove("/.."), "400.*root"),
        (lambda: volume.read_file("/"), "400.*is a directory"),
    ]:
        with pytest.raises(VolumeException, match=words):
            change()
    for missing in (volume.read_file, volume.remove, volume.list, volume.make_dir):
        with pytest.raises(NotFoundException):
            missing("/no/such")
    assert [each.name for each in volume.list("/")] == ["half", "kept"]
    assert volume.read_file("/kept") == "kept"


def test_writes_at_once_through_both_workers_all_stay(client):
    volume = new_volume(client)

    def write(number):  # on a connection of its own
        return content(client, volume, "PUT", f"file?path=/{number}", content=b"x").status_code

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(write, range(6))) == [201] * 6
    assert [each.name for each in volume.list("/")] == list("012345")


def test_a_guests_links_and_pipes_lead_nowhere_outside_the_volume(client):
    volume = new_volume(client)
    with mount(client, volume) as sandbox:
        output(sandbox, "cd /data; ln -s / root; ln -s ../../../../etc up; mkfifo pipe")
    volume.write_file("/root/through", "inside")
    assert volume.read_file("/through") == "inside"
    assert (volume.get_info("/up").type, volume.get_info("/up").target) == (
        "symlink",
        "../../../../etc",
    )
    with pytest.raises(NotFoundException):
        volume.read_file("/up/hosts")
    with pytest.raises(VolumeException, match="not a regular file"):
        volume.read_file("/pipe")


def test_a_volume_is_its_keys_alone(client):
    volume = new_volume(client)
    key = succeeded(client.http.post("/aenv/v1/keys", json={"name": "volume-tenant"}))["key"]
    other = client.sdk | {"api_key": key}
    assert Volume.list(**other) == []
    assert not Volume.destroy(volume.volume_id, **other)
    for name in (volume.name, volume.volume_id):
        body = {"templateID": "base", "volumeMounts": [{"name": name, "path": "/data"}]}
        reply = client.http.post("/v2/sandboxes", json=body, headers={"x-api-key": key})
        assert (reply.status_code, "volume" in reply.text) == (404, True)
    own = Volume.create(volume.name, **other)
    assert content(client, volume, "GET", "dir?path=/", own.token).status_code == 401
    assert content(client, own, "GET", "dir?path=/").status_code == 200
    assert client.http.post("/aenv/v1/keys/volume-tenant/revoke").is_success
    assert content(client, own, "GET", "dir?path=/").status_code == 401


def test_writes_pass_from_one_writer_to_the_next(client):
    volumes.check_one_writer_after_another(client)


def test_readers_keep_the_version_that_they_mounted(client):
    volumes.check_readers_keep_their_version(client)


def test_nothing_may_copy_undo_or_rival_a_writer(client):
    volume, path = new_volume(client), "/aenv/v1/volumes/"
    with client.create() as plain:
        earlier = plain.create_snapshot()
    writer = mount(client, volume)
    output(writer, "echo mine > /data/note")
    as_reader = [{"name": volume.name, "path": "/data", "readOnly": True}]
    for reply in [
        client.post(writer, "fork"),
        client.post(writer, "snapshots"),
        client.post(writer, "rollback", snapshotID=earlier.snapshot_id),
        client.http.post("/v2/sandboxes", json={"templateID": "base", "volumeMounts": as_reader}),
        content(client, volume, "PUT", "file?path=/other", content=b"x"),
        client.http.patch(path + volume.name, json={"readOnly": True}),
        client.http.delete(f"/volumes/{volume.name}"),
    ]:
        assert reply.status_code == 409, reply.text
        assert f"{writer.sandbox_id} has volume {volume.name} mounted writable" in reply.text
    assert client.info(writer)["volumeMounts"] == [as_reader[0] | {"readOnly": False}]
    writer.kill()
    assert volume.read_file("/note") == "mine\n"


def test_of_creates_at_once_only_one_becomes_the_writer(client):
    body = {"templateID": "base", "volumeMounts": [{"name": new_volume(client).name, "path": "/d"}]}
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: client.http.post("/v2/sandboxes", json=body), range(4))
        assert sorted(reply.status_code for reply in replies) == [201, 409, 409, 409]


@pytest.mark.parametrize("end", ["timeout", "kill while frozen", "kill while saved", "boot"])
def test_every_ordinary_end_keeps_the_writes(client, end):
    volume = new_volume(client)
    writer = mount(client, volume)
    output(writer, "echo last > /data/note")
    if end == "timeout":
        writer.set_timeout(1)
        wait_until(lambda: not describe(client, volume)["writerID"], 60)
    elif end == "boot":
        client.pause(writer, "local", keep_memory=False)
        output(writer.connect(), "echo $(cat /data/note) > /data/note")
    else:
        client.pause(writer, "frozen" if end.endswith("frozen") else "local")
    writer.kill()
    assert (describe(client, volume)["lostWrites"], volume.read_file("/note")) == (None, "last\n")


def test_a_toolkit_from_an_image_is_shared_and_goes_with_snapshots(client, tmp_path):
    image = volumes.import_toolkit(client.server, tmp_path)
    kit, data = new_volume(client, image=image, imagePath="/kit"), new_volume(client)
    with pytest.raises(VolumeException, match="is read-only"):
        kit.write_file("/new", "")
    one, other = (client.create(volume_mounts={"/opt/kit": kit}) for _ in range(2))
    assert output(one, "/opt/kit/hello; cd /opt/kit; stat -c '%u:%g %a %h' . data") == (
        "hello\n1000:1000 750 2\n7:8 644 2"
    )
    device = "stat -c %d /opt/kit/data"  # one file system has one page cache
    assert output(one, device) == output(other, device)

    more = {"aenv.volumes": f"{kit.name}:/opt/kit, {data.name}:/data:ro"}
    assert f"cannot mount '{data.name}'" in client.post(one, "fork", metadata=more).text

    snapshot = one.create_snapshot()
    with client.create(snapshot.snapshot_id, volume_mounts={"/data": data}) as copy:
        client.cycle(copy)
        output(copy, "/opt/kit/hello > /data/said")
    assert data.read_file("/said") == "hello\n"
    plain = client.create()
    client.rollback(plain, snapshot)
    assert output(plain, "/opt/kit/hello") == "hello"
    assert [each["name"] for each in client.info(plain)["volumeMounts"]] == [kit.name]

    whole = new_volume(client, image=image)
    assert (whole.read_file("/other"), whole.exists("/proc/self")) == ("other", False)
    reply = client.http.post("/volumes", json={"name": "no", "image": image, "imagePath": "/no"})
    assert (reply.status_code, reply.json()["message"]) == (404, "the image has no /no")


def test_a_snapshots_mount_can_be_named_again_until_the_volume_changes(client):
    volume = new_volume(client)
    snapshot = mount_read_only(client, volume).create_snapshot().snapshot_id
    label = {"aenv.volumes": f"{volume.name}:/data:ro"}
    client.create(snapshot, metadata=label)

    changed = f"400: volume {volume.name} has changed since this snapshot"
    volume.write_file("/later", "")
    with pytest.raises(SandboxException, match=changed):
        client.create(snapshot, metadata=label)
    Volume.destroy(volume.volume_id, **client.sdk)
    new_volume(client, name=volume.name)
    with pytest.raises(SandboxException, match=changed):
        client.create(snapshot, metadata=label)
    assert output(client.create(snapshot), "ls /data") == ""


def test_a_groups_main_member_mounts_volumes(client):
    volume, shared = new_volume(client), [{"volume": "shared", "path": "/shared"}]
    members = [groups.member(name, volumes=shared) for name in ("main", "side")]
    mounts = [{"name": volume.name, "path": "/data"}]
    main, side = groups.create_group(client, *members, volumeMounts=mounts)
    volumes.start_appender(main)
    client.cycle(main)
    volumes.append(main, "resumed")
    with pytest.raises(CommandExitException):
        output(side, "ls /data")
    main.kill()
    assert volume.read_file("/log") == "resumed\n"
    hidden = {"members": members, "volumeMounts": [mounts[0] | {"path": "/shared/data"}]}
    assert "overlap" in client.http.post("/aenv/v1/groups", json=hidden).text


def test_bad_mounts_are_refused_and_leave_the_volume_free(client):
    one, other = new_volume(client).name, new_volume(client).name
    for mounts, labels, words in [
        ([(one, "data")], {}, "no plain path"),
        ([(one, "/proc/data")], {}, "nothing can be mounted"),
        ([(one, "/etc/passwd")], {}, f"cannot mount volume {one} at /etc/passwd"),
        ([(one, "/a"), (other, "/a/b")], {}, "overlap"),
        ([(one, "/bin/a"), (other, "/usr/bin/a")], {}, "symlinks"),
        ([(one, "/bin/a/b"), (other, "/usr/bin/a")], {}, "symlinks"),
        ([(one, "/a"), (one, "/b")], {}, "mounted at /a already"),
        ([("a\0", "/a")], {}, "no volume name"),
        ([], {"aenv.volumes": f"{one}:/a:rw"}, "not NAME:PATH"),
        ([(one, "/a")], {"aenv.volumes": f"{other}:/a"}, "2 mounts have the path"),
    ]:
        asked = [{"name": name, "path": path} for name, path in mounts]
        body = {"templateID": "base", "volumeMounts": asked, "metadata": labels}
        reply = client.http.post("/v2/sandboxes", json=body)
        assert (reply.status_code, words in reply.text) == (400, True), reply.text
    found = succeeded(client.http.get(f"/volumes/{one}"))
    assert (found["writerID"], found["lostWrites"]) == (None, None)


def test_the_pool_and_its_blanks_serve_read_only_mounts(server):
    client = Client(server)

    def is_pooled(note):
        with mount_read_only(client, volume) as sandbox:
            started_by = client.info(sandbox)["startedBy"]
            client.cycle(sandbox)
            seen = output(
                sandbox, "cat /data/note; echo; touch /data/new 2>&1 || true", user="root"
            )
            assert seen.startswith(f"{note}\n")
            assert seen.endswith("Read-only file system")
            return started_by == "pool"

    def is_pooled_at_first_use():
        volume.write_file("/note", note := os.urandom(4).hex(), force=True)
        return is_pooled(note)

    with volumes.pointed_at(server):
        volume = new_volume(client)
        wait_until(is_pooled_at_first_use, 60)
        wait_until(lambda: is_pooled(volume.read_file("/note")), 60)


def test_a_container_that_dies_leaves_its_writes(client):
    volume = new_volume(client)
    writer = mount(client, volume)
    output(writer, "echo last > /data/note")
    kill_machines(client.server)
    wait_until(lambda: not describe(client, volume)["writerID"], 60)
    assert volume.read_file("/note") == "last\n"


def test_a_crash_loses_nothing_and_a_lost_machine_is_reported(client):
    server, kept, lost = client.server, new_volume(client), new_volume(client)
    writer = mount(client, kept)
    volumes.start_appender(writer)
    volumes.append(writer, "before")
    server.kill()
    server.start()
    client.cycle(writer)
    volumes.append(writer, "after")
    writer.kill()
    assert kept.read_file("/log").split() == ["before", "after"]

    writer = mount(client, lost)
    output(writer, "echo saved > /data/note")
    cli.aenv("volume", "save", lost.name, env=server.env)
    output(writer, "echo unsaved > /data/note")
    server.kill()
    kill_machines(server)
    server.start()
    words = f"sandbox {writer.sandbox_id} ended before its last writes were saved"
    assert describe(client, lost)["lostWrites"] == words
    with pytest.raises(SandboxException, match=words):
        mount(client, lost)
    with pytest.raises(VolumeException, match=words):
        lost.read_file("/note")
    cli.aenv("volume", "accept-loss", lost.name, env=server.env)
    assert lost.read_file("/note") == "saved\n"


def test_the_commands_make_mount_and_delete_volumes(client):
    def aenv(*arguments):
        return cli.aenv(*arguments, env=client.server.env)

    aenv("volume", "create", "by-hand", "--size-mb", "64")
    reader = aenv("start", "base", "-d", "-v", "by-hand:/data:ro").strip()
    mounts = succeeded(client.http.get(f"/sandboxes/{reader}"))["volumeMounts"]
    assert mounts == [{"name": "by-hand", "path": "/data", "readOnly": True}]
    aenv("volume", "set", "by-hand", "read-only")
    rows = [row.split() for row in aenv("volume", "ls", "--output", "table").splitlines()]
    assert [row[-1] for row in rows if row[0] == "by-hand"] == ["read-only"]
    aenv("volume", "rm", "by-hand")
    assert client.http.get("/volumes/by-hand").status_code == httpx.codes.NOT_FOUND


@pytest.mark.large
def test_the_store_alone_brings_volumes_back_and_deleting_them_frees_it(make_client):
    client = make_client({"AENV_SNAPSHOTS__COLLECT_SECONDS": "0.1"})
    server = client.server

    def stored(kind):
        return {path for path in server.home.glob(f"store/{kind}/**/*") if path.is_file()}

    def is_published():
        with closing(sqlite3.connect(server.home / "catalog.db")) as catalog:
            return not catalog.execute("select 1 from volumes where not published").fetchall()

    wait_until(lambda: stored("manifests"), 200)
    chunks = stored("chunks")
    with volumes.pointed_at(server):
        idle, paused, running = (new_volume(client) for _ in range(3))
        idle.write_file("/note", "idle")
        writer = mount(client, paused)
        output(writer, "echo paused > /data/note")
        client.pause(writer, "store")
        mount(client, running)
        wait_until(is_published, 200)
        server.kill()
        assert server.aenv("teardown", "--yes").returncode == 0
        for path in [*server.home.glob("catalog.db*"), *server.home.glob("volume.xfs")]:
            path.unlink()
        shutil.rmtree(server.home / "volume", ignore_errors=True)
        assert "Restored volumes: 3" in server.aenv("catalog", "rebuild").stdout
        server.start()

        assert idle.read_file("/note") == "idle"
        assert "before its last writes" in describe(client, running)["lostWrites"]
        output(writer.connect(), "echo resumed >> /data/note")
        writer.kill()
        assert paused.read_file("/note").split() == ["paused", "resumed"]
        for volume in (idle, paused, running):
            assert Volume.destroy(volume.volume_id, **client.sdk)
    wait_until(lambda: stored("chunks") == chunks and len(stored("manifests")) == 1, 200)
    assert "Traceback" not in server.log()
