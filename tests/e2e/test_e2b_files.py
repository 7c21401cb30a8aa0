"""File contents, entries and watches."""

import asyncio
import gzip
import hashlib
import io
import os
from pathlib import Path

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    RateLimitException,
    Sandbox,
    SandboxNotRunningException,
)

from tests.support.envd import envd_client, status_kb, stream, wait_until

RAW = {"content-type": "application/octet-stream"}


@pytest.fixture
def envd(sandbox):
    with envd_client(sandbox) as client:
        yield client


def process_count(sandbox):
    """The agent has a helper process for each open transfer and watch."""
    return sum(entry.name.isdigit() for entry in sandbox.files.list("/proc"))


@pytest.mark.parametrize("size", [0, 1, 65536, 65537, 3_000_001])
@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_contents_survive_the_round_trip(sandbox, options, size):
    data = os.urandom(size)
    sandbox.files.write("file", b"old" * 30_000)
    sandbox.files.write("file", data, **options)
    assert sandbox.files.read("file", format="bytes") == data


def test_several_files_with_awkward_names(sandbox):
    names = ['a "b";c', "ünï/码", "back\\slash", "plus+ &=%41", "line\nbreak"]
    written = sandbox.files.write_files([{"path": name, "data": name} for name in names])
    assert [info.path for info in written] == [f"/home/user/{name}" for name in names]
    assert [sandbox.files.read(name) for name in names] == names


def test_the_user_owns_the_file_and_its_new_parents(sandbox):
    sandbox.files.write("/opt/new/file", "x")
    assert sandbox.files.write("~/file", "x", user="root").path == "/root/file"
    owners = sandbox.commands.run("sudo stat -c %U:%a /opt /opt/new /opt/new/file /root/file")
    assert owners.stdout.split() == ["root:755", "user:755", "user:644", "root:644"]


def test_each_upload_replaces_the_metadata(sandbox):
    written = sandbox.files.write("a", "x", metadata={"Kind": "log", "old": "1"})
    assert written.metadata == sandbox.files.get_info("a").metadata == {"kind": "log", "old": "1"}
    sandbox.files.write("a", "x", metadata={"kind": "new"}, use_octet_stream=True)
    assert sandbox.files.get_info("a").metadata == {"kind": "new"}
    sandbox.files.write("a", "x")
    assert sandbox.files.get_info("a").metadata is None


def test_make_list_move_and_remove(sandbox):
    files = sandbox.files
    assert files.make_dir("top/b")
    assert not files.make_dir("top/b")
    files.write("top/b/file", "12345")
    sandbox.commands.run("cd top; ln -s b/file a; ln -s nowhere c; touch $'d\\xff'; mkfifo e")
    assert [entry.name for entry in files.list("top", depth=2)] == [
        "a",
        "b",
        "file",
        "c",
        "d\ufffd",
    ]
    link, folder, dangling, _ = files.list("top")
    assert (link.type, link.symlink_target) == (FileType.SYMLINK, "/home/user/top/b/file")
    assert (folder.type, folder.permissions) == (FileType.DIR, "drwxr-xr-x")
    assert (dangling.type, dangling.symlink_target_type) == (FileType.SYMLINK, None)
    moved = files.rename("top/b/file", "new/parent/file")
    assert (moved.path, moved.size, moved.owner) == ("/home/user/new/parent/file", 5, "user")
    files.remove("top")
    files.remove("top")
    assert not files.exists("top")


def test_a_long_listing_is_whole(sandbox):
    sandbox.commands.run("mkdir empty many && cd many && touch {1000..2200}")
    assert [int(entry.name) for entry in sandbox.files.list("many")] == list(range(1000, 2201))
    assert sandbox.files.list("empty") == []


def test_bad_paths_and_users(sandbox):
    files = sandbox.files
    for call in (files.read, files.get_info, files.list, files.watch_dir):
        with pytest.raises(FileNotFoundException, match="missing"):
            call("missing")
    sandbox.commands.run("mkfifo pipe")
    for call in (
        lambda: files.read("/etc"),
        lambda: files.read("pipe"),
        lambda: files.read("a\0b"),
        lambda: files.read("x" * 5000),
        lambda: files.write("/etc", "x"),
        lambda: files.list("/etc/passwd"),
        lambda: files.make_dir("/etc/passwd"),
        lambda: files.watch_dir("/etc/passwd"),
        lambda: files.remove(""),
    ):
        with pytest.raises(InvalidArgumentException):
            call()
    with pytest.raises(AuthenticationException, match="stranger"):
        files.write("a", "x", user="stranger")


