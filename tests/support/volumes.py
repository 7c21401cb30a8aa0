"""What volumes must do on any VMM, and through a gateway."""

import os
import uuid
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from e2b import CommandExitException, SandboxException, Volume

from tests.support import oci
from tests.support.client import fork, output, succeeded

# Holds a file of the volume open, and appends a line to it for each line that it is sent.
_APPENDER = (
    "mkfifo /tmp/lines; exec <> /tmp/lines 3>> /data/log; while read -r l; do echo $l >&3; done"
)


@contextmanager
def pointed_at(server):
    """The SDK takes no argument for this in `Volume.create`, and would call E2B's cloud."""
    with patch.dict(os.environ, E2B_VOLUME_API_URL=server.url):
        yield


def new_volume(client, **fields):
    assert os.environ["E2B_VOLUME_API_URL"] == client.server.url
    body = {"name": f"v-{uuid.uuid4().hex[:8]}", "sizeMB": 64, **fields}
    made = succeeded(client.http.post("/volumes", json=body))
    return Volume.connect(made["volumeID"], **client.sdk)


def describe(client, volume):
    return succeeded(client.http.get(f"/volumes/{volume.name}"))


def mount(client, volume, **options):
    return client.create(volume_mounts={"/data": volume}, **options)


def mount_read_only(client, volume):
    return client.create(metadata={"aenv.volumes": f"{volume.name}:/data:ro"})


def import_toolkit(server, folder):
    """An image with no shell, as a toolkit's would be."""
    name = f"localhost/kit-{uuid.uuid4().hex[:8]}"
    files = oci.layer(
        oci.folder("kit", 0o750, uid=1000, gid=1000),
        oci.file("kit/hello", "#!/bin/sh\necho hello\n", mode=0o755),
        oci.file("kit/data", b"\1" * (4 << 20), uid=7, gid=8),
        oci.hard_link("kit/same", "kit/data"),
        oci.file("other", "other"),
    )
    layout = oci.write_layout(folder / "kit", {name: oci.Image([files]).manifest()})
    imported = server.aenv("image", "import", str(layout))
    assert imported.returncode == 0, imported.stderr
    return name


def start_appender(sandbox):
    sandbox.commands.run(_APPENDER, background=True, timeout=0)
    output(sandbox, "until test -e /data/log -a -p /tmp/lines; do sleep 0.02; done")


def append(sandbox, line):
    wait = f"until grep -qx {line} /data/log; do sleep 0.02; done"
    output(sandbox, f"echo {line} > /tmp/lines; {wait}", timeout=300)


def check_one_writer_after_another(client):
    volume = new_volume(client)
    volume.write_file("/log", "api\n")
    first = mount(client, volume)
    start_appender(first)
    append(first, "running")
    assert volume.read_file("/log").split() == ["api", "running"]

    append(first, "paused")
    client.pause(first, "local")
    assert volume.read_file("/log").split() == ["api", "running", "paused"]
    with pytest.raises(SandboxException, match=f"sandbox {first.sandbox_id} has volume"):
        mount(client, volume)
    first.connect()
    append(first, "resumed")
    first.kill()

    with mount(client, volume) as second:
        assert output(second, "cat /data/log").split() == ["api", "running", "paused", "resumed"]
    assert describe(client, volume)["writerID"] is None


def check_readers_keep_their_version(client):
    volume = new_volume(client)
    volume.write_file("/note", "old")
    reader = mount_read_only(client, volume)
    for command in ("touch /data/new", "mount -o remount,rw /data && touch /data/new"):
        with pytest.raises(CommandExitException):
            reader.commands.run(command, user="root")
    reader.commands.run("exec sleep 1000 < /data/note", background=True, timeout=0)
    volume.write_file("/note", "new", force=True)
    (child,) = fork(reader)
    with mount_read_only(client, volume) as later:
        assert output(later, "cat /data/note") == "new"
    assert Volume.destroy(volume.volume_id, **client.sdk)
    client.cycle(child)
    for sandbox in (reader, child):
        assert output(sandbox, "cat /data/note") == "old"
        sandbox.kill()