def test_a_file_that_misreports_its_size_is_read_whole(sandbox):
    assert sandbox.files.read("/proc/version") == sandbox.commands.run("cat /proc/version").stdout


def test_ranges(sandbox, envd):
    sandbox.files.write("digits", "0123456789")

    def get(span, **headers):
        return envd.get("/files?path=digits", headers={"range": span, **headers})

    part = get("bytes=2-4")
    assert (part.status_code, part.text) == (206, "234")
    assert part.headers["content-range"] == "bytes 2-4/10"
    assert get("bytes=-2", **{"if-range": part.headers["last-modified"]}).text == "89"
    assert get("bytes=-2", **{"if-range": '"other"'}).text == "0123456789"
    assert get("bytes=10-").status_code == 416


def test_a_signed_url_allows_one_operation_on_one_path(sandbox):
    upload = sandbox.upload_url("a b+c", use_signature_expiration=300)
    download = sandbox.download_url("a b+c")
    assert httpx.post(upload, files={"file": b"signed"}).status_code == 200
    assert httpx.get(download).text == "signed"
    assert httpx.get(upload).status_code == 401
    assert httpx.post(download, files={"file": b""}).status_code == 401
    for change in ({"path": "/etc/passwd"}, {"username": "root"}):
        assert httpx.get(httpx.URL(download).copy_merge_params(change)).status_code == 401
    expired = httpx.get(sandbox.download_url("a b+c", use_signature_expiration=-5))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}
    sandbox.kill()
    assert httpx.get(download).status_code == 401


def test_a_bad_upload_is_refused_and_keeps_the_old_file(sandbox, envd):
    sandbox.files.write("kept", "old")
    for status, headers in [
        (400, RAW | {"content-encoding": "gzip"}),
        (415, RAW | {"content-encoding": "br"}),
        (400, RAW | {"x-metadata-a": "x" * 5000}),
        (400, {"content-type": "multipart/form-data; boundary=edge"}),
        (415, {"content-type": "text/plain"}),
    ]:
        reply = envd.post("/files?path=kept", content=b"garbage", headers=headers)
        assert (reply.status_code, reply.json()["code"]) == (status, status)
    assert sandbox.files.read("kept") == "old"
    cut_short = gzip.compress(os.urandom(1 << 20))[:-100]
    reply = envd.post(
        "/files?path=a", content=cut_short, headers=RAW | {"content-encoding": "gzip"}
    )
    assert "cut short" in reply.json()["message"]


def test_large_files_stream_through_the_server(server, sandbox):
    def server_kb(field):
        return status_kb(Path(f"/proc/{server.pid}/status").read_text(), field)

    data = os.urandom(1 << 20) * 256
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
    before = server_kb("VmRSS")
    for raw in (True, False):
        sandbox.files.write("large", io.BytesIO(data), use_octet_stream=raw)
        digest = hashlib.sha256()
        for chunk in sandbox.files.read("large", format="stream"):
            digest.update(chunk)
        assert digest.digest() == hashlib.sha256(data).digest()
    assert server_kb("VmHWM") - before < 64 << 10


def test_clients_that_leave_release_what_they_held(sandbox, envd):
    def broken_body():
        yield bytes(2 << 20)
        wait_until(lambda: sandbox.files.exists("/.aenv-uploads"))
        raise InterruptedError

    sandbox.commands.run("truncate -s 1T sparse")
    before = process_count(sandbox)
    with envd.stream("GET", "/files?path=sparse") as response:
        next(response.iter_bytes())
    with pytest.raises(InterruptedError):
        envd.post("/files?path=half", content=broken_body(), headers=RAW)
    watch = stream(envd, "/filesystem.Filesystem/WatchDir", {"path": "/opt"})
    assert next(watch) == {"start": {}}
    assert process_count(sandbox) > before
    watch.close()
    wait_until(lambda: process_count(sandbox) == before)


def test_a_download_is_cut_off_when_the_sandbox_dies(sandbox, envd):
    sandbox.commands.run("truncate -s 1T sparse")
    with envd.stream("GET", "/files?path=sparse") as response:
        sandbox.kill()
        with pytest.raises(httpx.TransportError):
            response.read()
    with pytest.raises(SandboxNotRunningException):
        sandbox.files.read("sparse")


def test_a_full_disk_is_reported_and_can_be_cleared(make_server):
    server = make_server({"AENV_SANDBOXES__DISK_MB": "64"})
    sandbox = Sandbox.create(api_url=server.url, sandbox_url=server.url, api_key=server.api_key)
    sandbox.files.write("kept", "safe")
    for path, raw in (("large", True), ("kept", False)):
        with pytest.raises(NotEnoughSpaceException):
            sandbox.files.write(path, bytes(100 << 20), use_octet_stream=raw)
    assert sandbox.commands.run("cat kept; ls").stdout == "safekept\n"

    sandbox.files.write("grows", "small")
    most_of_the_disk = os.urandom(1 << 20) * 40
    sandbox.files.write("grows", most_of_the_disk)
    assert sandbox.files.read("grows", format="bytes") == most_of_the_disk

    sandbox.commands.run("cat /dev/zero > /filler; true", user="root")
    for path in ("kept", "new"):
        with pytest.raises(NotEnoughSpaceException):
            sandbox.files.write(path, bytes(1_000_000))
    assert sandbox.commands.run("cat kept; ls").stdout == "safegrows\nkept\n"
    sandbox.files.remove("/filler")
    sandbox.files.write("after", bytes(1 << 20))


def test_the_next_poll_has_every_change(sandbox):
    sandbox.files.make_dir("watched")
    watcher = sandbox.files.watch_dir("watched", include_entry=True)
    sandbox.files.write("watched/a", "text")
    events = watcher.get_new_events()
    assert [(event.name, event.type.value) for event in events] == [
        ("a", "create"),
        ("a", "chmod"),
        ("a", "write"),
    ]
    assert events[-1].entry.size == 4
    sandbox.files.remove("watched/a")
    (removal,) = watcher.get_new_events()
    assert (removal.type, removal.entry) == (FilesystemEventType.REMOVE, None)
    assert watcher.get_new_events() == []


def test_a_recursive_watch_follows_new_folders(sandbox):
    sandbox.files.make_dir("watched")
    flat = sandbox.files.watch_dir("watched")
    deep = sandbox.files.watch_dir("watched", recursive=True)
    sandbox.files.make_dir("watched/new")
    sandbox.files.write("watched/new/a", "text")
    assert {event.name for event in flat.get_new_events()} == {"new"}
    assert {event.name for event in deep.get_new_events()} == {"new", "new/a"}


def test_watchers_are_bounded_and_private_to_their_sandbox(sandbox):
    watchers = [sandbox.files.watch_dir("/opt") for _ in range(64)]
    with pytest.raises(RateLimitException, match="64 watchers"):
        sandbox.files.watch_dir("/opt")
    watchers.pop().stop()
    sandbox.files.watch_dir("/opt")
    with Sandbox.create() as other, envd_client(other) as envd:
        request = {"watcherId": watchers[0]._watcher_id}
        assert envd.post("/filesystem.Filesystem/RemoveWatcher", json=request).status_code == 404
    sandbox.kill()
    with pytest.raises(SandboxNotRunningException):
        watchers[0].get_new_events()


async def test_streamed_events_are_not_held_back(server):
    """Each change waits for the last one's event, so any buffering stalls the test."""
    events, endings = asyncio.Queue(), asyncio.Queue()
    async with await AsyncSandbox.create() as sandbox:
        await sandbox.files.watch_dir("/opt", events.put_nowait, endings.put_nowait, timeout=0)
        for number in range(5):
            await sandbox.files.make_dir(f"/opt/{number}")
            async with asyncio.timeout(5):
                while (await events.get()).name != str(number):
                    pass
    assert isinstance(await asyncio.wait_for(endings.get(), 30), SandboxNotRunningException)
